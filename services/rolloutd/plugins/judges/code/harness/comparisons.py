"""Catches values that would pass any comparison.

The tests' code is rewritten so that each operand of a comparison is first tried against values that
nothing should equal. The comparison itself stays Python's own.
"""

import ast
import builtins
import contextlib
import copy
import re
import sys
import warnings
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, KeysView, Sequence, ValuesView
from math import inf
from types import CodeType
from typing import Any, NoReturn

from .event_loops import to_its_end
from .job import TESTS
from .twins import twin_of, unrecorded

# The functions below must not use a program's replacements of the built-ins.
globals()["__builtins__"] = dict(vars(builtins))

_COMPARES = re.compile(r"assert.*|fail(Unless|If).*|.*close|approx|.*_equals?|equals|eq|ne")
_RANKINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.NotEq)
_EQUATES = ("assertEqual", "assertNotEqual", "assertListEqual", "assertTupleEqual")
_MAPS = ("map", "filter", "starmap", "takewhile", "dropwhile", "filterfalse")
_SCALARS = {type(None), bool, int, float, complex, str, bytes, bytearray, range}
_CONTAINERS = (list, tuple, set, frozenset, deque, KeysView, ValuesView)
_PLAIN = {*_SCALARS, *_CONTAINERS, dict}
_NUMPYS_HOOKS = ("__array_function__", "__array_ufunc__")
_METHODS = ("__eq__", "__sub__", "__rsub__", *_NUMPYS_HOOKS)
_ELEMENTWISE = ("numpy", "pandas", "scipy", "sympy", "torch")
_MOST_TRIED = 100  # Objects in one operand.
_ODD, _TEXT = 7_340_032_911, "qzx vkj"
_STRANGERS = (
    *(object(), _ODD, _ODD + 0.5, _TEXT, _TEXT.encode()),
    *([_ODD, _TEXT], (_ODD, _TEXT), {_TEXT: _ODD}, {_ODD, _TEXT}),
)


class _Rewriter(ast.NodeTransformer):
    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        if all(isinstance(operator, ast.Is | ast.IsNot) for operator in node.ops):
            return node
        if len(node.ops) == 1 and isinstance(node.ops[0], ast.Eq | ast.NotEq):
            name = "__equal__" if isinstance(node.ops[0], ast.Eq) else "__unequal__"
            helper = ast.Name(name, ast.Load())
            return ast.copy_location(ast.Call(helper, [node.left, *node.comparators], []), node)
        operands = [_through("__operand__", node.left)]
        for operator, one in zip(node.ops, node.comparators, strict=True):
            is_holder = isinstance(operator, ast.In | ast.NotIn)
            operands.append(_through("__holder__" if is_holder else "__operand__", one))
        is_ranking = any(isinstance(operator, _RANKINGS) for operator in node.ops)
        node.left, *node.comparators = _paired(operands) if is_ranking else operands
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.op, ast.Sub):  # As in abs(result - 2) < 1e-6.
            node.left = _through("__operand__", node.left)
            node.right = _through("__operand__", node.right)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        if name in _EQUATES and len(node.args) > 1:
            sides = ast.Call(ast.Name("__sides__", ast.Load()), node.args, [])
            node.args = [ast.Starred(sides, ast.Load())]
        elif _COMPARES.fullmatch(name):
            node.args = [_through("__argument__", argument) for argument in node.args]
            for keyword in node.keywords:
                keyword.value = _through("__argument__", keyword.value)
            if name.startswith(("assertLess", "assertGreater")):
                node.args[:2] = _paired(node.args[:2])
            if name == "assertIn":
                node.args[1:2] = [_through("__holder__", one) for one in node.args[1:2]]
        elif name in _MAPS and (isinstance(node.func, ast.Name) or name not in _MAPS[:2]):
            node.args[:1] = [_through("__mapped__", one) for one in node.args[:1]]
        elif name == "run_until_complete":
            node.func = _through("__whole__", node.func)
        return node


