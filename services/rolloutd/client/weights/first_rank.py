"""Work that only rank 0 does, such as talking to the buffer. The other ranks wait for its end."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from rolloutd.errors import Error, brief

T = TypeVar("T")


class _Outcome(NamedTuple):
    result: Any = None
    error: Error | None = None


def on_first_rank(
    work: Callable[[], T], device: torch.device, follow: Callable[[Any], object] = lambda _: None
) -> T:
    """Every rank calls this, and gets the result of rank 0's `work`, or its error.

    Meanwhile the other ranks call `follow` with each message that `work` gives to `share`.
    """
    if dist.get_rank() != 0:
        while not isinstance(message := share(None, device), _Outcome):
            follow(message)
        if message.error:
            raise message.error
        return message.result  # type: ignore[no-any-return]
    try:
        result = work()
    except BaseException as error:
        ours = error if isinstance(error, Error) else Error(f"rank 0 failed: {brief(error)}")
        share(_Outcome(error=ours), device)
        raise
    share(_Outcome(result), device)
    return result


def share(message: object, device: torch.device) -> object:
    """Gives rank 0's message."""
    dist.broadcast_object_list(box := [message], src=0, device=device)
    return box[0]
