"""Says whether two formulas in LaTeX are equal. math-verify reads and compares them."""

import logging
import math
import re
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from typing import Any

import math_verify
import sympy  # type: ignore[import-untyped]

from rolloutd.plugins.judges.notation import FUNCTIONS, TOUCHING_UNIT, undelimited

# math-verify warns that its timeouts, which need signals, are off. The pool bounds each call.
logging.getLogger("math_verify").setLevel(logging.ERROR)

_DIGITS = r"[-+]?(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)"
_TIMES_TEN = r"\s*(?:\\times|\\cdot|\*)\s*10\^"
_NUMBER = re.compile(rf"({_DIGITS})(?:{_TIMES_TEN}\{{?([-+]?\d{{1,3}})\}}?)?")
_FRACTION = re.compile(r"(-?\d{1,20})/([1-9]\d{0,20})|\\frac\{(\d{1,20})\}\{([1-9]\d{0,20})\}")
_MANTISSA = re.compile(rf"(?<![\d^_/])(\d*)\.(\d+)(?={_TIMES_TEN})")
_SPACE = r"(?:\s|~|\\[,;! ])"
_AND = r"\\text\s*\{\s*,?\s*(?:and|or)\s*\}"
# math-verify's own rule drops all from the first \text on: it reads 3+2\mathrm{i} as 3+2.
_UNIT = re.compile(
    rf"(?<=[\w}})])(?:{_SPACE}*+(?:/|\\cdot|\\mu)?{_SPACE}*+\\(?:text[a-z]*|mathrm|mbox)\s*"
    r"\{(?!\s*[ie]\s*\})(?:[^{}\d]|\^\{?-?\d\}?)*\}(?:\^\{?-?\d\}?)?)+(?=\s*(?:,|$))"
    rf"|(?<=\d)(?: (?!(?:{FUNCTIONS})\b)[A-Za-z]{{3,}})+$"
)
_SQUARE_METRES = re.compile(r" m\^\{?[23]\}?$")  # Or cubic. Only if the label is a bare number.
_QUANTITY = re.compile(rf"{_DIGITS}(?: [mgshl]| ?{TOUCHING_UNIT})")
_TEXT = re.compile(r"\\(?:text[a-z]*|mathrm)\s*\{([^{}]*)\}")
_VARIABLE = re.compile(r"(?<![\\A-Za-z])[A-Za-z]")
_LETTER = re.compile(r"\\[A-Za-z]+|([A-Za-z])")
_ROOT = re.compile(r"(?<![\\A-Za-z])sqrt ?(?:(\d+|[a-z]\b)|\(((?:[^()]|\([^()]*\))*)\))")
_NUMBERS_IN_A_ROW = re.compile(r"\d+(?:\s+\d+)+")  # math-verify would add them up.
_BASE = re.compile(r"\d[\dA-F]*_\{?(\d+)\}?")  # math-verify reads 11_2 and 11_3 as eleven.
_LONGEST = 400  # Characters. A model that repeats itself must not keep the parser for minutes.
_LABEL_TIMEOUT_S = 5
_DECIMAL_PLACES, _PRECISION = 6, 15  # math-verify's defaults, which suit numbers near 1.


def equal(label: str, answer: str) -> bool:
    label, answer = _tidy(label), _tidy(answer)
    if _spelling(label) == _spelling(answer):
        return True
    label, answer = _results(label, answer)
    wanted, given = _number(label), _number(_SQUARE_METRES.sub("", answer))
    if wanted is not None and given is not None:
        return wanted == given
    if len(answer) > _LONGEST + 2 * len(label) or _NUMBERS_IN_A_ROW.fullmatch(answer):
        return False
    bases = [_BASE.fullmatch(_spelling(text)) for text in (label, answer)]
    if len({found[1] for found in bases if found}) > 1:
        return False
    label, answer = _told_apart(label, answer)
    # The m of 6m is a variable in a label, and a unit in the answer to a label without variables.
    expected = _parse(label, units=bool(_QUANTITY.fullmatch(label)))
    found = _parse(answer, units=not (_VARIABLE.search(label) or _TEXT.search(answer)))
    zeros = _leading_zeros(expected[0]) if expected else 0
    # math-verify counts an answer that it cannot read or compare as wrong.
    return bool(
        math_verify.verify(
            expected, found, _DECIMAL_PLACES + zeros, _PRECISION + zeros, timeout_seconds=None
        )
    )


def is_formula(label: str) -> bool:
    """False for words, and for LaTeX that math-verify cannot read. Only their spelling matches.

    Call it on the main thread, since math-verify's timeout is a signal.
    """
    label = _tidy(label)
    if _number(label) is not None:
        return True
    has_words = re.search(r"(?<![\\A-Za-z{])[A-Za-z][a-z]{3}", _with_commands(label))
    parsed = [] if has_words else _parse(label, units=False, timeout_s=_LABEL_TIMEOUT_S)
    return any(not isinstance(one, str) for one in parsed)


