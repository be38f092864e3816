"""The judges and filters of a service.

`weighted` and `by_source` run here, and call each of their parts wherever that part runs:

| The plugin                         | Runs in                    | Calls at once       |
|------------------------------------|----------------------------|---------------------|
| blocks                             | its task's processes       | one in each process |
| blocks, and has a `concurrency`    | that many of its own       | one in each process |
| is an async function               | processes of its own       | its `concurrency`   |
| only waits for a server            | the service's loop         | its `concurrency`   |
| drives the rollout's sandbox       | the service's loop         | its `concurrency`   |
"""

import asyncio
import contextlib
import os
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from functools import partial

from rolloutd.config import Config
from rolloutd.config.task import Judge, Task
from rolloutd.core.group import Group, read_group
from rolloutd.errors import SetupError
from rolloutd.plugins import host
from rolloutd.plugins.caller import Ask, Caller, OutageGuard, in_this_process, with_short_answers
from rolloutd.plugins.judges.base import WAITING_CALLS, Evidence, GroupToJudge, Place, Scorer
from rolloutd.plugins.judges.registry import assemble, class_of
from rolloutd.plugins.judges.results import BadResult, Score, check_size
from rolloutd.plugins.process import PluginError, Process, ServerError
from rolloutd.plugins.protocol import Call, Setup, Spec
from rolloutd.plugins.share import Share
from rolloutd.sandbox.remote import Lendable, Lender, lending
from rolloutd.sandbox.specs import hidden_paths
from rolloutd.system.aio import run_side_by_side
from rolloutd.v1 import rollout_pb2 as pb

__all__ = ["PluginError", "PluginPool", "ServerError", "open_plugins"]


class PluginPool:
    """A call that fails or overruns is tried again, and raises PluginError after its last try."""

    def __init__(
        self, config: Config, on_outage: Callable[[], None] | None, lender: Lender
    ) -> None:
        self._config, self._on_outage, self._lender = config, on_outage, lender
        self._only_filters = False
        self.judged_whole: list[str] = []  # The tasks whose judge needs whole groups.
        self.judged_in_sandboxes: set[str] = set()  # The tasks whose judge may use them.
        self._callers: list[Caller] = []
        self._judges: dict[str, tuple[str, Scorer]] = {}  # By task, each with its name.
        self._filters: dict[str, Caller] = {}  # By task.
        self._guards: list[tuple[Spec, OutageGuard[Call]]] = []
        self._shares: list[Share] = []
        self._spare: Process | None = None  # It has loaded every plugin, so any share can take it.

    @property
    def outages(self) -> dict[str, str]:
        """By task: which of its plugins waits, and why."""
        return {
            spec.task_name: f"the {spec.kind} of task {spec.task_name} ({guard.outage})"
            for spec, guard in self._guards
            if guard.outage
        }

    async def judge(
        self,
        task_name: str,
        group: pb.Group,
        sampled_texts: Mapping[int, str] = {},
        workdirs: Mapping[int, str] = {},
        sandboxes: Mapping[int, Lendable] = {},
    ) -> list[Score]:
        """Scores each rollout in `group`.

        A rollout that holds replies to the model needs its own turns in `sampled_texts`, by id.
        """
        name, scorer = self._judges[task_name]
        try:
            with self._lender.lent(sandboxes) as addresses:
                evidence = {
                    one: Evidence(sampled_texts.get(one), workdirs.get(one), addresses.get(one))
                    for one in {*sampled_texts, *workdirs, *addresses}
                }
                judged = GroupToJudge(
                    **vars(read_group(group)), evidence=evidence, sandboxes=sandboxes, message=group
                )
                scores = await scorer.score(judged)
            for score in scores:  # A weighted sum can outgrow its parts.
                check_size(score)
        except BadResult as error:
            raise PluginError(f"the judge '{name}' {error}") from None
        return scores

    async def keep(self, task_name: str, group: pb.Group) -> bool:
        return (await self._filters[task_name].call(group, {})).keep

    async def open(self, *, only_filters: bool) -> None:
        """Raises SetupError."""
        self._only_filters = only_filters
        for task in self._config.all_tasks:
            if not (task.judge.is_none or only_filters):
                self._add_judge(task)
            if not task.filter.is_none:
                spec = Spec("filter", task.name, task.filter.model_dump())
                self._filters[task.name] = self._caller_of(spec)
        if self._callers and not only_filters:
            try:
                self._spare = await self._start(self._callers)
            except PluginError as error:
                raise SetupError(str(error)) from None
            for caller in self._callers:
                caller.traits = self._spare.ready.traits[caller.number]
        for task in self._config.all_tasks:
            callers = [one for one in self._callers if one.spec.task_name == task.name]
            self._place(callers)
            if any(caller.traits.needs_whole_group for caller in callers):
                self.judged_whole.append(task.name)

    async def opened_anew(self, config: Config) -> "PluginPool":
        """Another pool, for a reload. Close it before this one's `open_plugins` ends."""
        pool = PluginPool(config, self._on_outage, self._lender)
        try:
            await pool.open(only_filters=self._only_filters)
        except BaseException:
            await pool.close()
            raise
        return pool

    async def close(self) -> None:
        closing = [self._spare.close()] if self._spare else []
        self._spare = None
        await asyncio.gather(*closing, *(share.close() for share in self._shares))

    def _add_judge(self, task: Task) -> None:
        def build_leaf(judge: Judge, place: Place, accepts_timeout: bool) -> Scorer:
            kind = class_of(judge.name)
            scorer = kind.build_in_service(judge, task, self._config.folder) if kind else None
            if task.sandbox and (scorer or not kind):
                self.judged_in_sandboxes.add(task.name)
            if not scorer:
                spec = Spec("judge", task.name, judge.model_dump() | {"on_timeout": None}, place)
                caller = self._caller_of(spec, judge.timeout_s, judge.concurrency)
                scorer = Scorer(partial(_ask, caller, accepts_timeout=accepts_timeout))
            return scorer if accepts_timeout else Scorer(partial(_with_own_scores, scorer))

        hidden = tuple(str(path.absolute()) for path in hidden_paths(self._config))
        place = Place(hidden, task.dataset.label_key, task.dataset.apply_chat_template)
        try:
            self._judges[task.name] = task.judge.name, assemble(task.judge, build_leaf, place)
        except ValueError as error:
            raise SetupError(f"the judge of task {task.name}: {error}") from None

    def _caller_of(
        self, spec: Spec, timeout_s: float | None = None, concurrency: int | None = None
    ) -> Caller:
        """A judge that a task names twice, as for two data sources, is one judge."""
        if same := [caller for caller in self._callers if caller.spec == spec]:
            return same[0]
        timeout_s = timeout_s or self._config.inference.judge_timeout_s
        self._callers.append(Caller(len(self._callers), spec, timeout_s, concurrency))
        return self._callers[-1]

    def _place(self, callers: list[Caller]) -> None:
        """Decides where each of one task's plugins runs."""
        size, others = self._config.inference.judge_processes, []
        for caller in callers:
            most_calls = caller.concurrency or WAITING_CALLS
            if caller.traits.only_waits:
                serve, _ = host.load(caller.spec, self._config.folder)
                self._connect(caller, in_this_process(serve), most_calls)
            elif caller.traits.is_async:
                self._share_among([caller], size, most_calls)
            elif caller.concurrency:
                self._share_among([caller], most_calls, most_calls)
            else:
                others.append(caller)
        self._share_among(others, size, size)

    def _share_among(self, callers: list[Caller], size: int, most_calls: int) -> None:
        self._shares.append(share := Share(partial(self._start, callers), size, most_calls))
        for caller in callers:
            self._connect(caller, share.ask, sys.maxsize)  # The share limits the calls.

    async def _start(self, callers: list[Caller]) -> Process:
        spare, self._spare = self._spare, None
        specs = {caller.number: caller.spec for caller in callers}
        setup = Setup(str(self._config.folder), specs, self._config.own_sources, dict(os.environb))
        return spare or await Process.start(setup)

    def _connect(self, caller: Caller, ask: Ask, most_calls: int) -> None:
        if self._on_outage:
            files = self._config.own_code[caller.spec.task_name, caller.spec.kind]
            opened = [file for file in files if file.is_opened]
            guard = OutageGuard(ask, with_short_answers, most_calls, opened, self._on_outage)
            self._guards.append((caller.spec, guard))
            ask = guard.ask
        caller.ask = ask


