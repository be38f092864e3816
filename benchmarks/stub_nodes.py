"""Inference services that speak the real protocol, and whose engines cost nothing.

Each stores a group's progress and its finished rollouts as a real service does, with the same
number of calls and bytes. A group ends when `finish` says so.
"""

import asyncio
import itertools
import random
from collections import deque
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from rolloutd.buffer.loop.nodes import pacing
from rolloutd.core import packing, payloads
from rolloutd.inference.piece_client import PieceClient
from rolloutd.system.aio import run_together, wait_for_event
from rolloutd.system.channels import Target
from rolloutd.v1 import rollout_pb2
from rolloutd.v1 import worker_pb2 as pb
from rolloutd.v1.worker_pb2_grpc import WorkerServiceStub

ENGINES_A_NODE, ROLLOUTS_AN_ENGINE = 8, 256
MATH_TOKENS = 620  # The mean of the `math` workload.
_TOKENS_A_DELTA = 275  # What a rollout on a full engine gains in 5 s.
_GROUPS_A_WRITE = (
    ENGINES_A_NODE * ROLLOUTS_AN_ENGINE // 8
)  # A node stores all its progress at once.
_TOKENS_PER_S = 14_000  # Of a full engine.
_LOAD_S = 2.0  # A node's engines finish loading one by one, within this time.

Job = tuple["Node", pb.Assignment]


class Node:
    def __init__(self, name: str, fleet: "StubFleet") -> None:
        self.jobs: deque[pb.Assignment] = deque()
        self.reports: list[pb.Report] = []
        self.progress: list[pb.Report] = []  # The leader hears of these as it allows.
        self.dirty = asyncio.Event()
        self._name, self._fleet = name, fleet
        self._version, self._allowed, self._reports_per_s = "", 0.0, 0.0
        self._loads: set[asyncio.Task[None]] = set()
        self._claims, self._is_told = pb.WorkRequest(), False
        for number in range(ENGINES_A_NODE):
            claim = self._claims.workers.add(capacity=ROLLOUTS_AN_ENGINE)
            claim.status.name = claim.status.instance = f"{name}/{number}"
            claim.status.slots = claim.status.requests = ROLLOUTS_AN_ENGINE
            claim.pace.tokens_per_s, claim.pace.requests = 55, ROLLOUTS_AN_ENGINE

    async def run(self, target: Target, hello: pb.Hello) -> None:
        async with target.open_async(target.addresses[0]) as channel:
            stream = WorkerServiceStub(channel).Work()
            hello.service_id = self._name
            await stream.write(pb.WorkRequest(hello=hello))
            await run_together(self._receive(stream), self._send(stream), self._beat())

    async def _receive(self, stream: Any) -> None:
        async for message in stream:
            if message.recalled or message.unstored:
                raise RuntimeError(f"a stub takes no such order: {message}")
            if message.HasField("pacing"):
                self._reports_per_s = message.pacing.reports_per_s
            if message.weights.version not in ("", self._version):
                self._loads.add(task := asyncio.create_task(self._load(message.weights)))
                task.add_done_callback(self._loads.discard)
            if message.assignments:
                await self._fleet.pieces.read(message.assignments)
                self.jobs += message.assignments

    async def _send(self, stream: Any) -> None:
        while True:
            message = pb.WorkRequest(workers=self._claims.workers, reports=self.reports)
            message.only_load_changed, self._is_told, self.reports = self._is_told, True, []
            await stream.write(message)
            await wait_for_event(self.dirty, 1)

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(1)
            self._allowed = min(self._allowed + self._reports_per_s, 5 * self._reports_per_s)
            while self._allowed >= 1 and self.progress:
                self._allowed -= 1
                self.reports.append(self.progress.pop())

    async def _load(self, order: pb.WeightsOrder) -> None:
        before, self._version = self._version, order.version
        for claim in self._claims.workers:
            claim.status.state = "loading"
        self._is_told = False
        self.dirty.set()
        logprob = -1 - int(order.version.partition(".")[0]) / 100
        for claim in self._claims.workers:
            await asyncio.sleep(random.uniform(0, 2 * _LOAD_S / ENGINES_A_NODE))
            claim.status.state, claim.status.weights_version = "ready", order.version
            claim.check_logprobs[:] = [logprob] * (len(order.check.ids) - 1)
            claim.changed_from, self._is_told = before, False
            self.dirty.set()


