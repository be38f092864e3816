"""What happens to one group: it is added, leased, reported on, returned, and perhaps expires."""

import secrets
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from rolloutd.buffer.rules import rejected
from rolloutd.buffer.rules.head_start import start_rank
from rolloutd.buffer.state.lanes import Origin
from rolloutd.buffer.state.ledger import Ledger
from rolloutd.buffer.state.records import GroupRecord, Lease, Prompt, RolloutRecord
from rolloutd.buffer.state.staleness import last_step_of_rollout
from rolloutd.buffer.state.status import Status, status_at_rest
from rolloutd.core.sessions import next_session, session_ids
from rolloutd.v1 import rollout_pb2, worker_pb2

_FILTER_MEMORY = 0.99  # The keep rate follows about the last 100 groups.

VoidLease = Callable[[GroupRecord], None]
"""Tells the service that holds a group's lease, if any does, to forget the lease."""


def add(
    ledger: Ledger, task_name: str, prompt: Prompt, now: float, origin: Origin = Origin.DATASET
) -> GroupRecord:
    group_id, key = ledger.new_group()
    rollouts = _new_rollouts(ledger, prompt.session_ids)
    group = GroupRecord(
        group_id=group_id,
        task_name=task_name,
        status=Status.INIT,
        key=key,
        prompt=ledger.stage(key, prompt.payload),
        created_at=ledger.run.unix_time(now),
        rollouts=rollouts,
        prompt_tokens=prompt.tokens,
        prompt_size=len(prompt.payload),
        origin=origin,
        row=prompt.row,
        epoch=prompt.epoch,
        start_rank=start_rank(ledger, task_name, prompt) if origin is Origin.DATASET else 0,
    )
    if not prompt.error:
        return ledger.put(group)
    failed = rollout_pb2.Rollout(
        rollout_id=rollouts[0].rollout_id, session_id=rollouts[0].session_id, error=prompt.error
    )
    record = rollouts[0].emptied(Status.FAILED)
    rollouts = (ledger.stage_rollout(key, record, failed.SerializeToString()), *rollouts[1:])
    group = replace(group, status=Status.FAILED, rollouts=rollouts, error=prompt.error)
    settle(ledger, group)
    return group


def requeue(ledger: Ledger, group: GroupRecord) -> None:
    """Keeps only the prompt, with as many rollouts as its task has now.

    A group that no dataset gave is deleted, as nobody would ask for it again.
    """
    if group.policy.drawn:
        task = ledger.config.task_by_name.get(group.task_name)
        restart(ledger, group, task.group_size if task else len(group.rollouts))
    else:
        ledger.delete(group.group_id)


def restart(ledger: Ledger, group: GroupRecord, size: int) -> None:
    """Makes the group `init` again, with `size` empty rollouts."""
    kept = tuple(rollout.emptied(Status.INIT) for rollout in group.rollouts[:size])
    if group.status in (Status.FAILED, Status.FILTERED):  # The same seeds would end the same way.
        kept = tuple(replace(one, session_id=next_session(one.session_id)) for one in kept)
    restarted = replace(
        group,
        status=Status.INIT,
        rollouts=_resized(ledger, kept, size),
        attempts=0,
        generation_s=0.0,
        error="",
        train_step=None,
        export_number=0,
        max_tokens=0,
    )
    ledger.put(restarted)


def _resized(
    ledger: Ledger, rollouts: tuple[RolloutRecord, ...], size: int
) -> tuple[RolloutRecord, ...]:
    sessions = session_ids(str(rollouts[0].session_id), size)[len(rollouts) :]
    return rollouts[:size] + _new_rollouts(ledger, sessions)


def _new_rollouts(ledger: Ledger, sessions: Sequence[int]) -> tuple[RolloutRecord, ...]:
    first = ledger.run.last_rollout_id + 1
    ledger.run.last_rollout_id += len(sessions)
    return tuple(RolloutRecord(i, session) for i, session in enumerate(sessions, start=first))


def lease(ledger: Ledger, group: GroupRecord, service_id: str, now: float) -> GroupRecord:
    """A group that begins takes the `group_size` and the `max_tokens` that are in force."""
    model_step, task = (
        ledger.run.weights.model_step,
        ledger.config.task_by_name.get(group.task_name),
    )
    max_tokens = group.max_tokens or (task.sampling.max_tokens if task else 0)
    is_other_size = task and len(group.rollouts) != task.group_size
    if task and is_other_size and group.status is Status.INIT and group.policy.drawn:
        group = replace(group, rollouts=_resized(ledger, group.rollouts, task.group_size))
    if not ledger.settings(group.task_name).enable_partial_rollout:
        restarted = discard(
            ledger, group, lambda r: not r.finished and r.oldest_step != model_step, Status.ABORTED
        )
        if restarted.tokens < group.tokens:
            group = replace(restarted, attempts=group.attempts + 1)
    rollouts = tuple(
        r if r.status is Status.COMPLETED else replace(r, status=Status.RUNNING)
        for r in group.rollouts
    )
    unfinished = sum([not rollout.finished for rollout in rollouts])
    granted = Lease(secrets.token_hex(8), service_id, model_step, now, unfinished)
    return ledger.put(
        replace(
            group, status=Status.RUNNING, rollouts=rollouts, lease=granted, max_tokens=max_tokens
        )
    )


