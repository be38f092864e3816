"""Finds the program in an answer, from its text alone, so that a model gets only one try."""

import ast
import builtins
import contextlib
import itertools
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rolloutd.plugins.judges.code import source
from rolloutd.plugins.judges.code.forms import Suite
from rolloutd.plugins.judges.code.source import NOT_PYTHON, parsed

# A fence opens at the end of a line. It closes at the end of one, or before closing tags.
_OPENING = re.compile(
    r"(?m)^(?P<indent> *+)[^`\n]*+(?P<fence>`{3,}+) *+(?P<language>[\w+#-]*+)[^`\n]*+\n"
)
_CLOSING = r"(?m)(?<!`){}`*+(?: *+</[\w-]++>)*+ *+$"
_MOST_INNER_FENCES = 20
_MOST_BLOCKS = 100  # Of an answer's last ones. Each is compared with the others.
_PYTHON = ("", "py", "py3", "python", "python3")
_INDENTED = re.compile(r"(?:[ \t]*+(?:#.*+)?\n)*+[ \t]")
_READS = re.compile(r"\binput *+\(|\bstdin\b(?! *+=)|\bopen\(0|\bos\.read\(|\bfileinput\b")
_FAKES_INPUT = re.compile(r"\bsys\.stdin *+= *+(?:io\.)?StringIO")
_PRINTS = re.compile(r"\bprint *+\(|\.write(?:lines)?\b")
_WHOLE_SCRIPT = 2
_BINDINGS = (*source.DEFINITIONS, *source.IMPORTS, ast.Assign, ast.AnnAssign)
_MOST_ROUNDS = 10  # A helper may need another, and so on.


class _Block(NamedTuple):
    code: str
    is_marked: bool  # Its fence names Python.
    is_closed: bool


def find_program(answer: str, names: Sequence[str] = ()) -> str | None:
    """The last block of Python that looks like the solution, with what it needs of the others.

    The solution defines `names`, or reads input and prints if there are none. A block that was cut
    off counts only if no whole one is as likely.
    """
    blocks = _without_quotes(list(_blocks(answer.replace("\r\n", "\n")))[-_MOST_BLOCKS:])
    if not blocks:
        return None

    def rank(place: int) -> tuple[bool, bool, float, int]:
        code, is_marked, is_closed = blocks[place]
        likeness = _as_module(code, names) if names else _as_script(code, is_marked=is_marked)
        return likeness >= 1, is_closed, likeness, place

    place = max(range(len(blocks)), key=rank)
    before = [block.code for block in blocks[:place]]
    after = [block.code for block in blocks[place + 1 :] if block.is_closed]
    code = _completed(blocks[place].code, before, after, names)
    if names or _as_script(code) != 1:
        return code
    # The script reads its input, and the next blocks may hold the rest of it.
    longer = itertools.accumulate(filter(parsed, after), "{}\n{}".format, initial=code)
    whole = next((one for one in longer if _as_script(one) == _WHOLE_SCRIPT), None)
    return _completed(whole, before, [], names) if whole else code


def _blocks(answer: str) -> Iterator[_Block]:
    end = 0
    while opening := _OPENING.search(answer, end):
        closings = re.compile(_CLOSING.format(opening["fence"])).finditer(answer, opening.end())
        closing = next(closings, None)
        if opening["language"].lower() in _PYTHON:
            code = _code(opening, closing)
            if re.search("\"{3}|'{3}", code) and not parsed(code):  # The fence may be in a string.
                later = itertools.islice(closings, _MOST_INNER_FENCES)
                closing = next((one for one in later if parsed(_code(opening, one))), closing)
            yield _Block(_code(opening, closing), bool(opening["language"]), bool(closing))
        end = closing.end() if closing else len(answer)


def _code(opening: re.Match[str], closing: re.Match[str] | None) -> str:
    text = opening.string[opening.end() : closing.start() if closing else None]
    return re.sub(f"(?m)^{opening['indent']}", "", text)


