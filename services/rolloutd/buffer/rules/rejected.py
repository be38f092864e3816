"""Failed, filtered and dropped groups: the newest are held for inspection, and for export."""

from collections.abc import Sequence

from msgspec.structs import replace

from rolloutd.buffer.rules import prompts, undelivered
from rolloutd.buffer.state.lanes import task_lane
from rolloutd.buffer.state.ledger import Ledger
from rolloutd.buffer.state.records import GroupRecord
from rolloutd.buffer.state.status import Status
from rolloutd.core import limits

GROUPS_KEPT = 100  # With their tokens, for each task and rejected status.


def hold(ledger: Ledger, group: GroupRecord) -> None:
    """Stores a group that has just been rejected, in the place of the oldest like it."""
    export = ledger.config.export
    if export and group.status.value in export.include and not group.policy.of_call:
        ledger.run.last_export_number += 1
        group = replace(group, export_number=ledger.run.last_export_number)
    ledger.put(group)
    ledger.task_of(group).tally.discarded_tokens += group.tokens
    if group.status is not Status.DROPPED:
        prompts.note_rejected(ledger, group)
    if not group.export_number:
        _trim(ledger, group.task_name, group.status)


def mark_exported(ledger: Ledger, groups: Sequence[GroupRecord]) -> None:
    """These rejected groups are on disk, so they need no longer be held."""
    held = [group for group in groups if ledger.groups.get(group.group_id) is group]
    for group in held:
        ledger.put(replace(group, export_number=0))
    for group in held:
        _trim(ledger, group.task_name, group.status)


def _trim(ledger: Ledger, task_name: str, status: Status) -> None:
    """Makes room for one more group of this status."""
    task, lane = ledger.config.task_by_name.get(task_name), task_lane(task_name)
    if status is Status.FAILED and task and task.has_dataset and task.dataset.epochs:
        # A dataset that ends may not give a row again, so its prompts are kept for a requeue.
        _strip_older_failures(ledger, task_name)
        if ledger.total(Status.FAILED) <= limits.FAILED_GROUPS:
            return
    if ledger.count(lane, status) > GROUPS_KEPT:
        free = (group for group in ledger.queue(lane, status) if not _awaits_export(ledger, group))
        if oldest := next(free, None):
            undelivered.forget(ledger, oldest)


def _strip_older_failures(ledger: Ledger, task_name: str) -> None:
    for group in ledger.rejected_with_tokens(task_name, Status.FAILED)[:-GROUPS_KEPT]:
        if _awaits_export(ledger, group):
            continue
        if group.policy.drawn:
            rollouts = tuple(rollout.emptied(Status.FAILED) for rollout in group.rollouts)
            ledger.put(replace(group, rollouts=rollouts))
        else:
            ledger.delete(group.group_id)


def _awaits_export(ledger: Ledger, group: GroupRecord) -> bool:
    return bool(group.export_number and ledger.config.export)
