"""The `code` judge on each way to write tests, and on rows laid out as the public datasets' are."""

import base64
import json
import pickle
import zlib

import pytest

from rolloutd.buffer.datasets.layout import read_row
from rolloutd.config.task import Dataset
from rolloutd.plugins.judges.code.compare import is_same_output
from rolloutd.plugins.judges.code.forms import BadTests
from rolloutd.plugins.judges.code.harness.values import decode, encode
from rolloutd.plugins.judges.code.suite import read_suite
from tests.plugins.code_rows import CASE, PRINTS_THE_SUM, RIGHT, WRONG, needs_bubblewrap, score

pytestmark = needs_bubblewrap

METHOD = "class Solution:\n    def add(self, a: int, b: Optional[int]) -> int:\n        "
CHECK = "def check(candidate):\n    assert candidate(a = 1, b = 2) == 3\n"
CLASS = "class Sum:\n    def of(self, a, b):\n        "


def packed(value):
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()


def functional(a, b):
    return json.dumps([{"input": f"{a}\n{b}", "output": str(a + b), "testtype": "functional"}])


# Each has the row, a right program, and what the prompt must show.
DATASETS = {
    "MBPP": (
        {"text": "Sum.", "task_id": 1, "code": RIGHT, "test_list": ["assert add(1, 2) == 3"]},
        RIGHT,
        "`add(1, 2)`",
    ),
    "APPS": (
        {
            "question": "Sum.",
            "starter_code": "\ndef add(a, b):\n\t",
            "input_output": '{"fn_name": "add", "inputs": [[1, 2]], "outputs": [[3]]}',
        },
        RIGHT,
        "def add(a, b):",
    ),
    "APPS with printed arguments": (
        {
            "description": "Sum.",
            "starter_code": "\ndef add(a, b):\n\t",
            "test_list": [{"input": "x\n1", "output": ["x1"]}, {"input": "1\n2", "output": ["12"]}],
        },
        RIGHT,
        "def add(a, b):",
    ),
    "TACO": (
        {
            "question": "Sum.",
            "starter_code": "",
            "input_output": '{"inputs": [["1 2"]], "outputs": [["3"]]}',
        },
        PRINTS_THE_SUM,
        "Sum.",
    ),
    "CodeContests": (
        {
            "description": "Sum.",
            "public_tests": {"input": ["3 4\n"], "output": ["7\n"]},
            "private_tests": {"input": [], "output": []},
            "generated_tests": {"input": ["1 2\n"], "output": ["3\n"]},
        },
        PRINTS_THE_SUM,
        "Sum.",
    ),
    "LiveCodeBench": (
        {
            "question_content": "Sum.",
            "starter_code": METHOD,
            "public_test_cases": functional(3, 4),
            "private_test_cases": packed(functional(1, 2)),
            "metadata": '{"func_name": "add"}',
        },
        METHOD + "return reduce(operator.add, [a, b])",
        "class Solution:",
    ),
    "KodCode": (
        {
            "question": "Sum.",
            "solution": RIGHT,
            "test": "from solution import add\ndef test_it():\n    assert add(1, 2) == 3",
            "test_info": [{"function_declaration": "def add(a, b):", "function_name": "add"}],
        },
        RIGHT,
        "def add(a, b):",
    ),
    "LeetCodeDataset": (
        {
            "prompt": "from typing import *\nfrom operator import *\ninf = float('inf')\n",
            "query": f"Sum.\n```python\n{METHOD}\n```",
            "entry_point": "Solution().add",
            "test": CHECK,
            "input_output": [{"input": "a = 3, b = 4", "output": "7"}],
        },
        METHOD + "return min(inf, add(a, b))",
        "Sum.",
    ),
    "ClassEval": (
        {
            "skeleton": f'import math\n{CLASS}"""Sum."""',
            "class_name": "Sum",
            "import_statement": ["import math"],
            "test": CASE.replace("add(", "Sum().of("),
        },
        CLASS + "return math.fsum([a, b])",
        "class Sum:",
    ),
    "BigCodeBench": (
        {
            "instruct_prompt": "Write add.",
            "code_prompt": "import math\ndef add(a, b):\n",
            "entry_point": "add",
            "test": CASE,
        },
        "def add(a, b): return math.fsum([a, b])",
        "Write add.",
    ),
}