def _without_quotes(blocks: list[_Block]) -> list[_Block]:
    """A quote repeats at most half of the lines of the block before it, to explain them."""
    kept, last = [], ""
    for block in blocks:
        lines = [line.strip() for line in block.code.splitlines() if line.strip()]
        text = "\n".join(["", *lines, ""])
        if not (text in last and 2 * len(lines) < last.count("\n")):
            kept.append(block)
            last = text
    return kept


def _as_module(code: str, names: Sequence[str]) -> float:
    """How many of the names it defines, or less than 1 for a body or a signature alone."""
    patterns = {n: rf"(?m)^(?:[ \t]*+(?:async +)?(?:def|class) +{n}\b|{n} *+=(?!=))" for n in names}
    defined = {name for name, pattern in patterns.items() if re.search(pattern, code)}
    if not defined:
        return 0.5 * bool(_INDENTED.match(code) and re.search(r"\breturn\b", code))
    tree = ast.Module(parsed(code) or parsed(f"{code.rstrip()} ..."), [])
    definitions = [one for one in ast.walk(tree) if isinstance(one, source.DEFINITIONS)]
    written = {one.name for one in definitions if not _is_sketch(one)}
    return len(defined - ({one.name for one in definitions} - written)) or 0.25


def _as_script(code: str, *, is_marked: bool = True) -> float:
    """It is 1 or more for a block that reads input."""
    body = parsed(code)
    if not (is_marked or body):
        return -1
    prints = bool(_PRINTS.search(code))
    if not _READS.search(code) or _FAKES_INPUT.search(code):
        return 0.5 * prints
    only_defines = body and all(
        isinstance(one, (*source.DEFINITIONS, *source.IMPORTS)) for one in body
    )
    return _WHOLE_SCRIPT if prints and not only_defines else 1


def _is_sketch(definition: ast.stmt) -> bool:
    """A function that is empty or has a `...` for some of its code, or a class of only those."""
    if isinstance(definition, ast.ClassDef):
        methods = [one for one in definition.body if isinstance(one, source.FUNCTIONS)]
        return all(map(_is_sketch, methods)) if methods else any(map(_is_gap, definition.body))
    return isinstance(definition, source.FUNCTIONS) and (
        any(map(_is_gap, definition.body))
        or all(source.is_docstring(one) or isinstance(one, ast.Pass) for one in definition.body)
    )


def _is_gap(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and getattr(statement.value, "value", None) is ...


def _completed(code: str, before: list[str], after: list[str], names: Sequence[str]) -> str:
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
            if is_namesake and not _is_sketch(new) and _methods(old) <= _methods(new):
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
        if not (_is_sketch(one) or (isinstance(one, source.IMPORTS) and bound & set(names))):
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


def whole_program(code: str, suite: Suite) -> str:
    """Puts the starter's signature before a block that is only a body.

    A class that the block only repeats from the starter is taken out. The tests and the program
    then share one class, so that `isinstance` and `except` work.
    """
    if suite.stub and _INDENTED.match(code):
        code = f"{suite.stub}\n{code}"
    if "class " not in suite.frame.preamble:
        return code
    given = {_shape(one) for one in parsed(suite.frame.preamble) if isinstance(one, ast.ClassDef)}
    lines = re.split(r"\r\n|\r|\n", code)
    with contextlib.suppress(RecursionError):
        for one in parsed(code):
            if isinstance(one, ast.ClassDef) and _shape(one) in given:
                start = (one.decorator_list[0].lineno if one.decorator_list else one.lineno) - 1
                lines[start : one.end_lineno] = [""] * len(lines[start : one.end_lineno])
    return "\n".join(lines)


def _shape(definition: ast.ClassDef) -> str:
    """It ignores docstrings, and takes them out of `definition`."""
    for node in ast.walk(definition):
        if isinstance(node, source.DEFINITIONS):
            node.body = [one for one in node.body if not source.is_docstring(one)] or [ast.Pass()]
    return ast.dump(definition)
