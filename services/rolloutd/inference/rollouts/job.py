"""One leased group: generate, judge and filter it, or bring back as much as there is."""

import asyncio
import json
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import groupby

from rolloutd.config import Config
from rolloutd.core import limits
from rolloutd.core.group import to_json
from rolloutd.core.packing import unpack_ids
from rolloutd.errors import ToolError
from rolloutd.inference import metrics
from rolloutd.inference.agents.isolation import with_place
from rolloutd.inference.agents.registry import Agent
from rolloutd.inference.agents.session import AgentError, Session
from rolloutd.inference.engines.base import EngineError
from rolloutd.inference.interrupt import Interrupt, Interrupted
from rolloutd.inference.rollouts.builder import RolloutBuilder
from rolloutd.inference.rollouts.generation import GroupContext
from rolloutd.inference.rollouts.placement import Placement, ResponseLengths
from rolloutd.inference.rollouts.setbacks import Setbacks
from rolloutd.inference.workers.worker import Worker
from rolloutd.model.files import DECODED_AT_ONCE, ModelFiles
from rolloutd.plugins.judges.base import Score
from rolloutd.plugins.pool import PluginError, PluginPool
from rolloutd.v1 import rollout_pb2 as pb
from rolloutd.v1 import worker_pb2

log = logging.getLogger(__name__)

# How long a pause waits for a judge. After that, the rollout is stored and judged next time.
_JUDGE_GRACE_S = 0.25


@dataclass(frozen=True)
class Resources:
    config: Config
    model: ModelFiles
    workers: Sequence[Worker]
    plugins: PluginPool
    agents: Mapping[str, Agent]  # By task.
    lengths: Mapping[str, ResponseLengths] = field(  # By task.
        default_factory=lambda: defaultdict(ResponseLengths)
    )


