"""One training run on the rig, with a trainer that takes no time."""

import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.rig import ENGINES, Workload, open_rig


@dataclass(frozen=True)
class Setting:
    workload: Workload
    label: str
    production: Mapping[str, Any]
    steps: int
    speedup: float  # Our own overhead counts this many times over.


@dataclass(frozen=True)
class Trial:
    """Times are simulated seconds, from the first call to the end of the last weight update."""

    seconds: float
    trained_tokens: int
    trained_rollouts: int
    generated_tokens: int  # As the engines count them.
    held_tokens: int  # Still in the buffer or the engines at the end: neither trained on nor lost.
    discarded_tokens: int
    busy_fraction: float
    mean_staleness: float
    step_ends: list[float]
    load: list[list[tuple[float, int]]]  # For each engine: the time, and its running requests.


def run_trial(setting: Setting, seed: int) -> Trial:
    workload = setting.workload
    with (
        tempfile.TemporaryDirectory(prefix="rolloutd-bench-") as folder,
        open_rig(Path(folder), workload, setting.production, seed, setting.speedup) as rig,
    ):
        began = time.time()

        def simulated(moment: float) -> float:
            return (moment - began) * setting.speedup

        lengths, stats, step_ends = [], [], []
        for step in range(1, setting.steps + 1):
            batch = rig.buffer.produce_batch(batch_size=workload.batch_size, train_step=step)
            rig.buffer.update_weights(model_step=step, path=rig.checkpoint(step))
            step_ends.append(simulated(time.time()))
            lengths += [int(r.response_mask.sum()) for g in batch.groups for r in g.rollouts]
            stats.append(batch.stats)
        engines = rig.engine_stats("samples")

    discarded = sum(s.discarded_tokens for s in stats)
    return Trial(
        seconds=step_ends[-1],
        trained_tokens=sum(lengths),
        trained_rollouts=len(lengths),
        generated_tokens=sum(engine["generated_tokens"] for engine in engines),
        held_tokens=sum(s.produced_tokens for s in stats) - sum(lengths) - discarded,
        discarded_tokens=discarded,
        busy_fraction=sum(engine["busy_s"] for engine in engines) / ENGINES / step_ends[-1],
        mean_staleness=sum(s.staleness_mean or 0 for s in stats) / len(stats),
        step_ends=step_ends,
        load=[[(simulated(t), n) for t, n in e["samples"] if t >= began] for e in engines],
    )