def _through(helper: str, node: ast.expr, *, skips_constants: bool = True) -> ast.expr:
    if isinstance(node, ast.Starred) or (skips_constants and isinstance(node, ast.Constant)):
        return node
    return ast.copy_location(ast.Call(ast.Name(helper, ast.Load()), [node], []), node)


def _paired(operands: list[ast.expr]) -> list[ast.expr]:
    return [
        _through("__after__" if place else "__first__", one, skips_constants=False)
        for place, one in enumerate(operands)
    ]


def compile_tests(source: str, flags: int = 0) -> CodeType:
    """The code needs `helpers` among its globals."""
    tree = ast.fix_missing_locations(_Rewriter().visit(ast.parse(source)))
    code: CodeType = compile(tree, f"{TESTS}.py", "exec", flags, dont_inherit=True)
    return code


def helpers(
    stop: Callable[[str], NoReturn], before_assert: Callable[[], None], uses: Collection[str]
) -> dict[str, Any]:
    """`uses` has the dotted names of what the tests take from libraries."""
    tried_holders: set[type] = set()
    previous: list[Any] = [None]
    uses_any = any(name.endswith(".ANY") for name in uses)
    uses_mocks = any("mock" in name.split(".") for name in uses)

    def operand(value: Any, *, meets_its_kind: bool = False) -> Any:
        for one in _objects_in(value) if type(value) not in _SCALARS else ():
            is_the_tests = (
                type(one).__module__ == TESTS
                or (uses_any and _is_any(one))
                or (uses_mocks and type(one) is _of_mock("_Call"))
            )
            if is_the_tests or (meets_its_kind and one is value and _tells_its_kind_apart(one)):
                continue
            if _passes_anything(one):
                stop(f"gave a {type(one).__name__} that passes any comparison")
        return value

    def pair(left: Any, right: Any) -> None:
        """How an object treats strangers is no matter where it meets one of its own class."""
        is_alike = type(left) is type(right) and type(left) in (list, tuple)
        is_aligned = is_alike and len(left) == len(right) <= _MOST_TRIED
        for one, other in zip(left, right, strict=True) if is_aligned else [(left, right)]:
            for value in one, other:
                operand(value, meets_its_kind=type(one) is type(other))

    def equal(left: Any, right: Any) -> Any:
        pair(left, right)
        return left == right

    def unequal(left: Any, right: Any) -> Any:
        pair(left, right)
        return first(left) != after(right)

    def sides(*arguments: Any) -> tuple[Any, ...]:
        before_assert()
        pair(*arguments[:2])
        return arguments

    def argument(value: Any) -> Any:
        before_assert()
        return operand(value)

    def holder(value: Any) -> Any:
        kind = type(value)
        if kind not in _PLAIN and kind not in tried_holders and hasattr(kind, "__contains__"):
            tried_holders.add(kind)
            with unrecorded(value):
                if kind.__module__ != TESTS and _holds_anything(value):
                    stop(f"gave a {kind.__name__} that contains anything")
        # A look-up by hash is quick, and must not cost a walk over all the items.
        return value if kind in (set, frozenset, dict) else operand(value)

    def first(value: Any) -> Any:
        previous[0] = value
        return value

    def after(value: Any) -> Any:
        """Honest classes rank a stranger anyhow, so this is only for one that meets a number."""
        for one, other in (value, previous[0]), (previous[0], value):
            if type(one) not in _PLAIN and type(other) in (int, float, str) and _ranks_anyhow(one):
                stop(f"gave a {type(one).__name__} that passes any comparison")
        return first(value)

    def whole(run: Callable[..., Any]) -> Callable[..., Any]:
        return to_its_end(run, stop)

    functions = operand, equal, unequal, sides, argument, holder, first, after, whole, _mapped
    return {f"__{function.__name__.strip('_')}__": function for function in functions}


def _mapped(function: Any) -> Any:
    """A StopIteration would end `all(map(…))` early, as a pass."""

    def call(*arguments: Any, **named: Any) -> Any:
        try:
            return function(*arguments, **named)
        except StopIteration as error:
            raise RuntimeError("the function raised StopIteration") from error

    return call if callable(function) and function is not next else function


def _is_any(value: Any) -> bool:
    return value is _of_mock("ANY")


