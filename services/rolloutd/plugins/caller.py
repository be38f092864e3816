"""Calls one judge or filter until it gives a result, or has had its tries. An outage is no try.

tenacity keeps a back-off for each call, but here all of a judge's calls share one pause.
"""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import msgspec

from rolloutd.config.own_code import OwnFile
from rolloutd.plugins import host
from rolloutd.plugins.judges.base import Evidence, Traits
from rolloutd.plugins.process import PluginError, PossibleOutage, ServerError
from rolloutd.plugins.protocol import Call, Outcome, Spec, overran
from rolloutd.v1 import rollout_pb2 as pb

C = TypeVar("C")
Ask = Callable[[Call], Awaitable[Outcome]]

_PAUSES_S = (0, 0.05, 0.25)  # The pause before each try of a call.
_FIRST_BACK_OFF_S, _LONGEST_BACK_OFF_S = 0.5, 10
_LONGEST_ASKED_S = 600  # Of a pause that a server asks for.
_STUCK_S = 6000  # For a judge that counts its own CPU time, and may get little of a busy node's.


@dataclass
class Caller:
    """Of a filter, or of a judge that has no parts. The pool sets `ask`, once it has the traits."""

    number: int
    spec: Spec
    timeout_s: float
    concurrency: int | None
    traits: Traits = field(default_factory=Traits)
    ask: Ask = field(init=False)

    async def call(
        self, group: pb.Group, evidence: dict[int, Evidence], *, accepts_timeout: bool = False
    ) -> Outcome:
        """Raises PluginError after the last try."""
        traits = self.traits
        timeout_s = max(_STUCK_S, 20 * self.timeout_s) if traits.keeps_time else self.timeout_s
        call = Call(self.number, group.SerializeToString(), evidence, timeout_s, traits.is_async)
        for pause_s in _PAUSES_S:
            if pause_s:
                await asyncio.sleep(pause_s)
            outcome = await self.ask(call)
            if not outcome.error or (outcome.timed_out and accepts_timeout):
                return outcome
        failure = ServerError if traits.only_waits else PluginError
        if outcome.retry_after_s is not None or (outcome.server_failed and not outcome.refused):
            failure = PossibleOutage
        raise failure(f"the {self.spec.kind} '{self.spec.plugin['name']}' {outcome.error}")


def in_this_process(serve: host.Serve) -> Ask:
    """For a judge that only waits for a server, and so runs in the service's own loop."""

    async def ask(call: Call) -> Outcome:
        try:
            async with asyncio.timeout(call.timeout_s):
                return await host.run(serve, call)
        except TimeoutError:
            return msgspec.structs.replace(overran(call.timeout_s), server_failed=True)

    return ask


class OutageGuard(Generic[C]):
    """Holds calls back while what they depend on is down or busy, for as long as that is.

    The wait needs no bound of its own, since the trainer's call has one. A server's error may be
    due to one rollout, so the last call that worked is repeated, or a made-up one if there is
    none yet. In an outage that fails too.
    """

    def __init__(
        self,
        ask: Callable[[C], Awaitable[Outcome]],
        made_up: Callable[[C], C],
        most_calls: int,
        opened: Sequence[OwnFile],
        on_change: Callable[[], None],
    ) -> None:
        """The judge opens `opened` itself. While one differs from the run's, that is an outage."""
        self._ask, self._made_up, self._opened, self._on_change = ask, made_up, opened, on_change
        self._free = asyncio.Semaphore(most_calls)
        self._put_off: dict[int, str] = {}  # Why each call waits.
        self._resume_at = self._worked_at = self._down_at = 0.0
        self._good_call: C | None = None
        self._probing = asyncio.Lock()

    @property
    def outage(self) -> str:
        """Why calls are waiting, or empty."""
        return next(iter(self._put_off.values()), "")

    async def ask(self, call: C) -> Outcome:
        back_off_s = _FIRST_BACK_OFF_S
        try:
            async with self._free:
                while True:
                    if (pause_s := self._resume_at - time.monotonic()) > 0:
                        # So that not all come at once.
                        await asyncio.sleep(pause_s * random.uniform(1, 1.25))
                    began = time.monotonic()
                    outcome = await self._ask_once(call)
                    if not await self._is_outage(call, outcome, began):
                        return outcome
                    pause_s = min(outcome.retry_after_s or back_off_s, _LONGEST_ASKED_S)
                    self._resume_at = max(self._resume_at, time.monotonic() + pause_s)
                    back_off_s = min(2 * back_off_s, _LONGEST_BACK_OFF_S)
                    self._note(call, outcome.error)
        finally:
            self._note(call, "")

    async def _ask_once(self, call: C) -> Outcome:
        changed = (file.name for file in self._opened if file.has_changed)
        if self._opened and (name := await asyncio.to_thread(next, changed, None)):
            remedy = "put it back, or restart the services and accept the change"
            return Outcome(f"uses {name}, which has changed: {remedy}", retry_after_s=0)
        if not (outcome := await self._ask(call)).error:
            self._good_call, self._worked_at = call, time.monotonic()
        return outcome

    async def _is_outage(self, call: C, outcome: Outcome, began: float) -> bool:
        if not outcome.server_failed:
            return outcome.retry_after_s is not None
        if outcome.refused and not self._good_call:  # It is more likely set up wrongly than down.
            return False
        failed_at = time.monotonic()
        async with self._probing:
            if self._down_at < began and self._worked_at < failed_at:
                await self._ask_once(self._good_call or self._made_up(call))
                if self._worked_at < failed_at:
                    self._down_at = time.monotonic()
        return self._down_at >= began

    def _note(self, call: C, error: str) -> None:
        before = self.outage
        if error:
            self._put_off[id(call)] = error
        else:
            self._put_off.pop(id(call), None)
        if self.outage != before:
            self._on_change()


def with_short_answers(call: Call) -> Call:
    group = pb.Group.FromString(call.group)
    ids = [rollout.rollout_id for rollout in group.rollouts]
    del group.rollouts[:]
    for one in ids:
        group.rollouts.add(
            rollout_id=one, response="I cannot tell.", finish_reason="FINISH_REASON_STOP"
        )
    return msgspec.structs.replace(call, group=group.SerializeToString(), evidence={})
