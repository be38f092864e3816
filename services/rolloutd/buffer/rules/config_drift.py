"""A config, or a reading of the rows, that differs from what the held groups were made with.

Until the user decides, nothing is generated and no new batch is taken.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from rolloutd.buffer.rules import draws, edits, lifecycle, prompts
from rolloutd.buffer.state.lanes import TRAINER_LANE, task_lane
from rolloutd.buffer.state.ledger import Ledger
from rolloutd.buffer.state.records import Cursor, GroupRecord, Weights
from rolloutd.buffer.state.status import UNDELIVERED, Status, status_at_rest
from rolloutd.config import Config
from rolloutd.config.fingerprint import COLUMNS, OF_FILE, SANDBOX, USUAL
from rolloutd.config.script import scripts_in
from rolloutd.errors import Conflict

# What must be done to the held groups when a part of the fingerprint changes. Other parts need
# nothing, except the tokenizer: no group can be kept across a change of that.
_JUDGE_AGAIN = {"judge", "filter"}
_GENERATE_AGAIN = {
    "agent",
    SANDBOX,
    "group_size",
    "temperature",
    "return_routed_experts",
    COLUMNS,
}
_UNSOUND = "tokenizer"

READING = "reading"  # The part that tells what a dataset's first rows were read as.


def differences(stored: Mapping[str, str], current: Mapping[str, str]) -> set[str]:
    if stored:
        stored, current = _in_full(stored), _in_full(current)
    parts = {part for part in stored.keys() & current.keys() if stored[part] != current[part]}
    # A plugin that has changed needs no list of its files.
    parts = {part for part in parts if OF_FILE not in part or _kind(part) not in parts}
    return parts - {READING} if "dataset" in parts else parts  # Other rows read as other prompts.


def follow_model(ledger: Ledger) -> None:
    """A run that has not begun takes its first weights from the config as it is now."""
    run, model = ledger.run, ledger.config.model
    if run.model != model and run.weights.path == run.model and not ledger.groups:
        run.weights = Weights.new(ledger.config.run, run.weights.model_step, model)
    run.model = model


def review(ledger: Ledger) -> None:
    """Adopts the changes that can mix nothing, and describes the rest in `ledger.drift`."""
    found, reread, unsound = [], [], False
    for name, current in _of_tasks(ledger):
        task = ledger.task(name)
        if task.fingerprint == current:
            continue
        parts = differences(task.fingerprint, current)
        if not (ledger.count(task_lane(name), *UNDELIVERED) or ledger.run.prompts_digest):
            parts = {part for part in parts if _kind(part) not in _JUDGE_AGAIN | _GENERATE_AGAIN}
            if task.cursor == Cursor() and not ledger.count(task_lane(name), Status.ARCHIVED):
                if "dataset" in parts:  # Rows may have been retired before the first draw.
                    prompts.forget_history(ledger, name)
                parts.clear()
        if not parts:
            _follow(ledger, name, current)
        unsound |= _UNSOUND in parts
        if READING in parts:
            reread.append(f"task {name} (rolloutd check shows its prompts and labels)")
        found += [
            f"the {part} of task {name} ({_in_full(task.fingerprint)[part]}, "
            f"now {_in_full(current)[part]})"
            for part in sorted(parts - {READING})
        ]
    ledger.drift = _describe(found, reread, unsound=unsound)


def check_tokenizer(ledger: Ledger, stored: Mapping[str, Mapping[str, str]], whose: str) -> None:
    for name, current in ledger.fingerprints.items():
        if _UNSOUND in differences(stored.get(name, {}), current):
            raise Conflict(
                f"{whose} token ids are those of another tokenizer, so they cannot be kept. "
                "Go back to that model, or call start(fresh=True)."
            )


def accept(ledger: Ledger, now: float, void: lifecycle.VoidLease) -> None:
    """Ends every lease, and brings the held groups in line with a config that has changed."""
    stored = {name: task.fingerprint for name, task in ledger.run.tasks.items()}
    check_tokenizer(ledger, stored, "the run's")
    if not ledger.drift:
        return
    for group in ledger.running():
        void(group)
        lifecycle.release(ledger, group, now)
    for group in ledger.lane(TRAINER_LANE):
        lifecycle.restart(ledger, group, len(group.rollouts))
    for name, current in _of_tasks(ledger):
        task = ledger.task(name)
        parts = set(map(_kind, differences(task.fingerprint, current)))
        needs_files = any(scripts_in(ledger.config.task_by_name[name].judge))  # They are gone.
        held = [group for status in UNDELIVERED for group in ledger.queue(task_lane(name), status)]
        for group in [group for group in held if group.policy.regenerable]:
            if parts & _GENERATE_AGAIN or (parts & _JUDGE_AGAIN and needs_files):
                task.tally.discarded_tokens += group.tokens
                lifecycle.requeue(ledger, group)
            elif parts & _JUDGE_AGAIN:
                _judge_again(ledger, group)
        if "dataset" in parts:
            prompts.forget_history(ledger, name)
        if "dataset order" in parts:  # The position would point at other rows.
            task.cursor = replace(task.cursor, position=0)
        _follow(ledger, name, current)
    review(ledger)


def adopt(
    ledger: Ledger, config: Config, fingerprints: Mapping[str, Mapping[str, str]], checksum: str
) -> None:
    """Gives the ledger the files that this process has now. `review` must follow."""
    ledger.file_config, ledger.fingerprints = config, fingerprints
    ledger.run.reloaded_as = ledger.run.reloaded_as and checksum
    ledger.reconfigure()


def reload(
    ledger: Ledger,
    config: Config,
    fingerprints: Mapping[str, Mapping[str, str]],
    checksum: str,
    now: float,
    void: lifecycle.VoidLease,
) -> list[str]:
    """Adopts files that were read anew, and accepts them. Gives what has changed."""
    check_tokenizer(ledger, {n: t.fingerprint for n, t in ledger.run.tasks.items()}, "the run's")
    changed = [
        f"the {part} of task {name}"
        for name, current in fingerprints.items()
        for part in sorted(differences(ledger.fingerprints[name], current))
    ]
    ledger.run.reloaded_as = checksum
    adopt(ledger, config, fingerprints, checksum)
    review(ledger)
    accept(ledger, now, void)
    draws.lift_suspensions(ledger)
    return changed


def _follow(ledger: Ledger, name: str, current: Mapping[str, str]) -> None:
    """A new judge or filter may mend what groups failed of, unless their rows are gone."""
    task = ledger.task(name)
    parts = set(map(_kind, differences(task.fingerprint, current)))
    if parts & _JUDGE_AGAIN and "dataset" not in parts:
        for group in list(ledger.queue(task_lane(name), Status.FAILED)):
            if edits.allows(group, "requeue"):
                lifecycle.requeue(ledger, group)
    task.fingerprint = dict(current)


def _kind(part: str) -> str:
    """A plugin's file counts as that plugin."""
    return part.partition(OF_FILE)[0]


