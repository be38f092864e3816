"""Rewrites mathematics as people type it into the LaTeX that math-verify reads correctly."""

import re
import unicodedata

FUNCTIONS = "sqrt|pi|arcsin|arccos|arctan|sin|cos|tan|log|ln|exp"
# What may be a unit right after a number. Other short runs of letters are variables, as in 2ab.
TOUCHING_UNIT = "(?:[kcdm][mgl]|ft|in|yd|mi|lb|oz|hr|[a-z]{3,})"

_SIGNS = {
    "MINUS SIGN": "-",
    "MULTIPLICATION SIGN": r"\times ",
    "MIDDLE DOT": r"\cdot ",
    "DOT OPERATOR": r"\cdot ",
    "DIVISION SIGN": "/",
    "PLUS-MINUS SIGN": r"\pm ",
    "DEGREE SIGN": r"^\circ ",
    "GREEK SMALL LETTER PI": r"\pi ",
    "INFINITY": r"\infty ",
    "ALMOST EQUAL TO": r"\approx ",
    "LESS-THAN OR EQUAL TO": r"\le ",
    "GREATER-THAN OR EQUAL TO": r"\ge ",
    "UNION": r"\cup ",
    "SQUARE ROOT": " sqrt",
    "RIGHT SINGLE QUOTATION MARK": "'",
}
_TRANSLATION = str.maketrans({unicodedata.lookup(name): latex for name, latex in _SIGNS.items()})
_SUPERSCRIPT = re.compile("[\u2070\u00b9\u00b2\u00b3\u2074-\u207b]+")
_VULGAR_FRACTION = re.compile("[\u00bc-\u00be\u2150-\u215e]")
_COMPOUND_UNIT = r"(?:[kcm]?m|ft|mi)/(?:s|sec|min|h|hr)|(?:[kcm]m|ft|in|yd|units)(?=\^)"
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\N{EN DASH}(?=\d)", "-"),
        (r"(?<!\d)(\d+)\N{FRACTION SLASH}(\d+)", r"\\frac{\1}{\2}"),
        (r"(?<=\d) (\d+)/(\d+)", r"\\frac{\1}{\2}"),  # 1 1/2
        (r"(\d|\)|\b[a-z])\*\*(?=[\d(])", r"\1^"),
        (r"\*\*", ""),  # Bold.
        (rf"(?<=\d) ({_COMPOUND_UNIT})(?!\w)", r" \\text{\1}"),
        (r"(?<=\d)(?:\{,\}|,\\! ?|\\,)(?=\d{3}(?!\d))", ","),
        (r"(?<![\d.])\d{1,3}(?: \d{3})+(?!\d)", lambda found: found[0].replace(" ", ",")),
        (r"(?<=\d)\.?[eE]([-+]?\d{1,3})(?![\d.])", r"\\times10^{\1}"),
        (r"(?<=\d) ?x ?(?=10\^)", r"\\times"),
        (r"(?<=\d)\.(?=/)", ""),
        (r"\^(-\d+|(?<=10\^)\d+)", r"^{\1}"),
    ]
]


def as_latex(text: str) -> str:
    text = _SUPERSCRIPT.sub(r"^{\g<0>}", text)
    text = _VULGAR_FRACTION.sub(r" \g<0>", text)
    text = unicodedata.normalize("NFKC", text).translate(_TRANSLATION)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)  # type: ignore[call-overload]
    return text


def undelimited(text: str) -> str:
    """Without dollar signs, the brackets that open and close LaTeX, and a final full stop."""
    return re.sub(r"\\?\$|(?<!\\)\\[][()]", "", text).strip().rstrip(". ")
