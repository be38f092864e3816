"""The trainer's checkpoints, each of which names one of the buffer's.

A folder `step-N` holds the learner's `state`, which loads on any number of ranks, and the `model`
as the workers load it. It counts only once it has `buffer.json`, which is written last and deleted
first. So a kill at any moment leaves the newest whole checkpoint in force.
"""

import json
import shutil
from pathlib import Path

import torch.distributed.checkpoint as dcp

from rolloutd import Client
from rolloutd.errors import CheckpointError, Conflict, brief
from rolloutd.system.disk import sync, write_whole
from rolloutd.trainer.learner import Learner
from rolloutd.trainer.ranks import Ranks
from rolloutd.training import save_model

_KEEP = 2
_MARK = "buffer.json"


class Checkpoints:
    def __init__(self, root: Path, buffer: Client, learner: Learner, ranks: Ranks) -> None:
        self._root, self._buffer, self._learner, self._ranks = root, buffer, learner, ranks

    def resume(self, last_step: int) -> int | None:
        """Rewinds the learner and the run to the newest checkpoint, and gives its step."""
        step = self._ranks.first(self._newest)
        if step is None:
            return None
        folder, state = self._folder(step), self._learner.state()
        if step > last_step:
            raise Conflict(f"train.steps is {last_step}, but {folder} has been trained further")
        try:
            saved = json.loads((folder / _MARK).read_text())
            for key, value in saved.pop("basis").items():
                if value != self._learner.basis[key]:
                    raise CheckpointError(
                        f"{folder} was trained from another {key}. Put that back, or give a new "
                        "experiment its own train.out and run."
                    )
            dcp.load(state, checkpoint_id=folder / "state")
        except (OSError, ValueError, KeyError, dcp.CheckpointException) as error:
            raise CheckpointError(f"cannot load {folder}: {_cause(error)}") from error

        def rewind() -> None:
            print(f"Resuming from {folder}", flush=True)
            self._buffer.resume(**saved, replace=True, weights_path=folder / "model")

        self._ranks.first(rewind)
        return step

    def save(self, step: int) -> None:
        """Call it after the step's update."""
        folder, lora = self._folder(step), self._ranks.first(self._buffer.status).lora
        self._ranks.first(lambda: _delete(folder))
        try:
            dcp.save(self._learner.state(), checkpoint_id=folder / "state")
        except dcp.CheckpointException as error:
            raise CheckpointError(f"cannot write {folder}: {_cause(error)}") from error
        save_model(self._learner.model, folder / "model", adapter=lora)
        self._ranks.first(lambda: self._complete(step))

    def _complete(self, step: int) -> None:
        saved, folder = self._buffer.save(f"train-{step}", step), self._folder(step)
        for path in *(folder / "model").iterdir(), folder / "model":  # The machine may go down.
            sync(path)
        named = {"name": saved.name, "weights_version": saved.weights_version}
        write_whole(folder / _MARK, json.dumps(named | {"basis": self._learner.basis}).encode())
        kept = {self._folder(own) for own in self._steps()[-_KEEP:]}
        kept |= {Path(path).parent for path in self._buffer.status().weights_paths}
        for old in set(self._folders().values()) - kept:
            _delete(old)

    def _newest(self) -> int | None:
        if not (steps := self._steps()) and (run := self._buffer.status()).model_step:
            raise Conflict(
                f"{self._root} has no checkpoint, but the run '{run.run}' has been trained to step "
                f"{run.model_step}. Set train.out to the folder that it was saved to, or give a "
                "new run another name. To discard this one, start it with `rolloutd up`, and "
                "empty it with POST /v1/reset."
            )
        return max(steps, default=None)

    def _steps(self) -> list[int]:
        return sorted(step for step, path in self._folders().items() if (path / _MARK).exists())

    def _folders(self) -> dict[int, Path]:
        named = {path.name.removeprefix("step-"): path for path in self._root.glob("step-*")}
        return {int(name): path for name, path in named.items() if name.isdecimal()}

    def _folder(self, step: int) -> Path:
        return self._root / f"step-{step}"


def _delete(folder: Path) -> None:
    if folder.exists():
        (folder / _MARK).unlink(missing_ok=True)
        shutil.rmtree(folder)


def _cause(error: BaseException) -> str:
    """torch's own message holds a traceback for each rank."""
    if isinstance(error, dcp.CheckpointException):
        error, _ = next(iter(error.failures.values()))
    return brief(error)
