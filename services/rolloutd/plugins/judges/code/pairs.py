"""Reads tests that are data: inputs and outputs, or a function's arguments and results.

Results that all stand in lists of one are unwrapped, unless a return annotation fits only the other
reading. If the row shows no signature, a program may give them in either form.
"""

import ast
import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from rolloutd.plugins.judges.code import source
from rolloutd.plugins.judges.code.columns import value_in
from rolloutd.plugins.judges.code.forms import FORMS, BadTests, Suite
from rolloutd.plugins.judges.code.harness.job import Call
from rolloutd.plugins.judges.code.harness.values import encode
from rolloutd.plugins.judges.code.starter import Starter

# The sites that these problems come from import this much, and their solutions rely on it.
_PRELUDE = """\
from typing import *
from collections import *
from itertools import *
from functools import *
from heapq import *
from bisect import *
from math import *
from builtins import pow
import bisect, collections, functools, heapq, itertools, math, operator, random, re, string, sys
sys.setrecursionlimit(50_000)
"""
_MOST_READINGS = 4
_NO_VALUE = object()

Pair = dict[str, Any]  # It has `input` and `output`, and may have `fn_name` and `testtype`.


def read_pairs(cells: list[Any], columns: Mapping[str, Any], starter: Starter) -> Suite:
    """Raises BadTests."""
    if not (pairs := [pair for cell in cells for pair in _pairs(cell)]):
        raise BadTests("are missing: their lists are empty")
    checker = _checker(columns)
    kind, function = pairs[0].get("testtype") or pairs[0].get("type"), _function(starter)
    given = [pairs[0].get("fn_name"), *map(columns.get, ("fn_name", "func_name", "entry_point"))]
    name = next(filter(None, given), function.name if function else "")
    if name and kind not in ("stdin", "stdin_stdout"):
        return _calls(pairs, str(name).rpartition(".")[2], starter, checker)
    if kind == "functional":
        raise BadTests("are arguments of a function that the row does not name; give a fn_name")
    inputs, outputs = ([_text(pair[key]) for pair in pairs] for key in ("input", "output"))
    if not (checker or any(map(str.strip, outputs))):
        raise BadTests("pass an empty program, since no output holds anything")
    return Suite("inputs", [inputs], outputs, checker=checker)


def _pairs(cell: Any) -> Iterator[Pair]:
    if isinstance(cell, dict):
        for keys in ("inputs", "outputs"), ("input", "output"), ("stdin", "stdout"):
            inputs, outputs = map(cell.get, keys)
            if isinstance(inputs, list) and isinstance(outputs, list):
                if len(inputs) != len(outputs):
                    raise BadTests(f"have {len(inputs)} inputs, but {len(outputs)} outputs")
                for given, wanted in zip(inputs, outputs, strict=True):
                    yield {"input": given, "output": wanted, "fn_name": cell.get("fn_name")}
                return
    for item in cell if isinstance(cell, list) else [cell]:
        match item:
            case {"input": _, "output": _}:
                yield item
            case [given, wanted]:
                yield {"input": given, "output": wanted}
            case _:
                raise BadTests(f"are not {FORMS}: {item!r:.100}")


def _text(value: Any) -> str:
    lines = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str | int | float) for line in lines):
        raise BadTests(f"have an input or output that is not text: {value!r:.100}")
    return "\n".join(map(str, lines))


def _checker(columns: Mapping[str, Any]) -> str:
    checker = columns.get("checker") or ""
    with contextlib.suppress(*source.NOT_PYTHON, TypeError):
        if not checker or "check" in source.globals_bound(checker):
            return checker
    raise BadTests("have a checker that is not Python with a check(input, output, expected)")


def _function(starter: Starter) -> ast.FunctionDef | ast.AsyncFunctionDef | None:
    """The function that the starter leaves to be written, unless it belongs to a script."""
    last = starter.last
    if isinstance(last, ast.ClassDef) and last.name == "Solution":
        methods = [one for one in last.body if isinstance(one, source.FUNCTIONS)]
        last = next((one for one in methods if not one.name.startswith("_")), None)
    is_script = any("input" in source.names_in(one) and one is not last for one in starter.body)
    if isinstance(last, source.FUNCTIONS) and _parameters(last) and not is_script:
        return last
    return None


def _parameters(function: ast.FunctionDef | ast.AsyncFunctionDef) -> list[ast.arg]:
    return [one for one in (*function.args.posonlyargs, *function.args.args) if one.arg != "self"]