class Job:
    def __init__(
        self,
        assignment: worker_pb2.Assignment,
        resources: Resources,
        on_change: Callable[["Job"], None],
    ) -> None:
        self.lease = deepcopy(assignment.lease)
        self.interrupt = Interrupt()
        self.recalled = False
        self._resources = resources
        self._on_change = on_change
        group = assignment.group
        self._builders = [RolloutBuilder(rollout) for rollout in group.rollouts]
        group.ClearField("rollouts")
        self._prompt = deepcopy(group)  # A copy frees the message that held its neighbours too.
        self._task = next(
            task for task in resources.config.all_tasks if task.name == group.task_name
        )
        self._agent = resources.agents[group.task_name]
        self._lengths = resources.lengths[group.task_name]
        prompt_ids = unpack_ids(group.prompt_ids).tolist()
        self._context = GroupContext(
            task=self._task,
            model=resources.model,
            workers=resources.workers,
            version=assignment.weights_version,
            prompt_ids=prompt_ids,
            interrupt=self.interrupt,
            placement=Placement(len(prompt_ids), self._lengths),
            setbacks=Setbacks(assignment),
        )
        self._has_filter = not (self._task.filter.is_none or assignment.skip_filter)
        self._filtered = False
        self._stopped = False

    @property
    def done(self) -> bool:
        return self._stopped or all(builder.completed for builder in self._builders)

    @property
    def is_dirty(self) -> bool:
        return any(builder.is_dirty for builder in self._builders)

    async def run(self) -> None:
        builders = [builder for builder in self._builders if not builder.completed]
        judged_whole = self._task.name in self._resources.plugins.judged_whole
        steps = (
            self._guard(builder, self._answer(builder, judge=not judged_whole))
            for builder in builders
        )
        try:
            await asyncio.gather(*steps)
            if judged_whole and all(builder.finished for builder in builders):
                await self._guard(builders[0], self._judge(self._builders))
        finally:  # However it ends, a final report returns the lease.
            self._stopped = True
            self._on_change(self)

    def report(self, report: worker_pb2.Report, *, progress: bool) -> None:
        """Fills in what has changed. Running rollouts are left out unless `progress` is set."""
        report.lease.CopyFrom(self.lease)
        report.final, report.filtered = self.done, self._filtered
        self._context.setbacks.write(report)
        for builder in self._builders:
            if builder.finished or builder.rollout.error:
                builder.report(report)
            elif not self._agent.resumable:
                report.abandoned_tokens += len(builder.ids) * (report.final and self.recalled)
            elif progress or report.final:
                builder.report(report)

    def report_again(self) -> None:
        """Earlier reports may have been lost with their stream."""
        for builder in self._builders:
            if builder.ids or builder.journal or builder.rollout.error:
                builder.report_in_full()
        self._on_change(self)

    async def _answer(self, builder: RolloutBuilder, *, judge: bool) -> None:
        if not builder.finished:
            config = self._resources.config
            idle_s = config.task_production.get(self._task.name, config.production).stall_timeout_s
            patience_s = config.inference.abort_timeout_s + limits.CLEAN_UP_S
            async with self.interrupt.cutting_short(patience_s):
                await Session(self._agent, self._context, self._prompt, builder, idle_s).run()
            self._lengths.add(len(builder.ids))
            self._on_change(self)  # Its room on the worker is free, however long its judge takes.
        if judge:
            await self._judge([builder])

    async def _judge(self, builders: Sequence[RolloutBuilder]) -> None:
        """The last rollout counts as completed only once the filter has seen the whole group."""
        plugins, task = self._resources.plugins, self._task
        async with self.interrupt.cutting_short(_JUDGE_GRACE_S):
            for builder in builders:
                builder.rollout.response = await self._decode(builder.ids)
                _take_back(builder.rollout)
            if not task.judge.is_none:
                sampled_texts = await self._sampled_texts(builders)
                with metrics.JUDGE_SECONDS.labels(task.name).time():
                    scores = await plugins.judge(task.name, self._with(builders), sampled_texts)
                for builder, score in zip(builders, scores, strict=True):
                    _give(builder.rollout, score)
            if self._has_filter and all(d.completed or d in builders for d in self._builders):
                self._filtered = not await plugins.keep(task.name, self._with(self._builders))
        for builder in builders:
            builder.complete()
        self._on_change(self)

    async def _sampled_texts(self, builders: Sequence[RolloutBuilder]) -> dict[int, str]:
        """For each rollout that holds replies, the model's turns, with a line break between two."""
        texts = {}
        for builder in builders:
            if 0 in (mask := builder.mask):
                runs = groupby(zip(builder.ids, mask, strict=True), key=lambda pair: pair[1])
                turns = [[token for token, _ in run] for sampled, run in runs if sampled]
                texts[builder.rollout.rollout_id] = "\n".join(
                    [await self._decode(t) for t in turns]
                )
        return texts

    async def _decode(self, ids: Sequence[int]) -> str:
        decode = self._resources.model.decode
        if len(ids) <= DECODED_AT_ONCE:
            return decode(ids)
        return await asyncio.to_thread(decode, ids)

    def _with(self, builders: Sequence[RolloutBuilder]) -> pb.Group:
        group = deepcopy(self._prompt)
        for builder in builders:
            builder.write(rollout := group.rollouts.add())
            rollout.status = pb.STATUS_COMPLETED
        return group

    async def _guard(self, builder: RolloutBuilder, work: Awaitable[None]) -> None:
        try:
            await work
            return
        except Interrupted:
            self.interrupt.set()  # If no worker is left for one, the whole group goes back.
            return
        except (EngineError, PluginError, AgentError) as error:
            cause = str(error)
        except ToolError as error:
            cause = f"a call that the agent made failed: {error}"
        except Exception as error:  # noqa: BLE001 - the user's agent can raise anything
            cause = f"the agent raised {with_place(error)}"
        if not any(other.rollout.error for other in self._builders):
            log.warning("group %d failed: %s", self.lease.group_id, cause)
        builder.fail(cause.encode(errors="replace").decode())
        self.interrupt.set()  # The group is lost, so its other rollouts would be wasted.


def _take_back(rollout: pb.Rollout) -> None:
    """A rollout has a score already if its judge has changed, or judges its whole group again."""
    if rollout.HasField("reward") and rollout.metadata_json:
        metadata = json.loads(rollout.metadata_json)
        metadata.pop("judge", None)
        rollout.metadata_json = to_json(metadata or None)
    rollout.ClearField("reward")
    rollout.ClearField("reward_parts")


def _give(rollout: pb.Rollout, score: Score) -> None:
    if score.reward is not None:
        rollout.reward = score.reward
    rollout.reward_parts.update(score.parts)
    if score.notes:
        metadata = json.loads(rollout.metadata_json or "{}")
        rollout.metadata_json = to_json(metadata | {"judge": score.notes})
