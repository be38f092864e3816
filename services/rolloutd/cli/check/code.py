"""Asks whether rows' tests can tell right programs from wrong.

It runs a sample of rows against an empty program, and against their reference solutions.
"""

import asyncio
import os
import re
from dataclasses import dataclass

from rolloutd.buffer.datasets.layout import Row
from rolloutd.cli.check.rows import Rows, some, spread
from rolloutd.client.progress import printable
from rolloutd.config import Config
from rolloutd.config.task import Task
from rolloutd.errors import SetupError, Unavailable
from rolloutd.plugins.judges.code import open_grader
from rolloutd.plugins.judges.code.blocks import find_program
from rolloutd.plugins.judges.code.columns import find_solutions, flattened
from rolloutd.plugins.judges.code.forms import BadTests, Suite
from rolloutd.plugins.judges.code.grader import Grader
from rolloutd.plugins.judges.code.suite import read_suite
from rolloutd.plugins.judges.label_check import LabelCheck
from rolloutd.sandbox.specs import hidden_paths

_SAMPLED_ROWS = 20  # Unless `--rows` says how many.
_SOLUTIONS_TRIED = 3  # Of a row's. Scraped datasets have some in Python 2.
_ROWS_NAMED = 5  # For each cause.
_CAUSES_NAMED = 20


@dataclass
class _Finding:
    where: str
    fault: str = ""  # Why its group would fail.
    unshown: str = ""  # The names that the tests call, and that the prompt does not have.
    has_solution: bool = False
    refusal: str = ""  # Why its reference solution scores 0.


def check_code(config: Config, rows: Rows, numbers: list[int]) -> None:
    """Tries some of the rows that the judge `code` gets. Raises SetupError for a fault."""
    task, check = rows.task, LabelCheck(rows.task.judge)
    sample = {rows.where(n): rows.read(n) for n in spread(numbers, rows.most or _SAMPLED_ROWS)}
    judges = {row.data_source: check.judges(row.data_source)["code"] for row in sample.values()}
    try:
        distinct = {judge.model_dump_json(): judge for judge in judges.values()}
        opened = {key: open_grader(judge, hidden_paths(config)) for key, judge in distinct.items()}
        graders = {source: opened[judge.model_dump_json()] for source, judge in judges.items()}
        found = asyncio.run(_try_all(graders, sample))
    except (ValueError, Unavailable) as error:
        raise SetupError(f"the judge of task {task.name}: {error}") from None
    if faults := _listed(task, found, "fault", "its judge cannot score it: {}"):
        raise SetupError(faults)
    unshown = ""
    if task.agent.name == "single_turn":  # An agent may find the name itself.
        unshown = _listed(
            task, found, "unshown", "its tests call {}, which its prompt does not name"
        )
    mostly = sum(bool(one.unshown) for one in found) > len(found) / 2
    if unshown and mostly and task.dataset.prompt_key:  # The column is the wrong one.
        raise SetupError(
            f"{unshown}. A model cannot guess a name. Leave dataset.prompt_key out, so that MBPP's "
            "prompts get it, or add it with dataset.prompt_template"
        )
    solved = [one for one in found if one.has_solution]
    rows.say(
        f"an empty program fails the tests of {len(found)} sampled rows, and "
        f"{sum(not one.refusal for one in solved)} of {len(solved)} reference solutions pass"
    )
    refused = _listed(task, found, "refusal", "its reference solution scores 0: {}")
    for warning in filter(None, (unshown, refused)):
        print(printable(f"warning: {warning}"))


def _listed(task: Task, found: list[_Finding], kind: str, wording: str) -> str:
    """Names the rows that have this kind of finding, by cause. Empty if none has."""
    rows: dict[str, list[str]] = {}
    for one in found:
        if cause := getattr(one, kind):
            rows.setdefault(wording.format(cause), []).append(one.where)
    causes = [f"{some(own, _ROWS_NAMED, ' and ')}: {cause}" for cause, own in rows.items()]
    share = f"{sum(map(len, rows.values()))} of {len(found)} sampled rows"
    return f"task {task.name}, in {share}: {some(causes, _CAUSES_NAMED, '; ')}" if rows else ""


async def _try_all(graders: dict[str, Grader], sample: dict[str, Row]) -> list[_Finding]:
    free = asyncio.Semaphore(min(8, os.cpu_count() or 1))

    async def try_one(where: str, row: Row) -> _Finding:
        async with free:
            try:
                return await _try_row(graders[row.data_source], row, _Finding(where))
            except BadTests as error:
                return _Finding(where, fault=str(error))

    return await asyncio.gather(*map(try_one, sample, sample.values()))


async def _try_row(grader: Grader, row: Row, found: _Finding) -> _Finding:
    suite = await grader.tried(read_suite(row.label, row.metadata, row.messages))
    found.unshown = " and ".join(_unshown(row, suite))
    solutions = find_solutions(row.label, flattened(row.label, row.metadata))
    for solution in solutions[:_SOLUTIONS_TRIED]:
        score = await grader.score(find_program(solution, suite.frame.names) or solution, suite)
        found.has_solution, found.refusal = True, score.notes.get("error", "")
        if score.reward:
            break
    return found


def _unshown(row: Row, suite: Suite) -> list[str]:
    prompt = "\n".join(str(message.get("content")) for message in row.messages)
    names = [name for name in suite.frame.names if name != "Solution"]
    return [name for name in names if prompt and not re.search(rf"\b{name}\b", prompt)]
