"""Moving and holding groups, each beside its floor or its smaller self. Times are medians."""

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from statistics import median

import numpy as np
import redis

import rolloutd
from benchmarks import data_bare, data_floor
from benchmarks.report import Row, compared, duration, megabytes, run, timed
from benchmarks.rig import VOCAB_SIZE, Layout, Rig, Watched, free_ports, open_rig

# A rewrite of the append-only file would fall on one side of a comparison.
_REDIS = "--appendfsync everysec --auto-aof-rewrite-percentage 0"
_LAYOUT = Layout({"max_staleness": None, "retain_batches": 1}, redis=_REDIS)
_GROWTH_LIMIT = 10  # At ten times the size.


@dataclass(frozen=True)
class Shape:
    groups: int = 256
    rollouts: int = 8
    prompt_tokens: int = 512
    response_tokens: int = 2_048

    @property
    def group_bytes(self) -> int:
        return 4 * self.prompt_tokens + 8 * self.rollouts * self.response_tokens

    def make(self) -> list[rolloutd.Group]:
        random = np.random.default_rng(1)

        def ids(count: int) -> "np.ndarray[tuple[int], np.dtype[np.int32]]":
            return random.integers(VOCAB_SIZE, size=count, dtype=np.int32)

        def rollout() -> rolloutd.Rollout:
            logprobs = -random.random(self.response_tokens, dtype=np.float32)
            return rolloutd.Rollout(
                response_ids=ids(self.response_tokens), logprobs=logprobs, reward=1, model_step=0
            )

        return [
            rolloutd.Group(
                prompt_ids=ids(self.prompt_tokens),
                rollouts=[rollout() for _ in range(self.rollouts)],
            )
            for _ in range(self.groups)
        ]


def moving() -> Iterator[Row]:
    usual = _move(Shape(), rounds=15)
    for name, call, floor_s, limit in (
        ("Get the standard batch", "get", usual["floor get"], 1.3),
        ("Put it in bulk", "put", usual["floor put"], 2),
        ("Put it one group a call", "singly", usual["floor singly"], 2),
    ):
        yield compared(name, usual[call], "floor", floor_s, limit)
        for side in "client", "buffer", "redis":
            cpu_s = usual[f"{call} {side}"]
            yield compared(f"... CPU in the {side}", cpu_s, "floor", floor_s, None)
    yield _memory_row("Redis memory", usual)


def tensors() -> Iterator[Row]:
    shape = Shape()
    with open_rig(_LAYOUT) as rig:
        rig.buffer.put_groups(shape.make())
        batch = rig.buffer.produce_batch(batch_size=shape.groups, train_step=1)
    made, messages = batch.packed(), batch._held.items
    arrays = [own for own in vars(made).values() if isinstance(own, np.ndarray)]
    others = [made.position_ids, made.loss_mask, made.model_steps, made.advantages, made.turn_ids]
    calls: list[Callable[[], object]] = [
        batch.packed,
        partial(data_bare.packed, messages, others),
        lambda: [array.copy() for array in arrays],
    ]
    rounds = [list(map(timed, calls)) for _ in range(15)]
    packed_s, bare_s, copy_s = map(median, zip(*rounds, strict=True))
    yield compared("`packed()` on the standard batch", packed_s, "a copy", copy_s, 1.5)
    yield compared("... bare protobuf and numpy", bare_s, "a copy", copy_s, None)


def ten_times() -> Iterator[Row]:
    usual = _move(Shape(), rounds=7)
    for name, shape in ("groups", Shape(groups=2_560)), ("length", Shape(response_tokens=20_480)):
        large = _move(shape, rounds=3)
        for call in "get", "put":
            label = f"10x the {name}: {call}"
            yield compared(label, large[call], "standard", usual[call], _GROWTH_LIMIT)
            yield compared("... and", large[call], "its floor", large[f"floor {call}"], None)
        yield _memory_row(f"10x the {name}: Redis memory", large)
        peak, usual_peak = large["peak"], usual["peak"]
        label = f"10x the {name}: the buffer's peak memory"
        yield Row(
            label,
            megabytes(peak),
            f"standard: {megabytes(usual_peak)}",
            peak / usual_peak,
            _GROWTH_LIMIT,
        )


