"""The run's records in memory, without their tokens."""

import itertools
import secrets
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from msgspec.structs import asdict, replace

from rolloutd.buffer.state import backlog, overrides
from rolloutd.buffer.state.indexes import Entry, Index, Indexes
from rolloutd.buffer.state.lanes import EVAL_LANE, TRAINER_LANE, Lane, task_lane
from rolloutd.buffer.state.prompt_table import PromptTable, Staged, Stored
from rolloutd.buffer.state.records import (
    BatchRecord,
    EvalRecord,
    GroupRecord,
    Receipt,
    RolloutRecord,
    RunRecord,
    Tally,
    TaskRecord,
)
from rolloutd.buffer.state.staleness import first_trainable_step
from rolloutd.buffer.state.status import TRANSITIONS, Status
from rolloutd.config import Config
from rolloutd.config.production import Production
from rolloutd.config.strategy import STRATEGIES, Strategy
from rolloutd.core.payloads import split

_RECEIPTS_KEPT = 10_000


@dataclass
class Commit:
    """One atomic step. None stands for a record that does not exist."""

    groups: dict[int, tuple[GroupRecord | None, GroupRecord | None]] = field(default_factory=dict)
    pieces: dict[str, dict[str, bytes]] = field(default_factory=dict)  # By key and name.
    # By the name of a hash, and a field in it.
    entries: dict[tuple[str, str], BatchRecord | Receipt | EvalRecord | Stored | None] = field(
        default_factory=dict
    )
    unwritten: dict[str, backlog.Entry | None] = field(default_factory=dict)  # By name.
    prompts: Staged | None = None  # If set, it replaces the stored prompts, before `entries` apply.


