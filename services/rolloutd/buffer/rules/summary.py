"""What a rollout's record says about its tokens, so that no decision has to read them."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from rolloutd.buffer.state.records import RolloutRecord
from rolloutd.buffer.state.status import Status
from rolloutd.core.group import UNPENALIZED
from rolloutd.core.packing import ID_BYTES
from rolloutd.core.payloads import cause_names, count_tokens, is_truncated, role_names
from rolloutd.core.sessions import next_session
from rolloutd.v1 import rollout_pb2 as pb
from rolloutd.v1 import worker_pb2

_MOST_PARTS = 32
_REPORTED = {pb.STATUS_COMPLETED: Status.COMPLETED, pb.STATUS_FAILED: Status.FAILED}
_IN_THE_RECORD: tuple[Any, ...] = (
    *("group_id", "task_name", "status", "staleness", "attempts", "train_step"),
    "rollouts",
)


def summarize(rollout: pb.Rollout, status: Status, prompt_tokens: int) -> RolloutRecord:
    """For a rollout that did not come from an inference service. The record names no bytes yet."""
    sequences, parts = rollout.sequences, rollout.reward_parts
    counts = count_tokens(sequences or [rollout])
    all_trainable = counts.trainable == {counts.oldest_step: counts.tokens}
    record = RolloutRecord(
        rollout_id=rollout.rollout_id,
        session_id=rollout.session_id,
        status=status,
        tokens=counts.tokens,
        oldest_step=counts.oldest_step,
        newest_step=counts.newest_step,
        trainable=() if all_trainable else tuple(counts.trainable.items()),
        all_trainable=all_trainable,
        finished=bool(rollout.finish_reason),
        reward=rollout.reward if rollout.HasField("reward") else None,
        turns=len(rollout.turns) or counts.turns,
        tool_seconds=rollout.tool_seconds or 0,
        truncated=is_truncated(rollout),
        parts=_kept(parts),
        role_rewards=_kept(rollout.role_rewards),
        roles=role_names(one.role for one in sequences or [rollout]),
        replaced=tuple(rollout.replaced),
        unpenalized=parts.get(UNPENALIZED) if parts else None,
    )
    if not sequences:
        return record
    lengths = (
        (len(one.prompt_ids) // ID_BYTES or prompt_tokens) + len(one.response_ids) // ID_BYTES
        for one in sequences
    )
    return replace(
        record,
        lengths=tuple(lengths),
        causes=cause_names(one.cause for one in sequences),
    )


def as_reported(record: RolloutRecord, report: worker_pb2.RolloutReport) -> RolloutRecord:
    summary, stored = report.summary, report.stored
    is_sampled = summary.HasField("oldest_step")
    trainable = dict(summary.trainable)
    all_trainable = is_sampled and trainable == {summary.oldest_step: summary.tokens}
    session_id = record.session_id
    for _ in summary.replaced[len(record.replaced) :]:
        session_id = next_session(session_id)
    return replace(
        record,
        session_id=session_id,
        status=_REPORTED.get(report.status, Status.RUNNING),
        payload=stored.name,
        pieces=stored.more,
        size=stored.size,
        delta_size=stored.delta_size,
        tokens=summary.tokens,
        lengths=tuple(summary.lengths),
        oldest_step=summary.oldest_step if is_sampled else None,
        newest_step=summary.newest_step if is_sampled else None,
        trainable=() if all_trainable else tuple(sorted(trainable.items())),
        all_trainable=all_trainable,
        finished=summary.finished,
        reward=summary.reward if summary.HasField("reward") else None,
        turns=summary.turns or 1,
        tool_seconds=summary.tool_seconds or 0,
        causes=tuple(summary.causes),
        truncated=summary.truncated,
        parts=_kept(summary.reward_parts),
        role_rewards=_kept(summary.role_rewards),
        roles=tuple(summary.roles),
        replaced=tuple(summary.replaced),
        unpenalized=summary.reward_parts.get(UNPENALIZED),
    )


def _kept(parts: Mapping[str, float]) -> tuple[tuple[str, float], ...]:
    """For the statistics. A judge may name parts without end, and a record must stay small."""
    return tuple(sorted(parts.items())[:_MOST_PARTS]) if parts else ()


def strip_to_prompt(group: pb.Group) -> bytes:
    """Empties `group` of its rollouts and of what a record holds, and gives the rest."""
    for field in _IN_THE_RECORD:
        group.ClearField(field)
    return group.SerializeToString()
