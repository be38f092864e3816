"""From a name in the config to a function."""

import importlib
from collections.abc import Callable
from typing import Any

from rolloutd.config.section import suggest
from rolloutd.plugins.protocol import Kind

_BUILT_IN: dict[Kind, dict[str, str]] = {
    "judge": {"math": f"{__package__}.math_judge:judge"},
    "filter": {"mixed_rewards": f"{__package__}.mixed_rewards:keep"},
}


def find(kind: Kind, name: str) -> Callable[[Any], Any]:
    module, _, attribute = _BUILT_IN[kind].get(name, name).partition(":")
    if not attribute:
        choices = suggest(name, [*_BUILT_IN[kind], "none"]).rstrip("?")
        raise LookupError(f"it is not built in ({choices}), and not of the form module:function")
    function: Callable[[Any], Any] = getattr(importlib.import_module(module), attribute)
    if not callable(function):
        raise TypeError("it is not a function")
    return function
