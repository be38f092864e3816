"""Finds the unit that an answer or a label states. Pint knows the units.

A word that is no unit of measure, such as "apples", counts as no unit.
"""

import re
from fractions import Fraction
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

from rolloutd.plugins.judges.notation import TOUCHING_UNIT, as_latex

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
_NAME = r"(?:(?:square|sq|cubic) )?[A-Za-z]{1,20}(?:\^-?\d| squared| cubed)?"
_SYMBOL = r"[A-Za-z]{1,3}\^-?\d|(?![aI])[A-Za-z]"
_PROSE = r"(?:a|am|are|as|at|has|in|us) \w"  # Pint would read the "in" of "5 in all" as inches.
_UNIT = re.compile(
    rf"(?:(?<=[\d}}]) |(?<=\\pi) |(?<=\d)(?={TOUCHING_UNIT}))(?!{_PROSE})"
    rf"({_NAME}(?:(?: ?/ ?| per ){_NAME}| (?:{_SYMBOL})){{0,3}})(?![\w'])"
)
_PART = re.compile(r"(\d{1,9}(?:\.\d{1,9})?) ([A-Za-z]{1,20})\b")
_PARTS = re.compile(rf"(?<![\d.,/]){_PART.pattern}(?:,? (?:and )?{_PART.pattern}){{1,3}}")
_MARK = re.compile(r"(?i)(?:box(?:ed)?\s*\{|####|answer(?:>|:| is))[\s$]*$")
_REACH = 120  # Characters on either side of a formula, with their markup.


class Quantity(NamedTuple):
    value: str  # In LaTeX.
    unit: Any
    is_sum: bool = False  # As "1 hour and 30 minutes" is.


def quantities(formula: str, text: str) -> list[Quantity]:
    """The ways to read `formula`, the final answer of `text`, with a unit in it or after it.

    "5 miles per day" may answer a question for miles, so that is its second reading.
    """
    before, after = _around(formula, as_latex(text))
    value = _plain(formula).strip()
    lead = _plain(before)
    whole = _plain(formula + after).strip()
    for parts in _PARTS.finditer(lead + whole):
        holds_formula = parts.start() <= len(lead) and len(lead + value) <= parts.end()
        if holds_formula and (total := _sum(_PART.findall(parts[0]))):
            return [total]
    for unit in _UNIT.finditer(whole):
        if unit.end() >= len(value) and not whole[len(value) : unit.start()].strip("} "):
            units = map(_unit, dict.fromkeys([unit[1], unit[1].partition(" per ")[0]]))
            return [Quantity(value[: unit.start()].strip(), own) for own in units if own]
    return []


def converted(value: Fraction, unit: Any, to: Any) -> Fraction | None:
    """None if the two measure different things."""
    quantity = _registry().Quantity(value, unit)
    return Fraction(quantity.to(to).magnitude) if quantity.is_compatible_with(to) else None


def _around(formula: str, text: str) -> tuple[str, str]:
    """The text on either side of the place where the formula is marked, or else of its last."""
    places = re.finditer(rf"(?<![\d.]){re.escape(formula)}(?!\.?\d)", text)
    sides = [
        (text[max(0, one.start() - _REACH) : one.start()], text[one.end() : one.end() + _REACH])
        for one in places
    ]
    return ([own for own in sides if _MARK.search(own[0])] or sides or [("", "")])[-1]


def _sum(parts: list[tuple[str, str]]) -> Quantity | None:
    """None unless each unit is larger than the next."""
    units = [_unit(name) for _, name in parts]
    if not all(units) or any((converted(Fraction(1), *two) or 0) <= 1 for two in pairwise(units)):
        return None
    values = (Fraction(value) for value, _ in parts)
    total = sum(converted(*one, units[-1]) or 0 for one in zip(values, units, strict=True))
    return Quantity(str(total), units[-1], is_sum=True)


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
    import pint  # It takes half a second, and the service itself does without it.

    registry: Any = pint.UnitRegistry(non_int_type=Fraction)
    registry.define("dollar = [money] = USD")
    registry.define("cent = dollar / 100")
    return registry
