"""The ways to update: a folder, tensors, or a model that is turned into either or into a delta."""

import contextlib
import os
import re
import secrets
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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


@dataclass
class _Update:
    """What an update has, whichever way it takes."""

    model_step: int
    timeout: float | None = None
    host: str | None = None
    logprobs: Sequence[float] = ()  # The trainer's own, which the workers must agree with.
    replace: bool = False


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
        delta: bool,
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
        update = _Update(model_step, timeout, host)
        if model is not None:
            return self._from_model(update, model, path, delta=delta)
        if tensors is not None:
            from rolloutd.client.weights.sources import GivenTensors

            return _result(self._broadcast(update, GivenTensors(dict(tensors))))
        return _result(self._load(update, path).weights)

    def replace(self, model_step: int, path: Folder) -> WeightsResult:
        """Loads a folder, even if the weights of this step came from another."""
        return _result(self._load(_Update(model_step, replace=True), path).weights)

    def close(self) -> None:
        self._deltas = None  # It holds a copy of the model.
        if self._broadcaster:
            self._broadcaster.close()

    def _from_model(
        self, update: _Update, model: Any, path: Folder | None, *, delta: bool
    ) -> WeightsResult:
        from rolloutd.client.weights.adapters import as_tensors
        from rolloutd.client.weights.folders import require_own, write_folder
        from rolloutd.client.weights.models import ModelWeights
        from rolloutd.client.weights.sources import GivenTensors

        weights = ModelWeights(model)

        def send() -> pb.WeightsResult:
            asked = pb.GetWeightsCheckRequest(update_follows=True)
            if ids := self._connection.call("GetWeightsCheck", asked, update.timeout).ids:
                update.logprobs = weights.score(ids)
            status = self._connection.call("GetStatus", pb.GetStatusRequest(), update.timeout)
            if path is None:
                weights.check_numbers()
                source = GivenTensors(as_tensors(weights.adapter())) if status.lora else weights
                return self._broadcast(update, source)
            if delta:
                return self._as_delta(update, weights, path, status)
            require_own(Path(path), lora=status.lora)
            _spare_serving_folder(status, update.model_step, path)
            write_folder(weights, Path(path), lora=status.lora)
            return self._load(update, path).weights

        def send_or_withdraw() -> WeightsResult:
            try:
                return _result(send())
            except Exception:
                with contextlib.suppress(Error):  # The update's own error is the one to raise.
                    self._connection.call("GetWeightsCheck", pb.GetWeightsCheckRequest(), _NOTICE_S)
                raise

        return weights.on_first_rank(send_or_withdraw)

    def _as_delta(
        self, update: _Update, weights: "ModelWeights", place: Folder, status: pb.GetStatusResponse
    ) -> pb.WeightsResult:
        from rolloutd.client.weights.deltas import Deltas

        deltas = self._deltas = self._deltas or Deltas()
        path, size = deltas.write(weights, update.model_step, place, status)
        response = self._load(update, path)
        deltas.prune(response.needed_paths)
        response.weights.bytes_sent = size
        return response.weights

    def _load(self, update: _Update, path: Folder | None) -> pb.UpdateWeightsResponse:
        request = pb.UpdateWeightsRequest(
            model_step=update.model_step,
            path=for_workers(path),
            check_logprobs=update.logprobs,
            request_id=secrets.token_hex(16),
            replace=update.replace,
        )
        response: pb.UpdateWeightsResponse = self._connection.call(
            "UpdateWeights", request, update.timeout
        )
        return response

    def _broadcast(self, update: _Update, source: "Source") -> pb.WeightsResult:
        from rolloutd.client.weights.broadcast import Broadcaster

        self._broadcaster = self._broadcaster or Broadcaster(self._connection)
        return self._broadcaster.update(
            update.model_step, source, update.logprobs, update.host, update.timeout
        )


def _result(message: pb.WeightsResult) -> WeightsResult:
    result: WeightsResult = from_wire(message)
    return result


def checked_path(path: str | os.PathLike[str] | None, name: str) -> str:
    if not isinstance(path, str | os.PathLike | None):
        raise InvalidRequest(f"{name} must be a path, not {path!r:.60}")
    return for_workers(path)
