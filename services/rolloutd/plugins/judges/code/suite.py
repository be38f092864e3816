"""Reads a row's tests, and runs none of them. It is quick enough for every row of a dataset."""

import ast
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rolloutd.plugins.judges.code import source
from rolloutd.plugins.judges.code.assertions import as_data
from rolloutd.plugins.judges.code.columns import find_solutions, find_tests, flattened
from rolloutd.plugins.judges.code.forms import BadTests, Suite
from rolloutd.plugins.judges.code.harness.job import MODULE, Script
from rolloutd.plugins.judges.code.layout import lay_out, take_plain_classes
from rolloutd.plugins.judges.code.names import divide_names
from rolloutd.plugins.judges.code.pairs import read_pairs
from rolloutd.plugins.judges.code.starter import Starter, read_starter

_SETUP_COLUMNS = ("test_imports", "test_setup_code")  # MBPP's.


def read_suite(
    label: Any, metadata: Mapping[str, Any], messages: Sequence[Mapping[str, Any]]
) -> Suite:
    """Raises BadTests."""
    prompt = messages[-1].get("content") if messages else None
    with warnings.catch_warnings(action="ignore"):  # The compiler's, about the dataset's style.
        columns = flattened(label, metadata)
        cells = find_tests(label, columns)
        try:
            starter = read_starter(columns, prompt if isinstance(prompt, str) else "")
            if texts := _texts(cells[0]):
                hints = "\n".join([starter.text, *find_solutions(label, columns)[:1]])
                return _read_code(texts, columns, starter, hints)
            return read_pairs(cells, columns, starter)
        except BadTests:
            raise
        except source.NOT_PYTHON as error:
            raise BadTests(f"are not Python: {error}") from None


def _texts(cell: Any) -> list[str]:
    texts = cell if isinstance(cell, list) else [cell]
    return texts if all(isinstance(text, str) for text in texts) else []


def _read_code(texts: list[str], columns: Mapping[str, Any], starter: Starter, hints: str) -> Suite:
    entry_point = str(columns.get("entry_point") or "")
    setup = "\n".join(line for key in _SETUP_COLUMNS for line in _texts(columns.get(key)))
    tests = lay_out(texts, setup, entry_point)
    named = entry_point or columns.get("class_name") or (starter.last.name if starter.last else "")
    targets = set(re.findall(r"^\w+", str(named)))
    preamble = starter.given(targets) + take_plain_classes(tests)
    names, imports = divide_names(tests.tree, preamble, targets | starter.unfinished, hints)
    if not names and not source.names_in(tests.tree):
        raise BadTests("use nothing of the program's, so they can judge nothing")
    if not names:
        raise BadTests("do not show what the program must define; give an entry_point")
    text = source.text_of(tests.tree.body)
    frame = starter.frame(names, preamble, imports, text)
    given = source.globals_bound(preamble + imports)
    if cases := as_data(tests, names, given):
        calls, results = map(list, zip(*cases, strict=True))
        return Suite("calls", [calls], results, frame, starter.stub)
    everything = ast.parse(preamble + imports + re.sub(r"(?m)^from __future__ .*", "", text))
    script = Script(
        module=source.text_of(tests.module),
        steps=[source.text_of(step) for step in tests.steps],
        uses=sorted(set(_library_names(everything))),
        rebinds=sorted(set(_rebinds(tests.tree))),
    )
    return Suite("script", [[script]], (), frame, starter.stub)


def _library_names(tree: ast.Module) -> Iterator[str]:
    homes = source.imported(tree)
    for name in map(source.dotted, ast.walk(tree)):
        first, dot, rest = name.partition(".")
        if first in homes and homes[first].partition(".")[0] not in (MODULE, "__main__"):
            yield homes[first] + dot + rest


def _rebinds(tree: ast.Module) -> Iterator[str]:
    """As by `sys.exit = …`, `patch("os.getcwd")` or `monkeypatch.setattr(os, "getcwd", …)`."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(_, name, ast.Store() | ast.Del()):
                yield name
            case ast.Call(function) if re.search("patch|setattr|delattr", source.dotted(function)):
                texts = [one.value for one in ast.walk(node) if isinstance(one, ast.Constant)]
                yield from (text.rpartition(".")[2] for text in texts if isinstance(text, str))
                yield from filter(None, (keyword.arg for keyword in node.keywords))