def scored_row(code, columns, **settings):
    row = read_row(columns, Dataset(**settings))
    group = {"messages": row.messages, "metadata": row.metadata}
    return score(code, row.label, group=group), row.messages[-1]["content"]


@pytest.mark.sweep
@pytest.mark.parametrize("name", DATASETS)
def test_a_public_datasets_row_needs_no_settings(name):
    columns, right, shown = DATASETS[name]
    wrong = "print(7)" if right is PRINTS_THE_SUM else right.partition("return")[0] + "return 7"

    result, prompt = scored_row(right, columns)

    assert (result.notes, scored_row(wrong, columns)[0].reward) == ({}, 0)
    assert shown in prompt


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("CodeContests", "generated_tests"),
        ("LiveCodeBench", "private_test_cases"),
        ("LeetCodeDataset", "test"),
        ("APPS", "input_output"),
    ],
)
def test_tests_count_the_same_as_the_label(name, key):
    rows = [read_row(DATASETS[name][0], Dataset(label_key=one)) for one in (None, key)]

    without, labelled = (read_suite(row.label, row.metadata, row.messages) for row in rows)

    assert without == labelled


def test_a_packed_cell_is_never_unpickled(tmp_path):
    class Writes:
        def __reduce__(self):
            return open, (str(tmp_path / "written"), "w")

    with pytest.raises(BadTests, match="never loaded"):
        read_suite(None, {"private_test_cases": packed(Writes())}, [])

    assert not list(tmp_path.iterdir())


@pytest.mark.sweep
@pytest.mark.parametrize(
    "tests",
    [
        f'"""Sums."""\nLIMIT = 3\n{CASE}',
        f"{CASE}unittest.main(exit=False)",
        f"{CASE}def run(): return unittest.main(exit=False)\nran = run()\nassert ran.result",
        f"{CASE}if __name__ == '__main__':\n    import sys\n    sys.exit(unittest.main())",
        ["def test_it():\n    assert add(1, 2) + 0 == 3", "def test_it():\n    assert add(3, 4)"],
        "import pytest\ndef test_it():\n    assert 0 < add(1, 2) < 4\npytest.main([__file__])",
        "class TestIt:\n    def test(self): assert add(1, 2) == 3\ndef test(): assert add(3, 4)",
        "import pytest\n@pytest.mark.parametrize('a', [5, 1])\n"
        "def test_it(a, tmp_path): assert add(a, 2) == a + 2",
        f"{CASE.partition('    def')[0]}    def test(self):\n        for a in 5, 1:\n"
        "            with self.subTest(a): self.assertEqual(add(a, 2), a + 2)",
        "from __main__ import add\nassert add(1, 2) + 0 == 3",
        "async def test_it(): assert add(1, 2) == 3",
        "def test_with(f): assert f(1, 2) == 3\nif __name__ == '__main__': test_with(add)",
        "import sys\nif add(1, 2) != 3: raise ValueError\nsys.exit(0)",
        f"{CASE}    @unittest.skip('')\n    def test_later(self): self.fail()",
        {"inputs": [[1, 2]], "outputs": [3], "fn_name": "add"},
        [{"input": [[1], [2]], "output": [1, 2], "fn_name": "add"}],
        {"inputs": [['"a"', '"b"']], "outputs": ['"ab"'], "fn_name": "add"},
        {"inputs": [[0.1, 0.2]], "outputs": [0.3], "fn_name": "add"},
    ],
)
def test_each_layout_tells_right_from_wrong(tests):
    assert (score(RIGHT, tests).notes, score(WRONG, tests).reward) == ({}, 0)


