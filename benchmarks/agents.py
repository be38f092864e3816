"""Sampled tokens a second of one simulated engine under agents, in the steady state.

The services and Redis are real. All times are simulated seconds: the engine and the tools run
`speedup` times faster than real time, which multiplies the services' own delays too.
"""

import asyncio
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import rolloutd
from benchmarks import scripted_agent
from benchmarks.report import Row, run
from benchmarks.rig import Layout, Rig, open_rig

Lognormal = tuple[float, float]  # A median and a sigma.

RELEASED = 288  # Rollouts on a worker of 256 slots, before admission knew of memory or tools.
MIN_KEPT = 0.90  # Of the stored tokens. Speed that comes from discarding work does not count.

_CONTEXT = 64_000
_PROMPTS = 1_024


@dataclass(frozen=True)
class Workload:
    name: str
    prompt_tokens: int
    turns: Lognormal
    sampled_tokens: Lognormal
    reply_tokens: Lognormal
    tool_s: Lognormal


REPAIR = Workload("repair", 3_000, (20, 0.5), (150, 0.8), (700, 1.0), (1.5, 1.2))
SEARCH = Workload("search", 300, (4, 0.4), (120, 0.6), (200, 0.5), (10, 0.8))


@dataclass(frozen=True)
class Setting:
    """The engine samples turns as the first of the workloads says."""

    workloads: tuple[Workload, ...]
    batch_size: int
    warm_up_s: float
    window_s: float
    speedup: float
    max_concurrency: int | None = None
    step_s: float = 0  # The least time from one update to the next.
    production: Mapping[str, Any] = field(default_factory=dict, hash=False)


ON_REPAIR = Setting((REPAIR,), batch_size=32, warm_up_s=400, window_s=450, speedup=16)
# It takes thousands of seconds to slow down fully, so this warm-up flatters it.
ON_REPAIR_AS_RELEASED = replace(ON_REPAIR, warm_up_s=2_000, window_s=1_000, speedup=50)
ON_SEARCH = Setting((SEARCH,), batch_size=512, warm_up_s=140, window_s=60, speedup=3)
ON_BOTH = Setting((REPAIR, SEARCH), batch_size=64, warm_up_s=400, window_s=400, speedup=15)
# Its rollouts outlast several updates, and its batches are too small to bound how many run.
WITH_UPDATES = replace(
    ON_REPAIR,
    batch_size=1,
    step_s=60,
    warm_up_s=400,
    window_s=600,
    production={"max_staleness": None, "max_buffered_batches": 100},
)


@dataclass(frozen=True)
class Figures:
    tokens_per_s: float
    cached: float  # Of the input tokens.
    kept: float
    service_load: float  # Of one real core. Near 1, the row measures the service's own speed.

    def __str__(self) -> str:
        return (
            f"{self.tokens_per_s:,.0f} tokens/s, {self.cached:.0%} cached, "
            f"{self.kept:.0%} kept, {self.service_load:.0%} CPU"
        )


@functools.cache
def measure(setting: Setting) -> Figures:
    with open_rig(_layout(setting)) as rig:
        return asyncio.run(_measure(rig, setting))


def repair() -> Iterator[Row]:
    released = replace(ON_REPAIR_AS_RELEASED, max_concurrency=RELEASED)
    yield _at_least("`repair`", ON_REPAIR, f"{RELEASED} rollouts", released, 2.5)
    yield from _against_sweep("`repair`", ON_REPAIR, (24, 36, 48))


def search() -> Iterator[Row]:
    # Fewer rollouts settle sooner, and leave the services more CPU.
    released = replace(ON_SEARCH, max_concurrency=RELEASED, warm_up_s=60, window_s=120, speedup=6)
    yield _at_least("`search`", ON_SEARCH, f"{RELEASED} rollouts", released, 1.9)
    yield from _against_sweep("`search`", ON_SEARCH, (576, 768, 960))


def both() -> Iterator[Row]:
    yield from _against_sweep("Both as two tasks", ON_BOTH, (36, 52, 68))


