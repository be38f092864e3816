"""Finds where a response ends, so that a break in generation cannot hide the end.

An engine looks for stop strings only in the tokens of the current request. It may also report an
abort, and not a stop, when both fall on one token.
"""

from bisect import bisect_left
from collections.abc import Sequence

from rolloutd.config.task import Sampling
from rolloutd.model.files import ModelFiles


class Stops:
    def __init__(self, sampling: Sampling, model: ModelFiles) -> None:
        self.ids = model.eos_ids.union(sampling.stop_token_ids)
        self._strings = sampling.stop
        self._model = model
        # No stop string spans more tokens than it has bytes.
        self.span = max((len(string.encode()) for string in self._strings), default=0)

    def end(self, response: Sequence[int], checked: int) -> int | None:
        """The length of `response` through its first stop, given none in its first `checked`."""
        ends = []
        if not self.ids.isdisjoint(response[checked:] if checked else response):
            ends.append(
                next(i for i in range(checked, len(response)) if response[i] in self.ids) + 1
            )

        def stops_by(length: int) -> bool:
            text = self._text(response[max(0, checked - self.span) : length])
            return any(string in text for string in self._strings)

        if self._strings and stops_by(len(response)):
            ends.append(bisect_left(range(len(response)), True, lo=checked + 1, key=stops_by))
        return min(ends, default=None)

    def may_straddle(self, response: Sequence[int]) -> bool:
        """Whether a stop string could begin in `response` and end in what follows."""
        if not self._strings or not response:
            return False
        text = self._text(response[-self.span - 1 :])
        return text.endswith("\N{REPLACEMENT CHARACTER}") or any(
            text.endswith(string[:length])
            for string in self._strings
            for length in range(1, len(string))
        )

    def _text(self, ids: Sequence[int]) -> str:
        return self._model.decode(ids, special_tokens=True)
