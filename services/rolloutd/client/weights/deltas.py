"""Writes the trainer's model as a delta update."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path

from rolloutd.client.weights.folders import model_files
from rolloutd.client.weights.models import ModelWeights
from rolloutd.core.delta_paths import DAMAGED
from rolloutd.errors import InvalidRequest, brief
from rolloutd.v1.buffer_pb2 import GetStatusResponse

try:
    from rolloutd.deltas.writer import Writer
except ModuleNotFoundError as error:
    raise InvalidRequest(f"delta=True needs a package: pip install {error.name}") from None

FILE_BYTES = 256 << 20  # Both sides work on a few files at once, in memory.


class Deltas:
    """One client's series of updates."""

    def __init__(self) -> None:
        self._writer: Writer | None = None

    def write(
        self, weights: ModelWeights, step: int, path: str | os.PathLike[str], run: GetStatusResponse
    ) -> tuple[str, int]:
        """Gives the update's own path, and its size."""
        if run.lora:
            raise InvalidRequest(
                "under inference.lora an update is only the adapter, so leave out delta=True"
            )
        weights.check_numbers()
        place = os.fspath(path)
        place = place.rstrip("/") if place.startswith("s3://") else str(Path(place).absolute())
        location = f"{place}/{run.run}"
        if self._writer and (last := self._writer.store.location) != location:
            warnings.warn(
                f"a new path begins with a whole copy, and nothing more is deleted from {last}. "
                "Give delta=True the same path at every step.",
                stacklevel=2,
            )
            self._writer = None
        errors = run.update_error, *(worker.error for worker in run.workers)
        is_broken = any(DAMAGED in error for error in errors)
        try:
            self._writer = self._writer or Writer(location)
            return self._writer.write(step, model_files(weights, FILE_BYTES), whole=is_broken)
        except (OSError, ValueError) as error:  # Arrow calls a malformed URL a ValueError.
            raise InvalidRequest(f"cannot write the weights to {place}: {brief(error)}") from None

    def prune(self, needed_paths: Iterable[str]) -> None:
        """The update is in force by now, so a failure here must not end the training."""
        assert self._writer
        try:
            self._writer.prune(needed_paths)
        except OSError as error:
            where = self._writer.store.location
            warnings.warn(f"cannot delete old updates from {where}: {brief(error)}", stacklevel=2)
