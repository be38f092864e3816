"""The client's calls about the workers: their weights, their memory and pauses."""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from rolloutd.client.connection import Connection
from rolloutd.client.requests import build
from rolloutd.client.weights.updates import Updates, checked_path, warn_of_failures
from rolloutd.core.results import WeightsResult, from_wire
from rolloutd.v1 import buffer_pb2 as pb


class ControlCalls:
    """A part of `Client`."""

    _connection: Connection
    _updates: Updates
    _knows_step: bool

    def start(
        self,
        model_step: int = 0,
        path: str | os.PathLike[str] | None = None,
        fresh: bool = False,
        *,
        timeout: float | None = None,
    ) -> WeightsResult:
        """Says where the trainer stands, so that the next batch is `model_step + 1`.

        Loads the weights, requeues the prompts of later batches, and discards tokens from weights
        that the trainer no longer has. Call it from one rank. It warns if the run's history does
        not name all those prompts.

        Args:
            model_step: The number of training steps behind the trainer's weights.
            path: A Hugging Face checkpoint. None at step 0 means the config's `model`.
            fresh: Also empty the run and rewind its datasets.
            timeout: Seconds.

        Raises:
            WeightsRejected: No worker loaded the weights, so nothing changed.
        """
        path = checked_path(path, "path")
        response = self._connection.ask(
            "Start", timeout, model_step=model_step, path=path, fresh=fresh
        )
        self._knows_step = True
        if response.warning:
            warnings.warn(response.warning, stacklevel=2)
        return warn_of_failures(from_wire(response.weights))

    def update_weights(
        self,
        *,
        model_step: int,
        model: Any = None,
        path: str | os.PathLike[str] | None = None,
        tensors: Mapping[str, Any] | None = None,
        delta: bool = False,
        host: str | None = None,
        timeout: float | None = None,
    ) -> WeightsResult:
        """Loads new weights on every worker, and warns about any worker that failed to.

        Call it from one rank, or from every rank if `model` is sharded by FSDP2. Each call loads
        the weights anew, even with the same step and path.

        Args:
            model_step: The training step that made the weights.
            model: A transformers model as it is trained: plain, DDP, compiled, FSDP2 or peft. It
                is broadcast, or written to `path`, which must not hold weights that something else
                wrote. Workers must agree with its own logprobs.
            path: A Hugging Face checkpoint that the workers can read. Keep it unchanged for as long
                as `status().weights_paths` lists it.
            tensors: In place of both: whole torch tensors, named as in such a checkpoint. A
                broadcast goes over NCCL from a GPU, and otherwise over gloo.
            delta: Write only what has changed in `model` since this client's last update, for each
                node to fetch. `path` is then a folder or an `s3://` URL, the same at every step.
                The client keeps a copy of the model in memory, and deletes old updates.
            host: For a broadcast: this machine's address, as the workers reach it. None means
                the first of its addresses that they all reach.
            timeout: Seconds. The update goes on after a timeout.

        Raises:
            Conflict: The step is an earlier one, is ahead of the batches, or has another path.
            InvalidRequest: The weights hold NaN or infinity, or `path` holds another checkpoint.
            WeightsRejected: No worker loaded the weights. The message says why, and what serves.
        """
        build(pb.UpdateWeightsRequest, model_step=model_step)
        result = self._updates.update(model_step, path, tensors, model, host, timeout, delta)
        return warn_of_failures(result)

    def release_memory(self, *, timeout: float | None = None) -> None:
        """Interrupts generation, and returns once the workers have given up their GPU memory."""
        for worker in self._connection.ask("ReleaseMemory", timeout).ineffective_workers:
            warnings.warn(
                f"worker {worker} freed nothing; see inference.memory_saver", stacklevel=2
            )

    def restore_memory(
        self, parts: Sequence[str] | None = None, *, timeout: float | None = None
    ) -> None:
        """Returns once the workers have taken their GPU memory back.

        Args:
            parts: "weights", "kv_cache" or both, which is the default. Released weights are lost:
                unless an update comes first, the old ones are loaded again with the last part.
            timeout: Seconds.
        """
        parts = [parts] if isinstance(parts, str) else parts
        self._connection.ask("RestoreMemory", timeout, parts=parts)

    def pause_produce(self, *, timeout: float | None = None) -> None:
        """Interrupts generation and stores it. Returns once the engines are idle."""
        self._connection.ask("PauseProduce", timeout)

    def continue_produce(
        self, *, model_step: int | None = None, timeout: float | None = None
    ) -> None:
        """Ends a pause.

        Args:
            model_step: The step of the weights that the trainer itself loaded into the engines
                during the pause. None if it loaded none.
            timeout: Seconds.
        """
        self._connection.ask("ContinueProduce", timeout, model_step=model_step)

    def _load_set(self, step: int, path: os.PathLike[str]) -> None:
        """For `rolloutd.training`: has the workers load a set, whatever they have of its step."""
        warn_of_failures(self._updates.replace(step, path))
