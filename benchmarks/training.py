"""Trains the 135M model with `rolloutd train` under each strategy, and with TRL's `GRPOTrainer`.

A run's clock starts with its command. In the race, one function evaluates both trainers' models,
off the clock.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
import yaml
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.report import Row, compared, run
from rolloutd.plugins.judges.math import is_correct

ROOT = Path(__file__).parents[1]
DATA = ROOT / "examples/grpo"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM_PROMPT = "Answer briefly."
STEPS, RACE_STEPS, EVALUATE_EVERY = 6, 4, 2
BATCH_SIZE, GROUP_SIZE, EVAL_GROUP_SIZE, MAX_TOKENS = 4, 8, 4, 12
LEARNING_RATE = 1e-5
SEEDS = 1, 2, 3
GOAL = 0.7  # The held-out reward that ends the race.

_TIMEOUT_S = 1_200


class Point(NamedTuple):
    step: int
    seconds: float  # When that step's weights were ready.
    reward: float  # On the held-out rows.


Curve = list[Point]


def _config(strategy: str, seed: int, steps: int, folder: Path) -> dict[str, Any]:
    def task(name: str, group_size: int) -> dict[str, object]:
        path = str(DATA / f"{name}.jsonl")
        return {
            "name": name,
            "dataset": {"path": path, "system_prompt": SYSTEM_PROMPT, "seed": seed},
            "group_size": group_size,
            "sampling": {"max_tokens": MAX_TOKENS},
        }

    return {
        "model": MODEL,
        "state_dir": str(folder / "state"),
        "buffer": {"grpc_port": 0, "http_port": 0},
        "inference": {"engine": "transformers"},
        "production": {"strategy": strategy},
        "tasks": [task("train", GROUP_SIZE)],
        "eval_tasks": [task("held_out", EVAL_GROUP_SIZE) | {"every_model_steps": EVALUATE_EVERY}],
        "train": {
            "out": str(folder / "out"),
            "steps": steps,
            "batch_size": BATCH_SIZE,
            "learning_rate": LEARNING_RATE,
            "micro_batch_tokens": 1_024,
            "save_every": None,
            "weights_dir": str(folder / "weights"),
        },
    }


def _timed_lines(*arguments: str) -> Iterator[tuple[float, str]]:
    began = time.perf_counter()
    command = ["timeout", str(_TIMEOUT_S), sys.executable, "-m", *arguments]
    env = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        for line in process.stdout or ():
            yield time.perf_counter() - began, line
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)


def _steps(config: dict[str, Any], folder: Path) -> Iterator[tuple[int, float]]:
    """Runs `rolloutd train`. Gives each step as its weights are ready, with the time."""
    (path := folder / "run.yaml").write_text(yaml.safe_dump(config))
    for seconds, line in _timed_lines("rolloutd", "train", str(path)):
        if found := re.match(r" *(step|\d+) ", line):
            yield 0 if found[1] == "step" else int(found[1]), seconds


def _ours(strategy: str, seed: int) -> Curve:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        ready = dict(_steps(_config(strategy, seed, STEPS, Path(name)), Path(name)))
        entries = map(json.loads, Path(name, "out/metrics.jsonl").read_text().splitlines())
    key = "eval/held_out/reward_mean"
    return sorted(Point(e["step"], ready[e["step"]], e[key]) for e in entries if key in e)


def _ours_in_the_race(seed: int) -> Curve:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        folder, kept = Path(name), []
        for step, seconds in _steps(
            _config("sync", seed, RACE_STEPS, folder) | {"eval_tasks": []}, folder
        ):
            if step == 0:
                kept.append((step, seconds, MODEL))
            elif step % EVALUATE_EVERY == 0:  # The trainer deletes the folder after its next step.
                update, copy = folder / f"weights/default/update-{step}", f"{name}/step-{step}"
                shutil.copytree(update, copy, copy_function=os.link)
                kept.append((step, seconds, copy))
        load = partial(AutoModelForCausalLM.from_pretrained, dtype="float32")
        return [Point(step, at, held_out_reward(load(path), seed)) for step, at, path in kept]


def rows(name: str) -> list[dict[str, Any]]:
    system = {"role": "system", "content": SYSTEM_PROMPT}
    return [
        {"prompt": [system, {"role": "user", "content": row["question"]}], "answer": row["answer"]}
        for row in map(json.loads, (DATA / f"{name}.jsonl").read_text().splitlines())
    ]


def held_out_reward(model: Any, seed: int) -> float:
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    held_out = rows("held_out") * EVAL_GROUP_SIZE
    prompts = [row["prompt"] for row in held_out]
    inputs = tokenizer.apply_chat_template(
        prompts, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    with torch.no_grad(), torch.random.fork_rng():
        torch.manual_seed(seed)
        ids = model.generate(
            **inputs, max_new_tokens=MAX_TOKENS, do_sample=True, top_k=0, use_cache=True
        )
    texts = tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], True)
    return fmean(is_correct(text, row["answer"]) for text, row in zip(texts, held_out, strict=True))


def _trl(seed: int) -> Curve:
    curve, evaluating_s = [], 0.0
    for seconds, line in _timed_lines("benchmarks.training_trl", str(seed)):
        if line.startswith("evaluated "):
            step, reward, took_s = json.loads(line.removeprefix("evaluated "))
            evaluating_s += took_s
            curve.append(Point(step, seconds - evaluating_s, reward))
    return curve


def seconds_to(goal: float, curve: Curve) -> float:
    """Where the line between two evaluations first reaches the goal."""
    for low, high in pairwise(curve):
        if low.reward < goal <= high.reward:
            share = (goal - low.reward) / (high.reward - low.reward)
            return low.seconds + share * (high.seconds - low.seconds)
    return float("inf")


def _mean(curves: list[Curve]) -> Curve:
    return [
        Point(same[0].step, fmean(p.seconds for p in same), fmean(p.reward for p in same))
        for same in zip(*curves, strict=True)
    ]


def draw(runs: dict[str, list[Curve]]) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    panels = figure.subplots(ncols=2, sharey=True)
    for panel, axis, label in zip(panels, ("step", "seconds"), ("Step", "Seconds"), strict=True):
        for place, (name, curves) in enumerate(runs.items()):
            styles = [{"alpha": 0.25, "lw": 1}] * len(curves) + [{"marker": "o", "label": name}]
            for curve, style in zip([*curves, _mean(curves)], styles, strict=True):
                points = [getattr(p, axis) for p in curve], [p.reward for p in curve]
                panel.plot(*points, color=f"C{place}", **style)
        panel.set(xlabel=label, ylim=(0, 1))
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Held-out reward")
    panels[0].legend(frameon=False)
    figure.savefig(ROOT / "docs/curves.png", dpi=100)


def _over_seeds(trainers: dict[str, Callable[[int], Curve]]) -> dict[str, list[Curve]]:
    runs: dict[str, list[Curve]] = {name: [] for name in trainers}
    for seed in SEEDS:  # Interleaved, so that a machine's slow minutes hit every trainer.
        for name, train in trainers.items():
            runs[name].append(train(seed))
            print(name, seed, json.dumps(runs[name][-1]), file=sys.stderr, flush=True)
    return runs


def learning() -> Iterator[Row]:
    strategies = "sync", "async", "continuous"
    runs = _over_seeds({name: partial(_ours, name) for name in strategies})
    draw(runs)
    for name, curves in runs.items():
        first, *_, last = _mean(curves)
        gain = min(curve[-1].reward - curve[0].reward for curve in curves)
        measured = f"{last.reward:.2f} after {last.seconds:.0f} s", f"At first: {first.reward:.2f}"
        # A point is uncertain by about 0.06.
        yield Row(f"The least gain of a seed: {name}", *measured, gain, 0.15, "", at_least=True)


def race() -> Iterator[Row]:
    runs = _over_seeds({"rolloutd": _ours_in_the_race, "TRL": _trl})
    ours, theirs = (_mean(curves) for curves in runs.values())
    name = f"To a mean held-out reward of {GOAL}"
    yield compared(name, seconds_to(GOAL, ours), "TRL", seconds_to(GOAL, theirs), 1)
    yield compared(f"To step {RACE_STEPS}", ours[-1].seconds, "TRL", theirs[-1].seconds, None)


if __name__ == "__main__":
    run(learning, race)
