"""Which worker a rollout goes to.

Rollouts of one group share their prompt's prefill if they share a worker. But they also tend to be
long or short together, so whole groups load the workers unevenly. The first matters when the prompt
is a fair part of the work, and the second when it is not.

Within a data-parallel server each rank has its own cache, so a rollout also stays on one rank.
"""

from collections.abc import Sequence

from rolloutd.inference.rollouts.sequence_builder import SequenceBuilder
from rolloutd.inference.workers.worker import Worker

_SPREAD_FROM = 10  # Response tokens for each prompt token.
_IMBALANCE = 1 / 32  # Of a worker's capacity: the most that sharing a prefill is worth.


class Placement:
    """Places the rollouts of one group."""

    def __init__(self, prompt_tokens: int, response_tokens: float) -> None:
        """`response_tokens` is the mean of the task's rollouts."""
        self._shares_prefill = response_tokens < _SPREAD_FROM * prompt_tokens
        self._cached_on: Worker | None = None
        self._kept: dict[SequenceBuilder, tuple[Worker, str]] = {}  # Each cache's place and salt.

    def home_of(self, sequence: SequenceBuilder) -> Worker | None:
        """Under `keep_cache`, the worker whose cache holds the tokens that it has sampled."""
        return self._kept[sequence][0] if sequence.ids and sequence in self._kept else None

    def cache_salt(self, sequence: SequenceBuilder, worker: Worker) -> str:
        """A sequence keeps its salt through updates, so it alone goes on with an older cache."""
        if not worker.loader.cache_salt:
            return ""
        if self.home_of(sequence) is not worker:
            self._kept[sequence] = worker, worker.loader.cache_salt
        return self._kept[sequence][1]

    def choose(self, ready: Sequence[Worker], *, has_tokens: bool, together: bool) -> Worker:
        """With `together`, the group's rollouts share a worker whatever that costs."""
        choice = min(ready, key=lambda worker: worker.admission.fullness)
        if not together and (has_tokens or not self._shares_prefill):
            return choice
        cached = self._cached_on
        if cached is None or cached not in ready or not (together or _is_near(cached, choice)):
            self._cached_on = cached = choice
        return cached


def _is_near(worker: Worker, emptiest: Worker) -> bool:
    own = worker.admission
    return own.rollouts - emptiest.admission.rollouts < own.capacity * _IMBALANCE
