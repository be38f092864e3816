"""The trainer's handle on a run."""

import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Self, TypeVar

import grpc

from rolloutd.client import calls
from rolloutd.client.assembly import BatchAssembly
from rolloutd.client.progress import ProgressBar
from rolloutd.client.results import Batch, RunStatus, WeightsResult, from_wire
from rolloutd.errors import Timeout
from rolloutd.v1 import buffer_pb2 as pb
from rolloutd.v1.buffer_pb2_grpc import BufferServiceStub

T = TypeVar("T")


class Client:
    """A connection to the buffer. Threads may share one; each process makes its own.

    Every method takes a `timeout` in seconds and raises `Timeout` past it. With none, the buffer
    still ends a call that makes no progress. All errors derive from `rolloutd.Error`.

    Args:
        address: The buffer's gRPC address, as `host:port`.
        connect_timeout: Seconds for which a call retries while the buffer is unavailable.
        progress: Show a progress bar while a batch is made, if standard error is a terminal.
    """

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        connect_timeout: float = 60.0,
        progress: bool = True,
    ) -> None:
        self._address = address
        self._connect_timeout = connect_timeout
        self._progress = progress
        self._channel = grpc.insecure_channel(address, options=calls.CHANNEL_OPTIONS)
        self._stub = BufferServiceStub(self._channel)
        self._knows_step = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the connection. The run goes on."""
        self._channel.close()

    def produce_batch(
        self, *, batch_size: int, train_step: int, timeout: float | None = None
    ) -> Batch:
        """Returns the batch of a training step. Asking again returns the same batch.

        Args:
            batch_size: In groups.
            train_step: 1 for the first batch, then one more each time.
            timeout: Seconds. A call that times out loses nothing.

        Raises:
            Conflict: The step skips one, is no longer kept, or was asked for with another size.
            WeightsNeeded: The step needs weights that nobody is loading.
            Stalled: A task was suspended, or nothing moved for `stall_timeout_s`.
            DatasetExhausted: Every dataset has ended, and all work is delivered.
        """
        request = pb.ProduceBatchRequest(batch_size=batch_size, train_step=train_step)
        bar = ProgressBar(sys.stderr if self._progress else None, train_step)
        waiting_for = "an answer from the buffer"

        def attempt(seconds_left: float | None) -> Batch:
            nonlocal waiting_for
            assembly = BatchAssembly()
            stream = self._stub.ProduceBatch(request, timeout=seconds_left)
            try:
                for message in stream:
                    if message.HasField("progress"):
                        waiting_for = message.progress.waiting_for
                        bar.show(message.progress)
                    else:
                        assembly.add(message)
            finally:
                stream.cancel()  # On Ctrl-C, the buffer must learn that this caller has left.
            return assembly.finish()

        try:
            batch = self._call(attempt, timeout)
        except Timeout:
            raise Timeout(
                f"no batch for step {train_step} after {timeout} s; waiting for {waiting_for}"
            ) from None
        finally:
            bar.clear()
        if batch.replayed and not self._knows_step:
            warnings.warn(
                f"step {train_step} is a replay of a batch that was taken before this client "
                "connected. To begin a new run, call start(fresh=True).",
                stacklevel=2,
            )
        self._knows_step = True
        return batch

    def start(
        self,
        model_step: int = 0,
        path: str | os.PathLike[str] | None = None,
        fresh: bool = False,
        *,
        timeout: float | None = None,
    ) -> WeightsResult:
        """Says where the trainer stands, so that the next batch is `model_step + 1`.

        Loads the weights, requeues the prompts of later batches that are still kept, and discards
        tokens from weights that the trainer no longer has. Call it from one rank.

        Args:
            model_step: The number of training steps behind the trainer's weights.
            path: A Hugging Face checkpoint. None at step 0 means the config's `model`.
            fresh: Also empty the run and rewind its datasets.
            timeout: Seconds.

        Raises:
            WeightsRejected: No worker loaded the weights, so nothing changed.
        """
        request = pb.StartRequest(model_step=model_step, path=_for_workers(path), fresh=fresh)
        response = self._call(lambda left: self._stub.Start(request, timeout=left), timeout)
        self._knows_step = True
        return _weights_result(response.weights)

    def update_weights(
        self, *, model_step: int, path: str | os.PathLike[str], timeout: float | None = None
    ) -> WeightsResult:
        """Loads new weights on every worker, and warns about any worker that failed to.

        Args:
            model_step: The training step that made the weights.
            path: A Hugging Face checkpoint that the workers can read. Keep it for as long as
                `status().weights_paths` lists it.
            timeout: Seconds. The update goes on after a timeout.

        Raises:
            Conflict: The step is an earlier one, is ahead of the batches, or has another path.
            WeightsRejected: No worker loaded the weights. The old ones keep serving.
        """
        request = pb.UpdateWeightsRequest(model_step=model_step, path=_for_workers(path))
        response = self._call(lambda left: self._stub.UpdateWeights(request, timeout=left), timeout)
        return _weights_result(response.weights)

    def pause_produce(self, *, timeout: float | None = None) -> None:
        """Interrupts generation and stores it. Returns once the engines are idle."""
        request = pb.PauseProduceRequest()
        self._call(lambda left: self._stub.PauseProduce(request, timeout=left), timeout)

    def continue_produce(
        self, *, model_step: int | None = None, timeout: float | None = None
    ) -> None:
        """Ends a pause.

        Args:
            model_step: The step of the weights that the trainer itself loaded into the engines
                during the pause. None if it loaded none.
            timeout: Seconds.
        """
        request = pb.ContinueProduceRequest(model_step=model_step)
        self._call(lambda left: self._stub.ContinueProduce(request, timeout=left), timeout)

    def status(self, *, timeout: float | None = None) -> RunStatus:
        """Describes the run, and says in words what the next batch waits for."""
        request = pb.GetStatusRequest()
        status: RunStatus = from_wire(
            self._call(lambda left: self._stub.GetStatus(request, timeout=left), timeout)
        )
        return status

    def _call(self, attempt: Callable[[float | None], T], timeout: float | None) -> T:
        return calls.call(
            attempt, address=self._address, timeout=timeout, connect_timeout=self._connect_timeout
        )


def _for_workers(path: str | os.PathLike[str] | None) -> str:
    """Workers have another working directory, so a local folder is sent as an absolute path."""
    if not path:
        return ""
    return str(Path(path).absolute()) if Path(path).exists() else os.fspath(path)


def _weights_result(message: pb.WeightsResult) -> WeightsResult:
    result: WeightsResult = from_wire(message)
    for worker, reason in result.failed_workers.items():
        warnings.warn(f"worker {worker} lacks weights {result.version}: {reason}", stacklevel=3)
    return result