async def _ask(caller: Caller, group: Group, *, accepts_timeout: bool) -> list[Score]:
    """Each rollout is a call of its own, unless the judge needs the whole group."""
    assert isinstance(group, GroupToJudge)

    async def call(part: pb.Group) -> list[Score]:
        ids = [rollout.rollout_id for rollout in part.rollouts]
        evidence = {one: known for one, known in group.evidence.items() if one in ids}
        outcome = await caller.call(part, evidence, accepts_timeout=accepts_timeout)
        return [Score(None, timed_out=True) for _ in ids] if outcome.timed_out else outcome.scores

    if caller.traits.needs_whole_group or len(group.rollouts) == 1:
        return await call(group.message)
    prompt = {
        key.name: value for key, value in group.message.ListFields() if key.name != "rollouts"
    }
    parts = [pb.Group(**prompt, rollouts=[rollout]) for rollout in group.message.rollouts]
    return [score for (score,) in await run_side_by_side(map(call, parts))]


async def _with_own_scores(scorer: Scorer, group: Group) -> list[Score]:
    """A judge that keeps its own time scores its overruns. Only `on_timeout` overrules it."""
    for score in (scores := await scorer.score(group)):
        score.timed_out = False
    return scores


@contextlib.asynccontextmanager
async def open_plugins(
    config: Config,
    *,
    only_filters: bool = False,
    on_outage: Callable[[], None] | None = lambda: None,
) -> AsyncIterator[PluginPool]:
    """Starts one process now, so that a wrong name fails at once, and more as they are needed.

    `only_filters` is for the buffer, which starts none until an outside producer needs a filter.
    `on_outage` is called as an outage begins or ends. With None, calls fail instead of waiting.
    """
    async with lending() as lender:
        pool = PluginPool(config, on_outage, lender)
        try:
            await pool.open(only_filters=only_filters)
            yield pool
        finally:
            await pool.close()
