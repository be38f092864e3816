"""A fleet of engines on paper, which shares its work evenly. It has the simulator's costs."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rolloutd.simulator.settings import Settings

_ENDING_AT_ONCE = 1 / 24  # Of the running requests. Fewer would be more exact, and slower.

REQUEST = np.dtype(
    [
        *((name, np.int64) for name in ("group_id", "rollout_id", "prompt", "tokens", "length")),
        ("uncached", np.float64),  # Tokens to prefill before it decodes.
    ]
)


@dataclass(eq=False)
class Engines:
    settings: Settings
    count: float  # A slice of a larger run may have a part of an engine.

    def __post_init__(self) -> None:
        self.requests: NDArray[np.void] = np.empty(0, REQUEST)  # Oldest first.
        self.generated_tokens = 0

    def add(self, requests: NDArray[np.void]) -> None:
        self.requests = np.concatenate([self.requests, requests])

    def remove(self, chosen: NDArray[np.bool_]) -> NDArray[np.void]:
        removed, self.requests = self.requests[chosen], self.requests[~chosen]
        return removed

    def decode(self, most_s: float) -> float:
        """Plays steps until some requests end or `most_s` has passed. Gives the seconds taken."""
        if not len(self.requests):
            return most_s
        settings, fitting = self.settings, self._running()
        running, waiting = self.requests[:fitting], self.requests[fitting:]
        # A request that waits for memory loses its cache.
        waiting["uncached"] = np.maximum(waiting["uncached"], waiting["tokens"])
        prefill_s = running["uncached"].sum() / self.count * settings.prefill_s_per_token
        running["uncached"] = 0
        left = running["length"] - running["tokens"]
        contexts = running["prompt"] + running["tokens"]
        ending = int(len(left) * _ENDING_AT_ONCE)
        steps_in_time = most_s / self._step_s(len(left), contexts.sum())
        steps = max(1, int(min(np.partition(left, ending)[ending], steps_in_time)))
        gained = np.minimum(left, steps)
        running["tokens"] += gained
        self.generated_tokens += int(gained.sum())
        context_tokens = (gained * (contexts + gained / 2)).sum()
        return float(prefill_s + steps * self._step_s(gained.sum() / steps, context_tokens / steps))

    def _running(self) -> int:
        """How many of the requests fit the slots and the memory."""
        slots = round(self.count * self.settings.max_running_requests)
        sizes = (self.requests["prompt"] + self.requests["tokens"])[:slots].cumsum()
        return max(1, int(sizes.searchsorted(self.count * self.settings.max_total_tokens)))

    def _step_s(self, requests: float, context_tokens: float) -> float:
        settings, busy = self.settings, min(self.count, max(1, requests))
        own = settings.step_s_per_request * requests
        return settings.step_s + (own + settings.step_s_per_context_token * context_tokens) / busy
