"""Between a group's record with its stored payloads, and the message that goes on the wire.

Serialized messages merge when they are joined end to end, and a later field wins. So stored bytes
go to the wire as they are, with the record's few fields after them.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from rolloutd.buffer.state.lanes import Origin
from rolloutd.buffer.state.records import BatchRecord, GroupRecord, RolloutRecord
from rolloutd.buffer.state.staleness import staleness
from rolloutd.buffer.state.status import Status
from rolloutd.buffer.store.connection import StoreError
from rolloutd.core import packing
from rolloutd.core.group import wire_status
from rolloutd.core.payloads import read_stored
from rolloutd.core.sequence import wire_sequences
from rolloutd.v1 import rollout_pb2 as pb
from rolloutd.v1 import worker_pb2

_STATUS_FIELD = {s: pb.Rollout(status=wire_status(s)).SerializeToString() for s in Status}
_ROLLOUTS = pb.Group.ROLLOUTS_FIELD_NUMBER


class Missing(StoreError):
    """A record names a piece that Redis does not have."""


def serialized(
    record: GroupRecord, payloads: Mapping[str, bytes], train_step: int, trainable_from: int = 0
) -> list[bytes]:
    """Pieces that join into a Group. Tokens from before `trainable_from` get mask 0."""
    with still_stored(record):
        pieces = [payloads[record.prompt], _header(record, train_step).SerializeToString()]
        for stored in record.rollouts:
            own, status = _rollout(stored, payloads, trainable_from), _STATUS_FIELD[stored.status]
            if record.origin is Origin.PUT:  # Its bytes were stored before it got its ids.
                status += _ids(stored)
            pieces += packing.field_head(_ROLLOUTS, sum(map(len, own), len(status))), *own, status
    return pieces


def describe(
    record: GroupRecord, train_step: int, assignment: worker_pb2.Assignment, prompt: bytes = b""
) -> None:
    """Gives `assignment` the group's ids and the names of its pieces, or the `prompt` itself."""
    assignment.key, group = record.key, assignment.group
    assignment.max_tokens = record.max_tokens
    group.CopyFrom(_header(record, train_step))
    if prompt:
        group.MergeFromString(prompt)
    else:
        assignment.prompt.name, assignment.prompt.size = record.prompt, record.prompt_size
    for one in record.rollouts:
        status = wire_status(one.status)
        group.rollouts.add(rollout_id=one.rollout_id, session_id=one.session_id, status=status)
        if one.payload:
            sizes = {"more": one.pieces, "size": one.size, "delta_size": one.delta_size}
            assignment.rollouts.add(name=one.payload, **sizes)
        else:
            assignment.rollouts.add()


def as_delivered(
    batch: BatchRecord, record: GroupRecord, payloads: Mapping[str, bytes]
) -> list[bytes]:
    return serialized(record, payloads, batch.train_step, batch.trainable_from[record.task_name])


def assemble(
    record: GroupRecord, payloads: Mapping[str, bytes], train_step: int, trainable_from: int = 0
) -> pb.Group:
    return pb.Group.FromString(b"".join(serialized(record, payloads, train_step, trainable_from)))


def in_parts(
    records: Iterable[GroupRecord], part_bytes: int, part_groups: int
) -> Iterator[list[GroupRecord]]:
    """Splits groups into runs of at most `part_bytes`. A larger group is a run by itself."""
    part: list[GroupRecord] = []
    size = 0
    for record in records:
        own = record.size
        if part and (size + own > part_bytes or len(part) == part_groups):
            yield part
            part, size = [], 0
        part.append(record)
        size += own
    if part:
        yield part


@contextmanager
def still_stored(record: GroupRecord) -> Iterator[None]:
    try:
        yield
    except KeyError:
        raise Missing(f"the tokens of group {record.group_id} are no longer in Redis") from None


def _header(record: GroupRecord, train_step: int) -> pb.Group:
    return pb.Group(
        group_id=record.group_id,
        task_name=record.task_name,
        status=wire_status(record.status),
        attempts=record.attempts,
        staleness=staleness(record, train_step),
        train_step=record.train_step,
    )


def _ids(stored: RolloutRecord) -> bytes:
    ids = pb.Rollout(rollout_id=stored.rollout_id, session_id=stored.session_id)
    return ids.SerializeToString()


def _rollout(
    stored: RolloutRecord, payloads: Mapping[str, bytes], trainable_from: int
) -> list[bytes]:
    if stored.payload is None:
        return [_ids(stored)]
    pieces = [payloads[n] for n in stored.payloads] if stored.pieces else [payloads[stored.payload]]
    has_stale_tokens = stored.oldest_step is not None and stored.oldest_step < trainable_from
    if not (stored.delta_size or has_stale_tokens):
        return pieces
    rollout = read_stored(pieces, stored.delta_size)
    for sequence in wire_sequences(rollout) if has_stale_tokens else ():
        fresh = packing.unpack_runs(sequence.response_model_steps) >= trainable_from
        mask = packing.unpack_runs(sequence.response_mask) * fresh
        sequence.response_mask.CopyFrom(packing.pack_runs(mask))
    return [rollout.SerializeToString()]
