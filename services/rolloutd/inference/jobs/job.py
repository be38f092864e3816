"""One leased group: generate, judge and filter it, or bring back as much as there is."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from weakref import WeakMethod

from rolloutd.config import Config
from rolloutd.config.task import UntilPassed
from rolloutd.core import limits
from rolloutd.core.packing import ID_BYTES, unpack_ids
from rolloutd.inference.agents.base import Agent, Host
from rolloutd.inference.agents.session import Session
from rolloutd.inference.engines.base import Refused
from rolloutd.inference.interrupt import Interrupt
from rolloutd.inference.jobs.judging import Judging
from rolloutd.inference.jobs.replacement import blamed_on
from rolloutd.inference.jobs.reporter import Reporter
from rolloutd.inference.jobs.rounds import has_enough, rounds_left
from rolloutd.inference.jobs.tries import Tries
from rolloutd.inference.rollouts.builder import RolloutBuilder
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

    An update or a recall only closes the job's gate. After a recall, once its requests have ended,
    the job is parked: a final report stores all its tokens and returns the lease. If the group
    comes back with those very pieces, `resume` opens the gate. `interrupt` ends the agents.
    """

    def __init__(
        self,
        assignment: worker_pb2.Assignment,
        weights: worker_pb2.InForce,
        resources: Resources,
        on_change: Callable[["Job"], None],
    ) -> None:
        group = assignment.group
        self.interrupt = Interrupt()
        self._resources = resources
        self._on_change = on_change
        self._task = {task.name: task for task in resources.config.all_tasks}[group.task_name]
        if (most := assignment.max_tokens) not in (0, self._task.sampling.max_tokens):
            sampling = self._task.sampling.model_copy(update={"max_tokens": most})
            self._task = self._task.model_copy(update={"sampling": sampling})
        self._agent = resources.agents[group.task_name]
        prompt_ids = unpack_ids(group.prompt_ids).tolist()
        self._footprint = resources.footprints[group.task_name]
        self._footprint.allow(most)
        self._gate = Gate(self.interrupt, _weakly(self._park_when_quiet))
        self._context = GroupContext(
            group_id=group.group_id,
            task=self._task,
            model=resources.model,
            workers=resources.workers,
            prompt_ids=prompt_ids,
            interrupt=self.interrupt,
            gate=self._gate,
            placement=Placement(len(prompt_ids), self._footprint.response_tokens),
            footprint=self._footprint,
            setbacks=Setbacks(),
            on_change=_weakly(self._note_change),
        )
        self._prompt = pb.Group()
        new_sandbox = partial(LazySandbox, resources.sandboxes, self._task, self._prompt)
        run, resumable = resources.config.run, self._agent.resumable
        self._tries = Tries(assignment, self._context, run, resumable, new_sandbox)
        self._builders = self._tries.builders
        self._has_filter = not (self._task.filter.is_none or assignment.skip_filter)
        self._rounds = rounds_left(self._task, self._builders, has_filter=self._has_filter)
        self._size = self._rounds[0]  # The later rollouts have no agent yet.
        self._open = {place for place, one in enumerate(self._in_play) if not one.finished}
        self._begin_lease(assignment, weights)
        group.ClearField("rollouts")
        self._prompt.CopyFrom(group)  # The original would keep the whole message in memory.
        self._judging = Judging(self._task, self._prompt, resources.model, resources.plugins)
        self._filtered = self._has_ended = self._stopped = False
        self._judge_calls = self._teacher_calls = 0  # In flight.

    @property
    def lease(self) -> worker_pb2.Lease:
        return self.reporter.lease

    @property
    def parked(self) -> worker_pb2.Parked | None:
        """Set once a report has said so."""
        return self.reporter.report.parked if self.reporter.report.HasField("parked") else None

    @property
    def ended(self) -> int:
        """How many of the rollouts that the lease came with need no more room."""
        return max(0, self._granted - len(self._open))

    @property
    def done(self) -> bool:
        return self._stopped or self._has_ended or all(one.completed for one in self._builders)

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
        unfinished = sum([not builder.finished for builder in self._in_play])
        return max(0, unfinished - self._gate.inside - self._gate.waiting)

    @property
    def in_judges(self) -> int:
        if not (self._judge_calls or self._teacher_calls):
            return 0
        return sum([builder.finished and not builder.completed for builder in self._builders])

    async def run(self) -> None:
        if self.ended:
            self._note_change()  # Other groups can have the room of its later rounds.
        try:
            for size in tuple(self._rounds):
                if size != self._rounds[0] or self.interrupt.is_set:
                    break
                self._size = size
                places = [place for place, one in enumerate(self._in_play) if not one.completed]
                if self._is_judged_whole:
                    await self._tries.until_done(places, partial(self._answer_and_judge, places))
                else:
                    await self._answer_all(places, judge=True)
        finally:  # However it ends, a final report returns the lease.
            self._stopped = True
            self._note_change()
            await self._tries.clean_up(self._builders)

    def recall(self) -> None:
        self._gate.hand_back()

    def follow(self, weights: worker_pb2.InForce) -> None:
        if self._has_fixed_weights and self._gate.version not in ("", weights.version):
            self.recall()
        self._gate.follow(weights.version, weights.model_step)

    def can_resume(self, assignment: worker_pb2.Assignment) -> bool:
        return self.reporter.is_as_reported(assignment) and not self.interrupt.is_set

    def resume(self, assignment: worker_pb2.Assignment, weights: worker_pb2.InForce) -> None:
        self._begin_lease(assignment, weights)
        self._note_change()

    def report(self, *, progress: bool) -> dict[str, bytes] | None:
        """Brings `reporter.report` up to date, and gives the new pieces. None if it stays as it is.

        Running rollouts are left out unless `progress` is set. What changes after the final report
        is reported under the next lease.
        """
        report, final = self.reporter.report, self.is_final
        if report.final:
            return None
        abandoned = self._tries.take_abandoned_tokens()
        all_are_due = progress or final or abandoned
        due = [
            one
            for one in self._builders
            if (all_are_due or one.is_urgent or one.finished or one.rollout.error) and one.is_dirty
        ]
        if not (due or final):
            return None
        report.final, report.filtered = final, self._filtered
        report.cut_to = self._size if self._has_ended else 0
        report.abandoned_tokens += abandoned
        self._context.setbacks.write(report)
        if final and not (self.done or self.interrupt.is_set):
            is_free = self._agent.resumable and not self._context.endpoint_users
            keeps_cache = self._resources.config.production.keep_cache
            report.parked.lease.CopyFrom(self.lease)
            report.parked.pinned = keeps_cache or not (is_free and self._is_quiet)
        return self.reporter.add_replaced(self._tries.take_replaced()) | self.reporter.add(due)

    def write_again(self) -> None:
        """Redis has lost some of what was written under this lease."""
        for builder in filter(self.reporter.has_written, self._builders):
            builder.report_in_full()
            builder.is_urgent = True
        self.reporter.write_replaced_again()
        self.reporter.report.final = False
        self.reporter.report.ClearField("parked")
        self._note_change()

    def _note_change(self) -> None:
        self._on_change(self)

    def _begin_lease(self, assignment: worker_pb2.Assignment, weights: worker_pb2.InForce) -> None:
        self.reporter = Reporter(assignment)
        self._granted, self._has_fixed_weights = assignment.open_rollouts, assignment.fixed_weights
        self._may_park = False
        self._grace: asyncio.TimerHandle | None = None
        self._context.setbacks.read(assignment)
        self._gate.resume(weights.version, weights.model_step)

    @property
    def _in_play(self) -> list[RolloutBuilder]:
        return self._builders[: self._size]

    @property
    def _is_judged_whole(self) -> bool:
        return self._task.name in self._resources.plugins.judged_whole

    @property
    def _is_quiet(self) -> bool:
        """Every agent has finished or waits at the gate, and no judge is running."""
        unfinished = sum(not builder.finished for builder in self._in_play)
        return self._gate.waiting >= unfinished and not self._judge_calls

    def _park_when_quiet(self, *, or_now: bool = False) -> None:
        gate = self._gate
        if not gate.is_returning or gate.inside or self._may_park or self.interrupt.is_set:
            return
        if self._is_quiet or or_now:
            self._may_park = True
            if self._grace:
                self._grace.cancel()
            self._note_change()
        elif self._grace is None:
            park = partial(self._park_when_quiet, or_now=True)
            self._grace = asyncio.get_running_loop().call_later(_GRACE_S, park)

    async def _answer_all(self, places: Sequence[int], *, judge: bool) -> None:
        answers = {place: partial(self._answer, place, judge=judge) for place in places}
        await asyncio.gather(*(self._tries.until_done([p], one) for p, one in answers.items()))

    async def _answer_and_judge(self, places: Sequence[int]) -> None:
        await self._answer_all(places, judge=False)
        if all(self._builders[place].finished for place in places):
            await self._judge(self._in_play)

    async def _answer(self, place: int, *, judge: bool) -> None:
        builder = self._builders[place]
        if not builder.finished:
            self._open.add(place)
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
            self._open.discard(place)
            self._note_change()  # Its room on the worker is free, however long its judge takes.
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
        """A round's last rollout counts as completed only once the round has its verdict."""
        self._judge_calls += 1
        folders = {
            b.rollout.rollout_id: str(p) for b in builders if (p := self._tries.workdirs[b].path)
        }
        sandboxes = {b.rollout.rollout_id: self._tries.sandboxes[b] for b in builders}
        try:
            async with self.interrupt.cutting_short(_GRACE_S):
                with blamed_on("judge"):
                    await self._judging.score(builders, folders, sandboxes)
                ends_round = all(one.completed or one in builders for one in self._in_play)
                has_ended, filtered = await self._verdict() if ends_round else (False, False)
        finally:
            self._judge_calls -= 1
        self._has_ended, self._filtered = has_ended, filtered
        if ends_round and not has_ended:
            del self._rounds[0]
            if self._is_judged_whole:
                return  # They keep their sandboxes, to be judged again beside the next round.
        for builder in builders:
            builder.complete()
        self._note_change()
        self._park_when_quiet()
        await self._tries.clean_up(builders)

    async def _verdict(self) -> tuple[bool, bool]:
        """Whether the group ends with this round, and whether its filter rejects it."""
        task, is_last = self._task, len(self._rounds) == 1
        if isinstance(task, UntilPassed):
            if not (is_last or has_enough(task, self._in_play)):
                return False, False
            is_last = True
        filtered = self._has_filter and not await self._judging.filter_keeps(self._in_play)
        return is_last or filtered, filtered


def _weakly(method: Callable[[], None]) -> Callable[[], None]:
    """A job in a reference cycle would keep its tokens until a collection, which stalls a node."""
    reference = WeakMethod(method)

    def call() -> None:
        if own := reference():
            own()

    return call


def _check_images(builder: RolloutBuilder, model: ModelFiles) -> None:
    """It also loads the processor and these images' expansions, which would block the loop."""
    try:
        for one in builder.sequences:
            model.vision.collapse([*one.prompt_ids, *one.ids], one.images)
    except ValueError as error:
        raise Refused(f"the prompt was not sent: {error}") from None
