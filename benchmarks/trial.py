"""One training run on the rig. All times are simulated seconds."""

import functools
import time
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil

from benchmarks.rig import Layout, Rig, open_rig
from rolloutd import Batch, Group
from rolloutd.config import Config
from rolloutd.planner.candidates import Job, simulate
from rolloutd.planner.lengths import lognormal
from rolloutd.simulator.settings import Settings

Marks = list[dict[str, Any]]  # Each engine's counters at one moment.

_ENGINES = 4
_TASK = {"group_size": 8, "sampling": {"max_tokens": 16_000}}
_REAL_TIME_S = 1.0  # Long enough for a step's requests to be sent.


@dataclass(frozen=True)
class Workload:
    name: str
    batch_size: int
    prompt_tokens: int
    median_tokens: int
    prompt_sigma: float
    rollout_sigma: float


@dataclass(frozen=True, eq=False)
class Setting:
    workload: Workload
    production: Mapping[str, Any]
    steps: int  # After the warm-up.
    speedup: float  # It multiplies the services' delays too, so it must leave them spare CPU.
    train_s: float = 0.0  # It matters only where the fleet works while the trainer trains.
    warm_up: int = 4  # The buffer starts empty, and takes some steps to hold what it usually does.


@dataclass(frozen=True)
class Step:
    """From one weight update's end to the next one's."""

    seconds: float
    busy_s: float  # Summed over the engines, up to the weight update.
    available_s: float  # The same, had they all been busy.
    trained_tokens: int
    generated_tokens: int  # As the engines count them.
    discarded_tokens: int  # Or masked.
    mean_staleness: float
    host_load: float  # Of the real cores. Near 1, the step measures them and not the strategy.
    load: list[list[tuple[float, int]]]  # For each engine: seconds into the step, and requests.


@dataclass(frozen=True)
class Trial:
    steps: list[Step]
    longest_delivered: int
    longest_lost: int


@functools.cache
def planned(setting: Setting) -> float:
    """The trained tokens a second that `rolloutd plan` expects."""
    own = setting.workload
    config = Config.model_validate({"model": "m", "tasks": [{"dataset": "unread.jsonl", **_TASK}]})
    lengths = lognormal(own.prompt_tokens, own.median_tokens, own.prompt_sigma, own.rollout_sigma)
    job = Job(config, {"default": lengths}, Settings(), _ENGINES, own.batch_size, setting.train_s)
    return simulate(job, dict(setting.production), _ENGINES, setting.train_s).tokens_per_s


def run_trial(setting: Setting, seed: int) -> Trial:
    workload = setting.workload
    layout = Layout(
        setting.production,
        task=_TASK,
        prompt_tokens=workload.prompt_tokens,
        seed=seed,
        engines=_ENGINES,
        simulator=(
            f"--speedup {setting.speedup} --real-time-s {_REAL_TIME_S} "
            f"--median-tokens {workload.median_tokens} --prompt-sigma {workload.prompt_sigma} "
            f"--rollout-sigma {workload.rollout_sigma}"
            # Rows then get the same answers, and so compare closely. An answer that expires must
            # draw another length, though.
            + ("" if setting.production.get("on_stale") == "expire" else " --fixed-lengths")
        ),
    )
    with open_rig(layout) as rig:
        began, steps = rig.engine_stats(), []
        for step in range(1, setting.warm_up + setting.steps + 1):
            batch = rig.buffer.produce_batch(batch_size=workload.batch_size, train_step=step)
            trained = _train(rig, setting)
            rig.buffer.update_weights(model_step=step, path=rig.weights(step))
            host_load = psutil.cpu_percent() / 100
            steps.append((batch, host_load, began, trained, began := rig.engine_stats()))
        samples = [engine["samples"] for engine in rig.engine_stats("samples")]
        longest = _longest_answers(rig, [batch for batch, *_ in steps], steps[setting.warm_up][2])
    return Trial([_step(*step, samples) for step in steps[setting.warm_up :]], *longest)


def _train(rig: Rig, setting: Setting) -> Marks:
    """Waits by the engines' clocks, which are not sped up while idle or as work begins."""
    began = now = rig.engine_stats()
    while True:
        passed_s = max(b["clock_s"] - a["clock_s"] for a, b in zip(began, now, strict=True))
        if passed_s >= setting.train_s:
            return now
        time.sleep(max((setting.train_s - passed_s) / setting.speedup, 0.02))
        now = rig.engine_stats()


def _longest_answers(rig: Rig, batches: list[Batch], since: Marks) -> tuple[int, int]:
    """Of the longest 1 in 1,000 answers that the engines began: those delivered, and those lost.

    An answer that the buffer still holds at the end is neither.
    """
    rig.buffer.pause_produce()
    engines = zip(rig.engine_stats("answers"), since, strict=True)
    begun = [tuple(one) for now, then in engines for one in now["answers"][then["answers_begun"] :]]
    longest = sorted(begun, key=lambda answer: -answer[2])[: max(1, len(begun) // 1_000)]
    unfinished = {"status": {"$in": ["completed", "aborted", "expired"]}}
    ids = [group.group_id for group in rig.buffer.query(unfinished, limit=1_000).groups]
    held = {answer[:2] for answer in _answers(rig.buffer.get_groups(ids))}
    delivered = _answers([group for batch in batches for group in batch.groups])
    lost = [one for one in longest if one not in delivered and one[:2] not in held]
    return len(delivered.intersection(longest)), len(lost)


def _answers(groups: Iterable[Group]) -> set[tuple[int, int, int]]:
    """As the simulator lists them."""
    return {
        (zlib.crc32(group.prompt_ids.astype(np.int64).tobytes()), int(ids[0]), len(ids))
        for group in groups
        for ids in (rollout.response_ids for rollout in group.rollouts)
        if len(ids)
    }


def _step(
    batch: Batch, host_load: float, began: Marks, trained: Marks, ended: Marks, samples: list[Any]
) -> Step:
    def gained(key: str, until: Marks) -> list[Any]:
        return [after[key] - before[key] for before, after in zip(began, until, strict=True)]

    return Step(
        # An idle engine's clock is not sped up, so the fleet's time is the busiest one's.
        seconds=max(gained("clock_s", ended)),
        busy_s=sum(gained("busy_s", trained)),
        available_s=_ENGINES * max(gained("clock_s", trained)),
        trained_tokens=batch.trainable_tokens,
        generated_tokens=sum(gained("generated_tokens", ended)),
        discarded_tokens=batch.stats.discarded_tokens + batch.stats.masked_tokens,
        mean_staleness=batch.stats.staleness_mean or 0,
        host_load=host_load,
        load=[
            [(t - a["clock_s"], n) for t, n in own if a["clock_s"] <= t < b["clock_s"]]
            for a, b, own in zip(began, ended, samples, strict=True)
        ],
    )
