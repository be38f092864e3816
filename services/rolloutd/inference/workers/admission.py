"""How many rollouts one worker takes, and which of them may send their next request.

A rollout that waits for a tool needs no slot, but its context must stay in the engine's prefix
cache, or its next turn computes all of it again. So a worker takes rollouts until either its slots
or its memory would be full:

- A rollout is *resident* while its context counts against the memory. Another becomes resident
  once all would fit, now and as they grow: see `Footprint.forecast`.
- If the residents outgrow the memory all the same, the youngest are *held* between turns.
- Held rollouts go on in the order of their groups' ages, and none is passed over. If the worker
  idles meanwhile, the residents that have waited longest for their tools make room.

Nothing here depends on the length of a second, so it suits engines and tools of any speed.
"""

import asyncio
import bisect
import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from rolloutd.inference.engines.base import ServerInfo
from rolloutd.inference.workers.footprint import Footprint

_MOST_SLOTS = 512
# Memory is the usual limit. This one is for tools that slow down under load, and would otherwise
# draw ever more rollouts.
_MOST_ROLLOUTS_A_SLOT = 64
_FILLED = 0.95  # The share of the memory to use. The rest is for replies above the mean size.

_serials = itertools.count()


def with_queue(rollouts: float) -> int:
    """A short queue keeps the server full while reports and new leases travel."""
    return max(1, int(rollouts * 9 / 8))


@dataclass(eq=False)
class Allocation:
    """One rollout's share of a worker. Its owner sets the two sizes before each request."""

    footprint: Footprint
    group_id: int
    prompt_tokens: int = 0  # The tokens that it shares with the rest of its group.
    own_tokens: int = 0
    was_resident: bool = False  # It left for an update or a pause, which its cache may outlast.
    # By worker: the data-parallel rank that has its cache there.
    dp_ranks: dict["Admission", int] = field(default_factory=dict)
    serial: int = field(default_factory=lambda: next(_serials))
    let_in: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def rank(self) -> tuple[int, int]:
        return self.group_id, self.serial


@dataclass(frozen=True)
class _Charge:
    """What a resident counts for, beside its group's prompt."""

    tokens: int
    prompt: tuple[int, int]  # The group's id, and the prompt's tokens.


def _charge_for(rollout: Allocation) -> _Charge:
    tokens = rollout.own_tokens + int(rollout.footprint.margin_tokens)
    return _Charge(tokens, (rollout.group_id, rollout.prompt_tokens))


