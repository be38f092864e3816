"""What a rollout's record says about its tokens, so that no decision has to read them."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from rolloutd.buffer.state.records import RolloutRecord
from rolloutd.buffer.state.status import Status
from rolloutd.core.packing import NOT_SAMPLED, unpack_runs
from rolloutd.v1 import rollout_pb2 as pb

_NO_STEP = {None, NOT_SAMPLED}


def summarize(rollout: pb.Rollout, status: Status, payload: str) -> RolloutRecord:
    record = RolloutRecord(
        rollout_id=rollout.rollout_id,
        session_id=rollout.session_id,
        status=status,
        payload=payload,
        finished=bool(rollout.finish_reason),
        reward=rollout.reward if rollout.HasField("reward") else None,
    )
    return extended(record, rollout)


def extended(record: RolloutRecord, piece: pb.Rollout) -> RolloutRecord:
    """The record, with the tokens of `piece` after its own."""
    runs, mask = piece.response_model_steps, piece.response_mask
    steps, lengths = runs.values[:], runs.lengths[:]
    counts: Iterable[tuple[int, int]] = zip(steps, lengths, strict=True)
    if 0 in mask.values[:]:
        counts = Counter(unpack_runs(runs)[unpack_runs(mask) == 1].tolist()).items()
    trainable = dict(record.trainable)
    for step, count in counts:
        trainable[step] = trainable.get(step, 0) + count
    known: set[Any] = {*steps, record.oldest_step, record.newest_step}
    sampled = sorted(known - _NO_STEP) or [None]
    return replace(
        record,
        tokens=record.tokens + sum(lengths),
        oldest_step=sampled[0],
        newest_step=sampled[-1],
        trainable=tuple(trainable.items()),
    )


def prompt_of(group: pb.Group) -> bytes:
    """Strips `group` of its rollouts and of what a record holds, and gives the rest."""
    group.ClearField("rollouts")
    for field in "group_id", "task_name", "status", "staleness", "attempts", "train_step":
        group.ClearField(field)
    return group.SerializeToString()