def holding() -> Iterator[Row]:
    """The two runs take turns, so that the machine's noise falls on both."""
    size, few = 32, 1_000
    batch = Shape(groups=size, rollouts=2, prompt_tokens=8, response_tokens=16).make()
    production = {"strategy": "continuous", "max_staleness": 1_000, "max_buffered_batches": 4_000}
    layout = Layout(production, engines=1, redis=_REDIS)
    seconds: dict[tuple[int, str], list[float]] = defaultdict(list)
    with ExitStack() as stack:
        rigs = {held: stack.enter_context(open_rig(layout)) for held in (few, 100_000)}
        for held, rig in rigs.items():
            rig.buffer.put_groups(batch)
            rig.buffer.produce_batch(batch_size=size, train_step=1)
            for _ in range(held // few):
                rig.buffer.put_groups(batch[:1] * few)
        for step in range(2, 102):
            for held, rig in rigs.items():
                buffer = rig.buffer
                buffer.put_groups(batch)
                calls: dict[str, Callable[[], object]] = {
                    "get": partial(buffer.produce_batch, batch_size=size, train_step=step),
                    "status": buffer.status,
                    "weight update": partial(
                        buffer.update_weights, model_step=step, path=rig.weights(step)
                    ),
                }
                for name, call in calls.items():
                    seconds[held, name].append(timed(call))
    for name in calls:
        own, other = (median(seconds[held, name]) for held in (100_000, few))
        yield compared(f"100,000 groups held: {name}", own, "1,000 held", other, 1.3)


def checkpoints() -> Iterator[Row]:
    shape = Shape(groups=1_024)
    with open_rig(_LAYOUT) as rig:
        floor = _floor(rig, shape)
        floor_s = median(floor.measure()["get"] for _ in range(5))
        bare = [data_bare.checkpoint(shape.make(), rig.redis_port) for _ in range(3)]
    small, large = _save_and_resume(shape, times=1), _save_and_resume(shape, times=10)
    for name, usual in small.items():
        own, label = large[name], f"{name} 10,240"
        yield compared(
            f"{name} 1,024 standard groups", usual.seconds, "floor of getting", floor_s, 2.5
        )
        bare_s = median(seconds[name] for seconds in bare)
        yield compared("... bare Redis, pyarrow and SHA-256", bare_s, "that floor", floor_s, None)
        yield compared(label, own.seconds, "1,024", usual.seconds, _GROWTH_LIMIT)
        yield Row(
            f"{label}: the buffer's peak memory",
            f"{megabytes(own.peak)}, from {megabytes(own.before)} before the call",
            f"1,024: {megabytes(usual.peak)}",
            own.peak / usual.peak,
            1.3 if name == "Save" else None,  # A resume brings records, which are meant to be held.
        )
        yield Row(
            f"{label}: slowest status call", duration(own.status_s), "", own.status_s, 1, " s"
        )


def _save_and_resume(shape: Shape, times: int) -> dict[str, Watched]:
    """Each size has a buffer of its own, since a process keeps much of what it has freed."""
    groups, found = shape.make(), {}
    with open_rig(_LAYOUT) as rig:
        for _ in range(times):
            rig.buffer.put_groups(groups)
        for name, call in (
            ("Save", partial(rig.buffer.save, "bench")),
            ("Resume", partial(rig.buffer.resume, "bench", replace=True)),
        ):
            rounds = [rig.watch(call) for _ in range(3)]
            found[name] = Watched(
                seconds=median(r.seconds for r in rounds),
                before=rounds[0].before,
                peak=max(r.peak for r in rounds),
                status_s=max(r.status_s for r in rounds),
            )
    return found


def _move(shape: Shape, rounds: int) -> dict[str, float]:
    groups, figures = shape.make(), defaultdict(list)
    with open_rig(_LAYOUT) as rig, redis.Redis("127.0.0.1", rig.redis_port) as store:
        buffer, floor = rig.buffer, _floor(rig, shape)
        get = partial(buffer.produce_batch, batch_size=shape.groups)
        empty = store.memory_stats()["total.allocated"]

        def measure(name: str, call: Callable[[], object]) -> None:
            before = cpu_s()
            figures[name].append(timed(call))
            for side, seconds in cpu_s().items():
                figures[f"{name} {side}"].append(seconds - before[side])

        def cpu_s() -> dict[str, float]:
            return {"client": time.process_time()} | {n: rig.cpu_s(n) for n in ("buffer", "redis")}

        for number in range(rounds + 1):
            for name, seconds in floor.measure().items():
                figures[f"floor {name}"].append(seconds)
            measure("put", partial(buffer.put_groups, groups))
            measure("get", partial(get, train_step=2 * number + 1))
            measure("singly", lambda: [buffer.put_groups([group]) for group in groups])
            get(train_step=2 * number + 2)
        rig.until(lambda: not store.info("memory")["lazyfree_pending_objects"])
        used = store.memory_stats()["total.allocated"] - empty
        peak = rig.watch(partial(get, train_step=2 * rounds + 2)).peak
    tokens = shape.groups * shape.rollouts * shape.response_tokens
    warm = {name: median(values[1:]) for name, values in figures.items()}
    return warm | {"bytes": used / tokens, "peak": peak}


def _floor(rig: Rig, shape: Shape) -> data_floor.Floor:
    (port,) = free_ports(1)
    rig.launch(
        "floor",
        sys.executable,
        data_floor.__file__,
        str(port),
        str(shape.groups * shape.group_bytes),
    )
    return data_floor.Floor(rig.redis_port, port, shape.groups, shape.group_bytes)


def _memory_row(name: str, figures: dict[str, float]) -> Row:
    return Row(name, "a response token", "", figures["bytes"], 12, " bytes")


if __name__ == "__main__":
    run(moving, tensors, holding, checkpoints, ten_times)
