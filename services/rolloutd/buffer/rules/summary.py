"""What a rollout's record says about its tokens, so that no decision has to read them."""

from msgspec.structs import replace

from rolloutd.buffer.rules.records import RolloutRecord
from rolloutd.buffer.rules.status import Status
from rolloutd.packing import ID_BYTES, NOT_SAMPLED
from rolloutd.v1 import rollout_pb2 as pb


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
    steps = [step for step in piece.response_model_steps.values if step != NOT_SAMPLED]
    steps += [step for step in (record.oldest_step, record.newest_step) if step is not None]
    return replace(
        record,
        tokens=record.tokens + len(piece.response_ids) // ID_BYTES,
        oldest_step=min(steps, default=None),
        newest_step=max(steps, default=None),
    )


def prompt_of(group: pb.Group) -> bytes:
    """Strips `group` of its rollouts and of what a record holds, and gives the rest."""
    for field in "group_id", "task_name", "status", "staleness", "attempts", "rollouts":
        group.ClearField(field)
    return group.SerializeToString()
