"""The current try at each rollout of a job, and what follows when one fails."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence

from rolloutd.errors import Unavailable, brief
from rolloutd.inference.agents.workdirs import Workdir
from rolloutd.inference.engines.base import Refused
from rolloutd.inference.interrupt import Interrupted
from rolloutd.inference.jobs.judging import take_back_score
from rolloutd.inference.jobs.replacement import TRIES, RolloutFailed, blamed_on, successor
from rolloutd.inference.rollouts.builder import RolloutBuilder
from rolloutd.inference.rollouts.generation import GroupContext
from rolloutd.inference.rollouts.recorder import reopen
from rolloutd.inference.sandboxes.lazy import LazySandbox
from rolloutd.inference.teacher.pool import drop_scores
from rolloutd.sandbox.base import SandboxError, SandboxLost, SandboxUnavailable
from rolloutd.v1 import rollout_pb2 as pb
from rolloutd.v1 import worker_pb2

log = logging.getLogger(__name__)

_FIRST_BACK_OFF_S, _LONGEST_BACK_OFF_S = 0.5, 10  # For an agent that has reported an outage.


class Tries:
    """`builders` has one for each rollout, in order. A new try takes its place there."""

    def __init__(
        self,
        assignment: worker_pb2.Assignment,
        context: GroupContext,
        run: str,
        resumable: bool,
        new_sandbox: Callable[[], LazySandbox],
    ) -> None:
        self._context, self._run, self._resumable = context, run, resumable
        self._images = [image.data for image in assignment.group.images]
        self._abandoned_tokens = 0  # Not yet reported.
        self._replaced: list[RolloutBuilder] = []  # Likewise.
        self._logged: set[str] = set()  # The errors for which rollouts were replaced.
        self.builders = list(map(self._builder_from, assignment.group.rollouts))
        self.workdirs = {builder: self._workdir_for(builder) for builder in self.builders}
        self._new_sandbox = new_sandbox
        self.sandboxes = {builder: self._sandbox_for(builder) for builder in self.builders}
        self._losses: Counter[int] = Counter()  # Of sandboxes, by a rollout's place.
        self.outages: dict[int, str] = {}  # By a rollout's place: what its agent waits for.

    def take_abandoned_tokens(self) -> int:
        tokens, self._abandoned_tokens = self._abandoned_tokens, 0
        return tokens

    def take_replaced(self) -> list[RolloutBuilder]:
        tries, self._replaced = self._replaced, []
        return tries

    async def clean_up(self, builders: Sequence[RolloutBuilder]) -> None:
        for builder in builders:
            await self.sandboxes[builder].remove()
            await self.workdirs[builder].remove()

    async def until_done(self, places: Sequence[int], work: Callable[[], Awaitable[None]]) -> None:
        """Does `work`, and replaces the rollouts at these places each time that it fails."""
        back_off_s = _FIRST_BACK_OFF_S
        while True:
            try:
                with blamed_on(None), self._few_losses(places[0]):
                    return await work()
            except Interrupted:
                return None
            except Unavailable as outage:
                if self._context.interrupt.is_set:
                    return None
                await self._wait_out(places, outage, back_off_s)
                back_off_s = min(2 * back_off_s, _LONGEST_BACK_OFF_S)
            except RolloutFailed as failure:
                failed = [self.builders[place] for place in places]
                if not (failure.cause and self._may_replace(failed, failure)):
                    return self._fail(failed[0], str(failure))
                if str(failure) not in self._logged:
                    self._logged.add(str(failure))
                    log.warning("group %d replaces a rollout: %s", self._context.group_id, failure)
                await self.clean_up(failed)
                await asyncio.gather(*map(self._give_text, failed))
                for place in places:
                    self._replace(place, failure.cause, str(failure))

    @contextlib.contextmanager
    def _few_losses(self, place: int) -> Iterator[None]:
        """A replay that loses its sandbox each time may be what kills it."""
        try:
            yield
        except SandboxLost as loss:
            self._losses[place] += 1
            if self._losses[place] < TRIES:
                log.warning("group %d replays a rollout: %s", self._context.group_id, loss)
                raise
            raise SandboxError(f"{loss}, {TRIES} times") from None

    async def _wait_out(self, places: Sequence[int], outage: Unavailable, pause_s: float) -> None:
        """The agents are then replayed from their stored turns, as if on another node."""
        failed = [place for place in places if self.sandboxes[self.builders[place]].failed.is_set]
        again = failed or places[:1]
        await self.clean_up([self.builders[place] for place in again])
        if not isinstance(outage, SandboxLost):
            part = "sandbox" if isinstance(outage, SandboxUnavailable) else "agent"
            waits_for = f"the {part} of task {self._context.task.name} ({brief(outage)})"
            self.outages[places[0]] = waits_for
        self._context.on_change()
        with contextlib.suppress(Interrupted):
            async with self._context.interrupt.cutting_short(grace_s=0):
                await asyncio.sleep(pause_s)
        for place in again:
            was_gone = self.sandboxes[self.builders[place]].is_gone
            self.builders[place].write(stored := pb.Rollout())
            self._put(place, self._builder_from(stored))
            self.sandboxes[self.builders[place]].is_gone = was_gone

    def _may_replace(self, failed: Sequence[RolloutBuilder], failure: RolloutFailed) -> bool:
        is_refused = isinstance(failure.__cause__, Refused) and not failed[0].tokens
        is_the_prompts = is_refused or self._context.setbacks.is_convicted
        has_tries = all(len(builder.rollout.replaced) + 1 < TRIES for builder in failed)
        return has_tries and not (is_the_prompts or self._has_failed)

    async def _give_text(self, failed: RolloutBuilder) -> None:
        """So that a search of the history finds what it wrote."""
        if failed.tokens and not failed.rollout.response:
            decode, ids = self._context.model.decode, [one.ids[:] for one in failed.sequences]
            failed.rollout.response = await asyncio.to_thread(lambda: "\n".join(map(decode, ids)))

    def _replace(self, place: int, cause: str, error: str) -> None:
        self._replaced.append(failed := self.builders[place])
        failed.fail(error)
        stored = successor(failed.rollout, cause)
        self.outages.pop(place, None)
        self._losses.pop(place, None)
        self._put(place, RolloutBuilder(stored, self._context.prompt_ids, self._images))

    def _put(self, place: int, builder: RolloutBuilder) -> None:
        builder.report_in_full()
        builder.is_urgent = True  # So that the buffer counts a try, even if this node dies.
        del self.workdirs[self.builders[place]], self.sandboxes[self.builders[place]]
        self.sandboxes[builder] = self._sandbox_for(builder)
        self.builders[place], self.workdirs[builder] = builder, self._workdir_for(builder)
        self._context.on_change()

    @property
    def _has_failed(self) -> bool:
        return any(builder.rollout.error for builder in self.builders)

    def _fail(self, builder: RolloutBuilder, error: str) -> None:
        if not self._has_failed:
            log.warning("group %d failed: %s", self._context.group_id, error)
        builder.fail(error)
        self._context.interrupt.set()  # The group is lost, so its other rollouts would be wasted.

    def _builder_from(self, stored: pb.Rollout) -> RolloutBuilder:
        """An agent that cannot be resumed starts again, unless it had finished.

        A rollout that finished but kept its journal is run again, as its judge may need its folder.
        """
        builder = RolloutBuilder(stored, self._context.prompt_ids, self._images)
        if builder.finished and builder.journal:
            take_back_score(builder)
            drop_scores(builder.sequences)
            reopen(builder)
        is_begun = not builder.rollout.finish_reason and (builder.tokens or builder.journal)
        if self._resumable or not is_begun:
            return builder
        self._abandoned_tokens += builder.tokens
        ids = pb.Rollout(
            rollout_id=stored.rollout_id, session_id=stored.session_id, replaced=stored.replaced
        )
        empty = RolloutBuilder(ids, self._context.prompt_ids, self._images)
        empty.report_in_full()
        return empty

    def _sandbox_for(self, builder: RolloutBuilder) -> LazySandbox:
        sandbox = self._new_sandbox()
        has_agent = self._context.task.agent.name != "single_turn"
        sandbox.is_gone = has_agent and bool(builder.rollout.finish_reason)
        return sandbox

    def _workdir_for(self, builder: RolloutBuilder) -> Workdir:
        return Workdir(f"{self._run}-{builder.rollout.rollout_id}")