class Admission:
    def __init__(self, footprints: Collection[Footprint], max_concurrency: int | None) -> None:
        self.info = ServerInfo("", max_length=0, max_running=1)
        self._filled_tokens = 0
        self._footprints = footprints
        self._fixed = max_concurrency
        self._counts: Counter[Footprint] = Counter()  # Of rollouts, by task.
        self._on_dp_rank: Counter[int] = Counter()
        self._residents: dict[Allocation, _Charge] = {}  # The longest idle is first.
        self._prompts: Counter[tuple[int, int]] = Counter()
        self._held: list[Allocation] = []  # By rank.
        self._requests, self._idle_since = 0, time.monotonic()
        self._idle_timer: asyncio.TimerHandle | None = None

    @property
    def rollouts(self) -> int:
        return self._counts.total()

    @property
    def held(self) -> int:
        return len(self._held)

    @property
    def capacity(self) -> int:
        """How many rollouts to ask the buffer for."""
        if self._fixed:
            return self._fixed
        counts = self._counts or Counter(self._footprints)
        decoding = sum(n * one.decoding_share for one, n in counts.items()) / counts.total()
        wanted = min(self.info.max_running, _MOST_SLOTS) / max(decoding, 1 / _MOST_ROLLOUTS_A_SLOT)
        if self.info.cache_tokens and any(one.has_turns for one in counts):
            each = sum(n * one.typical_tokens(self.info.max_length) for one, n in counts.items())
            prompts = sum([tokens for _, tokens in self._prompts]) / max(1, len(self._residents))
            fitting = self._memory / max(1, each / counts.total() + prompts)
            evicted = self.rollouts - len(self._residents) - self.held
            wanted = min(wanted, fitting + evicted)
        return with_queue(wanted)

    @property
    def fullness(self) -> float:
        return self.rollouts / self.capacity

    @property
    def context_tokens(self) -> int:
        """Of the residents, with each group's prompt counted once."""
        own = sum([rollout.own_tokens for rollout in self._residents])
        return own + sum([tokens for _, tokens in self._prompts])

    def join(self, rollout: Allocation) -> None:
        self._counts[rollout.footprint] += 1
        if self not in rollout.dp_ranks:
            ranks = range(self.info.dp_ranks)
            rollout.dp_ranks[self] = min(ranks, key=self._on_dp_rank.__getitem__)
        self._on_dp_rank[rollout.dp_ranks[self]] += 1

    def dp_rank(self, rollout: Allocation) -> int | None:
        """Where all the rollout's requests go. The server may have restarted with fewer ranks."""
        return rollout.dp_ranks[self] % self.info.dp_ranks if self.info.dp_ranks > 1 else None

    def leave(self, rollout: Allocation) -> None:
        self._on_dp_rank[rollout.dp_ranks[self]] -= 1
        self._counts[rollout.footprint] -= 1
        if not self._counts[rollout.footprint]:
            del self._counts[rollout.footprint]
        rollout.was_resident = rollout in self._residents
        self._release(rollout)
        self._let_in()

    def may_go(self, rollout: Allocation) -> bool:
        """Whether the rollout may send a request now. If not, `hold` waits until it may."""
        was_resident = rollout.was_resident or rollout in self._residents
        rollout.was_resident = False
        if was_resident or not self._guards_memory:
            self._charge(rollout)
            if not (self._guards_memory and self._overflows(rollout)):
                return True
            self._release(rollout)
            self._let_in()
        elif not (self._held and self._held[0].rank < rollout.rank) and self._fits(rollout):
            self._charge(rollout)
            return True
        return False

    async def hold(self, rollout: Allocation) -> None:
        rollout.let_in.clear()
        bisect.insort(self._held, rollout, key=lambda one: one.rank)
        try:
            self._let_in()
            await rollout.let_in.wait()
        finally:
            if not rollout.let_in.is_set():
                self._held.remove(rollout)

    @contextmanager
    def requesting(self, rollout: Allocation) -> Iterator[None]:
        self._requests += 1
        if self._idle_timer:
            self._idle_timer.cancel()
        self._idle_timer = None
        try:
            yield
        finally:
            self._requests, self._idle_since = self._requests - 1, time.monotonic()
            if rollout in self._residents:
                self._residents[rollout] = self._residents.pop(rollout)
            self._let_in()

    @property
    def _guards_memory(self) -> bool:
        """Without turns there is no cache to lose, and the engine's own queue does better."""
        is_automatic = self.info.cache_tokens and not self._fixed
        return bool(is_automatic) and any(one.has_turns for one in self._counts)

    @property
    def _memory(self) -> float:
        return _FILLED * self.info.cache_tokens

    def _fits(self, rollout: Allocation) -> bool:
        if not self._residents:
            return True
        own = _charge_for(rollout)
        new_prompt = 0 if own.prompt in self._prompts else rollout.prompt_tokens
        if self._filled_tokens + new_prompt + own.tokens > self._memory:
            return False
        contexts = defaultdict(list)
        for one in (*self._residents, rollout):
            contexts[one.footprint].append(one.own_tokens)
        needs = [task.forecast(sizes, self.info.max_length) for task, sizes in contexts.items()]
        prompts = new_prompt + sum([tokens for _, tokens in self._prompts])
        return bool(prompts + np.sum(needs, axis=0).max() <= self._memory)

    def _overflows(self, rollout: Allocation) -> bool:
        """Whether the memory would be too full even without the residents that are younger."""
        excess = self._filled_tokens - self._memory
        if excess <= 0:
            return False
        younger = [charge for one, charge in self._residents.items() if one.rank > rollout.rank]
        prompts = {charge.prompt for charge in younger if charge.prompt[0] != rollout.group_id}
        freed = sum(charge.tokens for charge in younger) + sum(tokens for _, tokens in prompts)
        return freed < excess and len(younger) < len(self._residents) - 1

    def _charge(self, rollout: Allocation) -> None:
        self._release(rollout)
        charge = self._residents[rollout] = _charge_for(rollout)
        prompt = 0 if charge.prompt in self._prompts else rollout.prompt_tokens
        self._prompts[charge.prompt] += 1
        self._filled_tokens += charge.tokens + prompt

    def _release(self, rollout: Allocation) -> None:
        if charge := self._residents.pop(rollout, None):
            self._prompts[charge.prompt] -= 1
            self._filled_tokens -= charge.tokens
            if not self._prompts[charge.prompt]:
                del self._prompts[charge.prompt]
                self._filled_tokens -= charge.prompt[1]

    def _let_in(self) -> None:
        while self._held and (not self._guards_memory or self._fits(self._held[0])):
            self._charge(rollout := self._held.pop(0))
            self._idle_since = time.monotonic()  # It is about to send its request.
            rollout.let_in.set()
        if self._held and not (self._requests or self._idle_timer):
            left_s = self._idle_since + self._held[0].footprint.turn.request_s - time.monotonic()
            self._idle_timer = asyncio.get_running_loop().call_later(left_s, self._make_room)

    def _make_room(self) -> None:
        """Evicts the longest idle residents. It runs when the worker has idled for a whole turn."""
        self._idle_timer = None
        while self._held and not self._fits(self._held[0]):
            self._release(next(iter(self._residents)))
        self._let_in()
