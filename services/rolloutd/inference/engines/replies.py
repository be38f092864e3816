"""What the HTTP APIs of all servers have in common: keys, errors, JSON and streams."""

from typing import TypeVar

import msgspec
from pydantic import SecretStr

from rolloutd.inference.engines.base import (
    CHUNK_TOKENS,
    ContextFull,
    EngineError,
    QueueFull,
    Refused,
    Request,
)

T = TypeVar("T")

NEVER = -1e9  # A logit bias, which must be finite.


class _Model(msgspec.Struct):
    id: str
    root: str | None = None


class Models(msgspec.Struct):
    """The base model, and each adapter."""

    data: list[_Model]


def read(body: bytes | bytearray, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=shape)
    except msgspec.DecodeError as error:
        raise EngineError(f"the server's reply is not as expected: {error}") from None


def streams(request: Request) -> bool:
    """Routed experts come only at the end, and tokens are of no use without them."""
    return request.experts_from is None and request.max_new_tokens > CHUNK_TOKENS


def complete_events(unread: bytearray, data: bytes) -> list[bytearray]:
    """Adds `data` to `unread`, and takes the JSON of each whole server-sent event out of it."""
    unread += data
    if b"\n" not in data:
        return []
    *lines, unread[:] = unread.split(b"\n")
    return [line[6:] for line in lines if line.startswith(b"data: {")]


def key_in(secret: SecretStr | None) -> str:
    return secret.get_secret_value() if secret else ""


def headers_for(key: str) -> dict[str, str]:
    authorization = {"Authorization": f"Bearer {key}"} if key else {}
    return {"Content-Type": "application/json"} | authorization


def error_for(kind: str, status: int, message: str) -> EngineError:
    text = f"{kind} answered {status}: {message}"
    if status in (401, 403):
        return Refused(f"{text} (check inference.admin_api_key and inference.api_key)")
    if status == 400 and ("context length" in message or "maximum model length" in message):
        return ContextFull(text)
    if status == 503:
        return QueueFull(text)
    return Refused(text) if 400 <= status < 500 else EngineError(text)


def error_message(body: bytes) -> str:
    """An error's body has one of six shapes, or is plain text."""
    try:
        found = msgspec.json.decode(body)
    except msgspec.DecodeError:
        found = body.decode(errors="replace")
    for key in ("error", "message", "error_message", "detail"):
        if isinstance(found, dict):
            found = found.get(key, found)
    return " ".join(str(found).split())[:500]
