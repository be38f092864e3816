"""Adds groups that were made elsewhere, and have passed their checks."""

from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from rolloutd.buffer.rules import lifecycle
from rolloutd.buffer.rules.summary import strip_to_prompt, summarize
from rolloutd.buffer.state.lanes import Origin
from rolloutd.buffer.state.ledger import Ledger
from rolloutd.buffer.state.records import GroupRecord, Receipt, RolloutRecord
from rolloutd.buffer.state.staleness import last_step_of_group
from rolloutd.buffer.state.status import Status
from rolloutd.core.packing import ID_BYTES
from rolloutd.core.sessions import session_ids
from rolloutd.errors import Conflict
from rolloutd.v1 import rollout_pb2 as pb


class Verdict(NamedTuple):
    """What the task's filter made of a group."""

    status: Status  # Completed, filtered, or failed if the filter itself failed.
    error: str = ""


def add(
    ledger: Ledger, groups: Sequence[pb.Group], verdicts: Sequence[Verdict], now: float
) -> Receipt:
    if ledger.drift:
        raise Conflict(ledger.drift)
    first = ledger.run.last_group_id + 1
    _give_ids(groups, first, ledger.run.last_rollout_id + 1)
    summaries = [_summaries(*pair) for pair in zip(groups, verdicts, strict=True)]
    for place, own in enumerate(summaries):
        newest = max([rollout.newest_step or 0 for rollout in own])
        if newest > ledger.run.train_step:
            raise Conflict(
                f"group {place} has tokens of model step {newest}, but the last batch taken is "
                f"{ledger.run.train_step}, so those weights cannot exist yet"
            )
    statuses = [
        _add_one(ledger, *own, now) for own in zip(groups, summaries, verdicts, strict=True)
    ]
    return Receipt(first, tuple(statuses))


def _give_ids(groups: Sequence[pb.Group], first_group_id: int, first_rollout_id: int) -> None:
    """The run counts an id as used only once its group is added."""
    rollout_ids = count(first_rollout_id)
    for group_id, group in enumerate(groups, first_group_id):
        sessions = session_ids(f"put:{group_id}", len(rollouts := group.rollouts))
        for rollout, session_id in zip(rollouts, sessions, strict=True):
            rollout.rollout_id, rollout.session_id = next(rollout_ids), session_id


def _summaries(group: pb.Group, verdict: Verdict) -> list[RolloutRecord]:
    prompt_tokens = len(group.prompt_ids) // ID_BYTES
    return [summarize(rollout, verdict.status, prompt_tokens) for rollout in group.rollouts]


def _add_one(
    ledger: Ledger, group: pb.Group, summaries: list[RolloutRecord], verdict: Verdict, now: float
) -> Status:
    run, tally = ledger.run, ledger.task(group.task_name).tally
    status = verdict.status
    group_id, key = ledger.new_group()
    rollouts, prompt_tokens = [], len(group.prompt_ids) // ID_BYTES
    run.last_rollout_id = summaries[-1].rollout_id
    for rollout, record in zip(group.rollouts, summaries, strict=True):
        rollouts.append(ledger.stage_rollout(key, record, rollout.SerializeToString()))
        tally.add_sample(record.reward)
    task_name, prompt = group.task_name, strip_to_prompt(group)
    stored = GroupRecord(
        group_id=group_id,
        task_name=task_name,
        status=status,
        key=key,
        prompt=ledger.stage(key, prompt),
        created_at=run.unix_time(now),
        rollouts=tuple(rollouts),
        prompt_tokens=prompt_tokens,
        prompt_size=len(prompt),
        error=verdict.error,
        origin=Origin.PUT,
        row=group.row,
        epoch=group.epoch,
    )
    tally.produced_tokens += stored.tokens
    lifecycle.settle(ledger, stored)
    too_stale = last_step_of_group(stored, ledger.settings(task_name)) < run.next_step
    # Expiry drops such a group later in this tick, so the receipt says so already.
    return Status.DROPPED if too_stale and status is Status.COMPLETED else status
