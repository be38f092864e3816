"""Puts together a program that an answer has spread over several blocks."""

import ast
import builtins
import contextlib
import warnings
from collections.abc import Sequence

from rolloutd.plugins.judges.code import source
from rolloutd.plugins.judges.code.source import NOT_PYTHON, parsed

_BINDINGS = (*source.DEFINITIONS, *source.IMPORTS, ast.Assign, ast.AnnAssign)
_MOST_ROUNDS = 10  # A helper may need another, and so on.


def is_sketch(definition: ast.stmt) -> bool:
    """A function that is empty or has a `...` for some of its code, or a class of only those."""
    if isinstance(definition, ast.ClassDef):
        methods = [one for one in definition.body if isinstance(one, source.FUNCTIONS)]
        return all(map(is_sketch, methods)) if methods else any(map(_is_gap, definition.body))
    return isinstance(definition, source.FUNCTIONS) and (
        any(map(_is_gap, definition.body))
        or all(source.is_docstring(one) or isinstance(one, ast.Pass) for one in definition.body)
    )


def _is_gap(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and getattr(statement.value, "value", None) is ...


def completed(code: str, before: list[str], after: list[str], names: Sequence[str]) -> str:
    """`code` with later corrections of `names`, and with what it uses and other blocks define."""
    if (before or after) and (body := parsed(code)):
        with contextlib.suppress(*NOT_PYTHON), warnings.catch_warnings(action="ignore"):
            earlier, later = _bindings(before), _bindings(after)
            whole = _supplied(
                [_corrected(one, later, names) for one in body], earlier, later, names
            )
            return code if whole == body else source.text_of(whole)
    return code


def _bindings(blocks: list[str]) -> list[ast.stmt]:
    return [one for block in blocks for one in parsed(block) if isinstance(one, _BINDINGS)]


def _corrected(old: ast.stmt, later: list[ast.stmt], names: Sequence[str]) -> ast.stmt:
    if isinstance(old, source.DEFINITIONS) and old.name in names:
        for new in reversed(later):
            is_namesake = isinstance(new, source.DEFINITIONS) and new.name == old.name
            if is_namesake and not is_sketch(new) and _methods(old) <= _methods(new):
                return new
    return old


def _methods(definition: ast.stmt) -> set[str]:
    body = definition.body if isinstance(definition, ast.ClassDef) else []
    return {one.name for one in body if isinstance(one, source.FUNCTIONS)}


def _supplied(
    body: list[ast.stmt], earlier: list[ast.stmt], later: list[ast.stmt], names: Sequence[str]
) -> list[ast.stmt]:
    homes: dict[str, ast.stmt] = {}
    for one in *reversed(later), *earlier:  # The nearest one wins, and rather one that is earlier.
        bound = source.globals_bound(source.text_of([one]))
        if not (is_sketch(one) or (isinstance(one, source.IMPORTS) and bound & set(names))):
            homes |= dict.fromkeys(bound, one)
    # A script runs at once, and so needs all of them first. In a module, they may build on it.
    last = {one for one in later if names and not isinstance(one, source.IMPORTS)}
    whole, taken = body, set[ast.stmt]()
    for _ in range(_MOST_ROUNDS):
        text = source.text_of(whole)
        used = source.globals_read(text) - vars(builtins).keys() | set(names)
        if not (needed := homes.keys() & used - source.globals_bound(text)):
            break
        taken |= {homes[name] for name in needed}
        others = [one for one in (*earlier, *later) if one in taken]
        first = [one for one in others if one not in last]
        whole = [*first, *body, *(one for one in others if one in last)]
        whole.sort(key=lambda one: getattr(one, "module", "") != "__future__")
    return whole