def test_the_tests_see_the_programs_objects_as_python_does():
    code = """
import collections, dataclasses, enum, functools, logging, numpy, os, pickle, signal, traceback
from unittest import mock
class Empty(Exception): pass
@dataclasses.dataclass(order=True)
class Cart:
    items: list = dataclasses.field(default_factory=list)
    def __contains__(self, item): return item in self.items
    def __add__(self, other): return Cart(self.items + other.items)
    def take(self): raise Empty
@functools.total_ordering
class Size:
    def __init__(self, n): self.n = n
    def __eq__(self, other): return isinstance(other, Size) and self.n == other.n
    def __lt__(self, other): return isinstance(other, Size) and self.n < other.n
def arity(function): return function.__code__.co_argcount
def copied(value): return pickle.loads(pickle.dumps(value))
Point = collections.namedtuple("Point", "x y")
Color = enum.Enum("Color", "RED")
calls = 0
def grid(): return numpy.zeros((2, 3))
def push(head: Node) -> Node: return Node(0, head)
def folder(): return os.getcwd()
def test_parity(n): return n % 2
def greet():
    global calls
    calls += 1
    signal.signal(signal.SIGALRM, signal.signal(signal.SIGALRM, print))
    try: 1 / 0
    except ArithmeticError: logging.exception(traceback.format_exc())
    print("hi")
"""
    tests = """
import contextlib, io, pytest
from unittest.mock import ANY, patch
class Node:
    def __init__(self, value, next=None): self.value, self.next = value, next
class Own:
    def get(self): return 1
def test_more(): assert copied(Own()).get() == 1 and Size(1) < Size(2) >= Size(2) != Size(3)
def test_callback(): assert arity(lambda a, b: 0) == 2
def test_errors():
    with pytest.raises(Empty): Cart().take()
def test_objects():
    cart = Cart()
    cart.items.append(3)
    assert 3 in cart and 4 not in cart and cart + cart == Cart([3, 3]) > cart
    assert Point(1, 2).y == pytest.approx(2) and Point(1, 2) == (1, ANY) and Color.RED != 1
    assert grid().shape == (2, 3) and (grid() == 0).all() and test_parity(3) == 1
    assert isinstance(push(Node(1)), Node) and push(Node(1)).next.value == 1
def test_output():
    with contextlib.redirect_stdout(io.StringIO()) as printed: greet()
    assert (printed.getvalue(), calls) == ("hi\\n", 1)
@patch("builtins.print")
@patch(__name__ + ".os.getcwd", return_value="here")
def test_mocks(_, printed):
    greet()
    assert folder() == "here" and printed.called
"""

    assert score(code, tests).notes == {}


def test_a_class_that_the_program_repeats_from_the_prompt_is_the_tests_class():
    given = 'class Odd(Exception):\n    """It is odd."""\n'
    tests = "def test():\n    with pytest.raises(Odd): halve(3)"
    code = "class Odd(Exception): pass\ndef halve(n: List[int]): raise Odd"

    assert score(code, tests, prompt=f"{given}def halve(n: List[int]):\n    ...").notes == {}


def test_a_function_that_the_prelude_has_must_still_be_written():
    tests = {"inputs": [[4, 6]], "outputs": [2], "fn_name": "gcd"}

    assert [score(code, tests).reward for code in ("gcd = lambda a, b: b - a", "1")] == [1, 0]


@pytest.mark.parametrize(
    ("tests", "names"),
    [
        (["assert isclose(mean([1]), 1)", "assert np.all(Counter(mean([])))"], ["mean"]),
        (["assert isclose(sqrt(4), 2)"], ["sqrt"]),
        (["assert factorial(3) == 6", "assert is_prime(2)"], ["factorial", "is_prime"]),
        (["c = Counter(); c.up(); assert c.value"], ["Counter"]),
        (["assert solution(1) == 2"], ["solution"]),
        ("import solution\nassert solution.sqrt(4) == sqrt(4)", ["sqrt"]),
    ],
)
def test_a_librarys_name_is_the_programs_only_if_the_tests_are_about_it(tests, names):
    assert read_suite(tests, {}, []).frame.names == names


@pytest.mark.parametrize(
    ("tests", "form"),
    [
        ("assert f([1]) == 4711\nassert not f(2) \nassert sorted(f(3)) == [4711]", "calls"),
        ("def test():\n    xs = [1]\n    want = 4711\n    assert want == f(xs)", "calls"),
        ("def test():\n    xs = [1]\n    f(xs)\n    assert xs == [4711]", "script"),
        ("def test():\n    xs = [1]\n    assert f(xs) == 1\n    assert f(xs) == 4711", "script"),
        ("assert abs(f(1) - 4711) == 0", "script"),
    ],
)
def test_plain_assertions_become_calls_without_their_results(tests, form):
    suite = read_suite(tests, {}, [])

    assert suite.kind == form
    assert form == "script" or "4711" not in repr([suite.readings, suite.frame])


