"""Reads a row's tests. It refuses tests that any program would pass, and runs none of them."""

import ast
import builtins
import contextlib
import json
import symtable
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rolloutd.plugins.judges.code.harness.program import MODULE
from rolloutd.plugins.judges.labels import BadLabel

_COLUMNS = ("tests", "test", "test_list", "test_cases", "input_output")
_SETUP_COLUMNS = ("test_imports", "test_setup_code")  # MBPP's.
_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)
_NOT_PYTHON = (SyntaxError, ValueError, RecursionError, MemoryError)
_FORMS = "a list of assertions, a test program, or pairs of input and output"


class BadTests(BadLabel):
    def __init__(self, cause: str) -> None:
        ValueError.__init__(self, f"its tests {cause}")


@dataclass(frozen=True)
class Pairs:
    inputs: list[str]
    outputs: list[str]


@dataclass(frozen=True)
class Assertions:
    """`setup` runs first, and then each of `cases`, with the same globals."""

    cases: list[str]
    setup: str = ""
    stub: str = ""  # The prompt, if it is Python that ends in the definition to be completed.
    names: list[str] = field(default_factory=list)  # The program gives these.
    modules: list[str] = field(default_factory=list)  # The tests use these without an import.


def read_suite(
    label: Any, metadata: Mapping[str, Any], messages: Sequence[Mapping[str, Any]]
) -> Pairs | Assertions:
    """Raises BadTests."""
    tests = next((metadata[key] for key in _COLUMNS if metadata.get(key)), label)
    if isinstance(tests, str) and tests.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError):
            tests = json.loads(tests)
    if not tests:
        raise BadTests(f"are missing; give them as the label, or under {', '.join(_COLUMNS)}")
    if isinstance(tests, dict) and "test" in tests:  # The label holds HumanEval's columns.
        metadata, tests = {**metadata, **tests}, tests["test"]
    if not (isinstance(tests, str) or _are_texts(tests)):
        return _pairs(tests)
    prompts = metadata.get("prompt"), messages[-1].get("content") if messages else None
    with warnings.catch_warnings(action="ignore"):  # The compiler's, about the dataset's style.
        try:
            return _assertions(tests, metadata, next(filter(_is_stub, prompts), None) or "")
        except BadTests:
            raise
        except _NOT_PYTHON as error:
            raise BadTests(f"are not Python: {error}") from None


def _are_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _pairs(tests: Any) -> Pairs:
    match tests:
        case {"fn_name": str(name)} if name:
            raise BadTests(f"are arguments of {name}; write them as assertions")
        case {"inputs": [_, *_] as inputs, "outputs": [*outputs]} if len(inputs) == len(outputs):
            pairs = list(zip(inputs, outputs, strict=True))
        case [*items]:
            pairs = list(map(_pair, items))
        case _:
            raise BadTests(f"are not {_FORMS}: {tests!r:.100}")
    return Pairs([_text(given) for given, _ in pairs], [_text(wanted) for _, wanted in pairs])


def _pair(item: Any) -> tuple[Any, Any]:
    match item:
        case {"testtype": "functional"}:
            raise BadTests("are arguments of a function; write them as assertions")
        case {"input": given, "output": wanted} | [given, wanted]:
            return given, wanted
    raise BadTests(f"are not {_FORMS}: {item!r:.100}")


def _text(value: Any) -> str:
    if not (_are_texts(value) or isinstance(value, str | int | float)):
        raise BadTests(f"have an input or output that is not text: {value!r:.100}")
    return "\n".join(value) if isinstance(value, list) else str(value)


def _is_stub(prompt: Any) -> bool:
    with contextlib.suppress(*_NOT_PYTHON, TypeError, IndexError):
        return isinstance(ast.parse(prompt).body[-1], _DEFINITIONS)
    return False


def _assertions(tests: str | list[str], metadata: Mapping[str, Any], stub: str) -> Assertions:
    for text in [tests] if isinstance(tests, str) else tests:
        if "assert" not in text and "raise" not in text:
            raise BadTests(f"assert nothing: {text!r:.100}. They must be {_FORMS}")
    entry_point = str(metadata.get("entry_point") or "")
    own_setup, cases = _split(tests, entry_point) if isinstance(tests, str) else ("", tests)
    setup = "\n".join([*(_text(metadata.get(key) or "") for key in _SETUP_COLUMNS), own_setup])
    source = "\n".join([setup, *cases])
    nodes = list(ast.walk(ast.parse(source)))
    # The prompt's helpers are the tests' own, but its last definition is the program's to write.
    unfinished = {node.name for node in ast.parse(stub).body[-1:] if isinstance(node, _DEFINITIONS)}
    free = set(_globals_read(source)) - _bound(source) - (_bound(stub) - unfinished)
    dotted = {ast.unparse(node.value) for node in nodes if isinstance(node, ast.Attribute)}
    modules = free & dotted & sys.stdlib_module_names
    names = (free - modules - vars(builtins).keys()) | (free & {entry_point, *unfinished})
    if not names and MODULE not in _imports(nodes):
        names = free - modules  # The function to be written may have a built-in's name.
        if len(names) != 1:
            raise BadTests("do not show what the program must define; give an entry_point")
    return Assertions(cases, setup, stub, sorted(names), sorted(modules))


def _split(program: str, entry_point: str) -> tuple[str, list[str]]:
    """A test program's setup and cases."""
    body = ast.parse(program).body
    read = set(_globals_read(program))
    uncalled = [one for one in body if isinstance(one, ast.FunctionDef) and one.name not in read]
    cases = []
    for function in uncalled:
        if function.name == "check" and entry_point:
            cases.append(f"check({entry_point})")
        elif function.name == "check" or (function.name.startswith("test") and function.args.args):
            raise BadTests(f"have no argument for {function.name}; check needs an entry_point")
        elif function.name.startswith("test"):
            cases.append(f"{function.name}()")
    if cases:
        return program, cases
    if all(isinstance(one, (*_DEFINITIONS, ast.Import, ast.ImportFrom)) for one in body):
        raise BadTests("only define things, and call none of them")
    return "", [program]


def _globals_read(source: str) -> Iterator[str]:
    tables = [symtable.symtable(source, "tests", "exec")]
    for table in tables:
        tables += table.get_children()
        used = [symbol for symbol in table.get_symbols() if symbol.is_referenced()]
        yield from (symbol.get_name() for symbol in used if symbol.is_global())


def _bound(source: str) -> set[str]:
    symbols = symtable.symtable(source, "tests", "exec").get_symbols()
    return {one.get_name() for one in symbols if one.is_assigned() or one.is_imported()}


def _imports(nodes: list[ast.AST]) -> set[str | None]:
    whole = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    return {node.module for node in nodes if isinstance(node, ast.ImportFrom)} | whole
