"""The `math` judge: 1 if the response's final answer equals the label, else 0."""

import logging
import re
from collections.abc import Mapping
from decimal import Decimal
from functools import partial
from typing import Any

import math_verify

from rolloutd.config.loading import read_options
from rolloutd.config.section import Section
from rolloutd.plugins.judges.answers import PLAIN_NUMBER, final_answer
from rolloutd.plugins.judges.base import Scorer, right_or_wrong

# It warns that its own timeouts are off. They need signals; the plugin pool's timeout does not.
logging.getLogger("math_verify").setLevel(logging.ERROR)


_SPACED_THOUSANDS = re.compile(r"-?\d{1,3}(\s\d{3})+(\.\d+)?")


class Options(Section):
    strict: bool = False


def build(options: Mapping[str, Any]) -> Scorer:
    return right_or_wrong(partial(is_correct, strict=read_options(Options, options).strict))


def is_correct(response: str, label: Any, *, strict: bool = False) -> bool:
    """A list of labels accepts any of them."""
    if isinstance(label, list) and label:
        return any(is_correct(response, one, strict=strict) for one in label)
    if not isinstance(label, str | int | float):
        raise ValueError(f"the label must be a number or text, not {label!r:.100}")
    expected, answer = _tidy(str(label)), _tidy(final_answer(response, strict=strict))
    if not expected:
        raise ValueError("the label is empty")
    if not answer or answer == expected:
        return bool(answer)
    if PLAIN_NUMBER.fullmatch(expected) and PLAIN_NUMBER.fullmatch(answer):
        return Decimal(expected.replace(",", "")) == Decimal(answer.replace(",", ""))
    # math-verify counts an answer that it cannot read or compare as wrong.
    return bool(math_verify.verify(_parse(expected), _parse(answer), timeout_seconds=None))


def _tidy(text: str) -> str:
    text = text.replace("\\$", "").replace("$", "").strip().rstrip(".")
    return re.sub(r"\s", "", text) if _SPACED_THOUSANDS.fullmatch(text) else text


def _parse(text: str) -> list[Any]:
    if PLAIN_NUMBER.fullmatch(text):
        text = f"{Decimal(text.replace(',', '')):f}"
    return list(math_verify.parse(f"\\boxed{{{text}}}", parsing_timeout=None))
