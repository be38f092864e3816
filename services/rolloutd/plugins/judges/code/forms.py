"""A row's tests, once they are read."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rolloutd.plugins.judges.code.harness.job import Frame, Kind
from rolloutd.plugins.judges.labels import BadLabel

FORMS = "a list of assertions, a test program, or pairs of input and output"


class BadTests(BadLabel):
    def __init__(self, cause: str) -> None:
        ValueError.__init__(self, f"its tests {cause}")


class Suite(NamedTuple):
    """Only the frame and the cases enter the program's sandbox.

    Attributes:
        readings: Each is a list of all the cases. Some datasets have lost the types of their
            arguments. Then there are several ways to read them, and a program must pass under one.
        expected: For each case, the output, or the result as `values.encode` gives it.
        stub: Code that ends in a definition, of which the program may be only the body.
        may_be_wrapped: Each result is a list of one, and nothing tells whether the list is a part
            of the result.
    """

    kind: Kind
    readings: list[list[Any]]
    expected: Sequence[Any] = ()
    frame: Frame = Frame()
    stub: str = ""
    checker: str = ""
    may_be_wrapped: bool = False
