"""The one rule for what is a secret in the parts of a config whose types cannot say.

A secret is never shown, may come from the environment, and can change under a run.
"""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, unquote

from rolloutd.config.section import words_of
from rolloutd.redaction import HIDDEN

_SECRET_ENDING = re.compile(
    r"(^| )((api|access|auth|secret|private)?(key|token)|(api|access|auth) ?(keys|tokens)|secrets?"
    r"|password|passwd|passphrase|auth|authorization|credentials?|cookies?|headers|sig|signature)$"
)
_PLAIN_ENDING = re.compile(
    r"(^| )((prompt|label|choices|question|answer|solution|input|output|metadata) key"
    r"|(bos|eos|pad|unk|start|stop|end|special|per) token|(function|method) signature)$"
)
# Names that run their words together, as PGPASSWORD does, and other short forms.
_SUSPECT_ENDING = re.compile(r"(password|passwd|secret|apikey|(^| )pat|(^| )(pass|dsn)|[a-z] pwd)$")
_HEADER = re.compile(r"(?P<name>[A-Za-z][\w-]*): *(?P<value>\S+( \S+)?)")
_UNFILLED = re.compile(r"([\w-]+: *|[\w-]+=)?(Bearer |Basic )?\$\{\w+\}")
# A value and its name inside a longer text: an assignment, a flag, JSON, or HTTP's own forms.
_INLINE = re.compile(
    r"""(?:(?P<name>[\w.-]+)=["']?|(?<!\S)(?P<flag>--[\w.-]+) +["']?|"(?P<key>[\w.-]+)": *"|"""
    r"""(?<!\S)-u +["']?[^\s:]+:|\bBearer +(?=\S*\d))(?P<value>(?:Bearer )?[^\s"';&]+)"""
)
_NAMED_BY_THE_USER = ("parts", "sources")  # The keys of these mappings name judges.
_USER_INFO = re.compile(r"(?<=://)[^/\s]*(?=@)")
_QUERY = re.compile(r"(?<=\?)[^\s=]+=\S*")


def is_secret(name: str, value: Any) -> bool:
    """By the last words of its name, as in `openai_api_key`, `accessToken` or `--hf-token`."""
    words = words_of(name)
    can_be_one = value is not None and not isinstance(value, bool)
    return can_be_one and bool(_SECRET_ENDING.search(words)) and not _PLAIN_ENDING.search(words)


def is_secret_header(text: str) -> bool:
    """As in `Authorization: Bearer KEY`, where a command takes a header as one argument."""
    header = _HEADER.fullmatch(text)
    return bool(header and " " in text and is_secret(header["name"], text))


def inline_secrets(text: str) -> list[re.Match[str]]:
    """Each match's `value` is a secret, as in `run --api-key KEY` or `{"api_key": "KEY"}`."""
    found, start = [], 0
    while match := _INLINE.search(text, start):
        name = match["name"] or match["flag"] or match["key"]
        is_one = not name or _is_hidden(name, match["value"])
        found += [match] * is_one
        start = match.end() if is_one else match.start("value")
    return found


def secrets_in(value: Any, name: str = "", *, is_inside: bool = False) -> Iterator[str]:
    """The texts that `without_secrets` would hide, apart from a URL's plain query fields."""
    is_inside = is_inside or _is_hidden(name, value)
    if isinstance(value, dict | list | tuple):
        for _, own_name, item in named_items(value, name):
            yield from secrets_in(item, own_name, is_inside=is_inside)
    elif isinstance(value, str):
        if is_inside and "://" not in value:
            yield from (value, re.split("[ :]", value)[-1])  # The key alone, without "Bearer".
        if assignment := split_assignment(value):
            yield from secrets_in(assignment[1], assignment[0])
        if is_secret_header(value):
            yield value.split()[-1]
        yield from (found["value"].removeprefix("Bearer ") for found in inline_secrets(value))
        for user_info in _USER_INFO.findall(value):
            yield from (password := user_info.rpartition(":")[2], unquote(password))
        for query in _QUERY.findall(value) if "://" in value else ():
            yield from secrets_in(dict(parse_qsl(query)))


def without_secrets(value: Any, name: str = "") -> Any:
    """For display. It also hides a URL's user and its whole query."""
    return _walk(value, name, for_display=True)


def apart_from_secrets(value: Any) -> Any:
    """For comparison. A secret option is left out, so adding one changes nothing either."""
    return _walk(value, "", for_display=False)


def split_assignment(text: str) -> tuple[str, str] | None:
    """The name and the value of `--flag=value` or `NAME=value`."""
    name, equals, rest = text.partition("=")
    return (name, rest) if equals and (name.startswith("--") or name.isidentifier()) else None


def named_items(value: Any, name: str) -> Iterator[tuple[Any, str, Any]]:
    """Each key or index of a mapping or a list, with its name and item. A flag names the next."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield key, "" if name in _NAMED_BY_THE_USER else str(key), item
    else:
        for place, (before, item) in enumerate(zip(("", *value), value, strict=False)):
            is_flag = isinstance(before, str) and before.startswith("--") and "=" not in before
            is_flag |= before == "-u"
            yield place, before if is_flag else "", item


def _is_hidden(name: str, value: Any) -> bool:
    """Hiding too much costs nothing. `is_secret` is narrower, as it also lets a value change."""
    is_login = name in ("-u", "--user") and isinstance(value, str) and ":" in value
    is_suspect = is_login or (isinstance(value, str) and _SUSPECT_ENDING.search(words_of(name)))
    return is_secret(name, value) or bool(is_suspect)


def _is_only_variables(value: Any) -> bool:
    if isinstance(value, dict):
        return bool(value) and all(map(_is_only_variables, value.values()))
    return isinstance(value, str) and bool(_UNFILLED.fullmatch(value))


def _walk(value: Any, name: str, *, for_display: bool) -> Any:
    if for_display and _is_only_variables(value):
        return value
    if (_is_hidden if for_display else is_secret)(name, value):
        return HIDDEN
    if isinstance(value, dict | list | tuple):
        items = {
            key: _walk(item, own_name, for_display=for_display)
            for key, own_name, item in named_items(value, name)
            if for_display or not is_secret(own_name, item)
        }
        return items if isinstance(value, dict) else list(items.values())
    if not isinstance(value, str):
        return value
    if for_display:
        if is_secret_header(value):
            return f"{value.partition(':')[0]}: {HIDDEN}"
        for found in reversed(inline_secrets(value)):
            if not _is_only_variables(found["value"]):
                value = value[: found.start("value")] + HIDDEN + value[found.end() :]
    if assignment := split_assignment(value):
        return f"{assignment[0]}={_walk(assignment[1], assignment[0], for_display=for_display)}"
    if "://" not in value:
        return value
    return _QUERY.sub(HIDDEN if for_display else _plain_fields, _USER_INFO.sub(HIDDEN, value))


def _plain_fields(query: re.Match[str]) -> str:
    return "&".join(one for one in query[0].split("&") if not is_secret(one.partition("=")[0], one))
