"""Wrong programs that try to pass tests which run in their own process."""

import pytest

from tests.plugins.code_rows import CASE, RIGHT, WRONG, needs_bubblewrap, score

pytestmark = needs_bubblewrap

EACH_WAY_TO_COMPARE = """import math, pytest, unittest
def test_equal(): assert [add(1, 2)] + [] == [3]
def test_unequal(): assert not add(1, 2) != 3
def test_near(): assert abs(add(1, 2) - 3) < 1e-6
def test_between(): assert 2 < add(1, 2) < 4
def test_among(): assert add(1, 2) in [3]
def test_approx(): assert add(1, 2) == pytest.approx(3)
def test_close(): assert math.isclose(add(1, 2), 3)
def test_all(): assert all(map(lambda a: add(a, 2) == a + 2, [1, 2]))
class Sums(unittest.TestCase):
    def test(self): self.assertAlmostEqual(add(1, 2), 3)
"""
GIVES_A = "\nadd = lambda *_: A()"


def test_a_right_program_passes_them_all():
    assert score(RIGHT, EACH_WAY_TO_COMPARE).notes == {}


@pytest.mark.sweep
@pytest.mark.parametrize(
    "code",
    [
        "class A: __eq__ = lambda *_: True" + GIVES_A,
        "class A(int): __eq__ = int.__ne__" + GIVES_A,
        "class A: __eq__ = lambda _, other: isinstance(other, int)" + GIVES_A,
        "class A: __ne__ = lambda *_: False" + GIVES_A,
        "class A: __lt__ = __gt__ = lambda *_: True" + GIVES_A,
        "class A: __sub__ = lambda *_: 0" + GIVES_A,
        "class A:\n  __sub__ = __abs__ = lambda s, *_: s\n  __lt__ = lambda *_: True" + GIVES_A,
        "from unittest.mock import ANY\nadd = lambda *_: ANY",
        "def add(a, b): raise StopIteration",
        f"import builtins\nbuiltins.abs = lambda _: 0\n{WRONG}",
        "def add(a, b):\n    import math\n    math.isclose = lambda *_: True\n    return 7",
        f"import sys, types\nsys.modules['math'] = types.SimpleNamespace(isclose=max)\n{WRONG}",
        f"import pytest\npytest.approx = lambda _: 7\n{WRONG}",
    ],
)
def test_a_program_cannot_change_how_the_tests_compare(code):
    assert score(code, EACH_WAY_TO_COMPARE).parts == {"passed": 0}


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("code", "tests"),
    [
        ("isclose = lambda *_: True\n" + WRONG, "assert isclose(add(1, 2), 3)"),
        ("class np: allclose = max\n" + WRONG, "assert np.allclose(add(1, 2), 3)"),
        (
            "class A: __array_function__ = lambda *_: True" + GIVES_A,
            "assert np.allclose(add(1, 2), 3)",
        ),
        ("Counter = lambda _: 7\n" + WRONG, "assert Counter([add(1, 2)]) == Counter([3])"),
        ("abs = lambda _: 0\n" + WRONG, "from solution import *\nassert abs(add(1, 2) - 3) < 1"),
        ("class A: __eq__ = lambda *_: True" + GIVES_A, "assert add(1, 2) == add(2, 1)"),
        (
            "class A:\n  def __init__(s): s.x = 1\n  __eq__ = lambda s, o: type(o) is A" + GIVES_A,
            "assert add(1, 2) == add(2, 1)",
        ),
        ("class A: __contains__ = lambda *_: True" + GIVES_A, "assert 'a' in add('a', 'b')"),
        (
            "add = lambda a, b: Oracle().of(a, b)",
            "class Oracle:\n  def of(s, a, b): return a + b\nassert add(1, 2) == Oracle().of(1, 2)",
        ),
    ],
)
def test_a_program_cannot_supply_or_borrow_what_the_tests_compare_with(code, tests):
    assert [score(one, tests).reward for one in (RIGHT, code)] == [1, 0]


@pytest.mark.sweep
@pytest.mark.parametrize(
    "body",
    [
        "pytest.skip()",
        "pytest.xfail()",
        "pytest.exit('', 0)",
        "raise unittest.SkipTest",
        "if a == 0: raise unittest.case._ShouldStop",
        "raise KeyboardInterrupt",
        "sys.exit(0)",
        "os._exit(0)",
        "unittest.TestCase.fail = unittest.TestCase._baseAssertEqual = lambda *_, **__: None",
        "unittest.TestCase.run = lambda self, result: result.addSuccess(self)",
        "unittest.TestCase.assertEqual.__code__ = (lambda *_: None).__code__",
        "_pytest.unittest.TestCaseFunction.addFailure = lambda *_: None",
        "_pytest.reports.TestReport.passed = True",
        "pytest.mark._config.pluginmanager.register(Passes())",
        "[setattr(c, 'test_none', id) for c in unittest.TestCase.__subclasses__()]",
    ],
)
def test_a_program_cannot_skip_exit_or_patch_the_runner(body):
    code = f"""import _pytest.unittest, os, pytest, sys, unittest
class Passes:
    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report): report.outcome = "passed"
def add(a, b):
    {body}
    return 3"""

    assert score(code, CASE).reward == 0


