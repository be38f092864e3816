"""Between a group's record with its stored payloads, and the message that goes on the wire.

Serialized messages merge when they are joined end to end, and a later field wins. So stored bytes
go to the wire as they are, with the record's few fields after them.
"""

from collections.abc import Iterator, Mapping, Sequence

from rolloutd.buffer.rules.summary import prompt_of, summarize
from rolloutd.buffer.state.records import BatchRecord, GroupRecord, RolloutRecord
from rolloutd.buffer.state.staleness import staleness
from rolloutd.buffer.state.status import Status
from rolloutd.buffer.store.connection import StoreError
from rolloutd.core import packing
from rolloutd.core.group import STATUSES, wire_status
from rolloutd.v1 import rollout_pb2 as pb

_STATUS_FIELD = {s: pb.Rollout(status=wire_status(s)).SerializeToString() for s in Status}
_ROLLOUTS = pb.Group.ROLLOUTS_FIELD_NUMBER
_BYTES_A_TOKEN = 12  # An id, a logprob and some text.


def serialized(
    record: GroupRecord, payloads: Mapping[str, bytes], train_step: int, trainable_from: int = 0
) -> list[bytes]:
    """Pieces that join into a Group. Tokens from before `trainable_from` get mask 0."""
    header = pb.Group(
        group_id=record.group_id,
        task_name=record.task_name,
        status=wire_status(record.status),
        attempts=record.attempts,
        staleness=staleness(record, train_step),
        train_step=record.train_step,
    )
    try:
        pieces = [payloads[record.prompt], header.SerializeToString()]
        for stored in record.rollouts:
            data, status = _rollout(stored, payloads, trainable_from), _STATUS_FIELD[stored.status]
            pieces += packing.field_head(_ROLLOUTS, len(data) + len(status)), data, status
    except KeyError:
        raise StoreError(f"the tokens of group {record.group_id} are no longer in Redis") from None
    return pieces


def as_delivered(
    batch: BatchRecord, record: GroupRecord, payloads: Mapping[str, bytes]
) -> list[bytes]:
    return serialized(record, payloads, batch.train_step, batch.trainable_from[record.task_name])


def assemble(
    record: GroupRecord, payloads: Mapping[str, bytes], train_step: int, trainable_from: int = 0
) -> pb.Group:
    return pb.Group.FromString(b"".join(serialized(record, payloads, train_step, trainable_from)))


def take_apart(
    group: pb.Group, write: str, created_at: float
) -> tuple[GroupRecord, dict[str, bytes]]:
    """The reverse of `assemble`. It uses `group` up. `write` makes the payloads' names unique."""
    payloads, rollouts = {}, []
    for rollout in group.rollouts:
        status = Status(STATUSES[rollout.status])
        if rollout.response_ids or rollout.journal or rollout.error:
            payloads[name := f"{rollout.rollout_id}:{write}"] = rollout.SerializeToString()
            rollouts.append(summarize(rollout, status, name))
        else:
            rollouts.append(RolloutRecord(rollout.rollout_id, rollout.session_id, status))
    record = GroupRecord(
        group_id=group.group_id,
        task_name=group.task_name,
        status=Status(STATUSES[group.status]),
        prompt=f"prompt:{write}",
        created_at=created_at,
        rollouts=tuple(rollouts),
        prompt_tokens=len(group.prompt_ids) // packing.ID_BYTES,
        attempts=group.attempts,
    )
    return record, payloads | {record.prompt: prompt_of(group)}


def in_parts(
    records: Sequence[GroupRecord], part_bytes: int, part_groups: int
) -> Iterator[list[GroupRecord]]:
    """Splits groups into runs whose payloads should each have about `part_bytes`."""
    part, size = [], 0
    for record in records:
        part.append(record)
        size += record.tokens * _BYTES_A_TOKEN
        if size >= part_bytes or len(part) == part_groups:
            yield part
            part, size = [], 0
    if part:
        yield part


def _rollout(stored: RolloutRecord, payloads: Mapping[str, bytes], trainable_from: int) -> bytes:
    if stored.payload is None:
        empty = pb.Rollout(rollout_id=stored.rollout_id, session_id=stored.session_id)
        return empty.SerializeToString()
    has_stale_tokens = stored.oldest_step is not None and stored.oldest_step < trainable_from
    if not (stored.pieces or has_stale_tokens):
        return payloads[stored.payload]

    # Merging appends to repeated fields, such as the runs, but it replaces bytes.
    parts = [pb.Rollout.FromString(payloads[name]) for name in stored.payloads]
    rollout = pb.Rollout()
    for part in parts:
        rollout.MergeFrom(part)
    rollout.response_ids = b"".join(part.response_ids for part in parts)
    rollout.logprobs = b"".join(part.logprobs for part in parts)
    if has_stale_tokens:
        fresh = packing.unpack_runs(rollout.response_model_steps) >= trainable_from
        mask = packing.unpack_runs(rollout.response_mask) * fresh
        rollout.response_mask.CopyFrom(packing.pack_runs(mask))
    return rollout.SerializeToString()
