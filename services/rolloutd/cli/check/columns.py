"""Says which of a row's columns a sandbox is given."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from rolloutd.cli.check.rows import Rows, some, spread
from rolloutd.config.private_columns import place_of, split_metadata, value_in
from rolloutd.config.section import suggest
from rolloutd.config.task import TEMPLATE_FIELD, Task
from rolloutd.errors import SetupError

_MOST_ROWS = 2_000
_MOST_NAMES = 40


def check_columns(rows: Rows) -> None:
    """Raises SetupError for a name in `private_columns` that would hide nothing."""
    task, dataset = rows.task, rows.task.dataset
    if not (_gives_columns(task) or dataset.private_columns or dataset.public_columns):
        return
    numbers = spread(rows.numbers, min(rows.most or _MOST_ROWS, _MOST_ROWS))
    given: dict[str, None] = {}
    private: dict[str, None] = {}
    known: set[str] = set()
    copies, labels = Counter[str](), set[str]()
    for number in numbers:
        row = rows.read(number)
        public, left_out = split_metadata(row, dataset)
        given |= dict.fromkeys(public)
        private |= dict.fromkeys(left_out)
        known.update(path for path, _ in _cells(rows.source.files.read(number)))
        labels.add(label := str(row.label).strip())
        copies.update({path for path, value in _cells(public) if str(value).strip() == label})

    places, count = set(map(place_of, known)), len(numbers)
    for key in ("private_columns", "public_columns"):
        for name in (name for name in getattr(dataset, key) if place_of(name) not in places):
            fault = f"dataset.{key} names {name}, which none of {count} rows has"
            if count == len(rows.numbers):
                raise SetupError(f"task {task.name}: {fault}; {suggest(name, sorted(known))}")
            rows.warn(fault)
    is_program = task.agent.name == "program"
    if is_program and task.agent.options.get("give_label") is True:
        rows.say("the program gets the label and every column, by give_label")
        return
    reader = "the program" if is_program else "sandbox.setup"
    rows.say(f"{reader} gets the columns {some(list(given), _MOST_NAMES) or '(none)'}")
    rows.say(f"private, and kept from it: {some(list(private), _MOST_NAMES) or '(none)'}")
    allowed = set(map(place_of, dataset.public_columns))
    for path, times in copies.items():
        if times == count and len(labels) > 1 and place_of(path) not in allowed:
            rows.warn(
                f"the column {path} equals the label in all {count} rows. Add it to "
                "dataset.private_columns, or to public_columns."
            )


def _gives_columns(task: Task) -> bool:
    setup = task.sandbox.setup if task.sandbox else ()
    return task.agent.name == "program" or any(map(TEMPLATE_FIELD.search, setup))


def _cells(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each dotted path in a value, with what is there."""
    match value_in(value) if isinstance(value, str) else value:
        case dict(mapping):
            for key, inner in mapping.items():
                yield (own := f"{path}.{key}" if path else str(key)), inner
                yield from _cells(inner, own)
        case tuple([str(key), inner]):  # An entry of a Parquet map.
            yield from _cells({key: inner}, path)
        case list(items):
            for item in items:
                yield from _cells(item, path)
