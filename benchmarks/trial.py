"""One training run on the rig. All times are simulated seconds."""

import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.rig import ENGINES, Workload, open_rig
from rolloutd import Batch

Marks = list[dict[str, Any]]  # Each engine's counters at one moment.

WARM_UP_STEPS = 3  # The buffer starts empty, and takes this long to hold what it usually does.


@dataclass(frozen=True)
class Setting:
    workload: Workload
    production: Mapping[str, Any]
    steps: int  # After the warm-up.
    speedup: (
        float  # It multiplies the services' own delays too, so it must leave them CPU to spare.
    )
    train_s: float = 0.0  # It matters only where the fleet works while the trainer trains.


@dataclass(frozen=True)
class Step:
    """From one weight update's end to the next one's."""

    seconds: float
    busy_s: float  # Summed over the engines, up to the weight update.
    available_s: float  # The same, had they all been busy.
    trained_tokens: int
    trained_rollouts: int
    generated_tokens: int  # As the engines count them.
    discarded_tokens: int
    mean_staleness: float
    load: list[list[tuple[float, int]]]  # For each engine: seconds into the step, and requests.


def run_trial(setting: Setting, seed: int) -> list[Step]:
    with (
        tempfile.TemporaryDirectory(prefix="rolloutd-bench-") as folder,
        open_rig(Path(folder), setting.workload, setting.production, seed, setting.speedup) as rig,
    ):
        began, steps = rig.engine_stats(), []
        for step in range(1, WARM_UP_STEPS + setting.steps + 1):
            batch = rig.buffer.produce_batch(
                batch_size=setting.workload.batch_size, train_step=step
            )
            time.sleep(setting.train_s / setting.speedup)
            trained = rig.engine_stats()
            rig.buffer.update_weights(model_step=step, path=rig.checkpoint(step))
            steps.append((batch, began, trained, began := rig.engine_stats()))
        samples = [engine["samples"] for engine in rig.engine_stats("samples")]
    return [_step(*step, samples) for step in steps[WARM_UP_STEPS:]]


def _step(batch: Batch, began: Marks, trained: Marks, ended: Marks, samples: list[Any]) -> Step:
    def gained(key: str, until: Marks) -> list[Any]:
        return [after[key] - before[key] for before, after in zip(began, until, strict=True)]

    return Step(
        # An idle engine's clock is not sped up, so the fleet's time is the busiest one's.
        seconds=max(gained("clock_s", ended)),
        busy_s=sum(gained("busy_s", trained)),
        available_s=ENGINES * max(gained("clock_s", trained)),
        trained_tokens=batch.trainable_tokens,
        trained_rollouts=sum(len(group.rollouts) for group in batch.groups),
        generated_tokens=sum(gained("generated_tokens", ended)),
        discarded_tokens=batch.stats.discarded_tokens,
        mean_staleness=batch.stats.staleness_mean or 0,
        load=[
            [(t - a["clock_s"], n) for t, n in own if a["clock_s"] <= t < b["clock_s"]]
            for a, b, own in zip(began, ended, samples, strict=True)
        ],
    )
