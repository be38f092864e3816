"""Runs an agent for one rollout, and replays what it had done before an interruption.

Each finished turn, reply and call is one JSON entry in the rollout's journal, which is stored with
its tokens. The entries are a stored format:

    {"turn": END, "finish": REASON}   {"reply": END}   {"call": N, "result" or "error": ...}

END is the response's length after the step. Calls go by number, since they may overlap.
"""

import asyncio
import json
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

from rolloutd.chat import Chat
from rolloutd.contexts import AgentContext, Turn
from rolloutd.data import Group, read_group, to_json
from rolloutd.errors import ToolError, brief
from rolloutd.inference.agents.calling import call_off_loop
from rolloutd.inference.agents.registry import Agent
from rolloutd.inference.draft import Draft
from rolloutd.inference.generation import Generation, GroupSetting
from rolloutd.inference.interrupt import Interrupted
from rolloutd.v1 import rollout_pb2 as pb

_TOOL_GRACE_S = 1.0  # How long a pause waits for a call. After that, it is made again later.
_MAX_RESULT_BYTES = 1 << 20


class AgentError(Exception):
    """The agent broke a rule."""


class _Ended(BaseException):
    """Unwinds the agent when no turn can follow. `except Exception` lets it pass."""


class Session(AgentContext):
    def __init__(self, agent: Agent, setting: GroupSetting, prompt: pb.Group, draft: Draft) -> None:
        self.options, self.metadata = setting.task.agent.options, {}
        self.session_id = draft.rollout.session_id
        self._agent, self._setting, self._prompt, self._draft = agent, setting, prompt, draft
        self._generation = Generation(setting, draft)
        entries = [json.loads(entry) for entry in draft.journal]
        self._steps = deque(entry for entry in entries if "call" not in entry)
        self._results = {entry["call"]: entry for entry in entries if "call" in entry}
        self._position = self._turns = self._calls = 0
        self._finish = ""  # Why the rollout ends, if it ends here.
        self._broken: BaseException | None = None  # An agent cannot catch this and carry on.

    @cached_property
    def group(self) -> Group:  # type: ignore[override]
        return read_group(self._prompt)

    async def run(self) -> None:
        """Finishes the draft, or raises."""
        try:
            await self._agent.run(self)
        except _Ended:
            pass
        except Exception:
            if self._broken is None:
                raise
        finally:
            self._generation.leave()
        if self._broken:
            raise self._broken
        if not self._turns or self._steps:
            raise AgentError("the agent returned before its turns were generated")
        try:
            metadata = to_json(self.metadata or None)
        except (TypeError, ValueError) as error:
            raise AgentError(f"the agent's metadata is not JSON: {error}") from None
        self._draft.finish(self._finish, metadata)

    async def generate(self) -> Turn:
        self._end_unless_a_turn_can_follow()
        if (entry := self._replayed("turn")) is None:
            try:
                entry = await self._generation.turn(self._position)
            except Exception as error:
                self._broken = error
                raise
        ids = self._draft.ids[self._position : entry["turn"]].tolist()
        self._position, self._finish, self._turns = entry["turn"], entry["finish"], self._turns + 1
        return Turn(
            ids=ids, finish_reason=self._finish, last=bool(self._obstacle()), _decode=self._text
        )

    async def reply(self, messages: str | Sequence[Mapping[str, Any]]) -> None:
        self._end_unless_a_turn_can_follow()
        if not self._turns:
            raise AgentError("the agent replied before the model's first turn")
        if (entry := self._replayed("reply")) is None:
            ids = await asyncio.to_thread(self._reply_ids, messages)
            if self._position + len(ids) >= self._setting.task.sampling.max_tokens:
                self._end("length")
            entry = {"reply": self._position + len(ids)}
            self._draft.add_unsampled(ids)
            self._draft.note(entry)
        self._position = entry["reply"]

    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        number, self._calls = self._calls, self._calls + 1
        if (entry := self._results.get(number)) is None:
            try:
                entry = {"call": number} | await self._attempt(function, args, kwargs)
            except Interrupted as interruption:
                self._broken = interruption
                raise
            self._draft.note(entry)
        if "error" in entry:
            raise ToolError(entry["error"])
        return entry["result"]

    async def _attempt(
        self, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> dict[str, Any]:
        timeout_s = self._agent.bounds.tool_timeout_s
        if self._setting.interrupt.is_set:
            raise Interrupted
        async with self._setting.interrupt.cutting_short(_TOOL_GRACE_S):
            try:
                async with asyncio.timeout(timeout_s) as deadline:
                    stored = json.dumps(await call_off_loop(function, args, kwargs))
            except Exception as error:  # noqa: BLE001 - the agent gets it
                late = f"it did not finish within {timeout_s:g} s"
                return {"error": late if deadline.expired() else brief(error)}
        if len(stored) > _MAX_RESULT_BYTES:
            return {"error": f"its result is over the limit of {_MAX_RESULT_BYTES} bytes"}
        return {"result": json.loads(stored)}  # Just as a replay will give it.

    def _replayed(self, kind: str) -> dict[str, Any] | None:
        if self._steps and kind not in self._steps[0]:
            self._broken = AgentError(
                "the agent took other steps than before its interruption. Put whatever is random "
                "inside context.call, or set resumable = False."
            )
            raise self._broken
        return self._steps.popleft() if self._steps else None

    def _obstacle(self) -> str:
        if self._finish not in ("", "stop"):
            return self._finish
        if self._turns >= self._agent.bounds.max_turns:
            return "max_turns"
        return (
            "length"
            if self._turns and self._position >= self._setting.task.sampling.max_tokens
            else ""
        )

    def _end_unless_a_turn_can_follow(self) -> None:
        if self._broken:
            raise self._broken
        if obstacle := self._obstacle():
            self._end(obstacle)

    def _end(self, reason: str) -> NoReturn:
        self._finish = reason
        raise _Ended

    def _reply_ids(self, messages: str | Sequence[Mapping[str, Any]]) -> list[int]:
        listed = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        if not isinstance(listed, Sequence) or not all(
            isinstance(m, Mapping) and "role" in m and isinstance(m.get("content"), str)
            for m in listed
        ):
            raise AgentError("a reply must be text, or messages that each have a role and content")
        model, limit = self._setting.model, self._agent.bounds.max_reply_tokens
        chat = Chat(model, self._setting.task.dataset)
        bounded = [{**m, "content": chat.as_plain_text(m["content"], limit)} for m in listed]
        try:
            ids = chat.reply_ids(bounded, last_id=self._draft.ids[-1])
            model.check_ids(ids)
        except ValueError as error:
            raise AgentError(f"a reply cannot be added: {error}") from None
        return ids

    def _text(self, ids: Sequence[int]) -> str:
        model = self._setting.model
        return model.decode(
            ids[:-1] if ids and ids[-1] in model.eos_ids else ids, special_tokens=True
        )
