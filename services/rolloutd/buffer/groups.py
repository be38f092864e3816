"""Joins a group's record and its stored payloads into the message that goes on the wire."""

from collections.abc import Mapping, Sequence

from rolloutd import packing
from rolloutd.buffer.rules.records import GroupRecord
from rolloutd.buffer.rules.staleness import staleness
from rolloutd.buffer.rules.status import Status
from rolloutd.buffer.store.connection import StoreError
from rolloutd.v1 import rollout_pb2 as pb

_ON_THE_WIRE = {status: pb.Status.Value(f"STATUS_{status.name}") for status in Status}


def assemble(
    group: pb.Group, record: GroupRecord, payloads: Mapping[str, bytes], train_step: int
) -> None:
    """Fills in `group`, in place so that large messages are not copied."""
    if not record.payloads <= payloads.keys():
        raise StoreError(f"the tokens of group {record.group_id} are no longer in Redis")
    group.MergeFromString(payloads[record.prompt])
    group.group_id, group.task_name = record.group_id, record.task_name
    group.status, group.attempts = _ON_THE_WIRE[record.status], record.attempts
    group.staleness = staleness(record, train_step)
    for stored in record.rollouts:
        rollout = group.rollouts.add(rollout_id=stored.rollout_id, session_id=stored.session_id)
        _join(rollout, [payloads[name] for name in stored.payloads])
        rollout.status = _ON_THE_WIRE[stored.status]


def _join(rollout: pb.Rollout, parts: Sequence[bytes]) -> None:
    """Merging appends to repeated fields, such as the runs, but it replaces bytes."""
    rollout.MergeFromString(b"".join(parts))
    if len(parts) > 1:
        parsed = [pb.Rollout.FromString(part) for part in parts]
        rollout.response_ids = b"".join(part.response_ids for part in parsed)
        rollout.logprobs = b"".join(part.logprobs for part in parsed)


def mask_stale_tokens(group: pb.Group, trainable_from: int) -> None:
    for rollout in group.rollouts:
        if min(rollout.response_model_steps.values, default=trainable_from) < trainable_from:
            fresh = packing.unpack_runs(rollout.response_model_steps) >= trainable_from
            mask = packing.unpack_runs(rollout.response_mask) * fresh
            rollout.response_mask.CopyFrom(packing.pack_runs(mask))
