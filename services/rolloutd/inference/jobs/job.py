"""One leased group: generate, judge and filter it, or bring back as much as there is."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial

from rolloutd.config import Config
from rolloutd.core import limits
from rolloutd.core.packing import ID_BYTES, unpack_ids
from rolloutd.inference.agents.base import Agent, Host
from rolloutd.inference.agents.session import Session
from rolloutd.inference.engines.base import Refused
from rolloutd.inference.interrupt import Interrupt
from rolloutd.inference.jobs.judging import Judging
from rolloutd.inference.jobs.replacement import blamed_on
from rolloutd.inference.jobs.tries import Tries
from rolloutd.inference.rollouts.builder import RolloutBuilder, digest_of
from rolloutd.inference.rollouts.gate import Gate
from rolloutd.inference.rollouts.generation import GroupContext
from rolloutd.inference.rollouts.placement import Placement
from rolloutd.inference.rollouts.setbacks import Setbacks
from rolloutd.inference.sandboxes.lazy import LazySandbox
from rolloutd.inference.teacher.pool import TeacherPool
from rolloutd.inference.workers.footprint import Footprint
from rolloutd.inference.workers.worker import Worker
from rolloutd.model.files import ModelFiles
from rolloutd.plugins.pool import PluginPool
from rolloutd.sandbox.running import Sandboxes
from rolloutd.v1 import rollout_pb2 as pb
from rolloutd.v1 import worker_pb2

log = logging.getLogger(__name__)

_GRACE_S = 0.25  # How long a recall waits for tools and judges, whose results it can then store.


@dataclass(frozen=True)
class Resources:
    config: Config
    model: ModelFiles
    workers: Sequence[Worker]
    plugins: PluginPool
    agents: Mapping[str, Agent]  # By task.
    teachers: Mapping[str, TeacherPool]  # By task, if it has one.
    host: Host
    footprints: Mapping[str, Footprint]  # By task.
    sandboxes: Sandboxes


class Job:
    """Holds a group's agents from its first lease on this service until it ends or goes elsewhere.

    A recall only closes the job's gate. Once its requests have ended, the job is parked: a final
    report stores all its tokens and returns the lease. If the group comes back with those very
    tokens, `resume` opens the gate under the new lease and weights. `interrupt` ends the agents.
    """

    def __init__(
        self,
        assignment: worker_pb2.Assignment,
        resources: Resources,
        on_change: Callable[["Job"], None],
    ) -> None:
        group = assignment.group
        self.lease = deepcopy(assignment.lease)
        self.interrupt = Interrupt()
        self.parked: worker_pb2.Parked | None = None  # Set once a report has said so.
        self.ended = 0  # Rollouts that have finished since the last report.
        self._resources = resources
        self._on_change = on_change
        self._task = {task.name: task for task in resources.config.all_tasks}[group.task_name]
        self._agent = resources.agents[group.task_name]
        prompt_ids = unpack_ids(group.prompt_ids).tolist()
        self._footprint = resources.footprints[group.task_name]
        self._gate = Gate(self.interrupt, self._park_when_quiet)
        self._context = GroupContext(
            group_id=self.lease.group_id,
            task=self._task,
            model=resources.model,
            workers=resources.workers,
            prompt_ids=prompt_ids,
            interrupt=self.interrupt,
            gate=self._gate,
            placement=Placement(len(prompt_ids), self._footprint.response_tokens),
            footprint=self._footprint,
            setbacks=Setbacks(),
            on_change=partial(on_change, self),
        )
        self._prompt = pb.Group()
        new_sandbox = partial(LazySandbox, resources.sandboxes, self._task, self._prompt)
        run, resumable = resources.config.run, self._agent.resumable
        self._tries = Tries(assignment, self._context, run, resumable, new_sandbox)
        self._builders = self._tries.builders
        group.ClearField("rollouts")
        self._prompt.CopyFrom(group)  # The original would keep the whole message in memory.
        self._judging = Judging(self._task, self._prompt, resources.model, resources.plugins)
        self._has_filter = not (self._task.filter.is_none or assignment.skip_filter)
        self._filtered = self._stopped = self._may_park = False
        self._judge_calls = self._teacher_calls = 0  # In flight.
        self._grace: asyncio.TimerHandle | None = None
        self._parked_with: set[tuple[bytes, ...]] = set()  # Digests of what the buffer may hold.
        self._begin_lease(assignment)

    @property
    def done(self) -> bool:
        return self._stopped or all(builder.completed for builder in self._builders)

    @property
    def is_final(self) -> bool:
        """Its next report returns the lease."""
        return self.done or self._may_park

    @property
    def is_dirty(self) -> bool:
        return any(builder.is_dirty for builder in self._builders)

    @property
    def is_urgent(self) -> bool:
        return any(builder.is_urgent for builder in self._builders)

    @property
    def task_name(self) -> str:
        return self._task.name

    @property
    def outage(self) -> str:
        """What one of its agents waits for, or empty."""
        return next(iter(self._tries.outages.values()), "")

    @property
    def in_tools(self) -> int:
        if not self._footprint.has_turns:
            return 0
        unfinished = sum([not builder.finished for builder in self._builders])
        return max(0, unfinished - self._gate.inside - self._gate.waiting)

    @property
    def in_judges(self) -> int:
        if not (self._judge_calls or self._teacher_calls):
            return 0
        return sum([builder.finished and not builder.completed for builder in self._builders])

    async def run(self) -> None:
        places = [place for place, builder in enumerate(self._builders) if not builder.completed]
        try:
            if self._task.name in self._resources.plugins.judged_whole:
                await self._tries.until_done(places, partial(self._answer_and_judge_all, places))
            else:
                await self._answer_all(places, judge=True)
        finally:  # However it ends, a final report returns the lease.
            self._stopped = True
            self._on_change(self)
            await self._tries.clean_up(self._builders)

    def recall(self) -> None:
        self._gate.close()

    def resume(self, assignment: worker_pb2.Assignment) -> bool:
        """Gives False, and changes nothing, if the group is not as this job parked it."""
        group = assignment.group
        stored = tuple(map(digest_of, group.rollouts))
        is_as_parked = stored in self._parked_with and _same_prompt(group, self._prompt)
        if self.interrupt.is_set or not is_as_parked:
            return False
        sizes = (stored.size for stored in assignment.rollout_sizes)
        for builder, rollout, size in zip(self._builders, group.rollouts, sizes, strict=True):
            is_as_reported = builder.stored_size == size and not self._reported_too_late
            if rollout.status != pb.STATUS_COMPLETED and not is_as_reported:
                builder.report_in_full()
        self._begin_lease(assignment)
        self._on_change(self)
        return True

    def report(self, report: worker_pb2.Report, *, progress: bool) -> list[bytes]:
        """Fills in what has changed, and gives the pieces that go with it.

        Running rollouts are left out unless `progress` is set.
        """
        report.lease.CopyFrom(self.lease)
        report.final, report.filtered = self.is_final, self._filtered
        report.abandoned_tokens, self.ended = self._tries.take_abandoned_tokens(), 0
        self._context.setbacks.write(report)
        all_are_due = progress or report.final or report.abandoned_tokens
        pieces = []
        for builder in self._builders:
            if all_are_due or builder.is_urgent or builder.finished or builder.rollout.error:
                pieces += builder.report(report)
        self._reported_too_late |= bool(self.parked and pieces)
        if self.parked or (report.final and not (self.done or self.interrupt.is_set)):
            is_free = self._agent.resumable and not self._context.endpoint_users
            keeps_cache = self._resources.config.production.keep_cache
            is_pinned = keeps_cache or not (is_free and self._is_quiet)
            self.parked = worker_pb2.Parked(lease=self.lease, pinned=is_pinned)
            self._parked_with.add(tuple(builder.digest for builder in self._builders))
            report.parked.CopyFrom(self.parked)
        return pieces

    def report_again(self) -> None:
        """Earlier reports may have been lost with their stream."""
        for builder in self._builders:
            if builder.tokens or builder.journal or builder.rollout.error:
                builder.report_in_full()
        self._on_change(self)

    def _begin_lease(self, assignment: worker_pb2.Assignment) -> None:
        self.lease = deepcopy(assignment.lease)
        self.parked, self._may_park, self._grace = None, False, None
        self._parked_with.clear()
        self._reported_too_late = False  # After parking, so the buffer may not have stored it.
        self._context.setbacks.read(assignment)
        self._context.is_pinned = assignment.pinned
        self._gate.open(assignment.weights_version, assignment.model_step)

    @property
    def _is_quiet(self) -> bool:
        """Every agent has finished or waits at the gate, and no judge is running."""
        unfinished = sum(not builder.finished for builder in self._builders)
        return self._gate.waiting >= unfinished and not self._judge_calls

    def _park_when_quiet(self, *, or_now: bool = False) -> None:
        if not self._gate.is_closed or self._gate.inside or self._may_park or self.interrupt.is_set:
            return
        if self._is_quiet or or_now:
            self._may_park = True
            if self._grace:
                self._grace.cancel()
            self._on_change(self)
        elif self._grace is None:
            park = partial(self._park_when_quiet, or_now=True)
            self._grace = asyncio.get_running_loop().call_later(_GRACE_S, park)

    async def _answer_all(self, places: Sequence[int], *, judge: bool) -> None:
        answers = {place: partial(self._answer, place, judge=judge) for place in places}
        await asyncio.gather(*(self._tries.until_done([p], one) for p, one in answers.items()))

    async def _answer_and_judge_all(self, places: Sequence[int]) -> None:
        await self._answer_all(places, judge=False)
        if all(self._builders[place].finished for place in places):
            await self._judge(self._builders)

    async def _answer(self, place: int, *, judge: bool) -> None:
        builder = self._builders[place]
        if not builder.finished:
            if any(sequence.images for sequence in builder.sequences):
                with blamed_on(None):
                    await asyncio.to_thread(_check_images, builder, self._resources.model)
            config = self._resources.config
            idle_s = config.production_of(self._task.name).stall_timeout_s
            patience_s = config.inference.abort_timeout_s + limits.CLEAN_UP_S
            session = Session(
                *(self._agent, self._context, self._prompt, builder),
                host=self._resources.host,
                workdir=self._tries.workdirs[builder],
                sandbox=self._tries.sandboxes[builder],
                idle_s=idle_s,
            )
            async with self.interrupt.cutting_short(patience_s):
                with blamed_on("agent"):
                    await session.run()
            self._tries.outages.pop(place, None)
            sizes = (len(one.ids) + len(one.own_prompt) // ID_BYTES for one in builder.sequences)
            self._footprint.add_rollout(builder.tokens, max(sizes, default=0))
            self.ended += 1
            self._on_change(self)  # Its room on the worker is free, however long its judge takes.
        if teacher := self._resources.teachers.get(self._task.name):
            self._teacher_calls += 1
            try:
                async with self.interrupt.cutting_short(_GRACE_S):
                    with blamed_on("teacher"):
                        await teacher.score(builder.sequences)
            finally:
                self._teacher_calls -= 1
        if judge:
            await self._judge([builder])

    async def _judge(self, builders: Sequence[RolloutBuilder]) -> None:
        """The last rollout counts as completed only once the filter has seen the whole group."""
        self._judge_calls += 1
        folders = {
            b.rollout.rollout_id: str(p) for b in builders if (p := self._tries.workdirs[b].path)
        }
        sandboxes = {b.rollout.rollout_id: self._tries.sandboxes[b] for b in builders}
        try:
            async with self.interrupt.cutting_short(_GRACE_S):
                with blamed_on("judge"):
                    await self._judging.score(builders, folders, sandboxes)
                if self._has_filter and all(b.completed or b in builders for b in self._builders):
                    self._filtered = not await self._judging.filter_keeps(self._builders)
        finally:
            self._judge_calls -= 1
        for builder in builders:
            builder.complete()
        self._on_change(self)
        self._park_when_quiet()
        await self._tries.clean_up(builders)


def _check_images(builder: RolloutBuilder, model: ModelFiles) -> None:
    """It also loads the processor and these images' expansions, which would block the loop."""
    try:
        for one in builder.sequences:
            model.vision.collapse([*one.prompt_ids, *one.ids], one.images)
    except ValueError as error:
        raise Refused(f"the prompt was not sent: {error}") from None


def _same_prompt(one: pb.Group, other: pb.Group) -> bool:
    fields = ("task_name", "prompt_ids", "messages_json", "label_json", "metadata_json", "images")
    return all(getattr(one, name) == getattr(other, name) for name in fields)
