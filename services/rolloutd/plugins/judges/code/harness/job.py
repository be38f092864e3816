"""What the judge sends to the harness: a line of JSON with the Job, and then one for each case."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

MODULE = "solution"  # Tests may import the program by this name.
TESTS = "row_tests"
CALLED = "__called__"  # The empty program sets this global once the tests have called it.
FILE_BYTES = 16 << 20  # For each file that a program writes, and for what it prints.

Kind = Literal["inputs", "calls", "script"]  # A case is a text, a Call or the one Script.

Reply = Callable[..., None]
"""Sends its named arguments from the child to the supervisor, which starts the next clock."""


class Limits(NamedTuple):
    test_s: float
    total_s: float
    memory_mb: int
    processes: int | None  # None outside a sandbox, where the limit would count the user's own.
    report_bytes: int  # For all the outputs and results that go back to the judge.


class Frame(NamedTuple):
    """What the row puts around the program."""

    names: Sequence[str] = ()  # The program is to define these, and the tests take them from it.
    preamble: str = ""  # The row's own code, which the program and the tests each get.
    imports: str = ""  # What the tests use without importing it.
    needs: Sequence[
        str
    ] = ()  # Packages that the row's own code imports. An absent one is reported.


class Job(NamedTuple):
    kind: Kind
    code: str
    frame: Frame


class Call(NamedTuple):
    """`expression` may use `arguments`, which go as `values.encode` gives them."""

    expression: str
    reading: Literal["value", "json", "truth", "constant"]
    arguments: Any = None


class Script(NamedTuple):
    module: str  # pytest collects its tests.
    steps: list[str]  # Each is one more test, which runs in the module's globals.
    uses: list[str]  # The dotted names of the libraries' functions that the tests use.
    rebinds: list[str]  # The attributes that the tests themselves may replace, as with a mock.
    left_out: Sequence[str] = ()  # The tests that the row itself marks as skipped or as failing.


def brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {error!s:.200}".removesuffix(": ")
