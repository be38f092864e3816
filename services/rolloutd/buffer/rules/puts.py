"""Adds groups that were made elsewhere, and have passed their checks."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from rolloutd.buffer.rules import lifecycle
from rolloutd.buffer.rules.summary import strip_to_prompt, summarize
from rolloutd.buffer.state.lanes import Origin
from rolloutd.buffer.state.ledger import Ledger
from rolloutd.buffer.state.records import GroupRecord, Receipt, RolloutRecord
from rolloutd.buffer.state.staleness import last_step_of_group
from rolloutd.buffer.state.status import Status
from rolloutd.core.packing import ID_BYTES
from rolloutd.core.payloads import split
from rolloutd.core.sessions import session_ids
from rolloutd.errors import Conflict, InvalidRequest
from rolloutd.v1 import rollout_pb2 as pb


class Verdict(NamedTuple):
    """What the task's filter made of a group."""

    status: Status  # Completed, filtered, or failed if the filter itself failed.
    error: str = ""


PiecesByKey = dict[str, dict[str, bytes]]


def as_records(
    groups: Sequence[pb.Group], verdicts: Sequence[Verdict], prefix: str
) -> tuple[list[GroupRecord], PiecesByKey]:
    """The records lack their ids and time, which `add` gives. Each key begins with `prefix`."""
    records, by_key = list[GroupRecord](), PiecesByKey()
    for group, verdict in zip(groups, verdicts, strict=True):
        key, prompt_tokens = f"{prefix}-{len(records)}", len(group.prompt_ids) // ID_BYTES
        own = by_key[key] = {}
        rollouts: list[RolloutRecord] = []
        for rollout in group.rollouts:
            pieces = split(rollout.SerializeToString())
            summary = summarize(rollout, verdict.status, prompt_tokens)
            rollouts.append(summary.stored_as(f"r{len(rollouts)}", pieces))
            own.update(zip(rollouts[-1].payloads, pieces, strict=True))
        task_name, own["prompt"] = group.task_name, strip_to_prompt(group)
        record = GroupRecord(
            group_id=0,
            task_name=task_name,
            status=verdict.status,
            key=key,
            prompt="prompt",
            created_at=0,
            rollouts=tuple(rollouts),
            prompt_tokens=prompt_tokens,
            prompt_size=len(own["prompt"]),
            error=verdict.error,
            origin=Origin.PUT,
            row=group.row,
            epoch=group.epoch,
        )
        records.append(record)
    return records, by_key


def check_sizes(ledger: Ledger, groups: Sequence[GroupRecord]) -> None:
    """Only the leader can, as `group_size` may have been changed on the live run."""
    for place, group in enumerate(groups):
        task, count = ledger.config.task_by_name[group.task_name], len(group.rollouts)
        if count != task.group_size and (task.has_dataset or "group_size" in task.model_fields_set):
            raise InvalidRequest(
                f"group {place}: it has {count} rollouts, but the task's group_size is "
                f"{task.group_size}"
            )


def add(ledger: Ledger, groups: Sequence[GroupRecord], pieces: PiecesByKey, now: float) -> Receipt:
    """`pieces` has those that are not in Redis yet."""
    if ledger.drift:
        raise Conflict(ledger.drift)
    for place, group in enumerate(groups):
        newest = max([rollout.newest_step or 0 for rollout in group.rollouts])
        if newest > ledger.run.train_step:
            raise Conflict(
                f"group {place} has tokens of model step {newest}, but the last batch taken is "
                f"{ledger.run.train_step}, so those weights cannot exist yet"
            )
    first = ledger.run.last_group_id + 1
    return Receipt(first, tuple([_add_one(ledger, group, pieces, now) for group in groups]))


def _add_one(ledger: Ledger, group: GroupRecord, pieces: PiecesByKey, now: float) -> Status:
    run, task_name, status = ledger.run, group.task_name, group.status
    tally, (group_id, _) = ledger.task(task_name).tally, ledger.new_group()
    rollouts, sessions = [], session_ids(f"put:{group_id}", len(group.rollouts))
    for rollout, session_id in zip(group.rollouts, sessions, strict=True):
        run.last_rollout_id += 1
        rollouts.append(replace(rollout, rollout_id=run.last_rollout_id, session_id=session_id))
        tally.add_sample(rollout.reward)
    ledger.adopt(group.key, pieces.get(group.key, {}))
    created_at = run.unix_time(now)
    stored = replace(group, group_id=group_id, created_at=created_at, rollouts=tuple(rollouts))
    tally.produced_tokens += stored.tokens
    lifecycle.settle(ledger, stored)
    too_stale = last_step_of_group(stored, ledger.settings(task_name)) < run.next_step
    # Expiry drops such a group later in this tick, so the receipt says so already.
    return Status.DROPPED if too_stale and status is Status.COMPLETED else status
