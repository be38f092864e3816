"""An operator's edits of held groups: requeueing and deleting."""

from typing import Literal

from rolloutd.buffer.rules import lifecycle, undelivered
from rolloutd.buffer.rules.lifecycle import VoidLease
from rolloutd.buffer.state.ledger import Ledger
from rolloutd.buffer.state.records import GroupRecord
from rolloutd.buffer.state.status import UNDELIVERED, Status

Action = Literal["requeue", "delete"]


def allows(group: GroupRecord, action: Action) -> bool:
    """Groups in a batch are a stored fact, so they are left alone."""
    if group.status is Status.ARCHIVED:
        return False
    if action == "requeue":  # A row that could not be read has no prompt.
        return group.policy.drawn and group.prompt_tokens > 0
    return not group.policy.of_call


def edit(ledger: Ledger, group: GroupRecord, action: Action, now: float, void: VoidLease) -> None:
    if group.status in UNDELIVERED:
        ledger.task(group.task_name).tally.discarded_tokens += group.tokens
    if group.lease:
        void(group)
        group = ledger.put(lifecycle.at_rest(group, now))
    if action == "requeue":
        lifecycle.requeue(ledger, group)
    else:
        undelivered.forget(ledger, group)
