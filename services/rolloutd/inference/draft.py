"""A rollout while this service works on it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutd import packing
from rolloutd.v1 import rollout_pb2 as pb


class Draft:
    """Keeps the four per-token arrays at one length, and tells `on_change` of every change."""

    def __init__(self, rollout: pb.Rollout, on_change: Callable[["Draft"], None]) -> None:
        self.rollout = rollout
        self.session_id = rollout.session_id
        self.ids: list[int] = packing.unpack_ids(rollout.response_ids).tolist()
        self._on_change = on_change

    @property
    def finished(self) -> bool:
        return bool(self.rollout.finish_reason)

    @property
    def completed(self) -> bool:
        return self.rollout.status == pb.STATUS_COMPLETED

    @property
    def expert_rows(self) -> int:
        return len(self._experts()) if self.rollout.HasField("routed_experts") else 0

    def add_sampled(self, ids: Sequence[int], logprobs: Sequence[float], model_step: int) -> None:
        self.ids += ids
        self.rollout.response_ids += packing.pack_ids(ids)
        self.rollout.logprobs += packing.pack_logprobs(logprobs)
        _extend(self.rollout.response_mask, 1, len(ids))
        _extend(self.rollout.response_model_steps, model_step, len(ids))
        self._on_change(self)

    def add_experts(self, rows: NDArray[np.int32]) -> None:
        """Earlier rows stay as they are: they belong to the weights that sampled those tokens."""
        whole = np.concatenate([self._experts(), rows]) if self.expert_rows else rows
        self.rollout.routed_experts.CopyFrom(packing.pack_experts(whole))

    def finish(self, reason: pb.FinishReason.ValueType) -> None:
        self.rollout.finish_reason = reason
        self._on_change(self)

    def complete(self, judged: pb.Rollout) -> None:
        self.rollout.CopyFrom(judged)
        self._on_change(self)

    def fail(self, error: str) -> None:
        self.rollout.status, self.rollout.error = pb.STATUS_FAILED, error
        self._on_change(self)

    def _experts(self) -> NDArray[np.integer[Any]]:
        return packing.unpack_experts(self.rollout.routed_experts)


def _extend(runs: pb.Runs, value: int, length: int) -> None:
    if runs.values and runs.values[-1] == value:
        runs.lengths[-1] += length
    else:
        runs.values.append(value)
        runs.lengths.append(length)
