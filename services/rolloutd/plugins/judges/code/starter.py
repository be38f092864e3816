"""Reads the code that a row gives the model to start from."""

import ast
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rolloutd.plugins.judges.code import source
from rolloutd.plugins.judges.code.harness.job import MODULE, Frame

_COLUMNS = ("import_statement", "prompt", "code_prompt", "starter_code", "skeleton")
_GENERIC = re.compile(r"\b(List|Dict|Set|Tuple|Optional|Union|Callable|Iterable|Sequence|Deque)\[")


@dataclass(frozen=True)
class Starter:
    body: list[ast.stmt]  # Its imports, definitions and constants.
    stub: str
    last: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | None  # The stub ends in it.
    text: str  # The prompt and the starter code, as they are.

    @property
    def unfinished(self) -> set[str]:
        definitions = [one for one in self.body if isinstance(one, source.DEFINITIONS)]
        return {one.name for one in definitions if _is_unfinished(one)}

    def given(self, targets: set[str]) -> str:
        """Its code without the definitions that the program is to write."""
        kept = [one for one in self.body if not _involves(one, targets)]
        return "from typing import *\n" * bool(_GENERIC.search(self.text)) + source.text_of(kept)

    def frame(self, names: set[str], preamble: str, imports: str = "", tests: str = "") -> Frame:
        # What `from math import *` brings must not pass for the program's own `gcd`.
        absent = sorted(names - source.globals_bound(preamble))
        preamble += "".join(f"globals().pop({name!r}, None)\n" for name in absent)
        needs = set(source.packages_in(preamble + imports + tests))
        return Frame(sorted(names), preamble, imports, sorted(needs - {MODULE, "__main__"}))


def read_starter(columns: Mapping[str, Any], prompt: str) -> Starter:
    cells = [_joined(columns.get(key)) for key in _COLUMNS]
    texts = [text for text in dict.fromkeys([*cells, prompt]) if text.strip()]
    body: list[ast.stmt] = []
    stub, last = "", None
    for text in texts:
        statements = _parsed(text)
        if any(isinstance(one, (*source.DEFINITIONS, *source.IMPORTS)) for one in statements):
            body += filter(_is_kept, statements)
        if statements and isinstance(statements[-1], source.DEFINITIONS):
            stub, last = text.rstrip(), statements[-1]
    return Starter(body, stub, last, "\n".join(texts))


def _joined(cell: Any) -> str:
    lines = cell if isinstance(cell, list) else [cell]
    return "\n".join(line for line in lines if isinstance(line, str))


def _parsed(text: str) -> list[ast.stmt]:
    """Empty if it is not Python. It may stop after a line that opens a definition."""
    indent = re.findall(r"(?m)^([ \t]*)\S", text)[-1:] or [""]
    return source.parsed(text) or source.parsed(f"{text}\n{indent[0]} pass")


def _is_kept(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.ImportFrom):
        return statement.module != "__future__"  # That could only stand at the very top.
    return isinstance(statement, (*source.DEFINITIONS, ast.Import, ast.Assign, ast.AnnAssign))


def _involves(statement: ast.stmt, targets: set[str]) -> bool:
    if isinstance(statement, source.DEFINITIONS):
        bases = statement.bases if isinstance(statement, ast.ClassDef) else []
        used = [source.names_in(one) for one in (*bases, *statement.decorator_list)]
        return bool(targets & {statement.name}.union(*used))
    return bool(targets & source.names_in(statement))


def _is_unfinished(definition: ast.stmt) -> bool:
    if isinstance(definition, ast.ClassDef):
        return any(map(_is_unfinished, definition.body))
    return isinstance(definition, source.FUNCTIONS) and all(
        source.is_docstring(one)
        or isinstance(one, ast.Pass)
        or (isinstance(one, ast.Raise) and "NotImplementedError" in source.names_in(one))
        for one in definition.body
    )
