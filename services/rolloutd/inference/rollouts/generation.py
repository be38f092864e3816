"""Generates a rollout's turns, each in as many requests as it takes.

Whatever breaks a request (an interrupt, a timeout, a dead worker), the next one starts from the
very ids that were sampled, and the rollout ends as an unbroken one would.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from rolloutd.config.task import Task
from rolloutd.core.columns import SAMPLING_MASK, Columns
from rolloutd.inference.engines.base import (
    CHUNK_TOKENS,
    Chunk,
    ContextFull,
    EngineError,
    QueueFull,
    Refused,
    Request,
)
from rolloutd.inference.engines.stopping import Stops
from rolloutd.inference.interrupt import Interrupt, Interrupted
from rolloutd.inference.rollouts.gate import Gate
from rolloutd.inference.rollouts.placement import Placement
from rolloutd.inference.rollouts.sequence_builder import SequenceBuilder
from rolloutd.inference.rollouts.setbacks import Failures, Setbacks
from rolloutd.inference.workers.admission import Allocation
from rolloutd.inference.workers.footprint import Footprint, TurnCost
from rolloutd.inference.workers.worker import Worker
from rolloutd.model.files import ModelFiles

_QUEUE_FULL_BACKOFF_S = 0.5
_LOAD_POLL_S = 0.1
_PROBATION_GRACE_S = 1.0  # How long a pause waits for a suspect's request to be aborted.


@dataclass(eq=False)
class GroupContext:
    """What the rollouts of one leased group share."""

    group_id: int
    task: Task
    model: ModelFiles
    workers: Sequence[Worker]
    prompt_ids: list[int]
    interrupt: Interrupt  # Ends the agents.
    gate: Gate  # Only holds their requests.
    placement: Placement
    footprint: Footprint
    setbacks: Setbacks
    on_change: Callable[[], None]  # Has the group reported soon.
    endpoint_users: set[object] = field(default_factory=set)  # One for each key that is open.

    @cached_property
    def prompt_fault(self) -> str:
        try:
            self.model.check_ids(self.prompt_ids)
        except ValueError as error:
            return str(error)
        return ""


@dataclass(frozen=True, kw_only=True)
class Goal:
    """One turn to sample. Its tokens go on the end of `sequence`."""

    sequence: SequenceBuilder
    start: int  # Where the turn began in the sequence's response.
    stop: tuple[str, ...]  # Beside the task's stop strings.
    seed: int
    room: Callable[[], int]  # The tokens that it may still take. Other turns may use them up.
    on_end: Callable[[str], None]  # Gets the finish reason, in the same step as the last token.


class _TurnEnded(Exception):
    """Ends a request whose tokens another turn has taken, or that has run past a stop string."""


class Generation:
    """Samples turns of one rollout, one at a time. It has at most one request in flight."""

    def __init__(self, group: GroupContext) -> None:
        self._group = group
        self._worker: Worker | None = None
        self._allocation = Allocation(group.footprint, group.group_id)
        self._turn_ended_at: float | None = None  # On the gate's clock.
        self._failures = Failures(group.setbacks, group.gate)

    async def turn(self, goal: Goal) -> None:
        """Samples until the turn ends.

        It waits through pauses and updates. It raises `Interrupted` if the group has left this
        service, and an `EngineError` if the rollout has failed.
        """
        gate, sampling = self._group.gate, self._group.task.sampling
        if not goal.sequence.own_prompt and self._group.prompt_fault:
            raise Refused(f"the prompt was not sent: {self._group.prompt_fault}")
        if goal.stop:
            sampling = sampling.model_copy(update={"stop": (*sampling.stop, *goal.stop)})
        self._goal, self._sequence, self._has_ended = goal, goal.sequence, False
        self._sampling, self._stops = sampling, Stops(sampling, self._group.model)
        tool_s = 0 if self._turn_ended_at is None else gate.clock() - self._turn_ended_at
        self._request_s, before = 0.0, self._allocation.own_tokens
        while not self._has_ended:
            if gate.is_closed:
                self.leave()  # The workers' loads will be others when the gate opens.
            async with gate.entry():
                try:
                    await self._try_a_request()
                except Interrupted:
                    gate.close()  # If one rollout cannot go on here, the whole group is parked.
        del self._goal  # It leads back to the recorder, and a cycle would outlast the rollout.
        self._turn_ended_at, sampled = gate.clock(), len(goal.sequence.ids) - goal.start
        if self._group.footprint.has_turns:
            size = self._allocation.own_tokens
            cost = TurnCost(size, max(0, size - before), sampled, self._request_s, tool_s)
            self._group.footprint.add_turn(cost)

    def leave(self) -> None:
        """Gives up the session's place on its worker."""
        self._move_to(None)

    def _end_turn(self, reason: str) -> None:
        self._has_ended = True
        self._goal.on_end(reason)

    async def _try_a_request(self) -> None:
        if self._goal.room() <= 0:
            self._end_turn("length")
        elif self._awaits_a_load():
            await self._wait(_LOAD_POLL_S)
        elif self._group.setbacks.is_suspect:
            await self._request_on_probation()
        else:
            await self._request_if_admitted(self._choose_worker())

    async def _request_if_admitted(self, worker: Worker) -> None:
        """After a hold it only returns, as the worker may no longer be the one to choose."""
        allocation, sequence = self._allocation, self._sequence
        allocation.prompt_tokens = shared = 0 if sequence.own_prompt else len(sequence.prompt_ids)
        allocation.own_tokens = len(sequence.prompt_ids) - shared + len(sequence.ids)
        if worker.admission.may_go(allocation):
            began = time.monotonic()
            with worker.admission.requesting(allocation):
                await self._request_once(worker, self._sampling.max_tokens)
            self._request_s += time.monotonic() - began
        else:
            async with self._group.gate.closing.cutting_short(grace_s=0):
                await worker.admission.hold(allocation)

    def _awaits_a_load(self) -> bool:
        """Otherwise all groups would crowd onto the first worker to finish loading."""
        workers, version = self._group.workers, self._group.gate.version
        if (home := self._group.placement.home_of(self._sequence)) and home.state == "loading":
            return True  # Another worker would have to compute its tokens again.
        with_room = (w for w in workers if w is self._worker or w.admission.fullness < 1)
        if any(worker.serves(version) for worker in with_room):
            return False
        return any(worker.state == "loading" for worker in workers)

    def _choose_worker(self) -> Worker:
        """A session stays on its worker for as long as that one serves it well."""
        group = self._group
        ready = [worker for worker in group.workers if worker.serves(group.gate.version)]
        if group.gate.is_closed or group.setbacks.is_convicted or not ready:
            raise Interrupted
        best = self._failures.least_failed(ready)
        own = self._worker or group.placement.home_of(self._sequence)
        if own is not None and own in best:
            self._move_to(own)
            return own
        self._move_to(None)
        has_tokens = bool(self._sequence.ids)
        # A prompt that crashes servers must not reach several at once.
        together = bool(group.setbacks.crashes) and not has_tokens
        choice = group.placement.choose(best, has_tokens=has_tokens, together=together)
        self._move_to(choice)
        return choice

    def _move_to(self, worker: Worker | None) -> None:
        if worker is self._worker:
            return
        if self._worker:
            self._worker.admission.leave(self._allocation)
        if worker:
            worker.admission.join(self._allocation)
        self._worker = worker

    async def _request_on_probation(self) -> None:
        """Sends one short request, as the only suspect on a worker that has just proved sound."""
        group, setbacks = self._group, self._group.setbacks
        async with group.gate.closing.cutting_short(_PROBATION_GRACE_S), setbacks.probation:
            worker, crashes = self._choose_worker(), setbacks.crashes
            if not setbacks.is_suspect:
                return
            async with worker.probation:
                await worker.health.examine()
                if not worker.serves(group.gate.version):
                    return
                instance, length = worker.server.instance, len(self._sequence.ids)
                await self._request_once(worker, CHUNK_TOKENS)
            if worker.server.instance != instance:
                setbacks.is_convicted = True
                raise EngineError(
                    f"its prompt seems to crash the engine: {crashes + 1} workers died while they "
                    f"held it, the last being {worker.name}"
                )
            if len(self._sequence.ids) > length:
                setbacks.crashes = 0

    async def _request_once(self, worker: Worker, most_tokens: int) -> None:
        group, sent_at, length = self._group, time.monotonic(), len(self._sequence.ids)
        instance = worker.server.instance
        try:
            request = self._request(worker, most_tokens)
            await worker.generate(request, group.gate.version, self._take, group.gate.closing)
        except _TurnEnded:
            pass
        except ContextFull:
            if not (self._sequence.ids or self._sequence.own_prompt):
                raise  # The row can never be answered.
            self._end_turn("context_limit")
        except QueueFull:
            if not worker.in_flight.count:  # Then it is not full of this service's requests.
                worker.health.note_failure()
            await self._wait(_QUEUE_FULL_BACKOFF_S)  # The buffer's stall timeout bounds this.
        except EngineError as error:
            await self._count_failure(worker, instance, error)
        else:
            only_queued = worker.health.last_tokens_at >= sent_at
            if len(self._sequence.ids) == length and not (only_queued or self._has_ended):
                empty = EngineError("the request ended with no tokens")
                await self._count_failure(worker, instance, empty)

    def _request(self, worker: Worker, most_tokens: int) -> Request:
        group, prompt, response = self._group, self._sequence.prompt_ids, self._sequence.ids
        length = len(prompt) + len(response)
        max_length = worker.server.info.max_length if worker.server.info else 0
        if length >= max_length:
            raise ContextFull(f"{length} tokens leave no room in a context of {max_length}")
        budget = min(self._goal.room(), max_length - length, most_tokens)
        if self._stops.may_straddle(response[self._goal.start :]):
            budget = min(budget, self._stops.span)  # The engine would run past this stop.
        budget = max(budget, 1)  # Another turn may have taken the room during a probation.
        input_ids, images = prompt + response.tolist(), self._sequence.images
        try:
            collapsed_ids = group.model.vision.collapse(input_ids, images) if images else None
        except ValueError as error:
            raise Refused(f"the request was not sent: {error}") from None
        # `_take` looks for every stop string, so the engine needs only as many as it takes.
        sampling, stop = self._sampling, self._sampling.stop[: worker.engine.max_stop_strings]
        self._has_hidden_stops = len(stop) < len(sampling.stop)
        if self._has_hidden_stops:
            sampling = sampling.model_copy(update={"stop": stop})
        return Request(
            input_ids=input_ids,
            prompt_length=len(prompt),
            sampling=sampling,
            max_new_tokens=budget,
            min_new_tokens=min(max(0, self._sampling.min_tokens - len(response)), budget),
            seed=self._goal.seed if self._sampling.seeded else None,
            experts_from=self._sequence.expert_rows if group.task.return_routed_experts else None,
            cache_salt=group.placement.cache_salt(self._sequence, worker),
            images=tuple(images),
            collapsed_ids=collapsed_ids,
            banned_ids=group.model.vision.media_ids,
            dp_rank=worker.admission.dp_rank(self._allocation),
        )

    def _take(self, chunk: Chunk) -> None:
        group, sequence = self._group, self._sequence
        if self._has_ended:
            return  # It ended on a stop string that the engine could not see.
        if not chunk.ids:
            if chunk.finish == "stop" and len(sequence.ids) > self._goal.start:
                self._end_turn("stop")
            elif chunk.finish == "length":
                raise ContextFull("the engine has no room for another token")
            return
        seen = sequence.ids[max(self._goal.start, len(sequence.ids) - self._stops.span) :].tolist()
        end = self._stops.end(seen + chunk.ids if seen else chunk.ids, len(seen))
        room = max(0, self._goal.room())
        keep = min(room, len(chunk.ids) if end is None else end - len(seen))
        if keep and group.task.return_routed_experts:
            if chunk.experts is None and chunk.finish == "abort":
                return  # Tokens without their experts cannot be trained on.
            self._take_experts(chunk, keep)
        top, step = chunk.top, group.gate.model_step
        columns: Columns = {"top_ids": top.ids, "top_logprobs": top.logprobs} if top else {}
        if chunk.mask is not None:
            columns[SAMPLING_MASK] = chunk.mask
        columns = {name: values[:keep] for name, values in columns.items()}
        sequence.add_sampled(chunk.ids[:keep], chunk.logprobs[:keep], step, columns)
        self._allocation.own_tokens += keep
        self._failures.clear()
        if end == len(seen) + keep or (chunk.finish == "stop" and keep == len(chunk.ids)):
            self._end_turn("stop")
            if self._has_hidden_stops and not chunk.finish:
                raise _TurnEnded
        elif keep == room:
            self._end_turn("length")
            if keep < len(chunk.ids) and not chunk.finish:
                raise _TurnEnded

    def _take_experts(self, chunk: Chunk, keep: int) -> None:
        group, sequence = self._group, self._sequence
        rows = len(sequence.prompt_ids) + len(sequence.ids) + len(chunk.ids) - 1
        rows -= sequence.expert_rows
        top_k = group.model.experts_per_token or 1
        if chunk.experts is None or chunk.experts.size % (rows * top_k):
            raise Refused(
                "the reply lacks its routed experts; start the server with "
                "--enable-return-routed-experts"
            )
        sequence.add_experts(chunk.experts.reshape(rows, -1, top_k)[: rows - len(chunk.ids) + keep])

    async def _count_failure(self, worker: Worker, instance: str, error: EngineError) -> None:
        group = self._group
        await self._wait(self._failures.backoff_s)  # The worker is probed meanwhile.
        if worker.server.instance != instance:
            group.setbacks.note_crash(instance)
        elif worker.serves(group.gate.version):
            async with group.gate.closing.cutting_short(grace_s=0):
                await self._failures.add(worker, error, group.workers)

    async def _wait(self, seconds: float) -> None:
        async with self._group.gate.closing.cutting_short(grace_s=0):
            await asyncio.sleep(seconds)
