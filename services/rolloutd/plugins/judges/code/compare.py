"""Compares what a program gave with what is expected, outside the sandbox."""

import math
import re
import reprlib
from typing import Any

from rolloutd.plugins.judges.code.harness.job import Call

_DECIMAL = re.compile(r"[-+]?\d*+\.(\d++)(?:[eE][-+]?\d++)?", re.ASCII)
_NUMBER = re.compile(r"[-+]?(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?", re.ASCII)
_MOST_ROUNDED_OFF = 0.01


def difference(case: str | Call, given: Any, wanted: Any, tolerance: float) -> str:
    """In words, or an empty text if there is none."""
    if isinstance(case, str):
        is_same = is_same_output(printed := str(given), wanted, tolerance)
        return "" if is_same else f"printed {printed[:100]!r}, not {wanted[:100]!r}"
    is_same = _is_close(given, wanted, tolerance if case.reading == "json" else 0)
    return "" if is_same else f"gave {reprlib.repr(given)}, not {reprlib.repr(wanted)}"


def is_same_output(printed: str, expected: str, tolerance: float) -> bool:
    """Line by line and word by word. Only an expected word with a decimal point has a tolerance."""
    ours, theirs = (
        [line.split() for line in text.strip().splitlines()] for text in (printed, expected)
    )
    if ours == theirs or not tolerance or list(map(len, ours)) != list(map(len, theirs)):
        return ours == theirs
    words = zip(printed.split(), expected.split(), strict=True)
    return all(one == other or _is_same_number(one, other, tolerance) for one, other in words)


def _is_same_number(printed: str, expected: str, tolerance: float) -> bool:
    if not ((decimal := _DECIMAL.fullmatch(expected)) and _NUMBER.fullmatch(printed)):
        return False
    # A sum of money or a version, such as 1234567.89 or 1.10, is meant to the last digit.
    places = len(decimal[1])
    if places == 2 and len(printed.partition(".")[2]) < places:
        return False
    return _is_near(float(printed), float(expected), tolerance, is_relative=places >= 4)


def _is_near(result: float, expected: float, tolerance: float, *, is_relative: bool) -> bool:
    # A whole number in place of 1000000.5 comes from a wrong division, and not from rounding.
    is_cut = result.is_integer() and not expected.is_integer()
    if is_cut and abs(result - expected) > max(_MOST_ROUNDED_OFF, tolerance):
        return False
    return math.isclose(result, expected, rel_tol=tolerance * is_relative, abs_tol=tolerance)


def _is_close(result: Any, expected: Any, tolerance: float) -> bool:
    """For values in the form of JSON. Only an expected float has a tolerance."""
    if not tolerance:
        return bool(result == expected)
    if isinstance(expected, float) and isinstance(result, int | float):
        return result == expected or (
            abs(result) < 1e308
            and _is_near(float(result), expected, tolerance, is_relative=not expected.is_integer())
        )
    if isinstance(expected, list) and isinstance(result, list) and len(result) == len(expected):
        return all(_is_close(*pair, tolerance) for pair in zip(result, expected, strict=True))
    if isinstance(expected, dict) and isinstance(result, dict) and result.keys() == expected.keys():
        return all(_is_close(result[key], expected[key], tolerance) for key in expected)
    return bool(result == expected)
