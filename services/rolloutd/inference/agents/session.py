"""Runs an agent for one rollout, and decides how that rollout ends.

Once a session is broken or over, nothing that its agent does can change the rollout: not catching
the error, and not a task that it leaves behind.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from rolloutd.core.contexts import AgentContext, Endpoint, Turn
from rolloutd.core.group import Group, read_group
from rolloutd.core.nesting import shallow_json
from rolloutd.core.parts import as_stored
from rolloutd.core.sandbox import NO_SANDBOX, Sandbox
from rolloutd.errors import Unavailable
from rolloutd.inference.agents.asking import Asking
from rolloutd.inference.agents.base import Agent, AgentError, Host
from rolloutd.inference.agents.calls import Calls, recording
from rolloutd.inference.agents.isolation import Isolated, Returned, isolated, leaves, with_place
from rolloutd.inference.agents.own_turns import OwnTurns
from rolloutd.inference.agents.watchdog import Watchdog
from rolloutd.inference.agents.workdirs import Workdir
from rolloutd.inference.endpoint.codec import Codec
from rolloutd.inference.endpoint.exchange import Refusal
from rolloutd.inference.endpoint.frozen import FrozenTurns
from rolloutd.inference.endpoint.responder import Responder
from rolloutd.inference.interrupt import Interrupt, Interrupted
from rolloutd.inference.rollouts.builder import RolloutBuilder
from rolloutd.inference.rollouts.generation import GroupContext
from rolloutd.inference.rollouts.recorder import Recorder
from rolloutd.inference.sandboxes.lazy import LazySandbox
from rolloutd.redaction import redact
from rolloutd.sandbox.base import SandboxError
from rolloutd.sandbox.steps import Result, Step, SteppedSandbox
from rolloutd.v1 import rollout_pb2 as pb

log = logging.getLogger(__name__)

T = TypeVar("T")


class _Ended(BaseException):
    """Unwinds the agent when no turn can follow. `except Exception` lets it pass."""


class Session(AgentContext):
    """The context of one run of an agent. What `AgentContext` lacks is for the built-in agents."""

    def __init__(
        self,
        agent: Agent,
        context: GroupContext,
        prompt: pb.Group,
        builder: RolloutBuilder,
        *,
        host: Host,
        workdir: Workdir,
        sandbox: LazySandbox,
        idle_s: float,
    ) -> None:
        """The agent fails if it takes no step for `idle_s`."""
        self.options, self.metadata = context.task.agent.options, {}
        self.session_id = builder.rollout.session_id
        self._agent, self._context, self._prompt, self._builder = agent, context, prompt, builder
        self._workdir, self.lazy_sandbox, self.host = workdir, sandbox, host
        self.recorder = Recorder(context, builder, agent.bounds.max_turns)
        self._turns = OwnTurns(agent, context, prompt.messages_json, builder, self.recorder)
        self._calls = Calls(agent, context, builder, sandbox)
        self._watchdog = Watchdog(idle_s, self.recorder)
        self._broken: Exception | None = None  # Why the rollout cannot go on here.
        self._stop = Interrupt()  # It ends a program.
        self._at_the_end = AsyncExitStack()
        self._is_generating = self._is_over = False
        self._refusals = 0
        self._loop = asyncio.get_running_loop()

    @cached_property
    def group(self) -> Group:  # type: ignore[override]
        return read_group(self._prompt)

    @property
    def endpoint(self) -> Endpoint:
        self._check_it_is_running()
        return self._endpoint

    @cached_property
    def _endpoint(self) -> Endpoint:
        """Its key is made when first asked for, and dies when the agent ends."""
        self._at_the_end.push_async_callback(self.responder.close)
        self._context.endpoint_users.add(self)
        self._at_the_end.callback(self._context.endpoint_users.remove, self)
        return self._at_the_end.enter_context(self.host.server.opened(self.responder))

    @cached_property
    def responder(self) -> Responder:
        follows = self._agent.bounds.dropped_reasoning == "follow_template"
        codec = Codec(self._agent.chat_format, follows_template=follows)
        group, models = self._context, self.host.frozen[self._context.task.name]
        frozen = FrozenTurns(models, self._builder, group.interrupt, group.on_change)
        return Responder(group, self.recorder, frozen, codec, self._agent.notices, self._break)

    @cached_property
    def _asking(self) -> Asking:
        _ = self._endpoint  # It has the responder closed at the end.
        return Asking(self.responder, self.group.images, self._turns.text)

    @property
    def workdir(self) -> Path:
        self._check_it_is_running()
        return self._workdir.make()

    @cached_property
    def sandbox(self) -> Sandbox:
        return SteppedSandbox(self._take) if self._context.task.sandbox else NO_SANDBOX

    @property
    def ran_out(self) -> bool:
        """The rollout has turns, and has run out of tokens, turns, context or time."""
        return self.recorder.ending != "stop"

    @property
    def was_thwarted(self) -> bool:
        """It ran out, or a role's request was refused. The policy's words can cause either."""
        return self.ran_out or bool(self._context.task.roles and self.recorder.refusal)

    def note_timeout(self) -> None:
        if not self.ran_out:
            self.recorder.ending = "timeout"

    @asynccontextmanager
    async def running_a_program(self) -> AsyncIterator[None]:
        """One long step, which is cancelled as soon as the rollout cannot go on here."""
        try:
            async with self._stop.cutting_short(grace_s=0):
                with self._watchdog.step(), self._context.interrupt.calling(self._stop.set):
                    yield
        except Interrupted as interruption:
            raise self._broken or interruption from None

    async def generate(self) -> Turn:
        await self._check_it_may_go_on()
        if not self._turns.check_limits():
            await self._refuse(_Ended())
        self._is_generating = True
        try:
            with self._watchdog.step(), self.recorder.awaiting_a_turn():
                return await self._turns.generate()
        except Exception as error:
            self._break(error)
            raise
        finally:
            self._is_generating = False

    async def ask(
        self, role: str, messages: Sequence[Mapping[str, Any]], **parameters: Any
    ) -> Turn:
        turn = None
        try:
            if not (self._broken or self._is_over):
                turn = await self._asking.turn(role, messages, parameters)
        except Refusal as refusal:
            if not self._broken:
                raise AgentError(f"context.ask was refused: {refusal}") from None
        return turn or await self._refuse(self._broken or _Ended())

    async def reply(self, messages: str | Sequence[Mapping[str, Any]]) -> None:
        await self._check_it_may_go_on()
        self._turns.reply(messages)

    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return await self._as_a_step(self._calls.call(function, args, kwargs))

    async def _take(self, step: Step) -> Result:
        """A step that the agent takes outside `call` is a call of its own."""
        if asyncio.get_running_loop() is not self._loop:  # A sync tool has called `asyncio.run`.
            moved = asyncio.run_coroutine_threadsafe(self._take(step), self._loop)
            return await asyncio.wrap_future(moved)
        if current := recording.get(None):
            return await current.take(step)
        return await self._as_a_step(self._calls.take(step))

    async def _as_a_step(self, call: Awaitable[T]) -> T:
        try:
            with self._watchdog.step():
                return await call
        except (Interrupted, Unavailable, SandboxError, AgentError) as error:
            self._break(error)
            await self._refuse(error)

    async def run(self) -> None:
        """Finishes the rollout, or raises."""
        if self._builder.rollout.finish_reason:
            await asyncio.to_thread(self._read_stored_response)
            return
        self._at_the_end.callback(self.recorder.leave)
        async with self._at_the_end, isolated(self._run_agent) as agent:
            outcome = await self._wait_for(agent)
        if failure := self.lazy_sandbox.failure:
            self._break(failure)
        self._raise_failure(outcome.error)
        await self.lazy_sandbox.end_agent()
        self._finish_rollout()

    async def _run_agent(self) -> None:
        async with AsyncExitStack() as stack:
            if self._agent.takes_slot:
                slot = self.host.slots.held(self._context, resumable=self._agent.resumable)
                with self._watchdog.step():
                    await stack.enter_async_context(slot)
            await self._agent.run(self)

    async def _wait_for(self, agent: Isolated) -> Returned:
        try:
            return await self._watchdog.wait_for(agent)
        except asyncio.CancelledError:
            # A program or a shell needs no warning, since its commands are killed.
            is_killed = self._context.task.agent.name in ("program", "shell")
            if self._context.interrupt.is_set and not is_killed:
                log.warning("an agent did not return after its interruption (%s)", agent.place)
            raise
        finally:
            self._is_over = True
            self._calls.close()

    def _raise_failure(self, raised: BaseException | None) -> None:
        """Only an Exception leaves a session. What broke it counts before what the agent raised."""
        error = next((one for one in leaves(raised) if not isinstance(one, _Ended)), None)
        if broken := self._broken:
            if error and not any(isinstance(e, type(broken)) for e in (error, error.__cause__)):
                log.warning("an agent that was being stopped raised %s", with_place(error))
            raise broken
        if error is not None and self._is_models_doing(error):
            self.metadata = {"error": redact(f"the agent raised {with_place(error)}")}
        elif isinstance(error, Exception):
            raise error
        elif error is not None:
            raise AgentError(f"the agent raised {with_place(error)}")

    def _is_models_doing(self, error: BaseException) -> bool:
        """A new try would then let the policy escape a bad reward."""
        is_ours = isinstance(error, AgentError | Interrupted | SandboxError | Unavailable)
        return (
            bool(self._context.task.roles and self.recorder.kept and self.was_thwarted)
            and not is_ours
        )

    def _finish_rollout(self) -> None:
        recorder, turns = self.recorder, self._turns
        if not turns.finish_replay() or self._is_generating or not recorder.kept:
            refusal = recorder.refusal and f": {recorder.refusal}"
            raise AgentError(f"the agent returned before its turns were generated{refusal}")
        if not isinstance(self.metadata or {}, dict):
            raise AgentError("the agent's metadata must be a dict")
        try:
            said = {"role_turns": recorder.role_turns} if recorder.role_turns else {}
            metadata = shallow_json({**(self.metadata or {}), **said} or None)
        except (TypeError, ValueError) as error:
            raise AgentError(
                f"the agent's metadata is not JSON that can be kept: {error}"
            ) from None
        messages = self._messages_at_endpoint() if recorder.kept[-1].digest else turns.messages
        # If the rollout moves before it is judged, only a replay can bring back its files.
        replayable = self._workdir.path is not None or self.lazy_sandbox.is_used
        replayable |= self._agent.uses_sandbox
        reason = turns.limit_hit or recorder.ending
        recorder.finish(reason, metadata, messages, replayable=replayable)
        if self._builder.sequences == [recorder.own_sequence]:
            # It spares the judge's caller a second decoding, which is a tenth of a service's work.
            self._builder.rollout.response = turns.decoded_response

    def _messages_at_endpoint(self) -> list[dict[str, Any]]:
        """The last conversation there, less the group's messages if it begins so."""
        prompt, messages = self.group.messages, list(map(as_stored, self.responder.conversation))
        return messages[len(prompt) :] if messages[: len(prompt)] == prompt else messages

    def _read_stored_response(self) -> None:
        """For a rollout that has ended, and has only its tokens. The buffer lacks our reader."""
        reader, sequence = self._agent.chat_format.reader, self.recorder.own_sequence
        messages = reader.read_response(sequence.ids, sequence.mask, self._context.prompt_ids)
        self._builder.set_messages(messages)

    def _break(self, error: Exception) -> None:
        self._broken = self._broken or error
        self._stop.set()

    def _check_it_is_running(self) -> None:
        if self._is_over:
            raise AgentError("the agent has returned")

    async def _check_it_may_go_on(self) -> None:
        if self._is_generating and not self._broken:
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
