"""The one loop that changes a run."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field

from rolloutd.buffer.datasets.source import PromptSource
from rolloutd.buffer.loop import dispatch, waiting
from rolloutd.buffer.loop.bottleneck import Bottleneck
from rolloutd.buffer.loop.clock import follow_wall_clock, run_clock
from rolloutd.buffer.loop.fleet import Fleet
from rolloutd.buffer.loop.mailbox import LATER, Mailbox
from rolloutd.buffer.loop.nodes import Outbox, holds
from rolloutd.buffer.loop.read_ahead import ReadAhead
from rolloutd.buffer.loop.roster import Roster
from rolloutd.buffer.loop.sweeper import Sweeper
from rolloutd.buffer.loop.weight_sync import WeightSync
from rolloutd.buffer.rules import (
    admission,
    call_prompts,
    config_drift,
    delivery,
    eval_history,
    lifecycle,
    undelivered,
)
from rolloutd.buffer.rules.delivery import BatchRequest, Delivery
from rolloutd.buffer.rules.plan import plan_batch
from rolloutd.buffer.rules.stats import Stopwatch, log_line
from rolloutd.buffer.state.lanes import TRAINER_LANE, task_lane
from rolloutd.buffer.state.ledger import Ledger
from rolloutd.buffer.state.records import GroupRecord
from rolloutd.buffer.state.status import Status
from rolloutd.buffer.store.store import Store
from rolloutd.core.results import from_wire
from rolloutd.errors import Conflict, DatasetExhausted, Error, Unavailable
from rolloutd.v1 import buffer_pb2, worker_pb2

log = logging.getLogger(__name__)

_TIMEOUT_CHECK_S = 0.25  # Events wake the loop. The timer finds lost leases and stalls.
# Ticks are this far apart, so that the services' reports share a commit. If a call waits, less.
_CALM_S_A_SERVICE, _AWAITED_S_A_SERVICE, _LONGEST_CALM_S = 0.01, 0.001, 0.1
_REPORTS_A_TICK, _CATCH_UP_S = 500, 120


@dataclass(eq=False)
class BatchCall:
    request: BatchRequest
    outcome: asyncio.Future[Delivery] = field(default_factory=asyncio.Future)


class Scheduler:
    """Runs ticks. Each applies reports and commands, decides, commits to Redis, and then answers.

    - The run's records change only inside a tick, and ticks never overlap. A call hands its command
      to the mailbox, so a call that is cancelled cannot leave a change half made.
    - Answers, leases and orders go out only after the tick's commit. A status is no answer: it
      reads the ledger directly, and may be one commit ahead of Redis.
    - Others read its fields and never assign them. An update belongs to `weight_sync`.
    - An error in a tick ends the scheduler, and fails every waiting call. After a `StoreError` the
      process tries to lead again, with a ledger read from Redis. Any other error ends the service.
    """

    def __init__(
        self,
        store: Store,
        ledger: Ledger,
        sources: Mapping[str, PromptSource],
        clock: Callable[[], float] | None = None,
        check: worker_pb2.WeightsCheck | None = None,
        mailbox: Mailbox | None = None,
    ) -> None:
        self.store = store
        self.ledger = ledger
        self.clock = clock or run_clock(ledger.run)
        self.mailbox = mailbox or Mailbox()
        self.fleet = Fleet(ledger, self.clock())
        self.weight_sync = WeightSync(
            ledger, self.fleet, self.mailbox, check or worker_pb2.WeightsCheck()
        )
        self.sweeper = Sweeper(store, ledger, self.mailbox)
        self.roster = Roster()
        self.bottleneck = Bottleneck(ledger, self.fleet, self.clock())
        self.sources = sources
        self.read_ahead: dict[str, ReadAhead] = {}
        self.follow_sources()
        self.progress = buffer_pb2.Progress()
        self._stopwatch = Stopwatch()
        self._calls: list[BatchCall] = []
        self._evaluating = ""  # The eval task that is being generated.
        self._unevaluated: dict[str, str] = {}  # By eval task: the version under which it failed.
        self._stored_reports: list[worker_pb2.Report] = []  # They wait for the next tick.
        self._is_recalling = False  # As of the last tick.
        self._wants_all_back = False
        self._groups_ended = 0  # By the reports that wait for the next tick.
        self._last_progress = self._unserved_since = self._ticked_at = self.clock()

    async def run(self) -> None:
        try:
            while True:
                await self.tick()
                await self.mailbox.wait(_TIMEOUT_CHECK_S)
        finally:
            for ahead in self.read_ahead.values():
                ahead.close()
            self.fleet.close()
            self._end_calls(Unavailable())
            self.mailbox.close()

    def ask(self, request: BatchRequest) -> asyncio.Future[Delivery]:
        """Asks for a batch. Cancel the future to leave."""
        call = BatchCall(request)
        self.mailbox.post(lambda: self._join(call), call.outcome)
        return call.outcome

    def receive(self, service_id: str, outbox: Outbox, message: worker_pb2.WorkRequest) -> None:
        """Hands an inference service's message to the next tick."""
        self._groups_ended += sum([report.final for report in message.reports])
        progress = self.progress
        may_fill = self._calls and progress.ready + self._groups_ended >= progress.needed
        is_updating = self.weight_sync.is_updating or self._is_recalling
        self._wake_calmly(awaited=bool(may_fill or is_updating or not progress.running))
        self.fleet.receive(service_id, outbox, message)

    async def catch_up(self, running: Sequence[GroupRecord]) -> None:
        """Gives these groups' records all the tokens that their services have stored."""
        for start in range(0, len(running), _REPORTS_A_TICK):
            found = await self._reports_of(running[start : start + _REPORTS_A_TICK])
            self._stored_reports += found
            await self.mailbox.until(lambda: not self._stored_reports, _CATCH_UP_S)

    def abort_all(self, reason: str) -> None:
        """Voids all leases and ends all waiting calls. Use it inside a tick, before a rewind."""
        for group in self.ledger.running():
            self.fleet.void_lease(group)
        self._end_calls(Conflict(reason))

    @property
    def idle_s(self) -> float:
        return self.clock() - self._last_progress

    @property
    def due_evaluations(self) -> list[str]:
        """The eval tasks that should run by themselves now, and can."""
        ledger, version = self.ledger, self.ledger.run.weights.version
        due = [name for name in eval_history.due(ledger) if self._unevaluated.get(name) != version]
        can_run = due and admission.may_generate(ledger)
        return due if can_run and any(holds(w, version) for w in self.fleet.workers) else []

    @contextmanager
    def evaluating(self, task_name: str) -> Iterator[None]:
        """The task's groups are leased during the block. Hold `weight_sync.serial`."""
        self._evaluating = task_name
        try:
            yield
        finally:
            self._evaluating = ""

    @contextmanager
    def recalling(self) -> Iterator[None]:
        """Every lease is recalled during the block. Hold `weight_sync.serial`."""
        self._wants_all_back = True
        try:
            yield
        finally:
            self._wants_all_back = False
        self.mailbox.wake()

    def follow_sources(self) -> None:
        """Forgets the prompts that were read ahead, as `sources` has changed."""
        for ahead in self.read_ahead.values():
            ahead.close()
        wake = self.mailbox.wake
        self.read_ahead = {n: ReadAhead(n, own, wake) for n, own in self.sources.items()}

    def skip_evaluation(self, task_name: str) -> None:
        """The task is not due again until the weights change."""
        self._unevaluated[task_name] = self.ledger.run.weights.version

    def note_progress(self) -> None:
        """Puts off the moment at which a waiting call counts as stalled."""
        self._last_progress = self.clock()

    async def tick(self) -> None:
        now, ledger = self.clock(), self.ledger
        follow_wall_clock(ledger, now)
        milestones = (ledger.run.train_step, ledger.run.weights)
        self._stopwatch.advance(now)
        self._ticked_at, self._groups_ended = now, 0
        heard, stored = await self._listen(now)
        advanced = self.fleet.absorb(heard, now, stored) or self.fleet.is_in_bounded_work
        if advanced or self.weight_sync.are_coming(now) or self._awaits_first_worker(now):
            self._last_progress = now
        self.weight_sync.review_workers()
        if self.fleet.has_changed or self.roster.lost:
            self.roster.review([worker.status.name for worker in self.fleet.workers], now)
        self.bottleneck.sample(now)
        self._calls = [call for call in self._calls if not call.outcome.done()]
        ledger.redis_full, ledger.outages = self.store.full, self.fleet.outages
        config_drift.review(ledger)
        await self.mailbox.run_commands()
        call_prompts.drop_orphans(ledger, self.fleet.void_lease)
        self.weight_sync.note_digest()
        lifecycle.expire(ledger)
        self._deliver(now)
        leased = self._produce(now)
        self._describe_progress()

        replicate = milestones != (ledger.run.train_step, ledger.run.weights)
        changes = await self.store.commit(ledger, replicate=replicate)
        self.sweeper.note_commit(changes, stored)
        self.fleet.note_drawn(changes)
        for service, group in leased:
            self.fleet.assign(service, group)
        self.fleet.drop_outlived(changes.groups)
        self.fleet.flush(self.weight_sync.standing_order(), self.weight_sync.in_force())
        self._is_recalling = self.fleet.is_recalling
        self.mailbox.send_answers()

    async def _listen(self, now: float) -> tuple[list[worker_pb2.Report], dict[str, set[str]]]:
        """Gives this tick's reports, and by key the pieces that Redis has of their groups."""
        heard, lost = self.fleet.listen(now)
        heard, self._stored_reports = heard + self._stored_reports, []
        heard += await self._reports_of(lost)
        groups = (self.ledger.groups.get(report.lease.group_id) for report in heard)
        return heard, await self.store.pieces.names({group.key for group in groups if group})

    async def _reports_of(self, groups: Sequence[GroupRecord]) -> list[worker_pb2.Report]:
        found = await self.store.pieces.get((g.key, [g.lease.token]) for g in groups if g.lease)
        return [worker_pb2.Report.FromString(data) for (data,) in found if data]

    def _wake_calmly(self, *, awaited: bool = False) -> None:
        count = len(self.fleet.services)
        apart_s = _AWAITED_S_A_SERVICE * (count - 1) if awaited else _CALM_S_A_SERVICE * count
        apart_s = min(apart_s, _LONGEST_CALM_S)
        self.mailbox.wake_in(self._ticked_at + apart_s - self.clock())

    def _awaited_evaluation(self) -> str:
        """On shared GPUs, a batch is given only once the engines are idle."""
        if not self.ledger.strategy.shares_gpus:
            return ""
        return next(iter(self.due_evaluations), "")

    def _awaits_first_worker(self, now: float) -> bool:
        """No worker serves, but one is starting or loading and has not run out of time."""
        workers, ledger = self.fleet.workers, self.ledger
        if not workers or any(holds(worker, ledger.run.weights.version) for worker in workers):
            self._unserved_since = now
        is_in_time = now - self._unserved_since < waiting.readying_limit_s(ledger.config)
        return self._unserved_since < now and is_in_time and waiting.any_getting_ready(workers)

    def _join(self, call: BatchCall) -> object:
        """Gives the batch if it exists. Otherwise the call stays, to be answered later."""
        joins = bool(self._calls)
        now, void = self.clock(), self.fleet.void_lease
        if batch := delivery.request_batch(self.ledger, call.request, now, void, joins=joins):
            return delivery.delivery_of(self.ledger, batch, replayed=True)
        if not joins:
            self._last_progress = self.clock()
        if not call.outcome.done():
            self._calls.append(call)
        return LATER

    def _end_calls(self, outcome: Delivery | Error) -> None:
        """Answers every call that waits for the next batch."""
        for call in self._calls:
            self.mailbox.answer(call.outcome, outcome)
        self._calls.clear()

    def _deliver(self, now: float) -> None:
        ledger, plan = self.ledger, plan_batch(self.ledger)
        if plan is None:
            return
        admission.update_modes(ledger, plan)
        if delivery.can_take(ledger, plan) and not self._awaited_evaluation():
            if self._calls:
                batch = delivery.take_batch(ledger, plan, self._stopwatch, now)
                stats = buffer_pb2.BatchStats.FromString(batch.stats)
                fields = {"train_step": batch.train_step, "stats": asdict(from_wire(stats))}
                log.info(
                    "batch %d: %s", batch.train_step, log_line(stats), extra={"fields": fields}
                )
                self._end_calls(delivery.delivery_of(self.ledger, batch, replayed=False))
                admission.update_modes(ledger, plan)  # The batch has ended any tail batch.
        elif ledger.run.requested:
            reason = self.progress.waiting_for
            worlds = [call.request.world for call in self._calls]
            lacks_rank = len(worlds) < max(worlds, default=0)
            if error := waiting.reason_to_give_up(
                ledger, plan, self.idle_s, reason, lacks_rank=lacks_rank
            ):
                level = logging.WARNING
                if isinstance(error, DatasetExhausted):
                    error = undelivered.explain(ledger, error)
                    level = level if error.undelivered_prompts else logging.INFO
                log.log(level, "%s", error)
                delivery.give_up(ledger)
                self._end_calls(error)

    def _produce(self, now: float) -> dispatch.Leased:
        leased, has_more = dispatch.produce(
            self.ledger,
            self.fleet,
            self.read_ahead,
            now,
            loading=bool(self.weight_sync.loading),
            recalling=self.weight_sync.is_rewinding or self._wants_all_back,
            evaluating=self._evaluating,
        )
        if len(leased) >= dispatch.GROUPS_A_ROUND or (has_more and not leased):
            self.mailbox.wake()
        elif has_more:
            self._wake_calmly()
        return leased

    def _describe_progress(self) -> None:
        ledger, plan = self.ledger, plan_batch(self.ledger)
        running = [
            name for name in ledger.run.tasks if ledger.count(task_lane(name), Status.RUNNING)
        ]
        if plan and ledger.count(TRAINER_LANE, Status.RUNNING):
            running = [plan.tasks[0].name]
        self._stopwatch.watch(running, self.fleet.recalled_tasks)
        self.progress = buffer_pb2.Progress(
            ready=plan.ready if plan else 0,
            needed=plan.needed if plan else 0,
            running=ledger.total(Status.RUNNING),
            waiting_for=waiting.waiting_for(
                ledger,
                plan,
                self.fleet.workers,
                self.weight_sync.loading,
                updating=self.weight_sync.is_updating,
                evaluating=self._awaited_evaluation(),
                drawing=[name for name, ahead in self.read_ahead.items() if ahead.is_awaited],
            ),
        )
        if plan and (due := waiting.due_groups(plan)) in self.progress.waiting_for:
            self.progress.due = due  # Otherwise something else is in the way, such as a pause.