def _calls(pairs: list[Pair], name: str, starter: Starter, checker: str) -> Suite:
    inputs, outputs = ([pair[key] for pair in pairs] for key in ("input", "output"))
    method = f"__method__({name!r})"
    are_texts = all(isinstance(given, str) for given in inputs)
    wrapped: bool | None = False
    if are_texts and all(isinstance(wanted, str) for wanted in outputs):  # As in LiveCodeBench.
        outputs = [_value_or_text(wanted) for wanted in outputs]
        lines = [[_value_or_text(line) for line in given.strip().split("\n")] for given in inputs]
        readings = [lines]
    else:
        function = _function(starter)
        readings = _from_lines(inputs, function) if are_texts else _from_lists(inputs)
        if wrapped := _are_wrapped(outputs, name, starter, are_texts=are_texts):
            outputs = [wanted[0] for wanted in outputs]
        if not are_texts and _are_quoted([inputs, outputs]):
            readings, outputs = _unquoted(readings), _unquoted(outputs)
    if are_texts and all(map(_are_keywords, inputs)):
        calls = [[Call(f"{method}({given}\n)", "json") for given in inputs]]
    else:
        calls = [[Call(f"{method}(*arguments)", "json", encode(a)) for a in r] for r in readings]
    targets = {name, "Solution"}
    results = [encode(wanted, as_json=True) for wanted in outputs]
    frame = starter.frame(targets, _PRELUDE + starter.given(targets))
    return Suite("calls", calls, results, frame, starter.stub, checker, wrapped is None)


def _are_wrapped(
    outputs: list[Any], name: str, starter: Starter, *, are_texts: bool
) -> bool | None:
    """Whether each result stands in a list of one, as in APPS's and TACO's rows from Codewars.

    Those rows show the signature of a plain function, or give its arguments as printed text. None
    is for a row with no signature, which may be one of them without its starter code.
    """
    if not all(isinstance(wanted, list) and len(wanted) == 1 for wanted in outputs):
        return False
    signature = re.search(rf"\bdef {re.escape(name)}\((self\b)?(?:.*-> *(.+):)?", starter.text)
    is_method, returned = signature.groups() if signature else (None, None)
    if returned and not re.search(r"(?i)list|tuple|sequence|iter|any", returned):
        return True
    if returned and not any(isinstance(wanted[0], list) for wanted in outputs):
        return False
    return are_texts or (not is_method if signature else None)


def _value_or_text(text: str) -> Any:
    return value_in(text, otherwise=text)


def _are_keywords(text: str) -> bool:
    """As LeetCode's `nums = [2, 7], target = 9`."""
    if re.match(r"\s*[A-Za-z_]\w* = ", text):
        with contextlib.suppress(*source.NOT_PYTHON, TypeError):
            call = ast.parse(f"f({text}\n)", mode="eval").body
            return isinstance(call, ast.Call) and bool(
                [ast.literal_eval(keyword.value) for keyword in call.keywords]
            )
    return False


def _from_lists(inputs: list[Any]) -> list[list[list[Any]]]:
    """JSON has turned the numbers that were a mapping's keys into text."""
    rows = [given if isinstance(given, list) else [given] for given in inputs]
    numbered = [list(map(_with_number_keys, row)) for row in rows]
    return [rows] if numbered == rows else [numbered, rows]


def _with_number_keys(value: Any) -> Any:
    if isinstance(value, dict) and all(re.fullmatch(r"-?\d{1,20}", str(key)) for key in value):
        return {int(key): item for key, item in value.items()}
    return value


def _from_lines(
    inputs: list[str], function: ast.FunctionDef | ast.AsyncFunctionDef | None
) -> list[list[list[Any]]]:
    """Each line is an argument as `print` shows it, so that `1` may be a number or a text."""
    most = len(_parameters(function)) if function and not function.args.vararg else None
    rows = [given.split("\n") for given in inputs]
    for row in rows:
        if most and (extra := len(row) - most) > 0:  # A text of several lines.
            row[: extra + 1] = ["\n".join(row[: extra + 1])]
    choices = []  # For each argument: whether to read it as text, the likelier way first.
    for column in itertools.zip_longest(*rows):
        values = [_printed(cell) for cell in column if cell is not None]
        texts = sum(isinstance(value, str) for value in values)
        is_sure = texts == len(values) or not (texts or int in map(type, values))
        choices.append([False] if is_sure else [texts > 0, texts == 0])
    return [
        [[cell if is_text else _printed(cell) for cell, is_text in zip(row, way)] for row in rows]  # noqa: B905
        for way in itertools.islice(itertools.product(*choices), _MOST_READINGS)
    ]


def _printed(text: str) -> Any:
    """The value that is printed as `text`, or that it is the JSON of."""
    value = value_in(text, otherwise=_NO_VALUE)
    is_plain = re.fullmatch(r'(?s)[\[{("].*|true|false|null|0|-?[1-9]\d*', text)
    return value if value is not _NO_VALUE and (is_plain or str(value) == text) else text


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item)


def _are_quoted(value: Any) -> bool:
    """APPS's rows from LeetCode keep the quotes of each text inside that text."""
    texts = list(_texts_in(value))
    return bool(texts) and all(len(text) > 1 and text[0] == text[-1] == '"' for text in texts)


def _unquoted(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_unquoted, value))
    return value[1:-1] if isinstance(value, str) else value