def rational(formula: str) -> Fraction | None:
    """The value of a number or a fraction, also after an equals sign."""
    formula = formula.rpartition("=")[2].strip()
    if found := _FRACTION.fullmatch(_spelling(formula)):
        return Fraction(int(found[1] or found[3]), int(found[2] or found[4]))
    number = _number(formula) if len(formula) < _LONGEST else None
    return None if number is None else Fraction(number)


def _tidy(text: str) -> str:
    return _UNIT.sub("", re.sub(_AND, ",", undelimited(text))).strip()


def _spelling(text: str) -> str:
    text = re.sub(r"\\left\b|\\right\b|(?<=\\)[dt](?=frac)", "", _TEXT.sub(r"\1", text))
    return re.sub(r"(?<=[_^])\{(\w)\}", r"\1", re.sub(r"(?<!\d)\s|\s(?!\d)", "", text))


def _results(label: str, answer: str) -> tuple[str, str]:
    """Leaves out the working, as of `3 x 4 = 12`, and a left side that both have."""
    exact, sign, rounded = answer.rpartition("\\approx")
    if sign:
        is_a_name = not re.search(r"\d|\\pi", exact.rpartition("=")[2])
        answer = rounded if is_a_name or re.search(r"\.\d", label) else exact
    if re.search(r"=[^=]*,[^=]*=|[<>!]=", answer):  # Several equations, or an inequality.
        return label, answer
    # math-verify holds any two equations equal that it cannot solve.
    name, _, value = label.partition("=")
    if value and "=" not in value and _spelling(answer).startswith(f"{_spelling(name)}="):
        return value.strip(), answer.rpartition("=")[2].strip()
    return label, (answer.rpartition("=")[2] if _number(label) is not None else answer).strip()


def _told_apart(label: str, answer: str) -> tuple[str, str]:
    """math-verify reads R as r. If a label has both, the capital becomes an unused letter."""
    letters = {found[1] for found in _LETTER.finditer(label) if found[1]}
    capitals = sorted(one for one in letters if one.isupper() and one.lower() in letters)
    unused = [one for one in "wzqvujkyp" if one not in (label + answer).lower()]
    renamed = dict(zip(capitals, unused, strict=False))
    label, answer = (_LETTER.sub(lambda m: renamed.get(m[0], m[0]), one) for one in (label, answer))
    return label, answer


def _number(text: str) -> Decimal | None:
    found = _NUMBER.fullmatch(text)
    return Decimal(f"{found[1].replace(',', '')}e{found[2] or 0}") if found else None


def _with_commands(text: str) -> str:
    text = _ROOT.sub(r"\\sqrt{\1\2}", text)
    # math-verify takes i for the imaginary unit only where it stands alone.
    text = re.sub(r"\\(?:mathrm|text)\{([ie])\}|(?<=\d)(i)\b", r" \1\2", text)
    return re.sub(rf"(?<![\\A-Za-z{{])(?!sqrt)({FUNCTIONS})(?![A-Za-z])", r"\\\1 ", text)


@lru_cache(maxsize=256)
def _parse(text: str, *, units: bool, timeout_s: int | None = None) -> list[Any]:
    if re.fullmatch(_DIGITS, text):
        text = f"{_number(text):f}"
    # As a float, 4.5 times a power of ten would differ from the whole number in its 17th digit.
    text = _MANTISSA.sub(lambda m: rf"\frac{{{int(m[1] + m[2])}}}{{{10 ** len(m[2])}}}", text)
    normalization = math_verify.LatexNormalizationConfig(
        units=units, malformed_operators=True, nits=True
    )
    config = math_verify.LatexExtractionConfig(
        boxed_match_priority=0, normalization_config=normalization
    )
    boxed = f"\\boxed{{{_with_commands(text)}}}"
    return list(
        math_verify.parse(boxed, [config], extraction_mode="first_match", parsing_timeout=timeout_s)
    )


def _leading_zeros(expression: Any) -> int:
    """How many zeros follow the point in the smallest number that a parsed label holds."""
    parts = list(expression) if isinstance(expression, sympy.MatrixBase) else [expression]
    sizes = [
        abs(node.evalf(3))
        for part in parts
        for node in sympy.preorder_traversal(part)
        if isinstance(node, sympy.Expr) and node.is_number
    ]
    small = [size for size in sizes if size.is_Float and 0 < size < 1]
    return math.floor(-sympy.log(min(small)) / math.log(10)) if small else 0
