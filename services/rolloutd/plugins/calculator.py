"""The built-in `calculator` tool. It walks the expression itself, and never runs it as code."""

import ast
import math
import operator
from collections.abc import Callable
from typing import Any

_MAX_LENGTH = 500
_MAX_BITS = 4_096

_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS: dict[str, Callable[[Any], Any]] = {"sqrt": math.sqrt, "abs": abs, "round": round}


def calculator(expression: str) -> str:
    """Evaluates arithmetic with + - * / // % ** and sqrt, abs and round.

    Args:
        expression: Such as "12 * (3 + 4)".
    """
    text = str(expression).strip().replace("^", "**")
    if len(text) > _MAX_LENGTH:
        raise ValueError(f"the expression has more than {_MAX_LENGTH} characters")
    value = _evaluate(ast.parse(text, mode="eval").body)
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def _evaluate(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_evaluate(operand))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            a, b = _evaluate(left), _evaluate(right)
            if isinstance(op, ast.Pow) and abs(b) * math.log2(max(1, abs(a))) > _MAX_BITS:
                raise ValueError("the result is too large")
            return _OPERATORS[type(op)](a, b)
        case ast.Call(ast.Name(name), [argument], []) if name in _FUNCTIONS:
            return _FUNCTIONS[name](_evaluate(argument))
    raise ValueError(f"'{ast.unparse(node)}' is not arithmetic")
