"""Shows and stores a run's metrics. Only the first rank has a report."""

import json
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from rolloutd import Batch, Client
from rolloutd.config.train import Train
from rolloutd.system.disk import write_whole

Writer = Callable[[int, Mapping[str, float]], None]

_COLUMNS = {
    "reward": "batch/reward_mean",
    "tokens": "batch/response_tokens_mean",
    "entropy": "train/entropy",
    "grad_norm": "train/grad_norm",
    "wait_s": "time/wait_s",
    "train_s": "time/train_s",
    "update_s": "time/update_s",
}


@dataclass
class Report:
    _buffer: Client
    _writers: list[Writer]
    _bar: Progress
    _written: set[tuple[int, str]]  # The step and the name of each evaluation's figure.

    def step(self, batch: Batch, metrics: Mapping[str, float]) -> None:
        metrics = {**batch.stats.as_dict("batch/"), **metrics}
        self.evaluations()
        self._write(batch.train_step, metrics)
        cells = [f"{metrics[key]:9.2f}" if key in metrics else " " * 9 for key in _COLUMNS.values()]
        sample = next((group.rollouts[0].response for group in batch.groups), "")
        roles = (f" {role} {own:.2f}" for role, own in batch.stats.role_rewards_mean.items())
        print(f"{batch.train_step:4}", *cells, f" {sample!r:.30}", *roles, flush=True)
        self._bar.update(self._bar.task_ids[0], completed=batch.train_step)

    def evaluations(self) -> None:
        """Writes those that are new, whether the buffer or the trainer started them."""
        for own in self._buffer.evaluations():
            figures = vars(own.metrics) | {
                f"pass_at_{k}": v for k, v in own.metrics.pass_at_k.items()
            }
            prefix, step = f"eval/{own.task_name}/", own.model_step
            if (step, f"{prefix}rows") not in self._written:
                self._written.add((step, f"{prefix}rows"))
                numbers = {k: v for k, v in figures.items() if isinstance(v, int | float)}
                self._write(step, {prefix + name: value for name, value in numbers.items()})
                shown = (
                    f"{k} {numbers[k]:.2f}" for k in ("reward_mean", "accuracy") if k in numbers
                )
                print(f"      {own.task_name} at step {step}:", *shown, flush=True)

    def _write(self, step: int, metrics: Mapping[str, float]) -> None:
        for write in self._writers:
            write(step, metrics)


@contextmanager
def open_report(settings: Train, buffer: Client, run: str, done: int) -> Iterator[Report]:
    """What was written of steps after `done` is dropped, as they will be trained again."""
    path = settings.out / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    entries = [json.loads(line) for line in lines if line.endswith("\n")]
    entries = [entry for entry in entries if entry["step"] <= done]
    write_whole(path, "".join(f"{json.dumps(entry)}\n" for entry in entries).encode())
    with ExitStack() as stack:
        file = stack.enter_context(path.open("a", buffering=1))
        writers: list[Writer] = [lambda n, own: print(json.dumps({"step": n, **own}), file=file)]
        if "tensorboard" in settings.log:
            writers.append(stack.enter_context(_tensorboard(settings.out, done)))
        if "wandb" in settings.log:
            writers.append(stack.enter_context(_wandb(settings, run)))
        console = Console()
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        bar = Progress(
            *columns,
            console=console,
            transient=True,
            disable=not console.is_terminal,
            speed_estimate_period=24 * 3600,
        )
        bar.add_task(run, total=settings.steps, completed=done)
        print("step", *(f"{name:>9}" for name in _COLUMNS), " sample", flush=True)
        written = {(e["step"], key) for e in entries for key in e if key.startswith("eval/")}
        if console.is_terminal:
            stack.enter_context(bar)
        yield Report(buffer, writers, bar, written)


@contextmanager
def _tensorboard(out: Path, done: int) -> Iterator[Writer]:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(out / "tensorboard"), purge_step=done + 1) as writer:

        def write(step: int, metrics: Mapping[str, float]) -> None:
            for name, value in metrics.items():
                writer.add_scalar(name, value, step)
            writer.flush()

        yield write


@contextmanager
def _wandb(settings: Train, name: str) -> Iterator[Writer]:
    import wandb

    if not (id_file := settings.out / "wandb-id").exists():
        id_file.write_text(secrets.token_hex(8))
    shown: dict[str, Any] = settings.model_dump(mode="json")
    with wandb.init(
        id=id_file.read_text() or None, resume="allow", name=name, dir=settings.out, config=shown
    ) as run:
        # W&B drops what comes for an earlier step of its own, as after a resume.
        run.define_metric("*", step_metric="step")
        yield lambda step, metrics: run.log({"step": step, **metrics})
