"""Makes requests of a caller's arguments."""

import reprlib
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral
from typing import Any, TypeVar

from google.protobuf.message import Message

from rolloutd.errors import InvalidRequest
from rolloutd.v1 import buffer_pb2 as pb

M = TypeVar("M", bound=Message)
T = TypeVar("T")


def build(kind: Callable[..., M], **arguments: Any) -> M:
    """Raises InvalidRequest for an argument of the wrong type or range. None leaves one unset."""
    request = kind()
    for name, value in arguments.items():
        try:
            request.MergeFrom(kind(**{name: value}))
        except (TypeError, ValueError, OverflowError) as error:
            is_text = isinstance(getattr(request, name), str) and isinstance(error, TypeError)
            cause = "it must be text" if is_text else f"{error!s:.200}"
            raise InvalidRequest(f"{name} cannot be {reprlib.repr(value)}: {cause}") from None
    return request


def listed(items: Iterable[T], name: str) -> list[T]:
    """Refuses text and dicts too, which would pass for their letters and their keys."""
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise InvalidRequest(f"{name} must be a list, not {reprlib.repr(items)}")
    return list(items)


def wire_shard(shard: tuple[int, int], mini_batches: int) -> pb.Shard:
    pair = listed(shard, "shard")
    if len(pair) == 2 and all(isinstance(n, Integral) for n in pair) and 0 <= pair[0] < pair[1]:
        return build(pb.Shard, rank=pair[0], world=pair[1], mini_batches=mini_batches)
    raise InvalidRequest(f"a shard is (rank, world), with 0 <= rank < world, not {shard}")
