"""One leased group: generate, judge and filter it, or bring back as much as there is."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass

from rolloutd.config import Config
from rolloutd.errors import brief
from rolloutd.inference import metrics
from rolloutd.inference.agents import AGENTS
from rolloutd.inference.draft import Draft
from rolloutd.inference.engines.base import EngineError
from rolloutd.inference.generation import Generation, GroupSetting
from rolloutd.inference.interrupt import Interrupt, Interrupted
from rolloutd.inference.worker import Worker
from rolloutd.model_files import ModelFiles
from rolloutd.packing import unpack_ids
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


class Job:
    def __init__(
        self,
        assignment: worker_pb2.Assignment,
        resources: Resources,
        on_change: Callable[["Job"], None],
    ) -> None:
        self.lease = deepcopy(assignment.lease)
        self.interrupt = Interrupt()
        self._version = assignment.weights_version
        self._resources = resources
        self._on_change = on_change
        # Copies free the message that held this group and its neighbours.
        self._prompt = deepcopy(assignment.group)
        self._drafts = [Draft(rollout) for rollout in self._prompt.rollouts]
        self._prompt.ClearField("rollouts")
        self._filtered = False
        self._stopped = False

    @property
    def done(self) -> bool:
        return self._stopped or all(draft.completed for draft in self._drafts)

    async def run(self) -> None:
        resources, prompt_ids = self._resources, unpack_ids(self._prompt.prompt_ids).tolist()
        task = resources.config.task_by_name[self._prompt.task_name]
        group = GroupSetting(
            task, resources.model, resources.workers, self._version, prompt_ids, self.interrupt
        )
        unfinished = [draft for draft in self._drafts if not draft.completed]
        await asyncio.gather(*(self._run_rollout(group, draft) for draft in unfinished))
        self._stopped = True
        self._on_change(self)

    @property
    def has_news(self) -> bool:
        return any(draft.has_news for draft in self._drafts)

    def report(self, report: worker_pb2.Report, *, progress: bool) -> None:
        """Fills in what has changed. Running rollouts are left out unless `progress` is set."""
        report.lease.CopyFrom(self.lease)
        report.final, report.filtered = self.done, self._filtered
        for draft in self._drafts:
            if progress or report.final or draft.completed:
                draft.report(report)

    def report_again(self) -> None:
        """Earlier reports may have been lost with their stream."""
        for draft in self._drafts:
            if draft.ids or draft.rollout.error:
                draft.report_in_full()
        self._on_change(self)

    async def _run_rollout(self, group: GroupSetting, draft: Draft) -> None:
        try:
            await AGENTS[group.task.agent.name](Generation(group, draft))
            async with self.interrupt.cutting_short(_JUDGE_GRACE_S):
                await self._judge(group, draft)
        except Interrupted:
            self.interrupt.set()  # If no worker is left for one, the whole group goes back.
        except (EngineError, PluginError) as error:
            self._fail(draft, str(error))
        except Exception as error:
            log.exception("rollout %d hit an unexpected error", draft.rollout.rollout_id)
            self._fail(draft, brief(error))

    async def _judge(self, group: GroupSetting, draft: Draft) -> None:
        """The last rollout counts as completed only once the filter has seen the whole group."""
        plugins, task = self._resources.plugins, group.task
        judged = draft.rollout
        judged.ClearField("reward")  # It has one if the judge has changed since.
        judged.ClearField("reward_parts")
        judged.response = await asyncio.to_thread(group.model.decode, draft.ids)
        if not task.judge.is_none:
            with metrics.JUDGE_SECONDS.labels(task.name).time():
                score = await plugins.judge(task.name, self._with([draft]))
            judged.reward = score.reward
            judged.reward_parts.update(score.parts)
        if not task.filter.is_none and all(d.completed or d is draft for d in self._drafts):
            self._filtered = not await plugins.keep(task.name, self._with(self._drafts))
        draft.complete()
        self._on_change(self)

    def _with(self, drafts: Sequence[Draft]) -> pb.Group:
        group = deepcopy(self._prompt)
        for draft in drafts:
            draft.write(rollout := group.rollouts.add())
            rollout.status = pb.STATUS_COMPLETED
        return group

    def _fail(self, draft: Draft, error: str) -> None:
        if not self.interrupt.is_set:
            log.warning("group %d failed: %s", self.lease.group_id, error)
        draft.fail(error.encode(errors="replace").decode())
        self.interrupt.set()  # The group is lost, so its other rollouts would be wasted.
