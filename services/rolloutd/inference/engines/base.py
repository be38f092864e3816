"""What the service needs from a model server."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rolloutd.config.task import Sampling
from rolloutd.core.ragged import Ragged
from rolloutd.v1.buffer_pb2 import Broadcast

UNLABELLED = "default"
"""The weight version of a server that has just started."""

RELEASED = "released"
"""The weight version from when the weights are released until others are loaded."""

MIXED = "mixed"
"""The weight version while a broadcast replaces the weights bit by bit."""

BASE = "base"
"""The weight version of a base model that waits for its adapter."""


class EngineError(Exception):
    """A call failed, and may work if repeated."""


class Unreachable(EngineError):
    """The server did not answer. It may have died, so this says nothing about what was asked."""


class Refused(EngineError):
    """The server will not do this, and has changed nothing."""


class ContextFull(Refused):
    """The request does not fit the server's context."""


class QueueFull(EngineError):
    """The server has no room just now."""


class Stuck(EngineError):
    """The server goes on with a request after being told to abort it, or hangs in a load."""


@dataclass(frozen=True)
class ServerInfo:
    version: str
    max_length: int  # Of prompt and response together, in tokens.
    max_running: int  # Requests at once.
    ranks: int = 1  # In a broadcast.
    release_obstacle: str = ""  # Why it frees no memory. It follows the server's name.
    broadcast_obstacle: str = ""  # Why it cannot take one. It follows the server's name.
    cache_tokens: int = 0  # For running requests and cached prefixes. 0 with no prefix cache.
    folder_obstacle: str = ""  # Why it cannot load one. It follows the server's name.
    dp_ranks: int = 1  # Each has its own share of `cache_tokens`, which the others cannot use.
    started_with: str = ""  # The weights that it was started with, as the server names them.
    mask_obstacle: str = ""  # Why it cannot give `Chunk.mask`. It follows the server's name.


@dataclass(frozen=True)
class Request:
    input_ids: list[int]  # The prompt, then the response so far.
    prompt_length: int
    sampling: Sampling
    max_new_tokens: int
    min_new_tokens: int = 0
    seed: int | None = None
    experts_from: int | None = None  # The first row of routed experts to return. None for no rows.
    cache_salt: str = ""  # Only requests with the same salt share cached tokens.
    images: Sequence[bytes] = ()  # In `input_ids`, in order.
    collapsed_ids: list[int] | None = None  # With images: one placeholder for each.
    banned_ids: Sequence[int] = ()  # They are never sampled.
    dp_rank: int | None = None  # The data-parallel rank to run on. None leaves it to the server.
    # A server may abort by prefix and remember old aborts, so ids are of one length, and all new.
    request_id: str = field(default_factory=lambda: secrets.token_hex(16))


class Top(NamedTuple):
    """The likeliest ids at each position, best first. Both arrays are [positions, k]."""

    ids: NDArray[np.int32]
    logprobs: NDArray[np.float32]

    @classmethod
    def of(cls, ids: ArrayLike, logprobs: ArrayLike) -> "Top":
        """An impossible id gets the lowest finite logprob, so that sums over the k stay finite."""
        lowest = float(np.finfo(np.float32).min)
        finite = np.nan_to_num(np.array(logprobs, np.float32), nan=lowest, neginf=lowest)
        return cls(np.array(ids, np.int32), finite)


@dataclass(slots=True)
class Chunk:
    """The tokens since the request's last chunk.

    Logprobs are after temperature, and before top-p and top-k. Under `sampling.keep_mask`, `mask`
    has the ids that each token was drawn from, in any order, and `logprobs` are over those alone,
    while `top` stays over the whole vocabulary.
    """

    finish: Literal["stop", "length", "abort"] | None  # Set in the last chunk only.
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: frozenset[str] = frozenset()  # Of the weights, as far as the reply names any.
    experts: NDArray[np.int32] | None = None  # Flat, and in the last chunk only.
    top: Top | None = None  # For each of `ids`, if the request sets `sampling.top_logprobs`.
    cached_tokens: int | None = None  # Of the request's input, if the engine has a prefix cache.
    input_tokens: int | None = None  # As the engine counts them, if it expands images itself.
    mask: Ragged | None = None  # In int32. A list for each of `ids`, which holds that id.