def _in_full(fingerprint: Mapping[str, str]) -> Mapping[str, str]:
    return {**USUAL, **fingerprint}


def _describe(changed: list[str], reread: list[str], *, unsound: bool) -> str:
    causes, ways_back = [], []
    if changed:
        causes.append(f"the config has changed under this run: {', '.join(changed)}")
        ways_back.append("put it back")
    if reread:
        causes.append(
            "this version of rolloutd reads rows differently from the one that began the run, in "
            + ", ".join(reread)
        )
        ways_back.append("go back to the earlier version")
    if not causes:
        return ""
    aim = "keep what is held" + (" and go on with the new reading" if reread else "")
    keep = "" if unsound else f"call accept_changes() to {aim}, "
    back = " and ".join(ways_back).capitalize()
    return f"{'; and '.join(causes)}. {back}, {keep}or call start(fresh=True)"


def _of_tasks(ledger: Ledger) -> list[tuple[str, Mapping[str, str]]]:
    """The fingerprints, without the eval tasks', which hold nothing that could be mixed."""
    return [item for item in ledger.fingerprints.items() if item[0] in ledger.config.task_by_name]


def _judge_again(ledger: Ledger, group: GroupRecord) -> None:
    rollouts = tuple(
        replace(r, status=Status.ABORTED, reward=None) if r.status is Status.COMPLETED else r
        for r in group.rollouts
    )
    ledger.put(replace(group, rollouts=rollouts, status=status_at_rest(r.status for r in rollouts)))
