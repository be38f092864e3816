"""What a run knows of its tasks' rows: their history, and the rows that were added to the files."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import msgspec

from rolloutd.buffer.state.row_history import (
    PAGE_ROWS,
    Outcome,
    RowHistory,
    page_with,
    read_row,
)


class Addition(msgspec.Struct, frozen=True):
    """The rows of one call to add prompts."""

    request_id: str
    first: int  # How many rows had been added to the task before.
    rows: tuple[str, ...]  # Each is a JSON object.


class Staged(msgspec.Struct, frozen=True):
    """A hash in Redis that is to replace the run's stored tables. With no fields, there is none."""

    key: str = ""
    fields: int = 0


Stored = bytes | Outcome | Addition
_TYPES: dict[str, Any] = {"page": bytes, "outcome": Outcome, "added": Addition}
_versions = itertools.count()


@dataclass(eq=False)
class PromptTable:
    """One task's rows. Each method costs what it changes, whatever the size of the dataset.

    - The sampler reads `pages` and `added`, in another thread. `version` is new after every change
      to those, so a draw that overlapped a change is known and thrown away.
    - An outcome waits in `outcomes` until `fold`, which runs when a batch is taken. So the sampler
      never sees which of a batch's groups happened to finish first.
    - `changes` has the fields of the stored hash that the next commit must write, or with None
      delete.
    """

    pages: dict[int, bytes] = field(default_factory=dict)
    outcomes: list[Outcome] = field(default_factory=list)
    additions: dict[str, Addition] = field(default_factory=dict)  # By request id, oldest first.
    added: list[str] = field(default_factory=list)  # The rows of all additions.
    added_bytes: int = 0
    version: int = field(default_factory=_versions.__next__)
    changes: dict[str, Stored | None] = field(default_factory=dict)

    def history(self, row: int) -> RowHistory:
        """As it was when the last batch was taken."""
        return read_row(self.pages, row)

    def note(self, outcome: Outcome) -> None:
        self.changes[f"outcome {len(self.outcomes)}"] = outcome
        self.outcomes.append(outcome)

    def fold(self, delivered: Sequence[Outcome] = ()) -> None:
        """Brings these outcomes and the waiting ones into the history, in the order of drawing."""
        for outcome in sorted([*self._take_outcomes(), *delivered], key=attrgetter("group_id")):
            self._write(outcome.row, self.history(outcome.row).after(outcome))

    def retire(self, row: int, *, retired: bool) -> bool:
        """Returns whether that changed the row."""
        history = self.history(row)
        if history.retired != retired:
            self._write(row, history._replace(retired=retired))
        return history.retired != retired

    def add(self, request_id: str, rows: Sequence[str]) -> Addition:
        addition = Addition(request_id, len(self.added), tuple(rows))
        self.changes[f"added {addition.first}"] = self.additions[request_id] = addition
        self.added += rows
        self.added_bytes += sum(map(len, rows))
        self.version = next(_versions)
        return addition

    def forget_history(self) -> None:
        """Keeps only the added rows."""
        self._take_outcomes()
        self.changes |= {f"page {number}": None for number in self.pages}
        self.pages, self.version = {}, next(_versions)

    def copy(self) -> "PromptTable":
        """A copy that another thread can read while this table changes."""
        return PromptTable(
            pages=self.pages.copy(),
            outcomes=self.outcomes.copy(),
            additions=self.additions.copy(),
            added=self.added.copy(),
            added_bytes=self.added_bytes,
        )

    def stored(self) -> Iterator[tuple[str, Stored]]:
        """Every field of the stored hash."""
        yield from ((f"page {number}", page) for number, page in self.pages.items())
        yield from ((f"outcome {place}", own) for place, own in enumerate(self.outcomes))
        yield from ((f"added {own.first}", own) for own in self.additions.values())

    def _take_outcomes(self) -> list[Outcome]:
        taken, self.outcomes = self.outcomes, []
        self.changes |= {f"outcome {place}": None for place in range(len(taken))}
        return taken

    def _write(self, row: int, history: RowHistory) -> None:
        number = row // PAGE_ROWS
        self.pages[number] = self.changes[f"page {number}"] = page_with(self.pages, row, history)
        self.version = next(_versions)


def read_tables(fields: Iterable[tuple[str, bytes]]) -> dict[str, PromptTable]:
    """By task, from the stored hash. A field is "TASK KIND NUMBER", and its value is JSON."""
    decoders = {kind: msgspec.json.Decoder(type_) for kind, type_ in _TYPES.items()}
    found = []
    for name, value in fields:
        task_name, kind, number = name.split()
        found.append((int(number), task_name, decoders[kind].decode(value)))
    tables: defaultdict[str, PromptTable] = defaultdict(PromptTable)
    for place, task_name, stored in sorted(found, key=lambda entry: entry[0]):
        table = tables[task_name]
        if isinstance(stored, Outcome):
            table.outcomes.append(stored)
        elif isinstance(stored, Addition):
            table.add(stored.request_id, stored.rows)
            table.changes.clear()
        else:
            table.pages[place] = stored
    return dict(tables)
