"""What an inference service's report does to a group. It has names of pieces, and no tokens."""

from collections.abc import Container

from msgspec.structs import replace

from rolloutd.buffer.rules import lifecycle, summary
from rolloutd.buffer.state.ledger import Ledger
from rolloutd.buffer.state.records import GroupRecord, RolloutRecord
from rolloutd.buffer.state.status import Status
from rolloutd.core import limits
from rolloutd.v1 import worker_pb2
from rolloutd.v1.rollout_pb2 import STATUS_COMPLETED


class Unstored(Exception):
    """The report names a piece that Redis lacks, so it has changed nothing."""


def apply_report(
    ledger: Ledger, report: worker_pb2.Report, now: float, stored: Container[str] | None = None
) -> bool:
    """Applies a report, if its lease holds and it is the newest. Returns whether work advanced.

    `stored` has the names of the group's pieces in Redis. With None, they are not checked.
    """
    before = lifecycle.leased(ledger, report.lease)
    if not (before and before.lease and report.number > before.lease.report):
        return False
    changes = _changes(before, report)
    tries = [
        summary.as_reported(RolloutRecord(one.rollout_id, 0), one)
        for one in report.replaced[before.lease.replaced :]
    ]
    named = (name for one in (*(new for _, new in changes), *tries) for name in one.payloads)
    if stored is not None and not all(name in stored for name in named):
        raise Unstored
    changed = {new.rollout_id: new for _, new in changes}
    group = replace(
        before,
        rollouts=tuple([changed.get(one.rollout_id, one) for one in before.rollouts]),
        lease=replace(
            before.lease,
            report=report.number,
            abandoned_tokens=report.abandoned_tokens,
            replaced=len(report.replaced),
        ),
        error=before.error or report.error,
    )
    for tried in tries:
        alone = replace(before, rollouts=(tried,), lease=None)
        ledger.backlog.add_rollouts(ledger.run, alone, "replaced")
    if (size := group.size) > limits.GROUP_BYTES:
        error = (
            f"the group has grown to {size >> 20} MiB, over the limit of "
            f"{limits.GROUP_BYTES >> 20} MiB. Lower its task's group_size or max_tokens."
        )
        _fail_whole(ledger, before, error, now)
        return False
    if report.final and report.error and not report.rollouts and not before.error:
        _fail_whole(ledger, before, report.error, now)  # The service could not read the group.
        return False

    tally = ledger.task_of(group).tally
    completed = [n for old, n in changes if n.status is Status.COMPLETED is not old.status]
    for rollout in completed:
        tally.add_sample(rollout.reward)
    gained = sum([new.tokens - old.tokens for old, new in changes])
    abandoned = report.abandoned_tokens - before.lease.abandoned_tokens
    replaced = sum([tried.tokens for tried in tries])
    lost = replaced + max(abandoned, sum([_left_out(old, new) for old, new in changes]))
    tally.produced_tokens += gained + lost
    tally.discarded_tokens += lost
    if abandoned:
        group = replace(group, attempts=group.attempts + 1)
    if report.final:
        if 0 < report.cut_to < len(group.rollouts):
            group = replace(group, rollouts=group.rollouts[: report.cut_to])
        lifecycle.release(ledger, group, now, filtered=report.filtered)
    else:
        ledger.put(group)
    return gained > 0 or bool(completed)


def _changes(
    group: GroupRecord, report: worker_pb2.Report
) -> list[tuple[RolloutRecord, RolloutRecord]]:
    """Each rollout that the report changes, as it was and as it is.

    One that has ended changes if a judge of whole groups has scored it again, or if its service has
    written it again.
    """
    records = {record.rollout_id: record for record in group.rollouts}
    return [
        (old, summary.as_reported(old, one))
        for one in report.rollouts
        if (old := records.get(one.rollout_id))
        and (
            old.status is Status.RUNNING
            or (one.status == STATUS_COMPLETED and one.stored.name != old.payload)
        )
    ]


def _left_out(before: RolloutRecord, after: RolloutRecord) -> int:
    """A rollout that finishes leaves out the stored turns that its agent was not given."""
    is_replaced = after.session_id != before.session_id
    return 0 if is_replaced else max(0, before.tokens - after.tokens)


def _fail_whole(ledger: Ledger, group: GroupRecord, error: str, now: float) -> None:
    ledger.task_of(group).tally.discarded_tokens += group.tokens
    rollouts = tuple(rollout.emptied(Status.FAILED) for rollout in group.rollouts)
    lifecycle.release(ledger, replace(group, rollouts=rollouts, error=error), now)
