"""Reads a history: its branches, steps and groups. This blocks.

A reader sees one branch's *line*: its own steps, and those of its ancestors that lead up to it.
"""

import contextlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from rolloutd.config.section import suggest
from rolloutd.config.services import History
from rolloutd.core.group import wire_status
from rolloutd.errors import Conflict, NotFound, brief
from rolloutd.history import rows
from rolloutd.history.layout import NOTES, ROLLOUTS, Branch, Note, Notes
from rolloutd.history.store import File, Store
from rolloutd.v1 import buffer_pb2, rollout_pb2

if TYPE_CHECKING:
    from rolloutd.history.database import Database

T = TypeVar("T")

STATUS = "(CASE outcome WHEN 'delivered' THEN 'archived' ELSE group_status END)"
TRAIN_STEP = "(CASE outcome WHEN 'delivered' THEN train_step END)"
"""These two are what a live run would say of the group."""

_TRIES = 4
# Each field of a GroupSummary, from the rows of one entry.
_SUMMARY = {
    **{name: f'any_value("{name}")' for name in ("group_id", "task_name", "row", "epoch")},
    **{name: f"any_value({name})" for name in ("staleness", "attempts", "branch", "outcome")},
    "entry": "entry",
    "status": f"any_value({STATUS})",
    "train_step": f"any_value({TRAIN_STEP})",
    "step": "any_value(train_step)",
    "created_at": 'any_value("at")',
    "reward_mean": "avg(reward)",
    "response_tokens": "sum(response_tokens)",
    "error": "left(max(error), 2000)",
}


@dataclass(frozen=True)
class Condition:
    """SQL that holds for some rows of the table `stored`."""

    sql: str = "true"
    parameters: Mapping[str, Any] = field(default_factory=dict)
    splits_groups: bool = False  # It may hold for only some of a group's rows.

    def __and__(self, other: "Condition") -> "Condition":
        return Condition(
            f"({self.sql}) AND ({other.sql})",
            {**self.parameters, **other.parameters},
            self.splits_groups or other.splits_groups,
        )

    def for_groups(self) -> "Condition":
        """Holds for all of a group's rows if this holds for any."""
        whole = Condition(f"entry IN (SELECT entry FROM stored WHERE {self.sql})", self.parameters)
        return whole if self.splits_groups else self


class Part(NamedTuple):
    """Some entries of one file."""

    file: int
    entries: list[str]


class Stored(NamedTuple):
    stamp: rows.Stamp
    group: rollout_pb2.Group
    lengths: list[int]  # Each rollout's response tokens, even where the tokens are gone.


