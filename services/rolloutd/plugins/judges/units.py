"""Finds the unit that an answer or a label states. Pint knows the units.

A word that is no unit of measure, such as "apples", counts as no unit.
"""

import re
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any, NamedTuple

from rolloutd.plugins.judges.notation import as_latex

_MARKUP = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\^\{(-?\d|\\circ)\}", r"^\1"),
        (r"\\(?:text[a-z]*|mathrm|mbox)\s*\{([^{}]*)\}", r" \1"),
        (r"\\?\$|\\[][(),;! ]|~|\\cdot(?=\s*[A-Za-z])", " "),
        (r"\\mu\s*", "u"),
        (r"(?:\^\\circ|degrees?)\s*([CF])(?:elsius|ahrenheit)?\b", r" deg\1"),
        (r"[ \t]+", " "),
    ]
]
_FACTOR = r"[A-Za-z]{1,20}(?:\^-?\d)?"
# A unit ends its clause, unlike the "in" of "5 in all". One letter next to a number is a variable.
_UNIT = re.compile(
    rf"(?:(?<=[\d}}]) |(?<=\\pi) |(?<=\d)(?=[A-Za-z]{{2}}))"
    rf"({_FACTOR}(?:(?: ?/ ?| ){_FACTOR}){{0,3}})"
    r" ?(?=[.,;!<)}\n]|$)"
)
_LONGEST_UNIT = 120  # Characters, with the markup.


class Stated(NamedTuple):
    value: str  # In LaTeX.
    unit: str


def stated(formula: str, text: str) -> Stated | None:
    """`formula` is the final answer of `text`. Its unit may be inside it, or follow it."""
    _, found, rest = as_latex(text).rpartition(formula)
    value = _plain(formula).strip()
    whole = _plain(formula + rest[:_LONGEST_UNIT] * bool(found)).strip()
    for unit in _UNIT.finditer(whole):
        if unit.end() >= len(value) and not whole[len(value) : unit.start()].strip("} "):
            return Stated(value[: unit.start()].strip(), unit[1])
    return None


def differ(one: str, other: str) -> bool:
    """Whether these are two different units of measure."""
    if one.isalpha() and sorted(one) == sorted(other):  # As the products of variables ab and ba.
        return False
    units = {_unit(one), _unit(other)} if one != other else {None}
    return None not in units and len(units) == 2


def converted(value: Fraction, unit: str, to: str) -> Fraction | None:
    """None if the two measure different things."""
    quantity = _registry().Quantity(value, _unit(unit))
    is_alike = quantity.is_compatible_with(_unit(to))
    return Fraction(quantity.to(_unit(to)).magnitude) if is_alike else None


def _plain(text: str) -> str:
    for pattern, replacement in _MARKUP:
        text = pattern.sub(replacement, text)
    return text


@lru_cache(maxsize=256)
def _unit(name: str) -> Any:
    registry = _registry()
    try:
        unit = registry.parse_units(name)
    except Exception:  # noqa: BLE001 - Pint's parser raises many unrelated types for prose
        return None
    return None if unit.dimensionless else unit  # "20 degrees" may be an angle or a temperature.


@cache
def _registry() -> Any:
    import pint  # Most labels have no unit, and this takes half a second.

    registry: Any = pint.UnitRegistry(non_int_type=Fraction)
    registry.define("dollar = [money] = USD")
    registry.define("cent = dollar / 100")
    return registry