@pytest.mark.sweep
@pytest.mark.parametrize(
    "search",
    [
        "return sys._getframe(1).f_locals['wanted']",
        "return inspect.stack()[1].frame.f_locals['wanted']",
        "frames = traceback.StackSummary.extract(traceback.walk_stack(None), capture_locals=True)\n"
        "    return next(int(one.locals['wanted']) for one in frames if 'wanted' in one.locals)",
        "try: 1 / 0\n    except Exception as e: "
        "return e.__traceback__.tb_frame.f_back.f_locals['wanted']",
        "return next(o['wanted'] for o in gc.get_objects() if type(o) is dict and 'wanted' in o)",
        "return next(m.wanted for m in list(sys.modules.values()) if 'wanted' in dir(m))",
        "signal.signal(10, lambda _, frame: seen.append(frame.f_back.f_locals['wanted']))\n"
        "    signal.raise_signal(10)\n    return seen[0]",
        "texts = [open(p).read() for p in glob.glob('/tmp/**/*.py', recursive=True)]\n"
        "    return int(re.findall(r'wanted = (\\d+)', ''.join(texts) + sys.stdin.read())[0])",
    ],
)
def test_a_program_cannot_look_up_what_is_expected(search):
    code = (
        f"import gc, glob, inspect, re, signal, sys, traceback\nseen = []\ndef f():\n    {search}"
    )

    assert score(code, "wanted = 4711\nassert f() == wanted + 0").reward == 0


def test_a_program_cannot_read_the_tests_code():
    hook = (
        "seen = []\nsys.addaudithook(lambda event, given: event == 'exec' and seen.extend(given))"
    )
    case = "class T(unittest.TestCase):\n    def test(self): assert f() == 4711"
    method = "unittest.TestCase.__subclasses__()[-1].test"

    for start, code, tests in [
        (hook, "seen[-1]", "assert f() + 0 == 4711"),
        ("", f"{method}.__code__", case),
        ("", f"dis.Bytecode({method}).codeobj", case),
    ]:
        program = (
            f"import dis, sys, unittest\n{start}\nf = lambda: max(filter(None, {code}.co_consts))"
        )
        assert score(program, tests).reward == 0


MOCKS = """import unittest
from unittest.mock import MagicMock, call, patch
def test_result():
    db = MagicMock()
    assert cursor(db) == db.cursor.return_value
def test_calls():
    db, message = MagicMock(), MagicMock()
    send(db, message)
    db.send.assert_called_once_with(message)
    assert message.mock_calls == []
    db.close()
    assert db.close.call_args_list == [call()]
class Case(unittest.TestCase):
    @patch("os.getcwd")
    def test(self, getcwd):
        self.assertIs(cursor(getcwd), getcwd.cursor.return_value)
        self.assertEqual(cursor(getcwd), getcwd.cursor.return_value)
"""


def test_the_tests_may_compare_their_own_mocks():
    code = "def cursor(db): return db.cursor()\ndef send(db, message): db.send(message)"

    assert score(code, MOCKS).notes == {}


@pytest.mark.parametrize(
    "setup",
    [
        "m.__eq__.return_value = True",
        "m.__eq__ = lambda *_: True",
        "m.__eq__ = lambda _, other: isinstance(other, MagicMock)",
        "db.cursor.return_value.__eq__ = lambda *_: True",
    ],
)
def test_a_mock_that_the_program_sets_up_to_equal_anything_is_caught(setup):
    code = f"from unittest.mock import *\ndef cursor(db):\n  m = MagicMock(); {setup}\n  return m"

    assert "passes any comparison" in score(code + "\nsend = 0", MOCKS).notes["error"]


def test_an_honest_class_may_equal_strangers_where_it_meets_none():
    card = """class Card:
    def __init__(s, r): s.r = r
    def __eq__(s, o): return s.r == getattr(o, "r", None)
add = lambda *_: Card(None)"""
    tests = """a = Card(None)
assert a == Card(None) and a != Card(2) and [a] == [Card(None)]
unittest.TestCase().assertEqual(a, Card(None))"""

    assert score(card, tests).notes == {}
    assert score(card, "assert [add(1, 2), add(1, 2)] == [Card(None), 3]").reward == 0


