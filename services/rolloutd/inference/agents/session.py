"""Runs an agent for one rollout, and replays what it had done before an interruption.

Each finished turn, reply and call is one JSON entry in the rollout's journal, which is stored with
its tokens. The entries are a stored format:

    {"turn": END, "finish": REASON}   {"reply": END}   {"call": N, "result" or "error": ...}

END is the response's length after the step. Calls go by number, since they may overlap. The
recorder has entries of its own for the turns that are asked for at the endpoint.
"""

import asyncio
import json
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from rolloutd.core.contexts import Endpoint, Turn
from rolloutd.core.group import Group, read_group, to_json
from rolloutd.errors import ToolError, brief
from rolloutd.inference.agents.calling import call_off_loop
from rolloutd.inference.agents.conversation import Conversation
from rolloutd.inference.agents.errors import AgentError
from rolloutd.inference.agents.isolation import Isolated, Outcome, isolated, leaves, with_place
from rolloutd.inference.agents.outlet import Host, Outlet
from rolloutd.inference.agents.program import Clock, ProgramContext
from rolloutd.inference.agents.registry import Agent
from rolloutd.inference.agents.workdirs import Workdir
from rolloutd.inference.interrupt import Interrupted
from rolloutd.inference.rollouts.builder import RolloutBuilder
from rolloutd.inference.rollouts.generation import GroupContext
from rolloutd.inference.rollouts.recorder import Recorder
from rolloutd.inference.teacher.pool import drop_scores
from rolloutd.model.files import DECODED_AT_ONCE
from rolloutd.v1 import rollout_pb2 as pb

log = logging.getLogger(__name__)

_TOOL_GRACE_S = 1.0  # How long an interrupt waits for a call. The next node makes it again.
_MAX_RESULT_BYTES = 24 << 20  # Room for an image as a data URI.


class _Ended(BaseException):
    """Unwinds the agent when no turn can follow. `except Exception` lets it pass."""


