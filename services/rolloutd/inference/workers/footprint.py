"""What a rollout of one task takes from a worker, as this service has seen so far."""

from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rolloutd.config.task import Task

_TURNS_AVERAGED = 2048
_PEAKS_KEPT = 256
_DOUBT_KEPT = 0.8  # Each rollout that ends multiplies the doubt by this.
_HORIZONS = np.linspace(0, 1, 9)[:, None]  # As shares of a rollout's whole growth.


class TurnCost(NamedTuple):
    context_tokens: float = 0  # At the turn's end, without the prompt that the group shares.
    added_tokens: float = 0  # Since the end of the turn before.
    sampled_tokens: float = 0
    request_s: float = 0
    tool_s: float = 0  # The wait for tools before the turn.


class Footprint:
    """Means over the task's recent turns, and the sizes that its recent rollouts have reached.

    Young rollouts say little about how large they will grow. So until some have ended, each is
    taken to reach all that the task allows.
    """

    def __init__(self, task: Task) -> None:
        self.has_turns = task.agent.name != "single_turn"
        self.turn = TurnCost()
        self.response_tokens = 0.0  # The mean of a rollout.
        self._max_tokens = task.sampling.max_tokens
        self._turns = self._rollouts = 0
        self._peaks: deque[int] = deque(maxlen=_PEAKS_KEPT)
        self._sorted_peaks = np.zeros(1)
        self._doubt = 1.0  # The chance that a rollout reaches the limit, whatever others have done.

    @property
    def decoding_share(self) -> float:
        """Of a rollout's time, the part in which it has a request open."""
        turn = self.turn
        return turn.request_s / (turn.request_s + turn.tool_s) if turn.tool_s else 1

    @property
    def margin_tokens(self) -> float:
        """What a rollout needs beyond its context: its next turn, and room for ended contexts.

        An engine evicts by age. So a context outlasts a usual wait for a tool only if there is also
        room for those of all the rollouts that end meanwhile.
        """
        ended = (1 - self.decoding_share) * self.turn.added_tokens
        return self.turn.sampled_tokens + ended

    def typical_tokens(self, max_length: int) -> float:
        """What a live rollout needs, on average over its life."""
        guess = min(self._max_tokens, max_length) / 2
        mean = self._doubt * guess + (1 - self._doubt) * self.turn.context_tokens
        return mean + self.margin_tokens

    def forecast(self, contexts: list[int], max_length: int) -> NDArray[np.float64]:
        """What rollouts of these sizes will need together, now and as they grow and end."""
        limit, peaks = min(self._max_tokens, max_length), self._sorted_peaks
        growth = self._doubt * limit + (1 - self._doubt) * peaks.mean()
        sizes = np.array(contexts) + _HORIZONS * growth
        reaching = (1 - self._doubt) * (1 - peaks.searchsorted(sizes) / len(peaks))
        reaching += self._doubt * (sizes <= np.maximum(limit, sizes[0]))
        needs: NDArray[np.float64] = (sizes + self.margin_tokens) * reaching / reaching[0]
        return np.asarray(needs.sum(axis=1))

    def allow(self, max_tokens: int) -> None:
        """Under a raised limit, the rollouts that have ended say little about the coming ones."""
        if max_tokens > self._max_tokens:
            self._max_tokens, self._doubt = max_tokens, 1.0

    def add_turn(self, cost: TurnCost) -> None:
        self._turns = count = min(self._turns + 1, _TURNS_AVERAGED)
        pairs = zip(self.turn, cost, strict=True)
        self.turn = TurnCost(*[mean + (own - mean) / count for mean, own in pairs])

    def add_rollout(self, response_tokens: int, largest_context: int) -> None:
        self._rollouts += 1
        self.response_tokens += (response_tokens - self.response_tokens) / self._rollouts
        if self.has_turns:
            self._peaks.append(largest_context)
            self._sorted_peaks = np.sort(self._peaks)
            self._doubt = max(self._doubt * _DOUBT_KEPT, 1e-6)
