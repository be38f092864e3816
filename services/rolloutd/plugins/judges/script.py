"""The `script` judge: runs hidden tests in the rollout's sandbox. It runs in the service's loop."""

import asyncio
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rolloutd.config.loading import read_options
from rolloutd.config.private_columns import Row
from rolloutd.config.script import ScriptOptions, filled, filled_command
from rolloutd.config.task import Judge, Task
from rolloutd.core.group import Group
from rolloutd.core.messages import text_of
from rolloutd.plugins.judges.base import WAITING_CALLS, BuiltIn, GroupToJudge, Scorer
from rolloutd.plugins.judges.results import BadResult, Score
from rolloutd.sandbox import harbor_task_files
from rolloutd.sandbox.base import File, SandboxError
from rolloutd.sandbox.harbor_task import TEST_SCRIPT
from rolloutd.sandbox.remote import Lendable
from rolloutd.sandbox.running import Running, shell_words
from rolloutd.sandbox.verifier import Tests, Verdict, verify
from rolloutd.system.aio import run_side_by_side

_MOST_BYTES = 256 << 20  # Of one row's files.


class ScriptJudge(BuiltIn):
    @classmethod
    def build_in_service(cls, judge: Judge, task: Task, folder: Path) -> Scorer:
        script = Script(judge, task, folder)
        free = asyncio.Semaphore(judge.concurrency or WAITING_CALLS)

        async def score_in(sandbox: Lendable, row: Row) -> Score:
            async with free:
                verdict = await script.verdict(await sandbox.running(), row)
            return Score(verdict.reward, verdict.parts, verdict.notes, verdict.timed_out)

        async def score(group: Group) -> list[Score]:
            if not (isinstance(group, GroupToJudge) and group.sandboxes):
                raise BadResult("needs a rollout's sandbox")
            sandboxes = [group.sandboxes[rollout.rollout_id] for rollout in group.rollouts]
            return await run_side_by_side(score_in(sandbox, group) for sandbox in sandboxes)

        return Scorer(score)


class Script:
    def __init__(self, judge: Judge, task: Task, folder: Path) -> None:
        """Files that all rows share are read now, so an edit changes no run. Raises ValueError."""
        self._judge, self._folder = judge, folder
        self._options = options = read_options(ScriptOptions, judge.options)
        if task.sandbox is None:
            raise ValueError("script runs only in a sandbox; remove sandbox: false")
        if not (task.dataset.is_harbor or options.files or options.command):
            raise ValueError("script needs options.command, or options.files with a test.sh")
        self._root = Path(os.path.normpath(folder / (options.files_root or "")))
        if options.files and folder.is_relative_to(self._root):
            raise ValueError("options.files must lie in a folder of their own, such as hidden/")
        is_shared = options.files and not options.has_files_by_row
        self._shared = self._load(self._root) if is_shared else None

    async def verdict(self, running: Running, row: Row) -> Verdict:
        """Raises `SandboxError` if the row has no tests, and `SandboxLost`."""
        try:
            tests = await asyncio.to_thread(self._tests, running, row)
        except KeyError as error:
            raise SandboxError(f"script names {{{error.args[0]}}}, which the row lacks") from None
        except ValueError as error:
            raise SandboxError(f"script: {error}") from None
        return await verify(running, tests)

    def _tests(self, running: Running, row: Row) -> Tests:
        options, columns = self._options, {**row.metadata, "label": row.label}
        default = Tests(words=shell_words(f"/tests/{TEST_SCRIPT}"))
        tests = Tests.of(running.harbor) if running.harbor else default
        if options.command:
            given = options.command
            words = ["sh", "-c", given] if isinstance(given, str) else given
            words = filled_command(words, columns)
            tests = replace(tests, words=shell_words(given) if isinstance(given, str) else words)
        if options.files:
            tests = replace(tests, files=self._shared or self._files_of(options.files, columns))
        env = {**tests.env, **{name: filled(text, columns) for name, text in options.env.items()}}
        prompt = " ".join(map(text_of, row.messages))
        timeout_s = self._judge.timeout_s or tests.timeout_s
        return replace(tests, env=env, timeout_s=timeout_s, keep=options.keep, prompt=prompt)

    def _files_of(self, template: str, columns: Mapping[str, Any]) -> dict[str, File]:
        path = Path(os.path.normpath(self._folder / Path(filled(template, columns)).expanduser()))
        if self._root not in path.parents:
            raise ValueError(f"the row's tests would be {path}, which is not under {self._root}")
        return self._load(path)

    def _load(self, path: Path) -> dict[str, File]:
        try:
            is_folder = path.is_dir()
            paths = harbor_task_files.files_under(path, ".") if is_folder else {path.name: path}
            if sum(one.stat().st_size for one in paths.values()) > _MOST_BYTES:
                raise ValueError(f"the tests in {path} are over the limit of {_MOST_BYTES} bytes")
            for name in (name for name in paths if name.endswith(".sh")):
                harbor_task_files.check_script(paths[name].parent, paths[name].name)
            files = harbor_task_files.load(paths, TEST_SCRIPT)
        except OSError as error:
            raise ValueError(f"cannot read the tests {error.filename}: {error.strerror}") from None
        if not files or not (self._options.command or TEST_SCRIPT in files):
            raise ValueError(f"{path} has no {'files' if self._options.command else TEST_SCRIPT}")
        return files