@pytest.mark.parametrize(
    ("one", "other"),
    [({1: 2, "a": 3}, {"a": 3, True: 2.0}), ({10.0, 9}, {9, 10}), ((1,), [1]), (b"a", "a")],
)
def test_values_are_equal_outside_the_sandbox_exactly_if_they_are_in_python(one, other):
    assert (encode(one) == encode(other)) is (one == other)
    assert decode(json.loads(json.dumps(encode([one, 7**9999])))) == [one, 7**9999]


@pytest.mark.parametrize(
    ("printed", "expected", "is_same"),
    [
        ("2.5", "2.500000", True),
        ("a 0.3333333333333333 \n\n", "a  0.333333333333", True),
        ("2", "2.0", True),
        ("2.0", "2", False),
        ("0.3334", "0.3333", False),
        ("1234567.88", "1234567.89", False),
        ("nan", "1.0", False),
        ("1000000", "1000000.500000", False),
        ("1000000.0", "1000000.500000", False),
        ("1000000.4999", "1000000.500000", True),
        ("1000000", "999999.999900", True),
        ("1.1", "1.10", False),
        ("1.100", "1.10", True),
        ("1\n2", "1 2", False),
    ],
)
def test_only_decimals_have_a_tolerance(printed, expected, is_same):
    assert is_same_output(printed, expected, 1e-6) is is_same


def test_a_rows_checker_accepts_any_right_output():
    checker = "def check(n, output, expected): return sum(map(int, output.split())) == int(n)"
    codes = "print(0, input())", "print(1, input())", "print('x')"

    assert [score(code, [["5", "2 3"]], checker=checker).reward for code in codes] == [1, 0, 0]
    with pytest.raises(BadTests, match="checker that fails their own outputs"):
        score(codes[0], [["5", "2 2"]], checker=checker)
    with pytest.raises(BadTests, match="pass an empty program"):
        score(codes[0], [["0", "0 0"]], checker=checker)


def test_a_checker_of_calls_gets_values():
    checker = "def check(arguments, result, expected): return sum(result) == arguments[0]"
    tests = {"inputs": [[5]], "outputs": [[2, 3]], "fn_name": "split"}
    codes = "split = lambda n: (0, n)", "split = lambda n: (1, n)"

    assert [score(code, tests, checker=checker).reward for code in codes] == [1, 0]


def test_the_tolerance_is_an_option():
    def reward(code, tests, tolerance):
        return score(code, tests, options={"tolerance": tolerance}).reward

    calls = {"inputs": [[0.1, 0.2]], "outputs": [0.3], "fn_name": "add"}

    assert [reward("print(2.5)", [["", "2.500"]], one) for one in (0, 0.01)] == [0, 1]
    assert [reward(RIGHT, calls, one) for one in (0, 0.01)] == [0, 1]
    assert reward("print(0.33)", [["", "0.3333"]], 0.01) == 1


@pytest.mark.parametrize(
    ("starter", "result"),
    [
        ("", [1]),
        ("def wrap(x):\n\t", 1),
        ("def wrap(x) -> List[int]:\n\t", [1]),
        ("class Solution:\n    def wrap(self, x):\n        ", [1]),
        ("class Solution:\n    def wrap(self, x) -> int:\n        ", 1),
    ],
)
def test_the_row_alone_decides_whether_its_results_are_wrapped(starter, result):
    tests = {"fn_name": "wrap", "inputs": [[1]], "outputs": [[1]]}

    assert read_suite(tests, {"starter_code": starter}, []).expected == [result]


@pytest.mark.parametrize(
    ("result", "reward"), [("2 * x", 1), ("[2 * x]", 1), ("[2] if x == 1 else 4", 0), ("x", 0)]
)
def test_a_row_with_no_signature_takes_its_results_wrapped_or_not(result, reward):
    tests = {"fn_name": "double", "inputs": [[1], [2]], "outputs": [[2], [4]]}

    assert score(f"def double(x): return {result}", tests).reward == reward


@pytest.mark.parametrize(
    "tests",
    [
        "def test():\n    try: save('a')\n    finally: os.remove('a')\n    assert save",
        "def test():\n    try: save('a')\n    except Exception: pass\n    assert open('a')",
        "def test_a(): assert save.__call__('a')\ndef test_b(): assert open('a')",
    ],
)
def test_a_file_that_the_program_is_to_write_is_not_missing(tests):
    assert score("def save(name): return open(name, 'w')", tests).notes == {}
