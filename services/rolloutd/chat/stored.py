"""Reads the conversations that a finished rollout holds only as tokens, such as a sub-agent's."""

from typing import Any

from rolloutd.chat.reader import TurnReader, ids_before
from rolloutd.config.task import Dataset
from rolloutd.core.group import Rollout
from rolloutd.model.files import ModelFiles


class StoredTurns:
    def __init__(self, model: ModelFiles) -> None:
        self._model, self._reader = model, TurnReader(model, Dataset())

    def read(self, rollout: Rollout, place: int) -> list[dict[str, Any]]:
        """The messages of one sequence.

        All that stands before a turn becomes one user message, with the template's own words.
        """
        sequence = rollout.sequences[place]
        prompt, ids = sequence.prompt_ids.tolist(), sequence.response_ids.tolist()
        messages: list[dict[str, Any]] = []
        done = calls = 0
        for _, start, end in (turn for turn in rollout.turns if turn.sequence == place):
            if given := ([] if messages else prompt) + ids[done:start]:
                messages.append({"role": "user", "content": self._model.decode(given)})
            before = ids_before(prompt, ids, start)
            messages.append(self._reader.read(ids[start:end], before, earlier_calls=calls))
            done, calls = end, calls + len(messages[-1].get("tool_calls", ()))
        return messages
