"""Starts sandboxes, and tries hidden tests with no model.

Tests that give a solution no more than an idle agent would train on nothing, or on noise.
"""

import asyncio
import re
from collections.abc import Mapping
from dataclasses import dataclass

from rolloutd.buffer.datasets.layout import Row
from rolloutd.cli import output
from rolloutd.cli.check.rows import Rows, spread
from rolloutd.config import Config
from rolloutd.config.script import leaves_of
from rolloutd.config.task import Task
from rolloutd.errors import SetupError, Unavailable
from rolloutd.plugins.judges.script import Script
from rolloutd.sandbox.base import Command, SandboxError
from rolloutd.sandbox.harbor_task import SOLUTION_SCRIPT
from rolloutd.sandbox.running import Running, Sandboxes, end_of, shell_words
from rolloutd.sandbox.specs import uses_sandbox
from rolloutd.sandbox.verifier import Verdict
from rolloutd.system.aio import run_side_by_side
from rolloutd.system.cores import usable_cores

_SOLUTION_S = 1800  # For a task that gives its agent no limit.
_MOST_AT_ONCE = 8
_NO_TESTS = re.compile(r"file or directory not found: /test|collected 0 items\n|Ran 0 tests")
_NOT_FOUND = re.compile(r"No module named|not found|can't open file|cannot open")


@dataclass
class Finding:
    fault: str = ""
    warning: str = ""
    is_told_apart: bool = False  # The solution scored above an idle agent.


async def check_sandboxes(config: Config, tasks: list[Rows], most: int | None) -> None:
    """Tries so many rows of each task, or all. Prints warnings, and raises SetupError."""
    if most == 0 or not any(map(uses_sandbox, config.all_tasks)):
        return
    faults: list[str] = []
    async with Sandboxes(config) as sandboxes:
        for rows in (rows for rows in tasks if uses_sandbox(rows.task)):
            try:
                found = await _try_rows(_Trial(config, rows.task, sandboxes), rows, most)
            except Unavailable as error:
                raise SetupError(f"the sandbox of task {rows.task.name}: {error}") from None
            faults += _report(rows, found)
    if faults:
        more = f", and of {len(faults) - 1} more" * (len(faults) > 1)
        raise SetupError(f"the sandbox or the tests of {faults[0]}{more} fail, as shown above")


async def _try_rows(trial: "_Trial", rows: Rows, most: int | None) -> dict[int, Finding]:
    untried = iter(numbers := spread(rows.numbers, most))
    found: dict[int, Finding] = {}
    with output.progress_bar() as bar:
        progress = bar.add_task(f"trying the sandboxes of {rows.task.name}", total=len(numbers))

        async def work() -> None:
            for number in untried:
                found[number] = await trial.of(rows.read(number))
                bar.advance(progress)

        await run_side_by_side(work() for _ in range(min(usable_cores(), _MOST_AT_ONCE)))
    return dict(sorted(found.items()))


def _report(rows: Rows, found: Mapping[int, Finding]) -> list[str]:
    """Gives the rows that have a fault."""
    summary = f"tried the sandboxes of {len(found)} of {len(rows.numbers)} rows"
    if rows.task.dataset.is_harbor:
        told = sum(finding.is_told_apart for finding in found.values())
        summary += f"; in {told}, the solution scores above an idle agent"
    rows.say(summary)
    for number, finding in found.items():
        if text := finding.fault or finding.warning:
            rows.warn(text, rows.where(number), kind="error" if finding.fault else "warning")
    return [f"task {rows.task.name} ({rows.where(n)})" for n in found if found[n].fault]


class _Trial:
    def __init__(self, config: Config, task: Task, sandboxes: Sandboxes) -> None:
        self.task, self._sandboxes = task, sandboxes
        # Under by_source, a script may be meant for other rows than those that are tried.
        leaves = () if task.judge.name == "by_source" else leaves_of(task.judge)
        judge = next((leaf for leaf in leaves if leaf.name == "script"), None)
        self._script = Script(judge, task, config.folder) if judge else None

    async def of(self, row: Row) -> Finding:
        """Raises `Unavailable`, which is no fault of the row's."""
        try:
            return await self._of(row)
        except SandboxError as error:
            return Finding(fault=str(error))

    async def _of(self, row: Row) -> Finding:
        async with self._sandboxes.running(self.task, row) as running:
            if self._script is None:
                return Finding()
            idle = await self._script.verdict(running, row)
        if not (running.harbor and running.harbor.solution):
            if not running.harbor and _NO_TESTS.search(idle.notes["output"]):
                return Finding(fault=f"there are no tests where the judge looks; {_told(idle)}")
            if idle.reward >= self.task.pass_reward:
                return Finding(warning=f"an idle agent passes, with {idle.reward:g}")
            if "error" in idle.notes:
                return Finding(warning=f"for an idle agent, {_told(idle)}")
            if running.harbor:
                return Finding(warning="it has no solution to try")
            if _NOT_FOUND.search(idle.notes["output"]):
                return Finding(warning=f"make sure that the agent is to supply this; {_told(idle)}")
            return Finding()
        async with self._sandboxes.running(self.task, row) as running:
            trouble = await _run_solution(running)
            solved = await self._script.verdict(running, row)
        scores = f"the solution scores {solved.reward:g}, and an idle agent {idle.reward:g}"
        if solved.reward <= idle.reward:
            return Finding(fault=f"{scores}; {trouble or _told(solved)}")
        is_usual = idle.reward < self.task.pass_reward <= solved.reward
        warning = "" if is_usual else f"{scores}, but pass_reward is {self.task.pass_reward:g}"
        return Finding(warning=warning, is_told_apart=True)


async def _run_solution(running: Running) -> str:
    """Says how it failed, if it did."""
    assert running.harbor
    harbor = running.harbor
    await running.instance.replace("/solution", await asyncio.to_thread(harbor.solution_files))
    command = Command(
        words=shell_words(f"/solution/{SOLUTION_SCRIPT}"),
        env={"DEBIAN_FRONTEND": "noninteractive", **harbor.solution_env},
        timeout_s=harbor.agent_timeout_s or _SOLUTION_S,
    )
    done = await running.run(command)
    ending = "ran out of time" if done.timed_out else f"exited with status {done.exit_code}"
    return f"{SOLUTION_SCRIPT} {ending}:\n{end_of(done)}" if done.exit_code else ""


def _told(verdict: Verdict) -> str:
    notes = verdict.notes
    text = notes.get("error") or f"the tests exited with status {notes['exit_code']}"
    if restored := notes.get("restored"):
        text += f", after {', '.join(restored)} were put back (the judge's keep prevents that)"
    return f"{text}:\n{notes['output']}" if notes["output"] else text