def leased(ledger: Ledger, claim: worker_pb2.Lease) -> GroupRecord | None:
    """The group that this lease is for, unless the lease is void."""
    group = ledger.groups.get(claim.group_id)
    return group if group and group.lease and group.lease.token == claim.token else None


def release(ledger: Ledger, group: GroupRecord, now: float, *, filtered: bool = False) -> None:
    """Ends a group's lease, whether it was returned or lost. This never counts as an attempt."""
    settle(ledger, at_rest(group, now, filtered=filtered))


def settle(ledger: Ledger, group: GroupRecord) -> None:
    """Stores a group that has just come to rest, and counts its outcome."""
    _count_outcome(ledger, group)
    if group.status not in (Status.FAILED, Status.FILTERED):
        ledger.put(group)
    elif ledger.config.production.delivers_rejected:
        ledger.put(replace(group, status=Status.COMPLETED))  # Its rollouts keep their own statuses.
    else:
        rejected.hold(ledger, group)


def at_rest(group: GroupRecord, now: float, *, filtered: bool = False) -> GroupRecord:
    """The group as it is once its lease has ended. The ledger is not changed."""
    becomes = {Status.RUNNING: Status.ABORTED}
    if filtered:
        becomes[Status.COMPLETED] = Status.FILTERED
    rollouts = tuple(
        replace(r, status=becomes[r.status]) if r.status in becomes else r for r in group.rollouts
    )
    return replace(
        group,
        status=status_at_rest(r.status for r in rollouts),
        rollouts=rollouts,
        generation_s=group.generation_s + (max(0, now - group.lease.since) if group.lease else 0),
        lease=None,
    )


def _count_outcome(ledger: Ledger, group: GroupRecord) -> None:
    task = ledger.task_of(group)
    match group.status:
        case Status.COMPLETED:
            task.tally.kept_groups += 1
            task.rejected_streak = 0
        case Status.FILTERED:
            task.tally.filtered_groups += 1
            task.tally.filtered_samples += len(group.rollouts)
            if not ledger.config.production.delivers_rejected:
                task.rejected_streak += 1
        case Status.FAILED:
            task.tally.failed_groups += 1
            task.tally.failed_samples += len(group.rollouts)
            task.rejected_streak += 1
            task.last_error = group.error
    if group.status in (Status.COMPLETED, Status.FILTERED):
        kept = 1 if group.status is Status.COMPLETED else 0
        task.filter_kept = task.filter_kept * _FILTER_MEMORY + kept
        task.filter_seen = task.filter_seen * _FILTER_MEMORY + 1


def expire(ledger: Ledger) -> None:
    """Expires every group at rest that is too stale for the next batch."""
    for group in ledger.too_stale():
        if group.status is not Status.RUNNING:
            _expire_group(ledger, group)


def _expire_group(ledger: Ledger, group: GroupRecord) -> None:
    settings = ledger.settings(group.task_name)
    drops = (
        settings.on_stale == "expire"
        and settings.tail_batch_trigger_size < 0
        and group.policy.drawn
    )
    if drops or not group.policy.regenerable:
        rejected.hold(ledger, replace(group, status=Status.DROPPED))
        return
    step = ledger.run.next_step
    reset = discard(
        ledger, group, lambda r: last_step_of_rollout(r, settings) < step, Status.EXPIRED
    )
    # More of a group can go stale while it waits for a tail batch. That is not another attempt.
    attempts = group.attempts if group.status is Status.EXPIRED else group.attempts + 1
    max_tokens = group.max_tokens if reset.tokens else 0
    ledger.put(replace(reset, status=Status.EXPIRED, attempts=attempts, max_tokens=max_tokens))


def discard(
    ledger: Ledger, group: GroupRecord, unusable: Callable[[RolloutRecord], bool], status: Status
) -> GroupRecord:
    """Returns `group` with its unusable rollouts emptied, and counts their tokens as discarded."""
    rollouts = tuple(r.emptied(status) if r.payload and unusable(r) else r for r in group.rollouts)
    kept = replace(group, rollouts=rollouts)
    ledger.task_of(group).tally.discarded_tokens += group.tokens - kept.tokens
    return kept
