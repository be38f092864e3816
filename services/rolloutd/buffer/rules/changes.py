"""A config that differs from the one that the held groups were made with.

Until the user decides, nothing is generated and no new batch is taken.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from rolloutd.buffer.rules import lifecycle
from rolloutd.buffer.rules.ledger import TRAINER_LANE, Ledger
from rolloutd.buffer.rules.records import Cursor, GroupRecord, Origin, Weights
from rolloutd.buffer.rules.status import UNDELIVERED, Status, status_at_rest
from rolloutd.errors import Conflict

# What keeping the held groups takes, for each part that may change. Others take nothing.
_JUDGE_AGAIN = {"judge", "filter"}
_GENERATE_AGAIN = {"agent", "group_size", "temperature", "return_routed_experts"}
_UNSOUND = "tokenizer"


def differences(stored: Mapping[str, str], current: Mapping[str, str]) -> set[str]:
    return {part for part in stored.keys() & current.keys() if stored[part] != current[part]}


def follow_model(ledger: Ledger) -> None:
    """A run that has not begun takes its first weights from the config as it is now."""
    run, model = ledger.run, ledger.config.model
    if run.model != model and run.weights.path == run.model and not ledger.groups:
        run.weights = Weights.new(run.weights.model_step, model)
    run.model = model


def review(ledger: Ledger) -> None:
    """Adopts the changes that can mix nothing, and describes the rest in `ledger.changed`."""
    found, unsound = [], False
    for name, current in _of_tasks(ledger):
        task = ledger.task(name)
        if task.fingerprint == current:
            continue
        parts = differences(task.fingerprint, current)
        if not (ledger.count(name, *UNDELIVERED) or ledger.run.prompts_digest):
            parts -= _JUDGE_AGAIN | _GENERATE_AGAIN
            if task.cursor == Cursor() and not ledger.count(name, Status.ARCHIVED):
                parts.clear()
        if not parts:
            task.fingerprint = dict(current)
        unsound |= _UNSOUND in parts
        found += [
            f"the {part} of task {name} ({task.fingerprint[part]}, now {current[part]})"
            for part in sorted(parts)
        ]
    keep = "" if unsound else "call accept_changes() to keep what is held, "
    ledger.changed = (
        f"the config has changed under this run: {', '.join(found)}. Put it back, {keep}"
        "or call start(fresh=True)"
        if found
        else ""
    )


def check_tokenizer(ledger: Ledger, stored: Mapping[str, Mapping[str, str]], whose: str) -> None:
    for name, current in ledger.fingerprints.items():
        if _UNSOUND in differences(stored.get(name, {}), current):
            raise Conflict(
                f"{whose} token ids are those of another tokenizer, so they cannot be kept. "
                "Go back to that model, or call start(fresh=True)."
            )


def accept(ledger: Ledger) -> None:
    """Brings the held groups in line with the config. No group may be running."""
    for group in ledger.lane(TRAINER_LANE):
        lifecycle.restart(ledger, group, len(group.rollouts))
    for name, current in _of_tasks(ledger):
        task = ledger.task(name)
        parts = differences(task.fingerprint, current)
        held = [group for status in UNDELIVERED for group in ledger.queue(name, status)]
        for group in [group for group in held if group.origin is not Origin.OUTSIDE]:
            if parts & _GENERATE_AGAIN:
                task.tally.discarded_tokens += group.tokens
                lifecycle.requeue(ledger, group)
            elif parts & _JUDGE_AGAIN:
                _judge_again(ledger, group)
        if "dataset order" in parts:  # The position would point at other rows.
            task.cursor = replace(task.cursor, position=0)
        task.fingerprint = dict(current)
    review(ledger)


def _of_tasks(ledger: Ledger) -> list[tuple[str, Mapping[str, str]]]:
    """Eval tasks hold nothing that could be mixed."""
    return [item for item in ledger.fingerprints.items() if item[0] in ledger.config.task_by_name]


def _judge_again(ledger: Ledger, group: GroupRecord) -> None:
    rollouts = tuple(
        replace(r, status=Status.ABORTED, reward=None) if r.status is Status.COMPLETED else r
        for r in group.rollouts
    )
    ledger.put(replace(group, rollouts=rollouts, status=status_at_rest(r.status for r in rollouts)))
