"""The ways to update: a folder, tensors, or a model that is turned into either or into a delta."""

import contextlib
import os
import re
import secrets
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rolloutd.client.connection import Connection
from rolloutd.core.results import WeightsResult, from_wire
from rolloutd.errors import Conflict, Error, InvalidRequest
from rolloutd.v1 import buffer_pb2 as pb

if TYPE_CHECKING:
    from rolloutd.client.weights.broadcast import Broadcaster
    from rolloutd.client.weights.deltas import Deltas
    from rolloutd.client.weights.models import ModelWeights
    from rolloutd.client.weights.sources import Source

_NOTICE_S = 5  # To tell the buffer that an update will not come after all.
_URL = re.compile(r"\w\w+:/")  # With one slash, too, which is what `Path` makes of two.

Folder = str | os.PathLike[str]


def for_workers(path: Folder | None) -> str:
    """Workers have another working directory, so a local folder is sent as an absolute path."""
    if not path:
        return ""
    return str(Path(path).absolute()) if Path(path).exists() else os.fspath(path)


def warn_of_failures(result: WeightsResult) -> WeightsResult:
    for worker, reason in result.failed_workers.items():
        warnings.warn(
            f"worker {worker} lacks weights {result.weights_version}: {reason}", stacklevel=3
        )
    return result


def _spare_serving_folder(status: pb.GetStatusResponse, model_step: int, path: Folder) -> None:
    """The buffer would refuse the update only after the run's weights had been overwritten."""
    if for_workers(path) not in status.weights_paths:
        return
    if not status.model_step <= model_step <= status.train_step:
        raise Conflict(
            f"model_step must be from {status.model_step}, the run's, to {status.train_step}, that "
            f"of the last batch, and not {model_step}"
        )
    if "weights" in status.released:
        raise Conflict('there is no room for weights; call restore_memory(parts=["weights"]) first')


class Updates:
    """It imports torch only for the calls that need it."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._broadcaster: Broadcaster | None = None
        self._deltas: Deltas | None = None

    def update(
        self,
        model_step: int,
        path: Folder | None,
        tensors: Mapping[str, Any] | None,
        model: Any,
        host: str | None,
        timeout: float | None,
        delta: bool = False,
    ) -> WeightsResult:
        if delta and (model is None or not path):
            raise InvalidRequest("delta=True needs both a model and a path")
        is_s3 = str(path).startswith("s3://")
        if model is not None and _URL.match(str(path)) and not (delta and is_s3):
            raise InvalidRequest(
                f"path must be a folder, or with delta=True a string s3://BUCKET/PREFIX, not {path}"
            )
        if (tensors is None) == (path is None and model is None):
            raise InvalidRequest("update_weights needs a model, a path or both; or else tensors")
        if model is not None:
            return self._from_model(model_step, model, path, host, timeout, delta)
        if tensors is not None:
            from rolloutd.client.weights.sources import GivenTensors

            return self._broadcast(model_step, GivenTensors(dict(tensors)), (), host, timeout)
        return self._from_folder(model_step, path, (), timeout)

    def replace(self, model_step: int, path: Folder) -> WeightsResult:
        """Loads a folder, even if the weights of this step came from another."""
        return self._from_folder(model_step, path, (), None, replace=True)

    def close(self) -> None:
        self._deltas = None  # It holds a copy of the model.
        if self._broadcaster:
            self._broadcaster.close()

    def _from_model(
        self,
        model_step: int,
        model: Any,
        path: Folder | None,
        host: str | None,
        timeout: float | None,
        delta: bool,
    ) -> WeightsResult:
        from rolloutd.client.weights.adapters import as_tensors
        from rolloutd.client.weights.folders import require_own, write_folder
        from rolloutd.client.weights.models import ModelWeights
        from rolloutd.client.weights.sources import GivenTensors

        weights = ModelWeights(model)

        def update() -> WeightsResult:
            asked = pb.GetWeightsCheckRequest(update_follows=True)
            ids = self._connection.call("GetWeightsCheck", asked, timeout).ids
            logprobs = weights.score(ids) if ids else []
            status = self._connection.call("GetStatus", pb.GetStatusRequest(), timeout)
            lora = status.lora
            if path is None:
                weights.check_numbers()
                source = GivenTensors(as_tensors(weights.adapter())) if lora else weights
                return self._broadcast(model_step, source, logprobs, host, timeout)
            if delta:
                return self._as_delta(model_step, weights, path, status, logprobs, timeout)
            require_own(Path(path), lora=lora)
            _spare_serving_folder(status, model_step, path)
            write_folder(weights, Path(path), lora=lora)
            return self._from_folder(model_step, path, logprobs, timeout)

        def announced_update() -> WeightsResult:
            try:
                return update()
            except Exception:
                with contextlib.suppress(Error):  # The update's own error is the one to raise.
                    self._connection.call("GetWeightsCheck", pb.GetWeightsCheckRequest(), _NOTICE_S)
                raise

        return weights.on_first_rank(announced_update)

    def _as_delta(
        self,
        model_step: int,
        weights: "ModelWeights",
        place: Folder,
        status: pb.GetStatusResponse,
        logprobs: Sequence[float],
        timeout: float | None,
    ) -> WeightsResult:
        from rolloutd.client.weights.deltas import Deltas

        deltas = self._deltas = self._deltas or Deltas()
        path, size = deltas.write(weights, model_step, place, status)
        response = self._load(model_step, path, logprobs, timeout)
        deltas.prune(response.needed_paths)
        response.weights.bytes_sent = size
        result: WeightsResult = from_wire(response.weights)
        return result

    def _from_folder(
        self,
        model_step: int,
        path: Folder | None,
        logprobs: Sequence[float],
        timeout: float | None,
        *,
        replace: bool = False,
    ) -> WeightsResult:
        response = self._load(model_step, path, logprobs, timeout, replace=replace)
        result: WeightsResult = from_wire(response.weights)
        return result

    def _load(
        self,
        model_step: int,
        path: Folder | None,
        logprobs: Sequence[float],
        timeout: float | None,
        *,
        replace: bool = False,
    ) -> pb.UpdateWeightsResponse:
        request = pb.UpdateWeightsRequest(
            model_step=model_step,
            path=for_workers(path),
            check_logprobs=logprobs,
            request_id=secrets.token_hex(16),
            replace=replace,
        )
        response: pb.UpdateWeightsResponse = self._connection.call(
            "UpdateWeights", request, timeout
        )
        return response

    def _broadcast(
        self,
        model_step: int,
        source: "Source",
        logprobs: Sequence[float],
        host: str | None,
        timeout: float | None,
    ) -> WeightsResult:
        from rolloutd.client.weights.broadcast import Broadcaster

        self._broadcaster = self._broadcaster or Broadcaster(self._connection)
        message = self._broadcaster.update(model_step, source, logprobs, host, timeout)
        result: WeightsResult = from_wire(message)
        return result


def checked_path(path: str | os.PathLike[str] | None, name: str) -> str:
    if not isinstance(path, str | os.PathLike | None):
        raise InvalidRequest(f"{name} must be a path, not {path!r:.60}")
    return for_workers(path)
