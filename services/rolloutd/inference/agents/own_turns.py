"""An agent's `context.generate` and `context.reply`, which grow the rollout's first sequence.

After an interruption the agent starts again, and its steps are answered from the journal, in order,
until its entries run out.
"""

import asyncio
from collections import deque
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any, TypeVar

from rolloutd.core.contexts import Turn
from rolloutd.inference.agents.base import Agent, AgentError
from rolloutd.inference.agents.conversation import Conversation
from rolloutd.inference.rollouts import journal
from rolloutd.inference.rollouts.builder import RolloutBuilder
from rolloutd.inference.rollouts.generation import GroupContext
from rolloutd.inference.rollouts.recorder import Recorder
from rolloutd.model.files import DECODED_AT_ONCE

Step = TypeVar("Step", journal.OwnTurn, journal.OwnReply)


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
        entries = journal.read(builder.journal)
        self._to_replay = deque(entry for entry in entries if isinstance(entry, journal.Own))
        self._replies: list[Mapping[str, Any]] | None = None  # Rendered when a turn follows them.
        self._position = 0  # In the response. During a replay, stored tokens lie beyond it.
        self._has_generated = False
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
            turn = await self._recorder.own_turn(self._position, self._replayed(journal.OwnTurn))
            end, finish = turn.end, turn.finish
        else:  # The agent was told that a turn would follow, so it gets an empty one.
            end, finish = self._position, "length"
        ids, start = self._sequence.ids, self._position
        if end - start <= DECODED_AT_ONCE:
            message = self._conversation.add_turn(ids, start, end)
        else:
            message = await asyncio.to_thread(self._conversation.add_turn, ids, start, end)
        if end > start:
            self._recorder.note_message(self._sequence.role, message)
        self._position, self._has_generated = end, True
        self.limit_hit = "" if finish == "stop" else finish
        return Turn(
            ids=ids[start:end].tolist(),
            finish_reason=finish,
            last=bool(self._why_no_turn_follows()),
            message=deepcopy(message),
            _decode=self.text,
        )

    def reply(self, messages: str | Sequence[Mapping[str, Any]]) -> None:
        if not self._has_generated:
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
        ahead = self._to_replay
        if self._replies is not None and ahead and isinstance(ahead[0], journal.OwnReply):
            self._position = ahead.popleft().end
        return not ahead and self._position >= len(self._sequence.ids)

    async def _add_replies(self) -> bool:
        """Gives whether the waiting replies leave room for a turn."""
        if (replies := self._replies) is None:
            return True
        self._replies, limit = None, self._bounds.max_reply_tokens
        try:
            await asyncio.to_thread(self._conversation.add_replies, replies, limit)
            if stored := self._replayed(journal.OwnReply):
                self._position = stored.end
                return True
            if self._position < len(self._sequence.ids):
                raise AgentError("the agent replied inside a turn that had not ended")
            ids = await asyncio.to_thread(self._conversation.reply_ids, self._sequence.ids[-1])
        except ValueError as error:
            raise AgentError(f"a reply cannot be added: {error}") from None
        if len(ids) >= self._recorder.room(self._sequence.role, self._position):
            return False
        self._position += len(ids)
        self._sequence.add_unsampled(ids)
        self._sequence.add_images(self._conversation.reply_images)
        self._builder.note(journal.OwnReply(self._position))
        return True

    def _replayed(self, kind: type[Step]) -> Step | None:
        """The next stored step, which must be of this kind. None once the replay is over."""
        if not self._to_replay:
            return None
        if not isinstance(step := self._to_replay.popleft(), kind):
            raise AgentError(
                "the agent took other steps than before its interruption. Put whatever is random "
                "inside context.call, or set resumable = False."
            )
        return step

    def _why_no_turn_follows(self) -> str:
        return self.limit_hit or self._recorder.why_exhausted(self._sequence.role, self._position)

    def text(self, ids: Sequence[int]) -> str:
        model = self._group.model
        return model.decode(
            ids[:-1] if ids and ids[-1] in model.eos_ids else ids, special_tokens=True
        )
