"""A rollout while this service works on it."""

import hashlib
import json
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutd.core import packing
from rolloutd.core.group import to_json, wire_finish_reason
from rolloutd.core.messages import pack_messages, unpack_messages
from rolloutd.v1 import rollout_pb2 as pb
from rolloutd.v1 import worker_pb2


def digest_of(rollout: pb.Rollout) -> bytes:
    """Tells whether two copies of a rollout hold the same tokens from the same weights."""
    steps = packing.unpack_runs(rollout.response_model_steps).tobytes()
    digest = hashlib.blake2b(f"{rollout.rollout_id} {rollout.session_id}".encode())
    for part in rollout.response_ids, rollout.logprobs, steps:
        digest.update(part)
    digest.update(bytes([rollout.status == pb.STATUS_COMPLETED]))
    return digest.digest()


class RolloutBuilder:
    """Keeps the four per-token arrays at one length, and knows how much of them was reported.

    The arrays stay outside the message, since protobuf frees no old value of a field that grows.
    """

    def __init__(self, stored: pb.Rollout) -> None:
        self.rollout = pb.Rollout()  # Everything but the arrays and the messages.
        self.rollout.CopyFrom(stored)
        # The stored bytes are little-endian, as is every machine that torch runs on.
        self.ids = array("i", stored.response_ids)
        self._logprobs = array("f", stored.logprobs)
        self._mask = _Runs(stored.response_mask)
        self._steps = _Runs(stored.response_model_steps)
        self._experts: list[NDArray[np.integer[Any]]] = []
        if stored.HasField("routed_experts"):
            self._experts.append(packing.unpack_experts(stored.routed_experts))
        self.journal = list(stored.journal)
        self._messages = unpack_messages(stored.messages_json or "[]", stored.response)
        for name in _ARRAYS:
            self.rollout.ClearField(name)
        self._reported = len(self.ids), len(self.journal)
        self._pieces: int | None = None  # None when the next report must be in full.
        self._changed = False

    @property
    def finished(self) -> bool:
        """Ready for its judge. A rollout that rolloutd 0.1.0 stored still needs its messages."""
        return bool(self.rollout.finish_reason) and (bool(self._messages) or self.completed)

    @property
    def completed(self) -> bool:
        return self.rollout.status == pb.STATUS_COMPLETED

    @property
    def expert_rows(self) -> int:
        return sum(map(len, self._experts))

    @property
    def mask(self) -> list[int]:
        self._mask.write(runs := pb.Runs(), 0)
        mask: list[int] = packing.unpack_runs(runs).tolist()
        return mask

    @property
    def is_dirty(self) -> bool:
        return self._changed

    @property
    def digest(self) -> bytes:
        rollout = pb.Rollout()
        rollout.CopyFrom(self.rollout)
        self._write_from(rollout, 0, len(self.journal))
        return digest_of(rollout)

    def add_sampled(self, ids: list[int], logprobs: list[float], model_step: int) -> None:
        self.ids.fromlist(ids)
        self._logprobs.fromlist(logprobs)
        self._mask.extend(1, len(ids))
        self._steps.extend(model_step, len(ids))
        self._changed = True

    def add_unsampled(self, ids: Sequence[int]) -> None:
        self.ids.extend(ids)
        self._logprobs.extend([0.0] * len(ids))
        self._mask.extend(0, len(ids))
        self._steps.extend(packing.NOT_SAMPLED, len(ids))
        self._changed = True

    def note(self, entry: Mapping[str, Any]) -> None:
        self.journal.append(json.dumps(entry))
        self._changed = True

    def add_experts(self, rows: NDArray[np.int32]) -> None:
        """Earlier rows stay as they are: they belong to the weights that sampled those tokens."""
        self._experts.append(packing.unpack_experts(packing.pack_experts(rows)))
        self.report_in_full()

    def finish(self, reason: str, metadata_json: str, messages: list[dict[str, Any]]) -> None:
        """A reply that no turn followed is cut off, as there is nothing to learn from it."""
        if unanswered := self._mask.drop_last(0):
            self._steps.drop_last(packing.NOT_SAMPLED)
            del self.ids[-unanswered:], self._logprobs[-unanswered:]
        self.rollout.finish_reason = wire_finish_reason(reason)
        self.rollout.metadata_json = metadata_json
        self.journal.clear()
        self.set_messages(messages)

    def set_messages(self, messages: list[dict[str, Any]]) -> None:
        self._messages = messages
        self.report_in_full()

    def complete(self) -> None:
        self.rollout.status = pb.STATUS_COMPLETED
        self.report_in_full()

    def fail(self, error: str) -> None:
        self.rollout.status, self.rollout.error = pb.STATUS_FAILED, error
        self.report_in_full()

    def report_in_full(self) -> None:
        self._changed, self._pieces = True, None

    def report(self, report: worker_pb2.Report) -> None:
        """Adds its news to `report`. A final report joins the pieces into one stored rollout."""
        if self._changed and self._pieces is not None and not report.final:
            piece = report.pieces.add(number=self._pieces).rollout
            piece.rollout_id = self.rollout.rollout_id
            self._write_from(piece, *self._reported)
            self._pieces += 1
        elif self._changed or (report.final and self._pieces):
            self.write(report.rollouts.add())
            self._pieces = 0
        self._changed, self._reported = False, (len(self.ids), len(self.journal))

    def write(self, rollout: pb.Rollout) -> None:
        """Fills in `rollout`, in place so that large messages are not copied."""
        rollout.CopyFrom(self.rollout)
        self._write_from(rollout, 0, 0)
        if self._messages:
            rollout.messages_json = to_json(pack_messages(self._messages, rollout.response))
        if self._experts:
            rollout.routed_experts.CopyFrom(packing.pack_experts(np.concatenate(self._experts)))

    def _write_from(self, rollout: pb.Rollout, start: int, first_entry: int) -> None:
        rollout.journal.extend(self.journal[first_entry:])
        rollout.response_ids = self.ids[start:].tobytes()
        rollout.logprobs = self._logprobs[start:].tobytes()
        self._mask.write(rollout.response_mask, start)
        self._steps.write(rollout.response_model_steps, start)


_ARRAYS: tuple[Any, ...] = (
    "response_ids",
    "logprobs",
    "response_mask",
    "response_model_steps",
    "routed_experts",
    "journal",
    "messages_json",
)


class _Runs:
    def __init__(self, stored: pb.Runs) -> None:
        self._values, self._lengths = list(stored.values), list(stored.lengths)

    def extend(self, value: int, length: int) -> None:
        if self._values and self._values[-1] == value:
            self._lengths[-1] += length
        elif length:
            self._values.append(value)
            self._lengths.append(length)

    def drop_last(self, value: int) -> int:
        """Drops the last run if it has this value, and gives its length."""
        if self._values[-1:] != [value]:
            return 0
        self._values.pop()
        return self._lengths.pop()

    def write(self, runs: pb.Runs, start: int) -> None:
        for value, length in zip(self._values, self._lengths, strict=True):
            if length > start:
                runs.values.append(value)
                runs.lengths.append(length - start)
            start = max(0, start - length)
