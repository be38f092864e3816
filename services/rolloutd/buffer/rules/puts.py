"""Adds groups that were made elsewhere, and have passed their checks."""

from collections.abc import Sequence
from typing import NamedTuple

from rolloutd.buffer.rules import lifecycle
from rolloutd.buffer.rules.sessions import session_ids
from rolloutd.buffer.rules.summary import strip_to_prompt, summarize
from rolloutd.buffer.state.lanes import Origin
from rolloutd.buffer.state.ledger import Ledger
from rolloutd.buffer.state.records import GroupRecord, Receipt
from rolloutd.buffer.state.staleness import last_step_of_group
from rolloutd.buffer.state.status import Status
from rolloutd.core.packing import ID_BYTES
from rolloutd.core.payloads import split
from rolloutd.core.sequence import wire_sequences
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
    for place, group in enumerate(groups):
        sequences = [one for rollout in group.rollouts for one in wire_sequences(rollout)]
        newest = max([max(one.response_model_steps.values[:]) for one in sequences])
        if newest > ledger.run.train_step:
            raise Conflict(
                f"group {place} has tokens of model step {newest}, but the last batch taken is "
                f"{ledger.run.train_step}, so those weights cannot exist yet"
            )
    first = ledger.run.last_group_id + 1
    statuses = [_add_one(ledger, *pair, now) for pair in zip(groups, verdicts, strict=True)]
    return Receipt(first, tuple(statuses))


def _add_one(ledger: Ledger, group: pb.Group, verdict: Verdict, now: float) -> Status:
    run, tally = ledger.run, ledger.task(group.task_name).tally
    status = verdict.status
    group_id = run.last_group_id = run.last_group_id + 1
    rollouts, prompt_tokens = [], len(group.prompt_ids) // ID_BYTES
    for rollout, session_id in zip(
        group.rollouts, session_ids(f"put:{group_id}", len(group.rollouts)), strict=True
    ):
        rollout.rollout_id = run.last_rollout_id = run.last_rollout_id + 1
        rollout.session_id = session_id
        summary = summarize(rollout, status, prompt_tokens)
        rollouts.append(ledger.stage_rollout(group_id, summary, split(rollout.SerializeToString())))
        tally.add_sample(rollouts[-1].reward)
    task_name, prompt = group.task_name, strip_to_prompt(group)
    record = GroupRecord(
        group_id=group_id,
        task_name=task_name,
        status=status,
        prompt=ledger.stage(group_id, "prompt", prompt),
        created_at=run.unix_time(now),
        rollouts=tuple(rollouts),
        prompt_tokens=prompt_tokens,
        prompt_size=len(prompt),
        error=verdict.error,
        origin=Origin.PUT,
        row=group.row,
        epoch=group.epoch,
    )
    tally.produced_tokens += record.tokens
    lifecycle.settle(ledger, record)
    too_stale = last_step_of_group(record, ledger.settings(task_name)) < run.next_step
    # Expiry drops such a group later in this tick, so the receipt says so already.
    return Status.DROPPED if too_stale and status is Status.COMPLETED else status