Take = Callable[[Chunk], None]

CHUNK_TOKENS = 128
"""A few seconds of decoding, which is what a worker that dies takes with it.

A request for no more than these is over so soon that its tokens are not worth streaming.
"""


class Scorer(ABC):
    """Asks a teacher's server. Every method fails with an `EngineError`."""

    @abstractmethod
    async def model(self, timeout_s: float) -> str:
        """Names the model that it serves now."""

    @abstractmethod
    async def score(self, ids: list[int], start: int) -> tuple[list[float], Top | None]:
        """For the ids from `start` on."""

    @abstractmethod
    async def decode(self, runs: list[list[int]]) -> list[str]:
        """The text of each run of ids, with its special tokens."""


class Engine(ABC):
    """Drives one model server. Every method but `run` fails with an `EngineError`.

    Loading, receiving, releasing and restoring have no time limit of their own.
    """

    kind: str  # The program that serves, as users know it.
    name: str
    host = ""  # The server's machine, if that is not this one.
    sees_our_files = True  # The server runs as this service's user, with the same mounts.
    initial_weights = ""  # What the server holds while it is UNLABELLED, if that is known.
    starts_empty = False  # It can generate only after a `load`.
    reservation_lapse_s = 0.0  # How long a reservation outlives its holder.
    takes_some_tensors = True  # An update may lack tensors, which then keep their values.
    max_stop_strings: int | None = None  # In one request. None for any number.

    @abstractmethod
    async def run(self) -> None:
        """Keeps the server and the connections to it up, until cancelled."""

    @abstractmethod
    async def probe(self) -> ServerInfo: ...

    @abstractmethod
    async def generate(self, request: Request, take: Take) -> None:
        """Gives `take` the tokens as they come, until the request ends or `take` raises.

        It has no time limit of its own. An abort ends it with the tokens so far.
        """

    def chunk_tokens(self, request: Request) -> int:
        """The most tokens that the server may sample for this request before it gives any."""
        return request.max_new_tokens

    @abstractmethod
    async def score(self, ids: Sequence[int]) -> list[float]:
        """Gives the logprob of each id but the first, or nothing if the server cannot score."""

    async def checksum(self) -> str:
        """Reads back the weights of an idle server that has them. Empty if it cannot.

        It may leave out adapters and experts. Only two checksums of one server can be compared.
        """
        return ""

    @abstractmethod
    async def abort(self, request_ids: Collection[str] | None) -> None:
        """Asks for these requests to end, or for all. It may miss one that is on its way."""

    @abstractmethod
    async def clear(self) -> None:
        """Leaves the server idle and its prefix cache empty, or raises `Stuck`."""

    @abstractmethod
    async def load(self, path: str, version: str, *, keep_cache: bool = False) -> None:
        """Loads weights into an idle server. Only `Refused` leaves the old ones intact.

        They serve without an adapter. `keep_cache` leaves the prefix cache as it is.
        """

    @abstractmethod
    async def load_adapter(self, path: str, version: str) -> None:
        """Replaces an idle server's LoRA adapter with this one, or with none if `path` is empty.

        After an error, the version that the server reports is still true.
        """

    def adapter_fault(self, adapted: Collection[str], others: Collection[str]) -> str:
        """Why the server would not serve an adapter of these modules as peft does, or nothing.

        `others` are the rest of the model's linear modules. Names are like `layers.0.mlp.up_proj`.
        """
        return ""

    @abstractmethod
    async def relabel(self, version: str) -> None:
        """Names the weights that someone else has loaded."""

    @abstractmethod
    async def receive(
        self, broadcast: Broadcast, first_rank: int, version: str, on_bucket: Callable[[], None]
    ) -> None:
        """Takes weights from a process group into an idle server. Any error leaves them mixed."""

    @abstractmethod
    async def release(self, parts: Collection[str]) -> None:
        """Frees "weights" or "kv_cache" on an idle server. Without weights it is `RELEASED`."""

    @abstractmethod
    async def restore(self, parts: Collection[str]) -> None: ...

    async def reserve(self, *, by_force: bool) -> bool:
        """Keeps other runs off the server. Gives False if another service has done so first."""
        return True

    def restart(self) -> None:  # noqa: B027
        """Replaces a server that has stopped responding, if this engine launched it."""
