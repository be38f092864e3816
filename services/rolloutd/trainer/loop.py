"""The training loop, which every rank runs. It is the same under every strategy."""

import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from transformers import AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from rolloutd import Client
from rolloutd.config import Config
from rolloutd.config.strategy import STRATEGIES
from rolloutd.config.train import Train
from rolloutd.errors import Conflict, SetupError, Stalled
from rolloutd.trainer.checkpoints import Checkpoints
from rolloutd.trainer.learner import Learner
from rolloutd.trainer.ranks import Ranks
from rolloutd.trainer.report import open_report
from rolloutd.training import save_model

_LOCK_TIMEOUT_S = 2


def train(config: Config, settings: Train, buffer: Client, ranks: Ranks) -> None:
    """Trains from the newest checkpoint in `settings.out`, and writes `final` there."""
    disable_progress_bar()
    with ExitStack() as stack:
        ranks.first(lambda: stack.enter_context(_only_trainer(settings.out)))
        _Loop(config, settings, buffer, ranks).run(stack)


class _Loop:
    def __init__(self, config: Config, settings: Train, buffer: Client, ranks: Ranks) -> None:
        self._config, self._settings, self._buffer, self._ranks = config, settings, buffer, ranks
        run = ranks.first(buffer.status)
        # Another machine may have the same model in another folder.
        if (run.run, Path(run.model).name) != (config.run, Path(config.model).name):
            raise Conflict(
                f"the buffer has the run '{run.run}' of {run.model}, and the config the run "
                f"'{config.run}' of {config.model}"
            )
        self._takes_turns = config.inference.saves_memory and STRATEGIES[run.strategy].shares_gpus
        if self._takes_turns:
            if settings.broadcast:
                raise SetupError("train.broadcast cannot reach engines on the trainer's own GPUs")
            ranks.first(self._until_workers_are_up)
            ranks.first(buffer.release_memory)
        self._learner = Learner(config, settings, ranks)
        self._checkpoints = Checkpoints(settings.out / "checkpoints", buffer, self._learner, ranks)

    def run(self, stack: ExitStack) -> None:
        settings, buffer, ranks = self._settings, self._buffer, self._ranks
        with self._turn():
            if (
                resumed := self._checkpoints.resume(settings.steps)
            ) is None and settings.save_every:
                self._checkpoints.save(0)  # A kill before the next one needs a place to go back to.
        done = saved = resumed or 0
        report = None
        if ranks.rank == 0:
            report = stack.enter_context(open_report(settings, buffer, self._config.run, done))

        asked = time.monotonic()
        for batch in buffer.batches(
            settings.batch_size,
            first_step=done + 1,
            last_step=settings.steps,
            shard=(ranks.rank, ranks.world),
            mini_batches=settings.mini_batches,
        ):
            done, came = batch.train_step, time.monotonic()
            with self._turn():
                metrics = self._learner.learn(batch, ranks.first(self._temperatures))
                trained = time.monotonic()
                self._send_weights(done)
                times = {"wait_s": came - asked, "train_s": trained - came}
                times["update_s"] = time.monotonic() - trained
                if report:  # It comes first, so that no saved step lacks its metrics.
                    figures = {f"train/{name}": value for name, value in metrics.items()}
                    report.step(batch, figures | {f"time/{k}": v for k, v in times.items()})
                if settings.save_every and done % settings.save_every == 0:
                    self._checkpoints.save(saved := done)
            asked = time.monotonic()

        with self._turn():
            if settings.save_every and saved != done:
                self._checkpoints.save(done)
            self._write_final()
        for task in self._config.eval_tasks:
            ranks.first(partial(self._evaluate, task.name))
        if report:
            report.evaluations()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """On shared GPUs, the trainer has the memory inside this block, and the engines outside."""
        if self._takes_turns:
            self._ranks.first(self._buffer.release_memory)
            self._learner.move_to(self._ranks.device)
        yield
        if self._takes_turns:
            self._learner.move_to(torch.device("cpu"))
            self._ranks.wait_for_all()
            self._ranks.first(self._buffer.restore_memory)

    def _temperatures(self) -> dict[str, float]:
        """Engines report the logprobs of a greedy task at temperature 1."""
        tasks = self._buffer.status().tasks
        return {name: 1 if task.top_k == 1 else task.temperature for name, task in tasks.items()}

    def _send_weights(self, step: int) -> None:
        settings, buffer = self._settings, self._buffer
        if self._takes_turns:
            torch.cuda.empty_cache()
            self._ranks.wait_for_all()
            self._ranks.first(lambda: buffer.restore_memory(["weights"]))
        folder = (settings.weights_dir or settings.out / "weights") / self._config.run
        path = None if settings.broadcast else folder / f"update-{step}"
        buffer.update_weights(model_step=step, model=self._learner.model, path=path)
        if self._ranks.rank == 0:
            for old in set(folder.glob("update-*")) - set(map(Path, buffer.status().weights_paths)):
                shutil.rmtree(old)

    def _write_final(self) -> None:
        """A LoRA adapter is merged, so that the folder is a whole model."""
        config, folder = self._config, self._settings.out / "final"
        save_model(self._learner.model, folder)
        if self._ranks.rank == 0:
            tokenizer: Any = self._learner.processor or AutoTokenizer.from_pretrained(
                config.model, trust_remote_code=config.trust_remote_code
            )
            tokenizer.save_pretrained(folder)

    def _evaluate(self, task_name: str) -> None:
        self._buffer.evaluate(task_name)  # The report reads the result from the buffer.

    def _until_workers_are_up(self) -> None:
        """An engine sizes its cache by the memory that is free as it starts."""
        deadline = time.monotonic() + self._config.inference.launch_timeout_s
        while not (run := self._buffer.status()).workers or not all(
            w.instance for w in run.workers
        ):
            if time.monotonic() > deadline:
                raise Stalled(f"the workers did not come up; waiting for {run.waiting_for}")
            time.sleep(0.5)


@contextmanager
def _only_trainer(out: Path) -> Iterator[None]:
    try:
        out.mkdir(parents=True, exist_ok=True)
        held = FileLock(out / ".lock").acquire(_LOCK_TIMEOUT_S)
    except Timeout:
        raise Conflict(f"another trainer is writing to {out}") from None
    except OSError as error:
        raise SetupError(f"cannot write to {out}: {error.strerror}") from None
    with held:
        yield