class Session(ProgramContext):
    """The context that an agent gets, for one run of it on this service.

    The agent's steps are first answered from the journal, and only then made. Once the session is
    broken or over, nothing that the agent does can change the rollout.
    """

    def __init__(
        self,
        agent: Agent,
        context: GroupContext,
        prompt: pb.Group,
        builder: RolloutBuilder,
        *,
        host: Host,
        workdir: Workdir,
        idle_s: float,
    ) -> None:
        """The agent fails if it takes no step for `idle_s`."""
        self._idle_limit_s = idle_s
        self.options, self.metadata = context.task.agent.options, {}
        self.session_id = builder.rollout.session_id
        self._agent, self._context, self._prompt, self._builder = agent, context, prompt, builder
        self._recorder = Recorder(context, builder, agent.bounds.max_turns)
        self._sequence, self._workdir = self._recorder.own_sequence, workdir
        self._outlet = Outlet(host, agent, context, self._recorder, self._break)
        self._conversation = Conversation(
            agent.chat_format, prompt.messages_json, context.prompt_ids
        )
        self._replies: list[Mapping[str, Any]] | None = None  # Rendered when a turn follows them.
        self._generating = False
        entries = [json.loads(entry) for entry in builder.journal]
        self._steps = deque(entry for entry in entries if "turn" in entry or "reply" in entry)
        self._results = {entry["call"]: entry for entry in entries if "call" in entry}
        self._position = self._turns = self._calls = 0
        self._finish = ""  # Why the rollout ends, if it ends here.
        self._broken: BaseException | None = None  # An agent cannot catch this and carry on.
        self._is_over = False  # A task that the agent leaves behind may not touch the rollout.
        self._refusals = 0
        self._open_steps, self._last_step_at = 0, time.monotonic()

    @cached_property
    def group(self) -> Group:  # type: ignore[override]
        return read_group(self._prompt)

    @property
    def endpoint(self) -> Endpoint:
        self._check_it_is_running()
        return self._outlet.endpoint

    @property
    def workdir(self) -> Path:
        self._check_it_is_running()
        return self._workdir.make()

    @property
    def ran_out(self) -> bool:
        return self._recorder.ending != "stop"

    @property
    def why_no_turn(self) -> str:
        if self._recorder.kept:
            return ""
        refusal = self._recorder.refusal
        return f"got no turn, as {refusal}" if refusal else "got no turn from the endpoint"

    @asynccontextmanager
    async def program_slot(self) -> AsyncIterator[Clock]:
        try:
            with self._step():
                async with self._outlet.program_slot():
                    yield self._context.gate.clock
        except Interrupted as interruption:
            raise self._broken or interruption from None

    async def run(self) -> None:
        """Finishes the rollout, or raises."""
        if self._builder.rollout.finish_reason:
            await asyncio.to_thread(self._read_stored_response)
            return
        drop_scores(self._builder.sequences)  # A rollout that is replayed may have been scored.
        try:
            async with isolated(lambda: self._agent.run(self)) as agent:
                outcome = await self._watch(agent)
        finally:
            try:
                await self._outlet.close()
            finally:
                self._recorder.leave()
        self._raise_failure(outcome.error)
        if self._replies is not None:
            self._replay_replies()
        is_cut_short = self._generating or self._steps or self._position < len(self._sequence.ids)
        if is_cut_short or not self._recorder.kept:
            refusal = self._recorder.refusal and f": {self._recorder.refusal}"
            raise AgentError(f"the agent returned before its turns were generated{refusal}")
        try:
            metadata = to_json(self.metadata or None)
        except (TypeError, ValueError) as error:
            raise AgentError(f"the agent's metadata is not JSON: {error}") from None
        messages = self._conversation.messages
        if self._recorder.kept[-1].digest:
            messages = self._outlet.messages_after(self.group.messages)
        reason = self._recorder.ending if self._finish in ("", "stop") else self._finish
        self._recorder.finish(reason, metadata, messages, replayable=bool(self._workdir.path))
        if self._builder.sequences == [self._sequence]:  # Decoding is a tenth of a service's work.
            text = self._conversation.text_up_to.get(len(self._sequence.ids), "")
            self._builder.rollout.response = text

    async def generate(self) -> Turn:
        await self._check_it_may_go_on()
        if reason := self._end_reason():
            self._finish = reason
            await self._refuse(_Ended())
        self._generating = True
        try:
            with self._step(), self._recorder.awaiting_a_turn():
                return await self._next_turn()
        except Exception as error:
            self._break(error)
            raise
        finally:
            self._generating = False

    async def reply(self, messages: str | Sequence[Mapping[str, Any]]) -> None:
        await self._check_it_may_go_on()
        if not self._turns:
            raise AgentError("the agent replied before the model's first turn")
        listed = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        if not isinstance(listed, Sequence) or not all(
            isinstance(m, Mapping) and "role" in m and isinstance(m.get("content"), str | list)
            for m in listed
        ):
            raise AgentError("a reply must be text, or messages that each have a role and content")
        self._replies = [*(self._replies or ()), *map(dict, listed)]
        self._finish = self._end_reason() or self._finish

    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        number, self._calls = self._calls, self._calls + 1
        if (entry := self._results.get(number)) is None:
            try:
                with self._step():
                    entry = {"call": number} | await self._attempt(function, args, kwargs)
            except Interrupted as interruption:
                self._break(interruption)
                await self._refuse(interruption)
            if not self._is_over:
                self._builder.note(entry)
        if "error" in entry:
            raise ToolError(entry["error"])
        return entry["result"]

    async def _watch(self, agent: Isolated) -> Outcome:
        """Waits for the agent, as long as it keeps taking steps. Each has a bound of its own."""
        limit_s = left_s = self._idle_limit_s
        try:
            while (outcome := await agent.wait(left_s)) is None:
                idle_s = 0 if self._open_steps else time.monotonic() - self._last_step_at
                if (left_s := limit_s - min(idle_s, self._recorder.idle_s)) <= 0:
                    raise AgentError(
                        f"the agent neither generated nor made a call for {limit_s:g} s, its "
                        f"stall_timeout_s ({agent.place})"
                    )
            return outcome
        except asyncio.CancelledError:
            # A program has been told to end, and is killed if it does not.
            if self._context.interrupt.is_set and self._context.task.agent.name != "program":
                log.warning("an agent did not return after its interruption (%s)", agent.place)
            raise
        finally:
            self._is_over = True

    @contextmanager
    def _step(self) -> Iterator[None]:
        self._open_steps += 1
        try:
            yield
        finally:
            self._open_steps, self._last_step_at = self._open_steps - 1, time.monotonic()

    def _break(self, error: Exception) -> None:
        self._broken = self._broken or error

    def _check_it_is_running(self) -> None:
        if self._is_over:
            raise AgentError("the agent has returned")

    def _raise_failure(self, raised: BaseException | None) -> None:
        """Only an Exception leaves a session. What broke it counts before what the agent raised."""
        error = next((one for one in leaves(raised) if not isinstance(one, _Ended)), None)
        if broken := self._broken:
            if error and not any(isinstance(e, type(broken)) for e in (error, error.__cause__)):
                log.warning("an agent that was being stopped raised %s", with_place(error))
            raise broken
        if isinstance(error, Exception):
            raise error
        if error is not None:
            raise AgentError(f"the agent raised {with_place(error)}")

    async def _attempt(
        self, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> dict[str, Any]:
        timeout_s = self._agent.bounds.tool_timeout_s
        if self._context.interrupt.is_set or self._is_over:
            raise Interrupted

        async def result_as_json() -> str:
            return json.dumps(await call_off_loop(function, args, kwargs))

        async with (
            isolated(result_as_json) as call,
            self._context.interrupt.cutting_short(_TOOL_GRACE_S),
        ):
            outcome = await call.wait(timeout_s)
        if outcome is None:
            late = f"it did not finish within {timeout_s:g} s"
            self._log_once(function, TimeoutError(late))
            return {"error": late}
        for error in leaves(outcome.error):
            self._log_once(function, error)
            return {"error": brief(error)}
        stored = outcome.result
        if len(stored) > _MAX_RESULT_BYTES:
            return {"error": f"its result is over the limit of {_MAX_RESULT_BYTES} bytes"}
        return {"result": json.loads(stored)}  # Just as a replay will give it.

    def _log_once(self, function: Callable[..., Any], error: BaseException) -> None:
        """A model may make the same mistake in every rollout."""
        name = getattr(function, "__name__", type(function).__name__)
        if (kind := (name, type(error))) not in self._agent.logged_errors:
            self._agent.logged_errors.add(kind)
            log.warning(
                "task %s: a call of %s failed with %s. More of this kind are not logged.",
                *(self._context.task.name, name, with_place(error)),
            )

    async def _next_turn(self) -> Turn:
        if await self._add_replies():
            turn = await self._recorder.own_turn(self._position, self._replayed("turn"))
            end, finish = turn.end, turn.finish
        else:  # The agent was told that a turn would follow, so it gets an empty one.
            end, finish = self._position, "length"
        start = self._position
        if end - start <= DECODED_AT_ONCE:
            message = self._conversation.add_turn(self._sequence.ids, start, end)
        else:
            message = await asyncio.to_thread(
                self._conversation.add_turn, self._sequence.ids, start, end
            )
        self._position, self._finish, self._turns = end, finish, self._turns + 1
        return Turn(
            ids=self._sequence.ids[start:end].tolist(),
            finish_reason=self._finish,
            last=bool(self._end_reason()),
            message=deepcopy(message),
            _decode=self._text,
        )

    async def _add_replies(self) -> bool:
        """Returns whether they leave room for a turn."""
        if (replies := self._replies) is None:
            return True
        self._replies, limit = None, self._agent.bounds.max_reply_tokens
        try:
            await asyncio.to_thread(self._conversation.add_replies, replies, limit)
        except ValueError as error:
            raise AgentError(f"a reply cannot be added: {error}") from None
        if self._replay_replies():
            return True
        self._replayed("reply")  # It raises if a turn was stored in their place.
        if self._position < len(self._sequence.ids):
            raise AgentError("the agent replied inside a turn that had not ended")
        try:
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
        """Returns whether any were stored. rolloutd 0.1.0 stored an entry for each `reply`."""
        stored = False
        while self._steps and "reply" in self._steps[0]:
            self._position, stored = self._steps.popleft()["reply"], True
        return stored

    def _replayed(self, kind: str) -> dict[str, Any] | None:
        if self._steps and kind not in self._steps[0]:
            raise AgentError(
                "the agent took other steps than before its interruption. Put whatever is random "
                "inside context.call, or set resumable = False."
            )
        return self._steps.popleft() if self._steps else None

    def _end_reason(self) -> str:
        if self._finish not in ("", "stop"):
            return self._finish
        turns = self._turns + len(self._recorder.asked)
        if turns >= self._agent.bounds.max_turns:
            return "max_turns"
        return "length" if turns and self._tokens_left <= 0 else ""

    @property
    def _tokens_left(self) -> int:
        used = self._position + self._recorder.asked_tokens
        return self._context.task.sampling.max_tokens - used

    async def _check_it_may_go_on(self) -> None:
        if self._generating and not self._broken:
            self._broken = AgentError(
                "the agent called generate or reply while a turn was being generated. A rollout "
                "is one sequence, so await each before the next."
            )
        if self._broken or self._is_over:
            await self._refuse(self._broken or _Ended())

    async def _refuse(self, reason: BaseException) -> NoReturn:
        """An agent that catches this and tries again must not keep the event loop to itself."""
        self._refusals += 1
        if self._refusals == 1:
            raise reason
        await asyncio.sleep(min(self._refusals / 1000, 1))
        raise _Ended

    def _read_stored_response(self) -> None:
        """rolloutd 0.1.0 stored a finished rollout with neither its messages nor its journal."""
        reader, prompt_ids = self._agent.chat_format.reader, self._context.prompt_ids
        messages = reader.read_response(self._sequence.ids, self._sequence.mask, prompt_ids)
        self._builder.set_messages(messages)

    def _text(self, ids: Sequence[int]) -> str:
        model = self._context.model
        return model.decode(
            ids[:-1] if ids and ids[-1] in model.eos_ids else ids, special_tokens=True
        )
