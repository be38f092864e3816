"""Which of an answer's code is the program."""

import pytest

from rolloutd.plugins.judges.code.blocks import find_program
from tests.plugins.code_rows import ASSERTIONS, RIGHT, WRONG, needs_bubblewrap, score

SCRIPT = "input()\na = list(map(int, input().split()))\nprint(sum(a))\n"
MAIN = "def main():\n    input()\n    print(sum(map(int, input().split())))\n"
BOX = "class Box:\n    def get(self): return 1\n"
HELPER = "def plus(a, b): return operator.add(a, b)\n"


def answer(*blocks):
    return "".join(f"Then:\n```python\n{block.strip()}\n```\n" for block in blocks)


@pytest.mark.parametrize(
    "blocks",
    [
        [SCRIPT, "a = list(map(int, input().split()))", "print(sum(a))"],
        [SCRIPT, "input = sys.stdin.readline"],
        [MAIN + "main()", "print(sum(map(int, input().split())))"],
        ["print(input())", SCRIPT, "def read(): print(input())"],
        ["def total(a): return sum(a)", SCRIPT.replace("sum", "total")],
        [MAIN, "main()"],
        ["input()\na = map(int, input().split())", "print(sum(a))"],
    ],
)
def test_a_script_is_found_among_its_pieces_and_explanations(blocks):
    lines, printed = ["1 2", "2"], []

    exec(find_program(answer(*blocks)), {"input": lines.pop, "print": printed.append})

    assert printed == [3]


@pytest.mark.parametrize(
    "blocks",
    [
        [BOX + RIGHT, "def add(a, b): ...", "class Box:\n    def get(self): ..."],
        [BOX, RIGHT, "def add(a, b):"],
        [BOX, RIGHT + "1", "from sums import add, Box\nassert 0"],
        [RIGHT, BOX],
        [BOX + WRONG, RIGHT],
        [BOX + RIGHT, "class Box:\n    def other(self): return 2"],
        [BOX + WRONG, "import operator\n" + HELPER + "add = 0", "def add(a, b): return plus(a, b)"],
        ["import operator", HELPER + "1 / 0", BOX + "def add(a, b): return plus(a, b)"],
        [f"from __future__ import annotations\n{BOX}add = plus", "import operator", HELPER][::-1],
        [BOX + RIGHT.replace("\n", '\n    """So:\n    ```python\n    1\n    ```\n    """\n', 1)],
    ],
)
def test_definitions_are_found_among_their_pieces_and_explanations(blocks):
    exec(find_program(answer(*blocks), ["Box", "add"]), found := {})

    assert (found["add"](1, 2), found["Box"]().get()) == (3, 1)


@pytest.mark.parametrize("blocks", [[RIGHT, WRONG], [BOX + RIGHT, WRONG]])
def test_a_right_draft_does_not_save_a_wrong_last_one(blocks):
    exec(find_program(answer(*blocks), ["Box", "add"]), found := {})

    assert found["add"](1, 2) == 7


@needs_bubblewrap
@pytest.mark.parametrize(
    ("end", "cause"),
    [
        ("import unittest\nunittest.main()", "exited while it was imported. Its top-level code"),
        ("input()", "read input while it was imported"),
        ("import os\nos.kill(os.getpid(), 11)", "by SIGSEGV, most likely because deep recursion"),
    ],
)
def test_the_error_says_how_top_level_code_ended_the_program(end, cause):
    assert cause in score(RIGHT + end, ASSERTIONS).notes["error"]


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        ("```python\na\n```\nor\n```\nb\n```", "b\n"),
        ("```Python\na\n```\nIt prints\n```text\n3\n```", "a\n"),
        ("Like so: ```py\r\na\r\n```", "a\n"),
        ("1. Step\n   ```python\n   if a:\n       b\n   ```", "if a:\n    b\n"),
        ("````python\ns = '''\n```\n'''\n````", "s = '''\n```\n'''\n"),
        ("```python\na```\n", "a"),
        ("```python\ncut off", "cut off"),
        ("```python\na\n```\nUse it so:\n```python\nprint(", "a\n"),
        ("<answer>```python\na\n```</answer>\nSo.", "a\n"),
        ("```python\ninput()\n```\nIt prints\n```\n3\n```", "input()\n"),
        ("```python\ninput()\n```\nRun\n```\necho 1 | python a.py < /dev/stdin\n```", "input()\n"),
        ("```python\ninput()\n```\n```python\nsys.stdin = io.StringIO('1')\n```", "input()\n"),
        ("Use ```a``` here.\nprint(1)", None),
    ],
)
def test_the_program_is_the_last_block_of_python(answer, code):
    assert find_program(answer) == code


@pytest.mark.parametrize(
    "after",
    ["print(add(1, 2))", "3", ">>> add(1, 2)\n3", "def test_it():\n    assert add(1, 1) == 2"],
)
def test_a_block_that_only_uses_the_solution_is_not_the_program(after):
    answer = f"```python\ndef add(): pass\n```\n```python\n{RIGHT}```\n```python\n{after}\n```"

    assert find_program(answer, ["add"]) == RIGHT