class Ledger:
    """The leading process's copy of the run. Redis is the truth.

    - Records of groups, batches and receipts are frozen. They change only through the methods here,
      which keep the indexes in step and collect the next `Commit`.
    - `run` is changed in place, only in `rules` and `state`, and is committed whole. A resume
      replaces it, so nothing keeps a reference to it from one tick to the next.
    - Each task's `PromptTable` is changed in place too, and collects its own changes.
    - `put` allows only the moves in `status.TRANSITIONS`.
    - Rollouts that `put` or `delete` brings to their end enter the history's `backlog`.
    - An ordinary tick reads only indexes. Steering, rewinds and checkpoints walk all groups, and
      planning a batch of a call's own prompts sorts those prompts.
    - If a commit fails, the ledger is thrown away.
    """

    def __init__(
        self,
        config: Config,
        run: RunRecord,
        groups: Iterable[GroupRecord] = (),
        batches: Iterable[BatchRecord] = (),
        receipts: Mapping[str, Receipt] | None = None,
        evaluations: Iterable[EvalRecord] = (),
        prompts: Mapping[str, PromptTable] | None = None,
        unwritten: Iterable[backlog.Entry] = (),
    ) -> None:
        self.file_config = config
        self.run = run
        self.config = overrides.applied(config, run)
        self.groups: dict[int, GroupRecord] = {}
        self.batches = {batch.train_step: batch for batch in batches}
        self.receipts = dict(sorted((receipts or {}).items(), key=lambda r: r[1].first_group_id))
        self.evaluations: dict[str, dict[int, EvalRecord]] = {}  # By task and rising model step.
        for record in sorted(evaluations, key=lambda record: record.model_step):
            self.evaluations.setdefault(record.task_name, {})[record.model_step] = record
        self.prompt_tables = dict(prompts or {})  # By task.
        self.load: Counter[str] = Counter()  # By service: the open rollouts that it was given.
        self.task_load: Counter[tuple[str, str]] = Counter()  # By service and task.
        self._leased: defaultdict[str, set[int]] = defaultdict(set)  # Group ids by service.
        # The attributes below are not stored.
        self._retired: Counter[tuple[str, str]] = Counter()  # Past tallies, by task and field.
        self.fingerprints: Mapping[str, Mapping[str, str]] = {}  # Of the config, by task.
        # Empty, or how the config differs from what the held groups were made with. While it is
        # set, nothing is generated. See `rules/config_drift.py`.
        self.drift = ""
        self.outages: Mapping[str, str] = {}  # By task: which of its judges or teachers is down.
        self.redis_full = False
        self._indexes = Indexes()
        self._entries: dict[int, list[tuple[Index, Entry]]] = {}  # By group id.
        self._changes = Commit()
        self._writer = secrets.token_hex(4)
        self._writes = itertools.count()
        self.backlog = backlog.Backlog(config, self._writer, unwritten)
        for group in groups:
            self._index(group)
        for name in config.task_by_name:
            self.task(name)
        self.inherit_tallies()

    def task(self, name: str) -> TaskRecord:
        if name not in self.run.tasks:
            self.run.tasks[name] = TaskRecord()
        return self.run.tasks[name]

    def prompts(self, task_name: str) -> PromptTable:
        if task_name not in self.prompt_tables:
            self.prompt_tables[task_name] = PromptTable()
        return self.prompt_tables[task_name]

    def task_of(self, group: GroupRecord) -> TaskRecord:
        """The record that counts a group. Evaluations are not counted, so theirs is discarded."""
        return self.task(group.task_name) if group.policy.trained else TaskRecord()

    @property
    def task_lanes(self) -> list[Lane]:
        """Includes the tasks that have left the config."""
        return [task_lane(name) for name in self.run.tasks]

    @property
    def strategy(self) -> Strategy:
        return STRATEGIES[self.config.production.strategy]

    def settings(self, task_name: str) -> Production:
        """A task that has left the config keeps its groups, under the run's settings."""
        return self.config.production_of(task_name)

    def trainable_from(self, group: GroupRecord) -> int:
        """The batch that delivered `group`, if any, masked the tokens of earlier model steps."""
        batch = self.batches.get(group.train_step or 0)
        return batch.trainable_from[group.task_name] if batch else 0

    def reconfigure(self) -> None:
        """Follows the run's overrides, which decide the order of the indexes."""
        before = self.config.production, self.config.task_production
        self.config = overrides.applied(self.file_config, self.run)
        if (self.config.production, self.config.task_production) != before:
            self._indexes = Indexes()
            self.load.clear()
            self.task_load.clear()
            for group in list(self.groups.values()):
                self._index(group)

    def reset_tallies(self) -> None:
        """Sets each task's tally to 0. What it held still counts in `lifetime_tally`."""
        for name, task in self.run.tasks.items():
            self._retired.update({(name, key): value for key, value in asdict(task.tally).items()})
            task.tally = Tally()

    def inherit_tallies(self) -> None:
        """Leaves the tallies of a run that was loaded or resumed out of `lifetime_tally`."""
        for name, task in self.run.tasks.items():
            self._retired.subtract({(name, key): n for key, n in asdict(task.tally).items()})

    def lifetime_tally(self, task_name: str, field: str) -> int:
        """A tally over all that happened under this ledger. It starts at 0 and never falls."""
        own: int = getattr(self.task(task_name).tally, field)
        return self._retired[task_name, field] + own

    def given_up(self, task_name: str, cause: str) -> int:
        """How many held groups have this `given_up_as`."""
        return len(self._indexes.given_up[task_name, cause])

    def rejected_with_tokens(self, task_name: str, status: Status) -> list[GroupRecord]:
        """The task's groups of this status that still have tokens, oldest first."""
        return list(self._walk(self._indexes.with_tokens[task_lane(task_name), status]))

    def count(self, lane: Lane, *statuses: Status) -> int:
        return sum(len(self._indexes.queues[lane, status]) for status in statuses)

    def total(self, *statuses: Status) -> int:
        """Counts over all lanes but that of evaluations."""
        return sum(self.count(lane, *statuses) for lane in (*self.task_lanes, TRAINER_LANE))

    def lane(self, lane: Lane) -> list[GroupRecord]:
        """A lane's groups that no batch holds, in the order of their ids."""
        return sorted(
            (g for s in Status if s is not Status.ARCHIVED for g in self.queue(lane, s)),
            key=lambda g: g.group_id,
        )

    def queue(self, lane: Lane, status: Status) -> Iterator[GroupRecord]:
        """A lane's groups of one status, in the order in which they should move on."""
        return self._walk(self._indexes.queues[lane, status])

    def running(self) -> list[GroupRecord]:
        lanes = (*self.task_lanes, TRAINER_LANE, EVAL_LANE)
        return [group for lane in lanes for group in self.queue(lane, Status.RUNNING)]

    def leased_to(self, service_id: str) -> list[GroupRecord]:
        return [self.groups[group_id] for group_id in sorted(self._leased.get(service_id, ()))]

    def reserved(self, task_name: str) -> Iterator[GroupRecord]:
        """The undelivered groups that have reached `max_attempts`, oldest first."""
        return self._walk(self._indexes.reserved[task_name])

    def line(self, task_name: str) -> tuple[Index, Index]:
        """Under `wait`: the started groups by deadline, and the unfinished ones among them."""
        return self._indexes.lines[task_name], self._indexes.unfinished[task_name]

    def too_stale(self) -> list[GroupRecord]:
        """The undelivered groups that cannot serve the next batch as they are."""
        due = self._indexes.by_last_step.irange(maximum=(self.run.next_step, -1))
        return list(self._walk(due))

    @property
    def unexported_count(self) -> int:
        return len(self._indexes.unexported) if self.config.export else 0

    def unexported(self) -> Iterator[GroupRecord]:
        """The rejected groups that wait to be written, in the order of their rejection."""
        return self._walk(self._indexes.unexported)

    def put(self, group: GroupRecord) -> GroupRecord:
        old = self.groups.get(group.group_id)
        before = old.status if old else None
        if group.status is not before and group.status not in TRANSITIONS[before]:
            raise RuntimeError(f"group {group.group_id} cannot go from {before} to {group.status}")
        self._note_ended(old, group)
        self._replace(group.group_id, group)
        return group

    def restore(self, group: GroupRecord) -> None:
        """Puts a group from a checkpoint, whose pieces are in Redis already."""
        self._replace(group.group_id, group)

    def delete(self, group_id: int) -> None:
        committed, _ = self._changes.groups.get(group_id, (None, None))
        if not backlog.end_of(committed):  # A rewind takes a put group out of its batch first.
            self._note_ended(self.groups.get(group_id), None)
        self._replace(group_id, None)

    def new_group(self) -> tuple[int, str]:
        """An id and a key. A process that has lost the run may use that id too, but not the key."""
        self.run.last_group_id += 1
        return self.run.last_group_id, f"{self.run.last_group_id}-{self._writer}"

    def stage(self, key: str, piece: bytes) -> str:
        """Names a piece, to be written before the next commit. No name is used twice."""
        name = f"{self._writer}{next(self._writes):x}"
        self._changes.pieces.setdefault(key, {})[name] = piece
        return name

    def adopt(self, key: str, unwritten: dict[str, bytes]) -> None:
        """Takes over a new key, with those of its pieces that are not in Redis yet."""
        self._changes.pieces[key] = unwritten

    def stage_rollout(self, key: str, rollout: RolloutRecord, data: bytes) -> RolloutRecord:
        """Replaces the rollout's bytes."""
        pieces = split(data)
        stored = rollout.stored_as(self.stage(key, pieces[0]), pieces)
        if stored.pieces:
            self._changes.pieces[key].update(zip(stored.payloads, pieces, strict=True))
        return stored

    def put_batch(self, batch: BatchRecord) -> None:
        step = batch.train_step
        self.batches[step] = self._changes.entries["batches", str(step)] = batch
        self.put_history(batch)

    def put_history(self, batch: BatchRecord) -> None:
        step, entries = batch.train_step, self._changes.entries
        entries["history", str(step)] = replace(batch, group_ids=())
        entries["history", str(step - self.config.production.history_steps)] = None

    def delete_batch(self, train_step: int) -> BatchRecord:
        self._changes.entries["batches", str(train_step)] = None
        return self.batches.pop(train_step)

    def keep_history(self, through_step: int) -> None:
        """Deletes the history after `through_step`, and what is too old from there.

        Call it before a start or a resume changes `run.train_step`.
        """
        last, kept = self.run.train_step, self.config.production.history_steps
        for step in range(max(1, last - kept + 1), last + 1):
            if not through_step - kept < step <= through_step:
                self._changes.entries["history", str(step)] = None

    def put_receipt(self, request_id: str, receipt: Receipt) -> None:
        self.receipts[request_id] = self._changes.entries["receipts", request_id] = receipt
        if len(self.receipts) > _RECEIPTS_KEPT:
            self.delete_receipt(next(iter(self.receipts)))

    def delete_receipt(self, request_id: str) -> None:
        del self.receipts[request_id]
        self._changes.entries["receipts", request_id] = None

    def put_evaluation(self, record: EvalRecord) -> None:
        """Call it in the order of model steps, as `evaluations` keeps the order of insertion."""
        name, step = record.task_name, record.model_step
        self.evaluations.setdefault(name, {})[step] = record
        self._changes.entries["evaluations", f"{name} {step}"] = record

    def delete_evaluation(self, task_name: str, model_step: int) -> None:
        del self.evaluations[task_name][model_step]
        self._changes.entries["evaluations", f"{task_name} {model_step}"] = None

    def replace_prompts(self, tables: Mapping[str, PromptTable], staged: Staged) -> None:
        """`staged` is where the store has written these tables."""
        self.prompt_tables, self._changes.prompts = dict(tables), staged

    def take_commit(self) -> Commit:
        changes, self._changes = self._changes, Commit()
        if self.run.last_group_id:  # A run that has made nothing has no history yet.
            self.backlog.enter_branch(self.run)
        changes.unwritten, self.backlog.changes = self.backlog.changes, {}
        for name, table in self.prompt_tables.items():
            for key, stored in table.changes.items():
                changes.entries["prompts", f"{name} {key}"] = stored
            table.changes.clear()
        return changes

    def _note_ended(self, old: GroupRecord | None, new: GroupRecord | None) -> None:
        if self.backlog.is_on and (ended := backlog.ended_by(old, new)):
            group, outcome = ended
            step, settings = group.train_step, self.settings(group.task_name)
            trainable_from = first_trainable_step(step, settings) if step else 0
            self.backlog.add_rollouts(self.run, group, outcome, trainable_from)

    def _walk(self, entries: Iterable[Entry]) -> Iterator[GroupRecord]:
        return (self.groups[group_id] for _, group_id in entries)

    def _replace(self, group_id: int, new: GroupRecord | None) -> None:
        old = self.groups.get(group_id)
        committed = self._changes.groups.get(group_id, (old, None))[0]
        self._changes.groups[group_id] = (committed, new)
        if old:
            self._unindex(old)
        if new:
            self._index(new)

    def _index(self, group: GroupRecord) -> None:
        self.groups[group.group_id] = group
        places = self._indexes.places(group, self.settings(group.task_name))
        entries = [(queue, (key, group.group_id)) for queue, key in places]
        self._entries[group.group_id] = entries
        for queue, entry in entries:
            queue.add(entry)
        if group.lease:
            self._add_load(group.lease.service_id, group.task_name, group.lease.open_rollouts)
            self._leased[group.lease.service_id].add(group.group_id)

    def _unindex(self, group: GroupRecord) -> None:
        del self.groups[group.group_id]
        for queue, entry in self._entries.pop(group.group_id):
            queue.remove(entry)
        if group.lease:
            service_id = group.lease.service_id
            self._add_load(service_id, group.task_name, -group.lease.open_rollouts)
            self._leased[service_id].remove(group.group_id)
            if not self._leased[service_id]:
                del self._leased[service_id], self.load[service_id]

    def _add_load(self, service_id: str, task_name: str, rollouts: int) -> None:
        self.load[service_id] += rollouts
        self.task_load[service_id, task_name] += rollouts
        if not self.task_load[service_id, task_name]:
            del self.task_load[service_id, task_name]
