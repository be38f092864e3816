"""The client's calls that bring weights to the workers."""

import os
import time
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rolloutd.client.connection import Connection
from rolloutd.client.results import WeightsResult, WorkerStatus, from_wire
from rolloutd.errors import WeightsRejected, brief
from rolloutd.v1 import buffer_pb2 as pb

_BROADCAST_TIMEOUT_S = 600
_WORKERS_TIMEOUT_S = 30  # After a restart of the buffer, they need a moment to come back.


def for_workers(path: str | os.PathLike[str] | None) -> str:
    """Workers have another working directory, so a local folder is sent as an absolute path."""
    if not path:
        return ""
    return str(Path(path).absolute()) if Path(path).exists() else os.fspath(path)


def weights_result(message: pb.WeightsResult) -> WeightsResult:
    result: WeightsResult = from_wire(message)
    for worker, reason in result.failed_workers.items():
        warnings.warn(
            f"worker {worker} lacks weights {result.weights_version}: {reason}", stacklevel=3
        )
    return result


class Broadcaster:
    def __init__(self, connection: Connection) -> None:
        from rolloutd.client import broadcast  # It imports torch.

        self._connection = connection
        self._own_address = broadcast.own_address
        self._sender = broadcast.Sender()
        self.close = self._sender.close

    def update(
        self, model_step: int, tensors: Mapping[str, Any], host: str | None, timeout: float | None
    ) -> pb.WeightsResult:
        request = pb.BroadcastWeightsRequest(model_step=model_step)

        def describe() -> pb.BroadcastWeightsRequest:
            workers = self._workers(timeout)
            own = host or self._own_address(self._connection.address)
            request.broadcast.CopyFrom(self._sender.describe(tensors, workers, own))
            return request

        def read(messages: Iterator[pb.BroadcastWeightsResponse]) -> pb.WeightsResult:
            next(messages)
            try:
                self._sender.send(tensors, request.broadcast, timeout or _BROADCAST_TIMEOUT_S)
            except RuntimeError as error:
                raise WeightsRejected(
                    f"the broadcast broke off ({brief(error)}). Repeat the call: workers that got "
                    "part of it serve nothing until they have whole weights again."
                ) from error
            try:
                result = next(messages).weights
            except BaseException:
                self._sender.close()
                raise
            if result.failed_workers:
                self._sender.close()  # One of them may have stopped in the middle of the sequence.
            return result

        return self._connection.stream("BroadcastWeights", describe, read, timeout)

    def _workers(self, timeout: float | None) -> list[WorkerStatus]:
        deadline = time.monotonic() + min(timeout or _WORKERS_TIMEOUT_S, _WORKERS_TIMEOUT_S)
        while True:
            status = self._connection.call("GetStatus", pb.GetStatusRequest(), timeout)
            if workers := [from_wire(worker) for worker in status.workers if worker.instance]:
                return workers
            if time.monotonic() > deadline:
                raise WeightsRejected("no worker is up to receive the tensors")
            time.sleep(0.2)