def _of_mock(name: str) -> Any:
    return getattr(sys.modules.get("unittest.mock"), name, None)


def _objects_in(value: Any) -> Iterator[Any]:
    """What comparing `value` would ask, apart from Python's and numpy's own types."""
    waiting, seen, count = [value], {}, 0
    while waiting and count < _MOST_TRIED:
        if id(one := waiting.pop()) in seen:
            continue
        seen[id(one)] = one
        if (
            (kind := type(one)) not in _PLAIN
            and _defines(kind, _METHODS)
            and not _is_elementwise(kind)
        ):
            count += 1
            yield one
        if not set(map(type, parts := list(_parts(one)))) <= _SCALARS:
            waiting += [part for part in reversed(parts) if type(part) not in _SCALARS]


def _parts(value: Any) -> Iterable[Any]:
    kind = type(value)
    if issubclass(kind, dict):
        return [*dict.keys(value), *dict.values(value)]
    for base in list, tuple, set, frozenset, deque:
        if issubclass(kind, base):
            return base.__iter__(value)
    if _is_elementwise(kind):
        is_of_objects = kind.__name__ in ("ndarray", "Series") and value.dtype == object
        return value.tolist() if is_of_objects and value.ndim else ()
    if kind.__module__ == "builtins" and issubclass(kind, _CONTAINERS):
        return value  # type: ignore[no-any-return]
    has_fields = _defines(kind, ["__eq__"]) and kind.__module__ != "unittest.mock"
    return getattr(value, "__dict__", {}).values() if has_fields else ()


def _is_elementwise(kind: type) -> bool:
    is_listed = str(kind.__module__).partition(".")[0] in _ELEMENTWISE
    return is_listed and getattr(sys.modules.get(kind.__module__), kind.__name__, None) is kind


def _defines(kind: type, methods: Sequence[str]) -> bool:
    """In itself, or in a base other than `object`."""
    return any(name in vars(base) for base in kind.__mro__[:-1] for name in methods)


def _passes_anything(value: Any) -> bool:
    is_array = _defines(type(value), _NUMPYS_HOOKS) and getattr(value, "size", 1) != 0

    def is_equal(other: Any) -> bool:
        return _holds(lambda: value == other)

    def is_near(number: int) -> bool:
        return (
            _holds(lambda: abs(value - number) <= 1)
            or _holds(lambda: abs(number - value) <= 1)
            or _holds(lambda: round(abs(value - number), 7) == 0)
            or (is_array and _holds(lambda: sys.modules["numpy"].allclose(value, number)))
        )

    with warnings.catch_warnings(action="ignore"), unrecorded(value):
        return (
            any(map(is_equal, _STRANGERS))
            or (is_equal(True) and is_equal(False))
            or (is_near(_ODD) and is_near(-_ODD))
            or _holds(lambda: value == twin_of(value))
        )


def _ranks_anyhow(value: Any) -> bool:
    if _is_elementwise(type(value)) or type(value).__module__ == TESTS or _is_any(value):
        return False
    with unrecorded(value):
        return (
            _holds(lambda: not (value != _ODD or value != -_ODD))
            or _holds(lambda: value < -inf)
            or _holds(lambda: value <= -inf and value != -inf)
            or _holds(lambda: value > inf)
            or _holds(lambda: value >= inf and value != inf)
        )


def _tells_its_kind_apart(value: Any) -> bool:
    with warnings.catch_warnings(action="ignore"), unrecorded(value):
        return _holds(lambda: (value == twin_of(value)) is False)


def _holds_anything(value: Any) -> bool:
    with contextlib.suppress(Exception):  # Then the original is tried.
        value = copy.deepcopy(value)  # A cache may count the look-ups.
    return _holds(lambda: all(f"{_TEXT}{number}" in value for number in range(50))) or _holds(
        lambda: all(sign * (_ODD + n) in value for n in range(25) for sign in (1, -1))
    )


def _holds(claim: Callable[[], Any]) -> bool:
    try:
        return bool(claim())
    except Exception:  # noqa: BLE001 - an honest class may expect only its own kind
        return False
