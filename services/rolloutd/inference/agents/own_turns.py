"""An agent's `context.generate` and `context.reply`, which grow the rollout's first sequence.

Each finished turn and reply is one JSON entry in the rollout's journal, which is a stored format:

    {"turn": END, "finish": REASON}    {"reply": END}

END is the response's length after the step. After an interruption the agent starts again, and its
steps are answered from these entries, in order, until they run out.
"""

import asyncio
import json
from collections import deque
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from rolloutd.core.contexts import Turn
from rolloutd.inference.agents.base import Agent, AgentError
from rolloutd.inference.agents.conversation import Conversation
from rolloutd.inference.rollouts.builder import RolloutBuilder
from rolloutd.inference.rollouts.generation import GroupContext
from rolloutd.inference.rollouts.recorder import Recorder
from rolloutd.model.files import DECODED_AT_ONCE


class OwnTurns:
    """Its caller takes one step at a time. A step that breaks a rule raises `AgentError`."""

    def __init__(
        self,
        agent: Agent,
        group: GroupContext,
        prompt_json: str,
        builder: RolloutBuilder,
        recorder: Recorder,
    ) -> None:
        self._bounds, self._group = agent.bounds, group
        self._builder, self._recorder, self._sequence = builder, recorder, recorder.own_sequence
        self._conversation = Conversation(agent.chat_format, prompt_json, group.prompt_ids)
        entries = map(json.loads, builder.journal)
        self._to_replay = deque(entry for entry in entries if "turn" in entry or "reply" in entry)
        self._replies: list[Mapping[str, Any]] | None = None  # Rendered when a turn follows them.
        self._position = 0  # In the response. During a replay, stored tokens lie beyond it.
        self._count = 0
        self.limit_hit = ""  # The finish reason, once a limit has cut a turn or refused a step.

    @property
    def messages(self) -> list[dict[str, Any]]:
        return self._conversation.messages

    @property
    def decoded_response(self) -> str:
        """Empty unless reading the turns has decoded all of the response already."""
        return self._conversation.text_up_to.get(len(self._sequence.ids), "")

    def check_limits(self) -> bool:
        """Gives whether another turn may follow. If none may, `limit_hit` says why."""
        self.limit_hit = self._why_no_turn_follows()
        return not self.limit_hit

    async def generate(self) -> Turn:
        if await self._add_replies():
            turn = await self._recorder.own_turn(self._position, self._replayed("turn"))
            end, finish = turn.end, turn.finish
        else:  # The agent was told that a turn would follow, so it gets an empty one.
            end, finish = self._position, "length"
        ids, start = self._sequence.ids, self._position
        if end - start <= DECODED_AT_ONCE:
            message = self._conversation.add_turn(ids, start, end)
        else:
            message = await asyncio.to_thread(self._conversation.add_turn, ids, start, end)
        self._position, self._count = end, self._count + 1
        self.limit_hit = "" if finish == "stop" else finish
        return Turn(
            ids=ids[start:end].tolist(),
            finish_reason=finish,
            last=bool(self._why_no_turn_follows()),
            message=deepcopy(message),
            _decode=self._text,
        )

    def reply(self, messages: str | Sequence[Mapping[str, Any]]) -> None:
        if not self._count:
            raise AgentError("the agent replied before the model's first turn")
        listed = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        if not isinstance(listed, Sequence) or not all(
            isinstance(m, Mapping) and "role" in m and isinstance(m.get("content"), str | list)
            for m in listed
        ):
            raise AgentError("a reply must be text, or messages that each have a role and content")
        self._replies = [*(self._replies or ()), *map(dict, listed)]
        self.check_limits()

    def finish_replay(self) -> bool:
        """For an agent that has returned. Gives whether it took every step that is stored."""
        if self._replies is not None:
            self._replay_replies()
        return not self._to_replay and self._position >= len(self._sequence.ids)

    async def _add_replies(self) -> bool:
        """Gives whether the waiting replies leave room for a turn."""
        if (replies := self._replies) is None:
            return True
        self._replies, limit = None, self._bounds.max_reply_tokens
        try:
            await asyncio.to_thread(self._conversation.add_replies, replies, limit)
            if self._replay_replies():
                return True
            self._replayed("reply")  # It raises if a turn was stored in their place.
            if self._position < len(self._sequence.ids):
                raise AgentError("the agent replied inside a turn that had not ended")
            ids = await asyncio.to_thread(self._conversation.reply_ids, self._sequence.ids[-1])
        except ValueError as error:
            raise AgentError(f"a reply cannot be added: {error}") from None
        if len(ids) >= self._tokens_left:
            return False
        self._position += len(ids)
        self._sequence.add_unsampled(ids)
        self._sequence.add_images(self._conversation.reply_images)
        self._builder.note({"reply": self._position})
        return True

    def _replay_replies(self) -> bool:
        """Gives whether they were stored."""
        if is_stored := bool(self._to_replay) and "reply" in self._to_replay[0]:
            self._position = self._to_replay.popleft()["reply"]
        return is_stored

    def _replayed(self, kind: str) -> dict[str, Any] | None:
        """The next stored step, which must be of this kind. None once the replay is over."""
        if self._to_replay and kind not in self._to_replay[0]:
            raise AgentError(
                "the agent took other steps than before its interruption. Put whatever is random "
                "inside context.call, or set resumable = False."
            )
        return self._to_replay.popleft() if self._to_replay else None

    def _why_no_turn_follows(self) -> str:
        if self.limit_hit:
            return self.limit_hit
        turns = self._count + len(self._recorder.asked)
        if turns >= self._bounds.max_turns:
            return "max_turns"
        return "length" if turns and self._tokens_left <= 0 else ""

    @property
    def _tokens_left(self) -> int:
        """Unlike the recorder's count, it leaves out what a replay has yet to reach."""
        used = self._position + self._recorder.asked_tokens
        return self._group.task.sampling.max_tokens - used

    def _text(self, ids: Sequence[int]) -> str:
        model = self._group.model
        return model.decode(
            ids[:-1] if ids and ids[-1] in model.eos_ids else ids, special_tokens=True
        )
