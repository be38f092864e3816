"""One training run on the rig. All times are simulated seconds."""

import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.rig import ENGINES, Rig, Workload, open_rig
from rolloutd import BatchStats

WARM_UP_STEPS = 3  # The buffer starts empty, and takes this long to hold what it usually does.


@dataclass(frozen=True)
class Setting:
    workload: Workload
    production: Mapping[str, Any]
    steps: int  # After the warm-up.
    train_s: float = 0.0  # It matters only where the fleet works while the trainer trains.


@dataclass(frozen=True)
class Step:
    """From one weight update's end to the next one's."""

    seconds: float
    busy_s: float  # The mean over the engines.
    trained_tokens: int
    trained_rollouts: int
    generated_tokens: int  # As the engines count them.
    discarded_tokens: int
    mean_staleness: float
    load: list[list[tuple[float, int]]]  # For each engine: seconds into the step, and requests.


def run_trial(setting: Setting, seed: int) -> list[Step]:
    with (
        tempfile.TemporaryDirectory(prefix="rolloutd-bench-") as folder,
        open_rig(Path(folder), setting.workload, setting.production, seed) as rig,
    ):
        marks, batches = [rig.engine_stats()], []
        for step in range(1, WARM_UP_STEPS + setting.steps + 1):
            batches.append(_train(rig, setting, step))
            marks.append(rig.engine_stats())
        samples = [engine["samples"] for engine in rig.engine_stats("samples")]

    steps = []
    for before, after, (lengths, stats) in zip(marks, marks[1:], batches, strict=False):
        spans = list(zip(before, after, strict=True))
        steps.append(
            Step(
                # An idle engine's clock is not sped up, so the fleet's time is the busiest one's.
                seconds=max(b["clock_s"] - a["clock_s"] for a, b in spans),
                busy_s=sum(b["busy_s"] - a["busy_s"] for a, b in spans) / ENGINES,
                trained_tokens=sum(lengths),
                trained_rollouts=len(lengths),
                generated_tokens=sum(
                    b["generated_tokens"] - a["generated_tokens"] for a, b in spans
                ),
                discarded_tokens=stats.discarded_tokens,
                mean_staleness=stats.staleness_mean or 0,
                load=[
                    [(t - a["clock_s"], n) for t, n in own if a["clock_s"] <= t < b["clock_s"]]
                    for (a, b), own in zip(spans, samples, strict=True)
                ],
            )
        )
    return steps[WARM_UP_STEPS:]


def _train(rig: Rig, setting: Setting, step: int) -> tuple[list[int], BatchStats]:
    batch = rig.buffer.produce_batch(batch_size=setting.workload.batch_size, train_step=step)
    time.sleep(setting.train_s / setting.workload.speedup)
    rig.buffer.update_weights(model_step=step, path=rig.checkpoint(step))
    lengths = [int(r.response_mask.sum()) for group in batch.groups for r in group.rollouts]
    return lengths, batch.stats