class Reading:
    """Each call sees the files as they are then. Conflict says that they cannot be read."""

    def __init__(self, location: str, settings: History | None = None) -> None:
        self.store = Store(location)
        self._memory_gb = (settings or History()).search_memory_gb
        self._notes: dict[File, list[Note]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if "database" in vars(self):
            self.database.close()

    @cached_property
    def database(self) -> "Database":
        from rolloutd.history.database import Database  # The buffer's own process needs no DuckDB.

        return Database(self.store, self._memory_gb)

    def with_files(self, read: Callable[[list[File]], T], kind: str = ROLLOUTS) -> T:
        """A run replaces and deletes files meanwhile, so a failure is tried again."""
        for _ in range(_TRIES - 1):
            with contextlib.suppress(OSError, pa.ArrowException):
                return read(self.store.files(kind))
        try:
            return read(self.store.files(kind))
        except (OSError, pa.ArrowException) as error:
            raise Conflict(f"cannot read the history: {brief(error)}") from None

    def select(self, sql: str, parameters: Mapping[str, Any]) -> list[dict[str, Any]]:
        return self.with_files(lambda files: self.database.select(sql, parameters, files))

    def notes(self) -> Notes:
        def read(files: list[File]) -> None:
            self._notes = {one: self._notes.get(one) or self.store.notes_in(one) for one in files}

        self.with_files(read, NOTES)
        notes = Notes()
        notes.add(note for own in self._notes.values() for note in own)
        return notes

    def branch(self, name: str) -> Branch | None:
        """With no name, the one that the run is on. None if nothing has been written yet."""
        branches = self.notes().branches
        if name and name not in branches:
            hint = suggest(name, list(branches)) if branches else "it has none yet"
            raise NotFound(f"the history has no branch {name!r:.100}; {hint}")
        return branches[name] if name else next(reversed(branches.values()), None)

    def notes_along(self, branch: str) -> Notes:
        return self.notes().along(found) if (found := self.branch(branch)) else Notes()

    def line(self, branch: str) -> Condition:
        if not (found := self.branch(branch)):
            return Condition()
        terms, parameters = [], dict[str, Any]()
        for n, (name, end) in enumerate(found.ends.items()):
            terms.append(f"(branch = $branch{n} AND train_step < $end{n})")
            parameters |= {f"branch{n}": name, f"end{n}": 2**62 if end is None else end}
        return Condition(" OR ".join(terms), parameters)

    def summaries(
        self, where: Condition, branch: str, order: tuple[str, bool], limit: int | None, offset: int
    ) -> tuple[int, bytes]:
        """How many groups match, and a page as GroupSummaries. `order` may say to descend."""
        where, (by, descending) = (where & self.line(branch)).for_groups(), order
        fields = ", ".join(f'{sql} AS "{name}"' for name, sql in _SUMMARY.items())
        page = self.select(
            f"""SELECT {fields}, count(*) OVER () AS total FROM stored WHERE {where.sql}
            GROUP BY entry ORDER BY {_SUMMARY[by]} {"DESC" * descending} NULLS LAST,
                any_value(group_id), min((file, place))
            LIMIT $limit OFFSET $offset""",
            {**where.parameters, "limit": limit, "offset": offset},
        )
        counting = f"SELECT count(DISTINCT entry) AS total FROM stored WHERE {where.sql}"
        total = sum(row["total"] for row in page[:1] or self.select(counting, where.parameters))
        found = buffer_pb2.GroupSummaries()
        for row in page:
            status = wire_status(row["status"] or "unspecified")
            found.groups.add(**{name: row[name] for name in _SUMMARY} | {"status": status})
        return total, found.SerializeToString()

    def locate(self, where: Condition, branch: str, *, only_last: bool = False) -> list[Part]:
        """The groups that match, in the order of writing.

        With `only_last`, a group that has ended more than once is given as it last ended.
        """
        where = (where & self.line(branch)).for_groups()
        last = """QUALIFY 1 = row_number() OVER (PARTITION BY group_id
            ORDER BY outcome IN ('replaced', 'expired'), file DESC, min(place) DESC)"""
        by_file = defaultdict(list)
        for row in self.select(
            f"""SELECT file, entry FROM stored WHERE {where.sql}
            GROUP BY file, entry, group_id, outcome {last * only_last} ORDER BY file, min(place)""",
            where.parameters,
        ):
            by_file[row["file"]].append(row["entry"])
        return [Part(*pair) for pair in by_file.items()]

    def read(self, part: Part) -> list[Stored]:
        """Leaves out what has been thinned away since it was located."""

        def read(files: list[File]) -> Iterator[Stored]:
            for file in (one for one in files if one.number == part.file):
                with self.store.filesystem.open_input_file(file.path) as source:
                    table = pq.read_table(source, filters=[("entry", "in", part.entries)])
                lengths = iter(table["response_tokens"].to_pylist())
                for stamp, group in rows.to_groups(table) if table.num_rows else ():
                    if stamp.outcome == "delivered":
                        group.status = rollout_pb2.STATUS_ARCHIVED
                    yield Stored(stamp, group, [next(lengths) or 0 for _ in group.rollouts])

        return self.with_files(lambda files: list(read(files)))

    def serialized(self, part: Part) -> list[bytes]:
        return [stored.group.SerializeToString() for stored in self.read(part)]

    def one_group(self, where: Condition, branch: str) -> tuple[bytes, bytes] | None:
        """The last group that matches: GroupSummaries of it alone, and the Group."""
        for part in self.locate(where, branch, only_last=True):
            for group in self.serialized(part):
                own = where & Condition("entry = $entry", {"entry": part.entries[0]})
                return self.summaries(own, branch, ("group_id", False), 1, 0)[1], group
        return None

    def outline(self) -> dict[str, Any]:
        notes = self.notes()
        branches: Sequence[Branch] = list(notes.branches.values())
        last_steps = {step.branch: step.train_step for step in notes.steps}
        losses = ("first_step", "last_step", "rollouts", "reason")
        return {
            "run": branches[-1].run if branches else "",
            "branch": branches[-1].branch if branches else "",
            "branches": [
                {"name": one.branch, "parent": one.parent}
                | {"first_step": one.first_step, "last_step": last_steps.get(one.branch)}
                for one in branches
            ],
            "losses": [{name: getattr(loss, name) for name in losses} for loss in notes.losses],
        }

    # A long run has megabytes of these two. As text, they cost the buffer's loop only a copy.

    def steps_json(self, branch: str) -> str:
        names = ("train_step", "model_step", "branch", "stats")
        steps = [
            {name: getattr(step, name) for name in names} | {"taken_at": step.at}
            for step in self.notes_along(branch).steps
        ]
        return json.dumps({"steps": steps})

    def evaluations_json(self, branch: str) -> str:
        own = self.notes_along(branch).evaluations
        return json.dumps({"evaluations": [one.result | {"branch": one.branch} for one in own]})
