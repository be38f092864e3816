"""The real buffer and Redis under 1,000 stub engines. Each figure is a process's whole CPU time."""

import asyncio
import itertools
from collections.abc import Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from statistics import median
from threading import Thread
from typing import Any

import uvloop

import rolloutd
from benchmarks.report import Row, compared, duration, run
from benchmarks.rig import Layout, Rig, open_rig
from benchmarks.stub_nodes import ENGINES_A_NODE, MATH_TOKENS, ROLLOUTS_AN_ENGINE, StubFleet
from rolloutd.config import load_config
from rolloutd.config.fingerprint import fingerprint, flat
from rolloutd.core.payloads import PROTOCOL
from rolloutd.model.files import load_model_files
from rolloutd.v1.worker_pb2 import Hello

_NODES, _GROUP_SIZE, _BATCH = 125, 8, 512
_RUNNING = _NODES * ENGINES_A_NODE * ROLLOUTS_AN_ENGINE // _GROUP_SIZE
_FAST, _SLOW = 600, 80  # Groups a second. Two cores sustain the second at ten times the length.
_LAYOUT = Layout(
    {"strategy": "continuous", "max_staleness": 1_000, "max_buffered_batches": 100, "lease_s": 60},
    task={"group_size": _GROUP_SIZE},
    prompt_tokens=150,
    as_text=True,
    prompts=100_000,
    replicas=2,
    redis="--appendfsync everysec --auto-aof-rewrite-percentage 0",
)


@dataclass(frozen=True)
class _Cost:
    leader_s: float  # For a group.
    prompts_s: float  # For a group, in the leader's second process.
    replicas_s: list[float]  # For a token.
    redis_s: float  # For a token.
    groups_per_s: float


class _Run:
    def __init__(self, rig: Rig) -> None:
        self._rig, self._steps = rig, itertools.count(1)
        config = load_config(rig.folder / "buffer.yaml", {})
        model = load_model_files(config.model)
        digests = flat(fingerprint(config.for_context(model.context_length), model))
        hello = Hello(run=config.run, fingerprint=digests, protocol=PROTOCOL)
        self._fleet = StubFleet(_NODES, rig.addresses, hello)
        self._loop = uvloop.new_event_loop()
        Thread(target=self._loop.run_forever, daemon=True).start()
        self._serving = self._start(self._fleet.run())
        self._trainer = rolloutd.Client(rig.addresses, progress=False)
        self._threads = ThreadPoolExecutor(1)

    def fill(self) -> None:
        first = self._threads.submit(self._take, 1)
        self._until_full()
        self._start(self._fleet.finish(_BATCH, MATH_TOKENS, _FAST)).result()
        first.result()

    def close(self) -> None:
        self._serving.cancel()
        self._trainer.close()

    def produce(self, batches: int, tokens: int, per_s: float) -> _Cost:
        """As many groups are drawn as are delivered, since the fleet is full before and after."""
        self._until_full()
        groups, before, began = batches * _BATCH, self._cpu_s(), self._loop.time()
        taking = self._threads.submit(self._take, batches)
        self._start(self._fleet.finish(groups, tokens, per_s)).result()
        taking.result()
        self._until_full()
        spent = (a - b for a, b in zip(self._cpu_s(), before, strict=True))
        leader_s, with_children_s, redis_s, *replicas_s = spent
        count, pace = groups * _GROUP_SIZE * tokens, groups / (self._loop.time() - began)
        of_group = leader_s / groups, (with_children_s - leader_s) / groups
        return _Cost(*of_group, [s / count for s in replicas_s], redis_s / count, pace)

    def update(self, step: int) -> float:
        self._until_full()
        before = self._cpu_s()[0]
        result = self._trainer.update_weights(model_step=step, path=self._rig.weights(step))
        if len(result.confirmed_workers) != _NODES * ENGINES_A_NODE:
            raise RuntimeError(f"workers failed: {result.failed_workers}")
        return self._cpu_s()[0] - before

    def _take(self, batches: int) -> None:
        for step in itertools.islice(self._steps, batches):
            self._trainer.produce_batch(batch_size=_BATCH, train_step=step)

    def _until_full(self) -> None:
        def is_full() -> bool:
            return self._fleet.running >= _RUNNING or (
                self._serving.done() and self._serving.result()
            )

        self._rig.until(is_full)

    def _cpu_s(self) -> list[float]:
        """The leader's, the same with the processes that it starts, Redis's and each replica's."""
        rig = self._rig
        own = [*rig.each("buffer"), *rig.each("redis"), *rig.each("replica")]
        leader_s, *others = (sum(process.cpu_times()[:2]) for process in own)
        return [leader_s, rig.cpu_s("buffer"), *others]

    def _start(self, work: Coroutine[Any, Any, None]) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)


def thousand_engines() -> Iterator[Row]:
    with open_rig(_LAYOUT) as rig, closing(_Run(rig)) as fleet:
        fleet.fill()
        fleet.produce(4, MATH_TOKENS, _FAST)  # From here on, old batches are deleted too.
        fast = fleet.produce(12, MATH_TOKENS, _FAST)
        pace = f"{fast.groups_per_s:.0f} groups a second"
        yield Row(
            "The leader's CPU a group", duration(fast.leader_s), pace, fast.leader_s * 1e3, 1, " ms"
        )
        yield Row(
            "... and that of its process for prompts", "", "", fast.prompts_s * 1e3, None, " ms"
        )
        yield from _replica_rows("math", fast)
        update_s = median(fleet.update(step) for step in range(1, 4))
        yield Row("The leader's CPU an update", duration(update_s), "", update_s, 1, " s")
        usual = fleet.produce(3, MATH_TOKENS, _SLOW)
        long = fleet.produce(3, 10 * MATH_TOKENS, _SLOW)
        paces = f"at {long.groups_per_s:.0f} and {usual.groups_per_s:.0f} groups a second"
        yield compared(f"10x the length, {paces}", long.leader_s, "1x", usual.leader_s, 1.2)
        yield from _replica_rows("10x the length", long)


def _replica_rows(length: str, cost: _Cost) -> Iterator[Row]:
    total = sum(cost.replicas_s)
    shares = " and ".join(f"{own / total:.0%}" for own in cost.replicas_s)
    yield Row(f"The replicas' CPU a token, {length}", shares, "", total * 1e6, 0.15, " µs")
    yield Row(f"Redis's CPU a token, {length}", "", "", cost.redis_s * 1e6, None, " µs")


if __name__ == "__main__":
    run(thousand_engines)
