"""Reads the conversations that a finished rollout holds only as tokens, such as a sub-agent's."""

from typing import Any

import numpy as np

from rolloutd.chat.reader import TurnReader
from rolloutd.config.task import Dataset
from rolloutd.core.group import Rollout
from rolloutd.model.files import ModelFiles


class StoredTurns:
    """All that stands before a turn becomes one user message, with the template's own words."""

    def __init__(self, model: ModelFiles) -> None:
        self._model, self._reader = model, TurnReader(model, Dataset())

    def read(self, rollout: Rollout, place: int) -> list[dict[str, Any]]:
        """The messages of one sequence's response."""
        sequence = rollout.sequences[place]
        sampled = np.zeros(len(sequence.response_ids), int)
        for number, turn in enumerate(rollout.turns, 1):
            if turn.sequence == place:
                sampled[turn.start : turn.end] = number
        ids, prompt_ids = sequence.response_ids.tolist(), sequence.prompt_ids.tolist()
        return self._reader.read_response(ids, sampled.tolist(), prompt_ids)

    def read_with_prompt(self, rollout: Rollout, place: int) -> list[dict[str, Any]]:
        prompt = self._model.decode(rollout.sequences[place].prompt_ids.tolist())
        return [{"role": "user", "content": prompt}, *self.read(rollout, place)]
