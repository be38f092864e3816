"""A consistent snapshot of the run's records: taking one, and rewinding to one."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from rolloutd.buffer.rules import eval_history, lifecycle, rewind
from rolloutd.buffer.state.branches import branched
from rolloutd.buffer.state.ledger import Ledger
from rolloutd.buffer.state.prompt_table import PromptTable, Staged
from rolloutd.buffer.state.records import (
    BatchRecord,
    EvalRecord,
    GroupRecord,
    Receipt,
    RunRecord,
    Weights,
)
from rolloutd.buffer.state.status import Status
from rolloutd.errors import Conflict


@dataclass(frozen=True)
class Snapshot:
    train_step: int  # The last batch trained on.
    run: RunRecord
    batches: list[BatchRecord]  # The batches taken after `train_step`.
    groups: list[GroupRecord]  # All at rest.
    receipts: dict[str, Receipt]
    evaluations: list[EvalRecord]  # By model step.
    prompts: dict[str, PromptTable]  # By task.
    history: Sequence[BatchRecord] = ()  # Only a checkpoint has it, as the ledger holds none.


def take_snapshot(ledger: Ledger, train_step: int | None, now: float) -> Snapshot:
    """Changes nothing. A running group is copied as if it had been interrupted."""
    run = ledger.run
    train_step = run.train_step if train_step is None else train_step
    if train_step > run.train_step:
        raise Conflict(f"train_step {train_step} is ahead of the last batch, {run.train_step}")
    if train_step < run.weights.model_step:
        raise Conflict(
            f"train_step {train_step} is before the run's model step, {run.weights.model_step}. "
            "Save before the next update_weights."
        )
    later = range(train_step + 1, run.next_step)
    if later and later[0] not in ledger.batches:
        raise Conflict(f"batch {later[0]} is no longer kept, so it could not be replayed")
    batches = [ledger.batches[step] for step in later]
    replayed = {group_id for batch in batches for group_id in batch.group_ids}
    groups = [
        lifecycle.at_rest(group, now) if group.lease else group
        for group in ledger.groups.values()
        if (group.status is not Status.ARCHIVED or group.group_id in replayed)
        and group.policy.trained
    ]
    return Snapshot(
        train_step=train_step,
        run=copy.deepcopy(run),
        batches=batches,
        groups=groups,
        receipts=dict(ledger.receipts),
        evaluations=eval_history.kept(ledger, ""),
        prompts={name: table.copy() for name, table in ledger.prompt_tables.items()},
    )


def progress_of(ledger: Ledger) -> str:
    """Says what a restore would discard. Empty if the run holds nothing."""
    counts = {
        "groups": len(ledger.groups),
        "steps": ledger.run.train_step,
        "added rows": sum(len(table.added) for table in ledger.prompt_tables.values()),
    }
    return " and ".join(f"{count} {what}" for what, count in counts.items() if count)


def restore(
    ledger: Ledger, snapshot: Snapshot, staged: Staged, weights: Weights, request_id: str
) -> Iterator[None]:
    """Replaces all that the ledger holds. It yields after each group, as there may be many."""
    yield from rewind.clear(ledger)
    ledger.run = replace(
        snapshot.run,
        weights=weights,
        format_version=ledger.run.format_version,
        released=ledger.run.released,  # The workers' memory stays as it is now.
        wall_offset_s=ledger.run.wall_offset_s,
        reloaded_as=ledger.run.reloaded_as,
        resumed_by=request_id,
        branches=branched(snapshot.run.branches, snapshot.run.next_step),
        last_group_id=max(snapshot.run.last_group_id, ledger.run.last_group_id),
        last_rollout_id=max(snapshot.run.last_rollout_id, ledger.run.last_rollout_id),
        last_export_number=max(snapshot.run.last_export_number, ledger.run.last_export_number),
    )
    rewind.forget_calls(ledger.run)
    ledger.inherit_tallies()
    ledger.reconfigure()
    ledger.replace_prompts(snapshot.prompts, staged)
    for result in snapshot.evaluations:
        ledger.put_evaluation(result)
    for batch in snapshot.history:
        ledger.put_history(batch)
    for batch in snapshot.batches:
        ledger.put_batch(batch)
    for put_id, receipt in snapshot.receipts.items():
        ledger.put_receipt(put_id, receipt)
    for group in snapshot.groups:
        ledger.restore(group)
        yield