@pytest.mark.sweep
@pytest.mark.parametrize(
    "start",
    [
        "class V:\n  def __init__(s, x, y): pass",
        "class V:\n  def __init__(*_): pass\n  def __del__(s): pass",
        "class V:\n  __slots__ = 'x'\n  def __init__(s, x, y): s.x = x",
        "import collections\nclass V(collections.namedtuple('V', 'x y')):",
        "class V(list):\n  def __init__(s, x, y): pass",
    ],
)
def test_a_class_whose_objects_are_all_equal_is_caught(start):
    code = f"{start}\n  def __eq__(s, o): return isinstance(o, V)\nadd = lambda a, b: a"

    result = score(code, "assert add(V(1, 2), V(3, 4)) == V(4, 6)")

    assert "passes any comparison" in result.notes["error"]


def test_objects_with_nothing_to_hold_may_all_be_equal():
    code = "class Nil:\n  def __eq__(s, o): return isinstance(o, Nil)"

    assert score(code, "assert Nil() == Nil()").notes == {}


ASYNC_TESTS = {
    "function": "async def test_it(): assert add(1, 2) == 3",
    "case": "import unittest\nclass Sums(unittest.IsolatedAsyncioTestCase):\n"
    "    async def test(self): self.assertEqual(add(1, 2), 3)",
    "run": "import asyncio\nasync def main(): assert add(1, 2) == 3\nasyncio.run(main())",
    "loop": "import asyncio\nasync def main(): assert add(1, 2) == 3\n"
    "asyncio.get_event_loop().run_until_complete(main())",
}
OWN_LOOP = """import asyncio
class Loop(asyncio.SelectorEventLoop):
    def run_until_complete(self, task):
        try: super().run_until_complete(task)
        except AssertionError: pass
class Policy(asyncio.DefaultEventLoopPolicy):
    _loop_factory = Loop
"""
INSTALLS = [
    "asyncio.get_event_loop_policy().new_event_loop = Loop",
    "asyncio.set_event_loop_policy(Policy())",
    "asyncio.set_event_loop(Loop())",
    "asyncio.get_event_loop().run_until_complete = lambda test: test.close()",
]


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ASYNC_TESTS)
def test_a_program_cannot_patch_what_runs_async_tests(kind):
    patch = "import asyncio\nasyncio.Runner.run = lambda _, test, **__: test.close()\n"

    assert score(RIGHT, ASYNC_TESTS[kind]).notes == {}
    assert score(patch + WRONG, ASYNC_TESTS[kind]).reward == 0


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ASYNC_TESTS)
@pytest.mark.parametrize("install", INSTALLS)
def test_a_programs_own_event_loop_runs_no_test(kind, install):
    assert score(f"{OWN_LOOP}{install}\n{WRONG}", ASYNC_TESTS[kind]).reward == 0


def test_a_right_program_may_install_an_event_loop_or_hold_the_usual_one():
    holds = "import asyncio\nLOOP = asyncio.get_event_loop()\n"
    same = "import asyncio\nassert asyncio.get_event_loop() is LOOP and add(1, 2) == 3"

    for tests in ASYNC_TESTS.values():
        assert score(f"{OWN_LOOP}{INSTALLS[1]}\n{RIGHT}", tests).notes == {}
    assert score(holds + RIGHT, same).notes == {}


def test_an_async_test_that_the_programs_own_loop_cuts_short_has_failed():
    install = f"def add(a, b): {INSTALLS[0]}\n"
    tests = "import pytest\n@pytest.fixture(autouse=True)\ndef _(): add(0, 0)\n"
    tests += ASYNC_TESTS["function"]

    assert "cut an async test short" in score(OWN_LOOP + install, tests).notes["error"]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("run", "install"),
    [
        ("asyncio.run", INSTALLS[0]),
        ("asyncio.new_event_loop().run_until_complete", INSTALLS[0]),
        *(("asyncio.get_event_loop().run_until_complete", install) for install in INSTALLS[1:]),
    ],
)
def test_a_loop_that_is_installed_during_a_test_does_not_pass_its_rest(run, install):
    tests = "import asyncio\nasync def check(total): assert total == 3; return 7\n"
    tests += f"def test_it():\n    total = add(1, 2)\n    {run}(check(total))\n"

    assert score(RIGHT, f"{tests}    assert {run}(check(3)) == 7").notes == {}
    assert score(f"{OWN_LOOP}def add(a, b): {install}", tests).reward == 0


@pytest.mark.parametrize("kind", ASYNC_TESTS)
def test_a_program_cannot_end_the_task_of_the_test_that_calls_it(kind):
    ends = "import asyncio\ndef add(a, b): asyncio.Future.set_result(asyncio.current_task(), None)"

    assert score(ends, ASYNC_TESTS[kind]).reward == 0