class StubFleet:
    def __init__(self, nodes: int, addresses: Sequence[str], hello: pb.Hello) -> None:
        """The first address is the leader's. Tokens go to the others."""
        self._target, self._hello = Target(addresses, None, tls=False, silence_s=120), hello
        self.pieces = PieceClient(self._target, hello.run)
        self.pieces.leader = addresses[0]
        self._nodes = [Node(f"stub-{number}", self) for number in range(nodes)]
        self._turns = itertools.cycle(self._nodes)
        self._gather_s = pacing(nodes).gather_s

    @property
    def running(self) -> int:
        return sum(len(node.jobs) for node in self._nodes)

    async def run(self) -> None:
        async with self.pieces.connected():
            await asyncio.gather(*(n.run(self._target, deepcopy(self._hello)) for n in self._nodes))

    async def finish(self, groups: int, tokens: int, per_s: float) -> None:
        """Ends groups with so many tokens a rollout, node by node.

        A node ends as many at once as a real one gathers with answers of the `math` workload.
        """
        clock = asyncio.get_running_loop().time
        began, whole = clock(), _rollout(tokens, whole=True)
        delta = pb.Deltas(deltas=[rollout_pb2.Rollout.FromString(_rollout(_TOKENS_A_DELTA))])
        at_once = round(self._gather_s * ENGINES_A_NODE * _TOKENS_PER_S / (8 * MATH_TOKENS))
        nodes = (node for node in self._turns for _ in range(at_once))
        for start in range(0, groups, _GROUPS_A_WRITE):
            count = min(_GROUPS_A_WRITE, groups - start)
            jobs = [(node, node.jobs.popleft()) for node in itertools.islice(nodes, count)]
            reports = await self._progress(
                jobs, tokens // _TOKENS_A_DELTA, delta.SerializeToString()
            )
            pairs, place = zip(jobs, reports, strict=True), start
            for node, own in itertools.groupby(pairs, key=lambda pair: pair[0][0]):
                await asyncio.sleep(max(0, began + place / per_s - clock()))
                place += len(ended := [(one, report) for (_, one), report in own])
                await self._end(node, ended, tokens, whole)

    async def _progress(self, jobs: list[Job], rounds: int, delta: bytes) -> list[pb.Report]:
        reports = [_report(one, rounds, rounds * _TOKENS_A_DELTA) for _, one in jobs]
        for report in reports:
            for rollout in report.rollouts:
                stored = rollout.stored
                stored.more, stored.size = rounds - 1, rounds * len(delta)
                stored.delta_size = stored.more * len(delta)
        stored_as = [report.SerializeToString() for report in reports]
        for suffix in payloads.piece_names("-", rounds - 1):
            await self.pieces.write(
                (
                    one.key,
                    {r.stored.name + suffix[1:]: delta for r in report.rollouts}
                    | {one.lease.token: data},
                )
                for (_, one), report, data in zip(jobs, reports, stored_as, strict=True)
            )
        for (node, _), report in zip(jobs, reports, strict=True):
            node.progress.append(report)
        return reports

    async def _end(
        self, node: Node, ended: list[tuple[pb.Assignment, pb.Report]], tokens: int, whole: bytes
    ) -> None:
        reports, writes = [], []
        for assignment, progress in ended:
            reports.append(report := _report(assignment, progress.number + 1, tokens))
            report.final = True
            for rollout in report.rollouts:
                rollout.status, rollout.stored.size = rollout_pb2.STATUS_COMPLETED, len(whole)
                rollout.summary.finished, rollout.summary.reward = True, rollout.rollout_id % 2
            named = {rollout.stored.name: whole for rollout in report.rollouts}
            writes.append(
                (assignment.key, named | {report.lease.token: report.SerializeToString()})
            )
        await self.pieces.write(writes)
        tokens_ended = {report.lease.token for report in reports}
        node.progress = [one for one in node.progress if one.lease.token not in tokens_ended]
        node.reports += reports
        node.dirty.set()


def _report(assignment: pb.Assignment, number: int, tokens: int) -> pb.Report:
    report = pb.Report(lease=assignment.lease, number=number)
    summary = pb.Summary(tokens=tokens, oldest_step=0, newest_step=0, trainable={0: tokens})
    for place, rollout in enumerate(assignment.group.rollouts):
        own = report.rollouts.add(rollout_id=rollout.rollout_id, summary=summary)
        own.stored.name = f"{assignment.lease.token}.{number}{place}"
    return report


def _rollout(tokens: int, *, whole: bool = False) -> bytes:
    rollout = rollout_pb2.Rollout(
        response_ids=packing.pack_ids([7] * tokens),
        logprobs=packing.pack_logprobs([-1] * tokens),
        response_mask=packing.pack_runs([1] * tokens),
        response_model_steps=packing.pack_runs([0] * tokens),
    )
    if whole:
        rollout.response, rollout.reward = "word" * tokens, 1
        rollout.finish_reason = rollout_pb2.FINISH_REASON_STOP
    return rollout.SerializeToString()
