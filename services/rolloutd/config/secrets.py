"""Hides secrets in the parts of a config whose types cannot say what is one."""

import re
from typing import Any

HIDDEN = "**********"

_SECRET_NAME = re.compile(
    r"(^|[_-])(api[_-]?key|key|token|secret|password|authorization|credentials?|headers)$", re.I
)
_COLUMN_NAMES = ("prompt_key", "label_key")
_URL_SECRETS = re.compile(r"(?<=://)[^/\s]*(?=@)|(?<=\?)[^\s=]+=\S*")


def without_secrets(value: Any, name: str = "") -> Any:
    """Hides values under names such as `api_key`, the values of such flags, and URLs' secrets."""
    if value is not None and name not in _COLUMN_NAMES and _SECRET_NAME.search(name):
        return HIDDEN
    if isinstance(value, dict):
        return {key: without_secrets(inner, str(key)) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        flags = [item if str(item).startswith("--") else "" for item in ("", *value)]
        return [without_secrets(item, flag) for item, flag in zip(value, flags, strict=False)]
    if isinstance(value, str):
        flag, equals, rest = value.partition("=")
        if equals and (flag.startswith("--") or flag.isidentifier()):
            return f"{flag}={without_secrets(rest, flag)}"
        return _URL_SECRETS.sub(HIDDEN, value) if "://" in value else value
    return value