def keep_cache() -> Iterator[Row]:
    keeping = replace(WITH_UPDATES, production={**WITH_UPDATES.production, "keep_cache": True})
    name = "`repair`, an update every 60 s, `keep_cache`"
    yield _at_least(name, keeping, "without it", WITH_UPDATES, 1.4)


def _against_sweep(name: str, setting: Setting, numbers: Sequence[int]) -> Iterator[Row]:
    sweep = [replace(setting, max_concurrency=number) for number in numbers]
    for fixed in sweep:
        ratio = measure(fixed).tokens_per_s / measure(setting).tokens_per_s
        label = f"{name}, `max_concurrency: {fixed.max_concurrency}`"
        yield Row(label, str(measure(fixed)), "the default", ratio)
    best = max(sweep, key=lambda fixed: measure(fixed).tokens_per_s)
    yield _at_least(name, setting, f"the best, {best.max_concurrency}", best, 0.9)


def _at_least(name: str, own: Setting, other_name: str, other: Setting, target: float) -> Row:
    figures, against = measure(own), measure(other)
    ratio = figures.tokens_per_s / against.tokens_per_s
    row = Row(name, str(figures), f"{other_name}: {against}", ratio, target, at_least=True)
    return replace(row, counts=figures.kept >= MIN_KEPT)


async def _measure(rig: Rig, setting: Setting) -> Figures:
    async def mark(after_s: float) -> dict[str, float]:
        await asyncio.wait([trainer], timeout=after_s / setting.speedup)
        if trainer.done():
            trainer.result()
        return rig.engine_stats()[0] | {"cpu_s": rig.cpu_s("inference")}

    async with rolloutd.AsyncClient(rig.address, progress=False) as buffer:
        trainer = asyncio.create_task(_train(rig, buffer, setting))
        before, after = await mark(setting.warm_up_s), await mark(setting.window_s)
        trainer.cancel()
    counters = "clock_s", "cpu_s", "generated_tokens", "input_tokens", "cached_tokens"
    gained = {key: after[key] - before[key] for key in counters}
    return Figures(
        tokens_per_s=gained["generated_tokens"] / gained["clock_s"],
        cached=gained["cached_tokens"] / gained["input_tokens"],
        kept=1 - rig.counter("discarded_tokens") / rig.counter("produced_tokens"),
        service_load=gained["cpu_s"] * setting.speedup / gained["clock_s"],
    )


async def _train(rig: Rig, buffer: rolloutd.AsyncClient, setting: Setting) -> None:
    for step in itertools.count(1):
        interval = asyncio.create_task(asyncio.sleep(setting.step_s / setting.speedup))
        await buffer.produce_batch(batch_size=setting.batch_size, train_step=step)
        await interval
        await buffer.update_weights(model_step=step, path=rig.weights(step))


def _layout(setting: Setting) -> Layout:
    median, sigma = setting.workloads[0].sampled_tokens
    return Layout(
        {"strategy": "continuous", **setting.production},
        tasks=[_task(workload, setting.speedup) for workload in setting.workloads],
        inference={"max_concurrency": setting.max_concurrency},
        files={"scripted_agent.py": Path(scripted_agent.__file__).read_text()},
        prompts=_PROMPTS,
        engines=1,
        simulator=(
            f"--speedup {setting.speedup} --context-length {_CONTEXT} "
            f"--median-tokens {median} --prompt-sigma 0 --rollout-sigma {sigma}"
        ),
    )


def _task(workload: Workload, speedup: float) -> dict[str, Any]:
    options = {
        "turns": list(workload.turns),
        "reply_tokens": list(workload.reply_tokens),
        "tool_s": [workload.tool_s[0] / speedup, workload.tool_s[1]],
        "max_turns": 1_000,
        "max_reply_tokens": scripted_agent.MAX_REPLY_TOKENS,
    }
    return {
        "name": workload.name,
        "prompt_tokens": workload.prompt_tokens,
        "group_size": 8,
        "sampling": {"max_tokens": _CONTEXT - workload.prompt_tokens},
        "agent": {"name": "scripted_agent:run", "options": options},
    }


if __name__ == "__main__":
    run(repair, search, both, keep_cache)
