"""Groups that are made for one call: a trainer's own prompts, or an evaluation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rolloutd.buffer.rules import lifecycle
from rolloutd.buffer.rules.ledger import EVAL_LANE, TRAINER_LANE, Ledger
from rolloutd.buffer.rules.records import GroupRecord, Origin, Prompt
from rolloutd.buffer.rules.status import UNDELIVERED, Status

VoidLease = Callable[[GroupRecord], None]


@dataclass(frozen=True)
class Errand:
    task_name: str
    prompts: Sequence[Prompt]
    digest: (
        str  # The same for a repeat of the call, which then finds its groups where it left them.
    )


def choose_prompts(ledger: Ledger, errand: Errand | None, now: float, void: VoidLease) -> None:
    """Makes these prompts the next batch, or with None leaves that to the tasks."""
    digest = errand.digest if errand else ""
    if digest != ledger.run.prompts_digest:
        _replace(ledger, Origin.TRAINER, errand, now, void)
        ledger.run.prompts_digest = digest
    for group in list(ledger.queue(TRAINER_LANE, Status.FAILED)):
        lifecycle.restart(ledger, group, len(group.rollouts))


def begin_evaluation(ledger: Ledger, errand: Errand, now: float, void: VoidLease) -> None:
    key = f"{errand.digest} {ledger.run.weights.version}"
    if key != ledger.run.evaluated:
        _replace(ledger, Origin.EVAL, errand, now, void)
        ledger.run.evaluated = key


def left_to_evaluate(ledger: Ledger) -> int:
    return ledger.count(EVAL_LANE, *UNDELIVERED) - ledger.count(EVAL_LANE, Status.COMPLETED)


def _replace(
    ledger: Ledger, origin: Origin, errand: Errand | None, now: float, void: VoidLease
) -> None:
    for group in ledger.lane(EVAL_LANE if origin is Origin.EVAL else TRAINER_LANE):
        void(group)
        ledger.task_of(group).tally.discarded_tokens += group.tokens * (group.status in UNDELIVERED)
        ledger.delete(group.group_id)
    if errand:
        for prompt in errand.prompts:
            lifecycle.add(ledger, errand.task_name, prompt, now, origin)
