"""Finds a row's tests and reference solution, wherever the public datasets keep them."""

import ast
import base64
import binascii
import contextlib
import json
import pickletools
import re
import zlib
from collections.abc import Mapping
from typing import Any

from rolloutd.plugins.judges.code.forms import BadTests
from rolloutd.plugins.judges.code.source import NOT_PYTHON

_TESTS = ("tests", "test", "test_code", "test_list", "test_cases", "unit_tests", "input_output")
_PARTS = (  # CodeContests' and LiveCodeBench's. All of them count.
    *("public_tests", "private_tests", "generated_tests"),
    *("public_test_cases", "private_test_cases"),
)
_SOLUTIONS = ("canonical_solution", "solution_code", "completion", "code", "solution", "response")
_PYTHON_3 = (3, "PYTHON3")  # Among CodeContests' languages.
_PACKED = re.compile(r"e[AFJN][A-Za-z0-9+/]{10,}={0,2}")  # The base64 of zlib's header starts so.
_MOST_UNPACKED_BYTES = 1 << 30


def flattened(label: Any, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The row's columns, with those that lie inside the label or in a column of columns."""
    columns: dict[str, Any] = {}
    for inner in metadata.get("metadata"), metadata.get("verifier_metadata"), metadata, label:
        if isinstance(inner := _from_text(inner), Mapping):
            columns |= {key: value for key, value in inner.items() if value is not None}
    return columns


def find_tests(label: Any, columns: Mapping[str, Any]) -> list[Any]:
    """The cells that hold tests. There are several only if all are pairs. Raises BadTests."""
    # `label_key: test` takes LeetCodeDataset's tests out of the columns, and leaves its examples.
    if isinstance(label, str) and "def check(" in label and "assert" in label:
        return [label]
    for key in _TESTS:
        if tests := _unpacked(columns.get(key)):
            return [tests]
    parts = [_unpacked(columns.get(key)) for key in _PARTS]
    label = _unpacked(label)
    if not any(parts) or _has_inputs(label):
        parts.append(label)
    if not (cells := [part for part in parts if part]):
        raise BadTests(f"are missing; give them as the label, or under {', '.join(_TESTS)}")
    return cells


def find_solutions(label: Any, columns: Mapping[str, Any]) -> list[str]:
    """The row's reference solutions that are Python, if it has any."""
    match _from_text(columns.get("solutions")):
        case {"language": [*languages], "solution": [*texts]}:
            found = [text for one, text in zip(languages, texts, strict=False) if one in _PYTHON_3]
        case [*texts]:
            found = texts
        case _:
            found = [*map(columns.get, _SOLUTIONS), label if _defines_no_tests(label) else None]
    return [text for text in found if isinstance(text, str) and text.strip()]


def _defines_no_tests(label: Any) -> bool:
    is_code = isinstance(label, str) and re.search(r"(?m)^(def|class) |print\(", label)
    return bool(is_code) and "assert" not in label


def _has_inputs(cell: Any) -> bool:
    first = cell[0] if isinstance(cell, list) and cell else cell
    return isinstance(first, dict) and "input" in first


def _from_text(cell: Any) -> Any:
    """A list or a mapping may be given as JSON, or as Python prints it."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        return value_in(cell, otherwise=cell)
    return cell


def value_in(text: str, *, otherwise: Any) -> Any:
    """What a text holds, as JSON or as Python prints it."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text, parse_int=whole_number)
    with contextlib.suppress(*NOT_PYTHON, TypeError):
        return ast.literal_eval(text)
    return otherwise


def whole_number(digits: str) -> int:
    """As `int`, but also for the thousands of digits that some of APPS's results have."""
    if len(digits) <= 4000:
        return int(digits)
    if digits.startswith("-"):
        return -whole_number(digits[1:])
    half = len(digits) // 2
    return whole_number(digits[:-half]) * int(10**half) + whole_number(digits[-half:])


def _unpacked(cell: Any) -> Any:
    """LiveCodeBench packs JSON text with pickle, zlib and base64.

    Unpickling can run any code. So this only lists the pickle's instructions, and takes its text.
    """
    if not (isinstance(cell, str) and _PACKED.fullmatch(cell)):
        return _from_text(cell)
    try:
        pickled = zlib.decompressobj().decompress(base64.b64decode(cell), _MOST_UNPACKED_BYTES)
        steps = [(step.name, value) for step, value, _ in pickletools.genops(pickled)]
    except (binascii.Error, zlib.error, ValueError) as error:
        raise BadTests(f"are packed, but cannot be unpacked: {error}") from None
    framing = ("PROTO", "FRAME", "MEMOIZE", "PUT", "BINPUT", "STOP")
    match [step for step in steps if step[0] not in framing]:
        case [(name, str(text))] if "UNICODE" in name:
            return _from_text(text)
    raise BadTests("are a pickle of something other than text, which is never loaded")
