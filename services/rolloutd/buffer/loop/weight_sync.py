"""The run's weights: which the workers should hold, and how an update moves them on."""

import logging
from collections.abc import Callable, Collection, Sequence
from functools import partial

from rolloutd.buffer.loop import waiting
from rolloutd.buffer.loop.agreement import Agreement
from rolloutd.buffer.loop.fleet import Fleet
from rolloutd.buffer.loop.mailbox import Mailbox
from rolloutd.buffer.loop.nodes import holds
from rolloutd.buffer.loop.offers import agree_on_address, have_fetched
from rolloutd.buffer.loop.orders import Load, MemoryMove
from rolloutd.buffer.rules import controls, steps
from rolloutd.buffer.state.ledger import Ledger
from rolloutd.buffer.state.records import Weights
from rolloutd.core.delta_paths import is_delta
from rolloutd.errors import Stalled, WeightsRejected
from rolloutd.system.aio import SerialExecutor
from rolloutd.v1.buffer_pb2 import Address, BroadcastWeightsRequest, WeightsResult
from rolloutd.v1.worker_pb2 import InForce, WeightsCheck, WeightsOrder

log = logging.getLogger(__name__)

Commit = Callable[[], object]

_UNDECIDED = object()


class WeightSync:
    """The only owner of an update's state, none of which is stored.

    - Callers of its coroutines hold `serial`, which also keeps pauses, resumes and evaluations
      apart from updates. So at most one order is out at a time.
    - A delta update is ordered only once the services have fetched it.
    - While new weights are `loading`, none are in force: the services hold their requests, and keep
      their leases. Only a start or a resume recalls those.
    - Weights are committed once one worker has confirmed them, and otherwise the run stays as it
      was. Only when the workers have released their weights are they not asked.
    - A worker samples only under the committed version, so one that is late or has failed
      makes no token with other weights.
    """

    def __init__(self, ledger: Ledger, fleet: Fleet, mailbox: Mailbox, check: WeightsCheck) -> None:
        self.serial = SerialExecutor()
        self.agreement = Agreement(check)
        self.loading: Weights | None = None  # Ordered from the workers, and not yet committed.
        self.update_error = ""  # Why the last attempt to load weights was rejected.
        self._ledger, self._fleet, self._mailbox = ledger, fleet, mailbox
        self._timeout_s = ledger.config.production.stall_timeout_s
        self._order = WeightsOrder()  # What a call adds to the workers' standing order.
        self._rewinds = self._is_fetching = False
        self._reviewed = "", ""  # The versions of the last vote.
        self._due_by = 0.0

    @property
    def is_updating(self) -> bool:
        """A call waits for the workers to load."""
        return self._order.awaited

    @property
    def is_rewinding(self) -> bool:
        """The weights that are loading belong to a start or a resume."""
        return bool(self.loading) and self._rewinds

    def expect(self, are_coming: bool, now: float) -> None:
        """The trainer has begun to write an update, which may take as long as loading it."""
        self._due_by = now + self._ledger.config.inference.load_timeout_s if are_coming else 0

    def are_coming(self, now: float) -> bool:
        if self.loading:
            self._due_by = 0
        return bool(self.loading) or self._is_fetching or now < self._due_by

    def review_workers(self) -> None:
        """Holds the vote on their logprobs."""
        current = self._ledger.run.weights
        versions = current.version, (self.loading or current).version
        if self._fleet.has_changed or versions != self._reviewed:
            self._reviewed = versions
            self._fleet.hold_vote(lambda claims: self.agreement.review(claims, *versions))

    def note_digest(self) -> None:
        """Call it after the commands, so that no version comes into force without its digest."""
        version = self._ledger.run.weights.version
        if self._fleet.has_changed or version != self._reviewed[0]:
            holders = (worker for worker in self._fleet.workers if holds(worker, version))
            steps.note_digest(self._ledger, (worker.digest for worker in holders))

    def in_force(self) -> InForce:
        own = self._ledger.run.weights
        return (
            InForce() if self.loading else InForce(version=own.version, model_step=own.model_step)
        )

    def standing_order(self) -> WeightsOrder:
        run = self._ledger.run
        order = WeightsOrder(released=run.released)
        if self.is_updating or not run.paused:
            weights = self.loading or run.weights
            order.order_id = order.version = weights.version
            order.path, order.digest = weights.path, weights.digest
            order.base.version, order.base.names = weights.base_version, weights.base_names
            order.relabel_instances.extend(weights.relabel_instances)
            order.check.CopyFrom(self.agreement.check(weights.version))
        order.MergeFrom(self._order)
        return order

    async def update(
        self, model_step: int, path: str, logprobs: Sequence[float], request_id: str, any_path: bool
    ) -> WeightsResult:
        weights = await self._mailbox.apply(
            partial(steps.weights_for_update, self._ledger, model_step, path, request_id, any_path)
        )
        commit = partial(steps.commit_weights, self._ledger, weights)
        return await self._carry_out(Load(self._fleet, weights, logprobs), commit)

    async def broadcast(
        self,
        request: BroadcastWeightsRequest,
        on_ordered: Callable[[Address], None],
        is_abandoned: Callable[[], bool],
    ) -> WeightsResult:
        """`on_ordered` gets the trainer's address that the workers were told to join."""
        ledger, broadcast = self._ledger, request.broadcast
        weights = await self._mailbox.apply(
            partial(steps.weights_for_update, ledger, request.model_step, "")
        )
        try:
            address = await agree_on_address(ledger, self._fleet, self._mailbox, request)
        except WeightsRejected as refusal:
            self.update_error = str(refusal)
            raise
        broadcast.host, broadcast.port = address.host, address.port
        load = Load(self._fleet, weights, request.check_logprobs, broadcast, is_abandoned)
        commit = partial(steps.commit_weights, ledger, weights)
        return await self._carry_out(load, commit, partial(on_ordered, address))

    async def load(self, weights: Weights, commit: Commit) -> WeightsResult:
        """For a start or a resume, whose `commit` moves the steps with the weights."""
        return await self._carry_out(Load(self._fleet, weights), commit, rewinds=True)

    async def rewind(self, weights: Weights, commit: Commit) -> WeightsResult:
        """Like `load`, but commits at once if no worker is up or the weights have no folder."""
        if weights.path and any(worker.status.instance for worker in self._fleet.workers):
            return await self.load(weights, commit)
        await self._mailbox.apply(commit)
        return WeightsResult(weights_version=weights.version)

    async def release(self, parts: Collection[str]) -> None:
        """Leaves exactly these parts of the workers' memory released."""
        move = MemoryMove(self._fleet, parts)

        def begin() -> None:
            controls.set_released(self._ledger, parts)
            self._order = move.order

        try:
            await self._mailbox.apply(begin)
            in_time = await self._until(
                lambda: not (parts and self._ledger.running()) and move.all_answered()
            )
            # Judge the answers now. Ending the order takes a tick, which may bring other claims.
            if not (in_time and move.all_complied()):
                workers = waiting.describe(self._fleet.workers)
                raise Stalled(f"not every worker has moved its memory ({workers})")
        finally:
            await self._mailbox.apply(self._end)

    async def _carry_out(
        self,
        load: Load,
        commit: Commit,
        on_ordered: Callable[[], None] = lambda: None,
        *,
        rewinds: bool = False,
    ) -> WeightsResult:
        """Orders every worker to load. Commits when one confirms, then waits for the rest."""
        weights, ids = load.weights, self.agreement.ids
        if "weights" in self._ledger.run.released:  # The workers load when memory is restored.
            await self._mailbox.apply(commit)
            return WeightsResult(weights_version=weights.version)
        try:
            if is_delta(weights.path):
                await self._fetch(weights.path)
            await self._mailbox.apply(partial(self._begin, load, rewinds))
            on_ordered()
            await self._decide(load, commit)
            result = await self._mailbox.until(
                lambda: load.result(ids) if load.all_answered() else None, self._timeout_s
            )
            log.info("weights %s from %s are serving", weights.version, weights.path or "tensors")
            return result or load.result(ids)
        finally:
            await self._mailbox.apply(self._end)

    async def _fetch(self, path: str) -> None:
        self._is_fetching = True
        try:
            await have_fetched(self._ledger, self._fleet, self._mailbox, path)
        except WeightsRejected as refusal:
            self.update_error = str(refusal)
            raise

    def _begin(self, load: Load, rewinds: bool) -> None:
        self._order, self._is_fetching = load.order, False
        if load.weights.version != self._ledger.run.weights.version:  # Otherwise it is a retry.
            self.loading, self._rewinds = load.weights, rewinds
            self.agreement.expect(load.weights.version, load.logprobs)

    async def _decide(self, load: Load, commit: Commit) -> None:
        """A claim may undo a decision before the tick that acts on it. The wait then goes on."""
        while True:
            is_late = not await self._until(load.is_decided)
            conclude = partial(self._commit_if_confirmed, load, commit, is_late=is_late)
            if await self._mailbox.apply(conclude) is not _UNDECIDED:
                return

    def _commit_if_confirmed(self, load: Load, commit: Commit, *, is_late: bool) -> object:
        if not (is_late or load.is_decided()):
            return _UNDECIDED
        if not load.is_confirmed():
            source, workers = load.weights.path or "the tensors", self._fleet.workers
            self.update_error = (
                f"no worker loaded {source} ({waiting.describe(workers)}). {self._what_serves()}"
            )
            raise WeightsRejected(self.update_error)
        new, self.loading, self.update_error = self.loading, None, ""
        return commit() if new else None

    def _end(self) -> None:
        self._order, self.loading, self._is_fetching = WeightsOrder(), None, False

    async def _until(self, condition: Callable[[], bool]) -> bool:
        """Waits for `stall_timeout_s`, and past that while a worker is starting or loading."""
        if await self._mailbox.until(condition, self._timeout_s):
            return True
        await self._mailbox.until(
            lambda: condition() or not waiting.any_getting_ready(self._fleet.workers),
            waiting.readying_limit_s(self._ledger.config),
        )
        return await self._mailbox.apply(condition)

    def _what_serves(self) -> str:
        """Tells the user what the workers serve after an update that none of them confirmed."""
        old = self._ledger.run.weights
        intact = [w.status.weights_version == old.version for w in self._fleet.workers]
        if all(intact):
            return "The old weights keep serving."
        if old.path:
            return f"Workers that lack the old weights will load them from {old.path}."
        if self._ledger.config.inference.lora:
            return "Workers that had received the old adapter will load it again."
        return (
            f"The old weights have no folder, so {intact.count(False)} of {len(intact)} workers "
            "serve nothing until an update succeeds."
        )
