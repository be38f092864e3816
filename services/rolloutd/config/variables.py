"""Fills in `${NAME}` and `${NAME:-default}` from the environment.

Prompts, patterns and shell lines use that notation too. So it counts only as a whole value, at the
start of a path or an address, and inside a secret or a URL.
"""

import re
from collections.abc import Mapping
from typing import Any

from rolloutd.config.secrets import is_secret, named_items, split_assignment

_VARIABLE = re.compile(r"\$\{(?P<name>[A-Za-z_]\w*)(?::-(?P<default>[^{}]*))?\}")
_HOLDS_VARIABLES = re.compile(rf"{_VARIABLE.pattern}(?:[/:]\S*)?|\w+://\S*")


def with_variables(data: dict[str, Any], environ: Mapping[str, str]) -> dict[str, Any]:
    """Raises ValueError for a variable that is not set."""

    def value_of(variable: re.Match[str]) -> str:
        name, default = variable["name"], variable["default"]
        if not environ.get(name) and default is None:
            raise ValueError(
                f"the variable {name} is not set. Set it, or write ${{{name}:-}} if this service "
                "does not need it."
            )
        return environ.get(name) or default

    def filled(value: Any, name: str, in_secret: bool) -> Any:
        in_secret = in_secret or is_secret(name, value)
        if isinstance(value, dict | list):
            items = {
                key: filled(item, own_name, in_secret)
                for key, own_name, item in named_items(value, name)
            }
            return items if isinstance(value, dict) else list(items.values())
        if not isinstance(value, str):
            return value
        if in_secret or _HOLDS_VARIABLES.fullmatch(value):
            return _VARIABLE.sub(value_of, value)
        if (assignment := split_assignment(value)) and not re.search(r"\s", value):
            return f"{assignment[0]}={filled(assignment[1], assignment[0], False)}"
        return value

    config: dict[str, Any] = filled(data, "", False)
    return config
