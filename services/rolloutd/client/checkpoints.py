"""The client's calls that save the run, and rewind it."""

import os
import secrets
from collections.abc import Iterable
from typing import Any

from rolloutd.client.connection import Connection
from rolloutd.client.weights.updates import checked_path
from rolloutd.core.results import Checkpoint, from_wire


class CheckpointCalls:
    """A part of `Client`."""

    _connection: Connection
    _knows_step: bool

    def save(
        self, name: str, train_step: int | None = None, *, timeout: float | None = None
    ) -> Checkpoint:
        """Writes a checkpoint on the buffer's machine, while production goes on.

        Args:
            name: Letters, digits, "_", "." and "-". It replaces a checkpoint of the same name.
                Only a name that ends in a number is ever pruned.
            train_step: The last batch trained on. Later batches are saved too, and replay after
                a resume. None means the last batch taken.
            timeout: Seconds. The save goes on after a timeout.

        Raises:
            Conflict: The batches after `train_step` are no longer kept, or the weights are past it.
                Or `name` belongs to a set that `save_checkpoint` saved at another moment.
            CheckpointError: It could not be written. Older checkpoints are intact.
        """
        return self._checkpoint_of("SaveCheckpoint", timeout, name=name, train_step=train_step)

    def resume(
        self,
        name: str,
        replace: bool = False,
        *,
        weights_path: str | os.PathLike[str] | None = None,
        weights_version: str | None = None,
        timeout: float | None = None,
    ) -> Checkpoint:
        """Rewinds the run to a checkpoint. The next batch is its `train_step + 1`.

        Call it from one rank. After any error but `Timeout` and `Unavailable`, nothing has changed.

        Args:
            name: As given to `save`.
            replace: Discard what the run holds. Without it, a run that holds anything is refused.
            weights_path: Where the weights of the checkpoint's `model_step` are now. None means
                where they were when it was saved.
            weights_version: As `save` returned it. It makes sure that no later save has taken the
                name. None means any.
            timeout: Seconds. The resume goes on after a timeout.

        Raises:
            NotFound: There is no such checkpoint.
            CheckpointError: It is damaged, or from a newer release.
            Conflict: The run is not empty, or has another tokenizer.
            WeightsRejected: Workers are up, and none loaded the weights.
        """
        resumed = self._checkpoint_of(
            "ResumeCheckpoint",
            timeout,
            name=name,
            replace=replace,
            weights_path=checked_path(weights_path, "weights_path"),
            weights_version=weights_version,
            request_id=secrets.token_hex(8),
        )
        self._knows_step = True
        return resumed

    def _save_set(self, name: str, step: int, owner: str, needed: Iterable[str]) -> Checkpoint:
        """For `rolloutd.training`: saves the buffer's half of a set, perhaps under another name."""
        of_set = {"owner": owner, "needed": needed}
        return self._checkpoint_of("SaveCheckpoint", None, name=name, train_step=step, **of_set)

    def _checkpoint_of(self, method: str, timeout: float | None, **arguments: Any) -> Checkpoint:
        found: Checkpoint = from_wire(self._connection.ask(method, timeout, **arguments).checkpoint)
        return found
