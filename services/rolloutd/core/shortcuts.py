"""A rollout holds its tokens in `sequences` alone. `rollout.response_ids` and the like lead there.

They do so only for a *plain* rollout, which is one sequence that follows the group's prompt.
"""

from copy import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutd.core.sequence import ARRAYS, UNSET, Sequence, only_step
from rolloutd.errors import InvalidRequest


class Sequences(list[Sequence]):
    """A rollout's sequences. It knows which of them have their prompt from the group."""

    prompt_ids: NDArray[np.int32] = UNSET  # The group's.
    images: list[bytes] = UNSET

    @property
    def is_plain(self) -> bool:
        return len(self) == 1 and self[0].prompt_ids is self.prompt_ids

    def follow(self, prompt_ids: NDArray[np.int32], images: list[bytes]) -> None:
        """Gives the group's prompt to each sequence that has none of its own."""
        for one in self:
            if one.prompt_ids is UNSET or one.prompt_ids is self.prompt_ids:
                one.prompt_ids = prompt_ids
                if not one.images or one.images is self.images:
                    one.images = images
        self.prompt_ids, self.images = prompt_ids, images

    def copied(self) -> "Sequences":
        own = copy(self)
        own[:] = map(copy, self)
        return own


def as_sequences(given: list[Sequence], arrays: dict[str, Any], step: int | None) -> Sequences:
    """Takes what a caller gave a rollout: its `sequences`, its own arrays, and its `model_step`."""
    # `dataclasses.replace` passes a plain rollout's sequence back beside its arrays. Those count.
    if given is UNSET or (arrays and isinstance(given, Sequences) and given.is_plain):
        if not {"response_ids", "logprobs"} <= arrays.keys():
            raise TypeError("a rollout needs response_ids and logprobs, or sequences, or messages")
        only = Sequence(**arrays, model_step=step)
        if not isinstance(given, Sequences):
            return Sequences([only])
        sequences = given.copied()
        vars(sequences[0]).update({name: getattr(only, name) for name in ARRAYS})
        return sequences
    if arrays:
        raise InvalidRequest(f"a rollout with sequences takes no {' or '.join(arrays)}")
    if not given or not all(isinstance(one, Sequence) for one in given):
        raise InvalidRequest("a rollout's sequences must be one or more rolloutd.Sequence")
    if step not in (None, only_step(given)):
        raise InvalidRequest("model_step disagrees with the sequences; give it to each of them")
    sequences = Sequences(given)
    return sequences.copied() if sequences.is_plain else sequences


def shortcut(name: str) -> property:
    """Stands for one of the arrays of a plain rollout's sequence."""

    def only(sequences: Sequences) -> Sequence:
        if sequences.is_plain:
            return sequences[0]
        own_prompt = "a prompt of its own, such as one with its agent's system message"
        has = f"{len(sequences)} sequences" if len(sequences) > 1 else own_prompt
        raise InvalidRequest(
            f"this rollout has {has}, so it has no {name}. Read that from each of "
            "rollout.sequences."
        )

    def write(rollout: Any, value: Any) -> None:
        if "_sequences" in vars(rollout):
            setattr(only(rollout._sequences), name, value)
        else:  # It is an argument of `__init__`, which `__post_init__` will take from there.
            vars(rollout)[name] = value

    return property(lambda rollout: getattr(only(rollout._sequences), name), write)
