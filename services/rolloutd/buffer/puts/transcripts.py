"""Gives tokens to a rollout that was put as messages alone, through the task's chat template.

No weights of the run sampled its turns. So they have mask 1 with model step -1, and NaN for their
logprobs: a loss that takes a ratio to those fails loudly, where any number would be believed.
"""

import json
from itertools import pairwise

import numpy as np

from rolloutd.buffer.datasets.messages import Message, read_messages
from rolloutd.chat import Chat
from rolloutd.config.section import suggest
from rolloutd.config.task import Dataset
from rolloutd.core import packing
from rolloutd.core.group import to_json
from rolloutd.core.messages import pack_messages, unpack_messages
from rolloutd.core.nesting import is_too_deep
from rolloutd.model.files import ModelFiles
from rolloutd.v1 import rollout_pb2 as pb

_ROLES = "system", "developer", "user", "assistant", "tool"


def lacks_tokens(rollout: pb.Rollout) -> bool:
    # Reading a field of bytes copies it, so the one that is most often short comes first.
    return not (
        rollout.response_model_steps.lengths or rollout.sequences or rollout.response_ids
    ) and bool(rollout.messages_json)


def _is_empty(message: Message) -> bool:
    has_more = message.get("tool_calls") or message.get("reasoning_content")
    return not (message["content"].strip() or has_more)


class Transcriber:
    """For one task. It blocks, and raises ValueError with the cause."""

    def __init__(self, model: ModelFiles, dataset: Dataset) -> None:
        self._model, self._chat, self._tools = model, Chat(model, dataset), dataset.tools

    def add_tokens(self, group: pb.Group) -> None:
        """A group with no messages of its own takes those before its rollouts' first turns."""
        if group.images:
            raise ValueError("it has images, so its rollouts need their tokens")
        prompt = given = self._read(group.messages_json, "")
        for place, rollout in enumerate(group.rollouts):
            try:
                if lacks_tokens(rollout):
                    messages = self._read(rollout.messages_json, rollout.response)
                    turns = [n for n, one in enumerate(messages) if one["role"] == "assistant"]
                    if not turns:
                        raise ValueError("none of its messages is the assistant's")
                    own = given + messages[: turns[0]]
                    if own != (prompt := prompt or own):
                        raise ValueError("its messages before the first turn are not the group's")
                    self._write(rollout, prompt, messages[turns[0] : turns[-1] + 1])
            except ValueError as error:
                raise ValueError(f"rollout {place}: {error}") from None
        if not given:
            group.messages_json = to_json(prompt)
        if not group.prompt_ids:
            group.prompt_ids = packing.pack_ids(self._chat.prompt_ids(prompt, self._tools))

    def _read(self, text: str, response: str) -> list[Message]:
        try:
            given = json.loads(text or "[]")
        except RecursionError:
            given = None
        is_list = isinstance(given, list) and all(isinstance(one, dict) for one in given)
        if not is_list or is_too_deep(given):
            raise ValueError("messages must be a JSON array of objects")
        messages = read_messages(unpack_messages(text, response)) if given else []
        if any("images" in one for one in messages):
            raise ValueError("it has images, so it needs its tokens")
        for role in (one["role"] for one in messages if one["role"] not in _ROLES):
            raise ValueError(f"a message has the role {role!r:.60}; {suggest(role, _ROLES)}")
        return messages

    def _write(self, rollout: pb.Rollout, prompt: list[Message], messages: list[Message]) -> None:
        """Each turn follows the earlier ones as they were written, as in a sampled rollout."""
        chat, ids, mask = self._chat, list[int](), list[int]()
        if not prompt:
            raise ValueError("no message comes before the assistant's")
        plain = [one | {"content": chat.without_special_tokens(one["content"])} for one in messages]
        roles = [one["role"] for one in messages]
        if ("assistant", "assistant") in pairwise(roles):
            raise ValueError("two of the assistant's messages follow each other")
        if any(one["role"] == "assistant" and _is_empty(one) for one in messages):
            raise ValueError("an assistant's message is empty, which would teach saying nothing")
        whole, done = [*prompt, *plain], 0
        for end in (len(prompt) + n for n, role in enumerate(roles, 1) if role == "assistant"):
            replies = whole[done : end - 1]
            gap = chat.reply_ids(whole[:done], replies, ids[-1], self._tools) if ids else []
            turn = chat.turn_ids(chat.with_calls_shown(whole[:end]), self._tools)
            ids, mask, done = ids + gap + turn, mask + [0] * len(gap) + [1] * len(turn), end
        if rollout.finish_reason in (pb.FINISH_REASON_LENGTH, pb.FINISH_REASON_CONTEXT_LIMIT):
            del ids[-1], mask[-1]  # It was cut off, and must not teach the model to stop there.
        rollout.response_ids = packing.pack_ids(ids)
        rollout.logprobs = packing.pack_logprobs(np.where(mask, np.nan, 0))
        rollout.response_mask.CopyFrom(packing.pack_runs(mask))
        rollout.response_model_steps.CopyFrom(packing.pack_runs([packing.NOT_SAMPLED] * len(ids)))
        rollout.response = self._model.decode(ids)
        rollout.messages_json = to_json(pack_messages(messages, rollout.response))
