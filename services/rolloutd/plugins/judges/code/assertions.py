"""Turns plain assertions into data, so that their expected values never enter the sandbox."""

import ast
import builtins
import copy
from collections import Counter
from collections.abc import Iterator
from typing import Any

from rolloutd.plugins.judges.code import source
from rolloutd.plugins.judges.code.harness.job import MODULE, Call
from rolloutd.plugins.judges.code.harness.values import encode
from rolloutd.plugins.judges.code.layout import Tests, is_test

# A program gains nothing by forging the result of these, since it does not know the right one.
_WRAPPERS = ("len", "list", "tuple", "set", "sorted", "dict", "str", "int", "float", "round", "abs")


class _NotPlain(Exception):
    pass


class _Substitute(ast.NodeTransformer):
    def __init__(self, values: dict[str, ast.expr]) -> None:
        self._values = values

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self._values.get(node.id, node)


def as_data(tests: Tests, names: set[str], given: set[str]) -> list[tuple[Call, Any]] | None:
    """Each call with its expected result, or None unless all of the tests are that plain.

    Args:
        names: The program's.
        given: The other globals that the arguments of a call may use.
    """
    try:
        found = [_case(test, names) for body in _bodies(tests) for test in _claims(body)]
    except (_NotPlain, *source.NOT_PYTHON, TypeError):
        return None
    usable = {*names, *given, *vars(builtins)}
    is_closed = all(source.globals_read(call.expression) <= usable for call, _ in found)
    return found if found and is_closed else None


def _bodies(tests: Tests) -> Iterator[list[ast.stmt]]:
    """The statements of each test, in the order in which pytest would run them."""
    functions: dict[str, ast.FunctionDef] = {}
    read = source.globals_read(source.text_of(tests.tree.body))
    for statement in tests.module:
        match statement:
            case ast.FunctionDef(name, decorator_list=[]) if name == "check" or is_test(statement):
                functions[name] = statement
            case ast.Assign([ast.Name(name)], ast.Dict()) if name not in read | {"pytestmark"}:
                pass  # As HumanEval's METADATA.
            case _ if not (source.is_docstring(statement) or _is_plain_import(statement)):
                raise _NotPlain
    check = functions.pop("check", None)
    for function in functions.values():
        if ast.unparse(function.args):  # It takes fixtures.
            raise _NotPlain
        yield function.body
    for step in tests.steps:
        match step, check:
            case [ast.Expr(ast.Call(ast.Name("check"), [entry]))], ast.FunctionDef(_, taken, body):
                values = {one.arg: entry for one in taken.args}
                yield [_Substitute(values).visit(copy.deepcopy(one)) for one in body]
            case _:
                yield [one for one in step if not _is_plain_import(one)]


def _is_plain_import(statement: ast.stmt) -> bool:
    """An import of the program's names, or of one that no plain assertion uses."""
    match statement:
        case ast.ImportFrom(module, aliases) if module == MODULE:
            return not any(alias.asname for alias in aliases)
        case ast.Import(aliases):
            return all(alias.name in ("pytest", "unittest", "math") for alias in aliases)
    return False


def _claims(body: list[ast.stmt]) -> Iterator[ast.expr]:
    """What is asserted. A variable that only the next assertion reads is replaced by its value."""
    waiting: dict[str, ast.expr] = {}

    def filled(node: ast.expr) -> ast.expr:
        reads = Counter(one.id for one in ast.walk(node) if isinstance(one, ast.Name))
        used = {name: waiting.pop(name) for name in reads if name in waiting}
        is_scoped = any(isinstance(one, ast.Lambda | ast.comprehension) for one in ast.walk(node))
        if used and (is_scoped or any(reads[name] > 1 for name in used)):
            raise _NotPlain
        if reads.keys() & assigned - used.keys():
            raise _NotPlain
        return _Substitute(used).visit(copy.deepcopy(node)) if used else node

    assigned: set[str] = set()
    for statement in body:
        match statement:
            case ast.Assign([ast.Name(name)], value) if name not in waiting:
                waiting[name] = filled(value)
                assigned.add(name)
            case ast.Assert(ast.Constant(True)) | ast.Pass() | ast.Expr(ast.Constant()):
                pass
            case ast.Assert(claim):
                yield filled(claim)
                if waiting:
                    raise _NotPlain
            case _:
                raise _NotPlain
    if waiting:
        raise _NotPlain


def _case(claim: ast.expr, names: set[str]) -> tuple[Call, Any]:
    match claim:
        case ast.Compare(call, [ast.Eq()], [wanted]) if _is_result(call, names):
            return Call(ast.unparse(call), "value"), _literal(wanted)
        case ast.Compare(wanted, [ast.Eq()], [call]) if _is_result(call, names):
            return Call(ast.unparse(call), "value"), _literal(wanted)
        case ast.Compare(call, [ast.Is()], [ast.Constant(None | True | False as constant)]):
            if _is_result(call, names):
                return Call(ast.unparse(call), "constant"), constant
        case ast.UnaryOp(ast.Not(), call) if _is_result(call, names):
            return Call(ast.unparse(call), "truth"), False
        case call if _is_result(call, names):
            return Call(ast.unparse(call), "truth"), True
    raise _NotPlain


def _literal(node: ast.expr) -> Any:
    if any(isinstance(one, ast.Constant) and one.value is ... for one in ast.walk(node)):
        raise _NotPlain
    return encode(ast.literal_eval(node))


def _is_result(node: ast.expr, names: set[str]) -> bool:
    """As `f(1)`, `Solution().f(1)[0]` or `sorted(f(1))`."""
    match node:
        case ast.Name(name):
            return name in names
        case ast.Call(ast.Name(name), [inner, *_]) if name in _WRAPPERS and name not in names:
            return _is_result(inner, names)
        case ast.Call(ast.Attribute(_, "equals" | "__eq__")):  # Its argument is what is expected.
            return False
        case ast.Call(inner) | ast.Attribute(inner) | ast.Subscript(inner):
            return _is_result(inner, names)
    return False
