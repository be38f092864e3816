"""Tables for people, and JSON for scripts. Nothing in a cell is read as markup."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from datetime import datetime
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from rich.text import Text

from rolloutd.client.progress import printable
from rolloutd.core.results import QueryResult

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Where = Annotated[str, typer.Option(help='A query, such as \'{"status": "failed"}\'.')]
Limit = Annotated[int, typer.Option(min=0, max=2**31, help="The most groups to show.")]

console = Console(markup=False, highlight=False, emoji=False)
errors = Console(stderr=True, markup=False, highlight=False, emoji=False)


def print_json(result: Any) -> None:
    print(json.dumps(asdict(result)), flush=True)


def progress_bar() -> Progress:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    return Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal)


def table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> Table:
    made = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in headings:
        made.add_column(heading, overflow="fold")
    for row in rows:
        made.add_row(*(Text(_cell(value)) for value in row))
    return made


def print_groups(found: QueryResult, *, as_json: bool) -> None:
    if as_json:
        print_json(found)
        return
    headings = ("id", "task", "status", "stale", "reward", "tokens", "attempts", "created", "error")
    rows = (
        (
            *(g.group_id, g.task_name, g.status, g.staleness, g.reward_mean, g.response_tokens),
            *(g.attempts, f"{datetime.fromtimestamp(g.created_at):%H:%M:%S}", g.error),
        )
        for g in found.groups
    )
    console.print(table(headings, rows), f"{len(found.groups)} of {found.total} groups")


def _cell(value: Any) -> str:
    return (
        f"{value:.3g}"
        if isinstance(value, float)
        else printable("" if value is None else str(value))
    )
