"""Questions about Python source. Nothing here runs it."""

import ast
import contextlib
import symtable
import warnings
from collections.abc import Iterable, Iterator

NOT_PYTHON = (SyntaxError, ValueError, RecursionError, MemoryError)
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
DEFINITIONS = (*FUNCTIONS, ast.ClassDef)
IMPORTS = (ast.Import, ast.ImportFrom)


def parsed(code: str) -> list[ast.stmt]:
    """Empty if it is not Python."""
    with contextlib.suppress(*NOT_PYTHON), warnings.catch_warnings(action="ignore"):
        return ast.parse(code).body
    return []


def text_of(statements: Iterable[ast.AST]) -> str:
    return "".join(f"{ast.unparse(ast.fix_missing_locations(one))}\n" for one in statements)


def globals_read(source: str) -> set[str]:
    return {one.get_name() for one in _globals(source) if one.is_referenced()}


def globals_bound(source: str) -> set[str]:
    return {one.get_name() for one in _globals(source) if one.is_assigned() or one.is_imported()}


def _globals(source: str) -> Iterator[symtable.Symbol]:
    """Each scope's own view of each global that it names."""
    for table in (tables := [symtable.symtable(source, "tests", "exec")]):
        tables += table.get_children()
        for one in table.get_symbols():
            # `is_global` alone also holds for the locals of a function that is named `top`.
            is_own = table is not tables[0] and one.is_local() and not one.is_declared_global()
            if one.is_global() and not is_own:
                yield one


def names_in(node: ast.AST) -> set[str]:
    return {one.id for one in ast.walk(node) if isinstance(one, ast.Name)}


def dotted(node: ast.AST) -> str:
    """As `np.testing.assert_equal`, or empty if the node is more than names and dots."""
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(owner, name) if start := dotted(owner):
            return f"{start}.{name}"
    return ""


def is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def imported(tree: ast.AST) -> dict[str, str]:
    """The dotted name of what each import binds."""
    found = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                root = alias.name.partition(".")[0]
                found[alias.asname or root] = alias.name if alias.asname else root
        elif isinstance(node, ast.ImportFrom):
            found |= {one.asname or one.name: f"{node.module}.{one.name}" for one in node.names}
    return found


def packages_needed(node: ast.AST) -> Iterator[str]:
    """An import in a `try` with an `except` is optional."""
    match node:
        case ast.Import(names):
            yield from (alias.name.partition(".")[0] for alias in names)
        case ast.ImportFrom(str(module), _, 0):
            yield module.partition(".")[0]
        case ast.Call(ast.Attribute(_, "importorskip"), [ast.Constant(str(module)), *_]):
            yield module.partition(".")[0]
        case ast.Try(handlers=[_, *_]):
            pass
        case _:
            for child in ast.iter_child_nodes(node):
                yield from packages_needed(child)


def packages_in(source: str) -> list[str]:
    return sorted(set(packages_needed(ast.parse(source))))
