"""Trained tokens per second of fleet time under each strategy, on a simulated fleet.

Prints the table of docs/performance.md, draws its picture, and fails if a target is missed.
"""

import argparse
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.timeline import draw_timeline
from benchmarks.trial import Setting, Step, Workload, planned, run_trial

MATH = Workload("math", 128, 150, 466, prompt_sigma=0.20, rollout_sigma=0.72)
CODE = Workload("code", 32, 435, 9_000, prompt_sigma=0.77, rollout_sigma=0.23)

MIN_TRAINED = 0.90  # Speed that comes from dropping long answers does not count.
MAX_LENGTH_CHANGE = 0.05
MAX_PLAN_ERROR = 0.15


@dataclass(frozen=True)
class Row:
    setting: Setting
    min_speed: float | None = None  # As a multiple of `sync`.
    min_busy: float | None = None
    in_picture: bool = False
    seeds: int = 1

    @property
    def label(self) -> str:
        (_, strategy), *others = self.setting.production.items()
        return ", ".join([f"`{strategy}`", *(f"`{key}: {value}`" for key, value in others)])


def _async(over_sample: float | str, staleness: int) -> dict[str, object]:
    return {"strategy": "async", "over_sample_threshold": over_sample, "max_staleness": staleness}


def _continuous(staleness: int, batches: int) -> dict[str, object]:
    return {"strategy": "continuous", "max_staleness": staleness, "max_buffered_batches": batches}


# Each workload's first row is its baseline. A `sync` step of math varies by a quarter, as it lasts
# as long as its longest answer, so that row needs the most steps.
# Rows with no target are there to inform.
# A row that finds its own level needs a longer warm-up.
ROWS = [
    Row(Setting(MATH, {"strategy": "sync"}, steps=32, speedup=15), in_picture=True, seeds=2),
    Row(
        Setting(MATH, _async("auto", 2), 12, 2.5, warm_up=8),
        min_speed=2.5,
        in_picture=True,
        seeds=2,
    ),
    Row(Setting(MATH, _async(0.2, 1), steps=8, speedup=3.5), min_speed=1.9),
    Row(Setting(MATH, _continuous(3, 2), 8, speedup=3, train_s=4), min_busy=0.98, in_picture=True),
    Row(Setting(MATH, {"strategy": "continuous"}, 10, 4, train_s=4, warm_up=8), min_speed=1.8),
    Row(Setting(CODE, {"strategy": "sync"}, steps=6, speedup=50)),
    Row(Setting(CODE, _async("auto", 2), steps=12, speedup=50, warm_up=6), min_speed=1.15),
]


@dataclass(frozen=True)
class Figures:
    tokens_per_s: float
    trained: float
    mean_length: float
    busy: float
    staleness: float
    host_load: float


def figures(steps: Sequence[Step]) -> Figures:
    seconds, tokens = sum(s.seconds for s in steps), sum(s.trained_tokens for s in steps)
    generated = sum(s.generated_tokens for s in steps)
    # What the buffer holds differs between the two ends of the window. Never count that as a gain.
    earned = min(tokens, generated - sum(s.discarded_tokens for s in steps))
    return Figures(
        tokens_per_s=earned / seconds,
        trained=earned / generated,
        mean_length=tokens / sum(s.trained_rollouts for s in steps),
        busy=sum(s.busy_s for s in steps) / sum(s.available_s for s in steps),
        staleness=sum(s.mean_staleness for s in steps) / len(steps),
        host_load=sum(s.host_load for s in steps) / len(steps),
    )


def misses(row: Row, own: Figures, baseline: Figures) -> Iterable[str]:
    if abs(planned(row.setting) / own.tokens_per_s - 1) > MAX_PLAN_ERROR:
        yield "plan"
    if row.min_speed and own.tokens_per_s < row.min_speed * baseline.tokens_per_s:
        yield "speed"
    if row.min_busy and own.busy < row.min_busy:
        yield "busy"
    if row.min_speed or row.min_busy:
        if own.trained < MIN_TRAINED:
            yield "trained"
        if abs(own.mean_length / baseline.mean_length - 1) > MAX_LENGTH_CHANGE:
            yield "length"


def table_row(row: Row, trials: Sequence[Sequence[Step]], own: Figures, baseline: Figures) -> str:
    by_seed = [figures(steps).tokens_per_s for steps in trials]
    spread = f" ({min(by_seed):,.0f} to {max(by_seed):,.0f})" if len(trials) > 1 else ""
    target = (
        f"{row.min_speed}x" if row.min_speed else f"{row.min_busy:.0%} busy" if row.min_busy else ""
    )
    if missed := ", ".join(misses(row, own, baseline)):
        target += f": MISSED ({missed})"
    elif target:
        target += ": met"
    cells = (
        row.setting.workload.name,
        row.label,
        f"{own.tokens_per_s:,.0f}{spread}",
        f"{own.tokens_per_s / baseline.tokens_per_s:.2f}x",
        f"{own.trained:.1%}",
        f"{own.mean_length / baseline.mean_length - 1:+.1%}",
        f"{own.staleness:.2f}",
        f"{own.busy:.1%}",
        f"{own.host_load:.0%}",
        f"{planned(row.setting) / own.tokens_per_s - 1:+.0%}",
        target,
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, help="for every row, in place of its own number")
    parser.add_argument("--picture", type=Path, default=Path("docs/timeline.png"))
    arguments = parser.parse_args()

    print(
        "| Workload | Setting | Trained tokens/s (range over seeds) | Against `sync` | Trained on "
        f"| Mean length | Mean staleness | Busy | Host CPU | `plan` | Target |\n{'|---' * 11}|"
    )
    baselines: dict[Workload, Figures] = {}
    pictured, missed = {}, False
    for row in ROWS:
        seeds = arguments.seeds or row.seeds
        trials = [run_trial(row.setting, seed) for seed in range(1, seeds + 1)]
        own = figures([step for steps in trials for step in steps])
        baseline = baselines.setdefault(row.setting.workload, own)
        print(table_row(row, trials, own, baseline), flush=True)
        missed |= any(misses(row, own, baseline))
        if row.in_picture:
            pictured[row.label.replace("`", "")] = trials[0]
    draw_timeline(pictured, arguments.picture)
    sys.exit("A target was missed." if missed else 0)


if __name__ == "__main__":
    main()
