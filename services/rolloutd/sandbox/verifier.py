"""Runs hidden tests in a rollout's sandbox, and reads their verdict.

The tests go in only after the agent's processes have ended. Whatever then goes wrong inside may be
the model's doing, and so is a reward of 0. An error would replace the rollout, and spare the model.
"""

import asyncio
import json
import math
import posixpath
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

from rolloutd.config.sandbox import HOST_IMAGE
from rolloutd.core import limits
from rolloutd.redaction import redact
from rolloutd.sandbox.base import Command, File, Output, SandboxError, Tools
from rolloutd.sandbox.harbor_task import TEST_SCRIPT, HarborTask
from rolloutd.sandbox.pytest_watch import BEGUN, ENDED, PytestWatch
from rolloutd.sandbox.running import Running, end_of, shell_words

TIMEOUT_S = 600

_FOLDER = "/logs/verifier"
_REWARD_FILES = ("reward.json", "reward.txt")  # Harbor prefers the first.
_WATCH_S = 0.25
_KILLED, _NOT_FOUND = 137, 127


class Verdict(NamedTuple):
    reward: float
    parts: dict[str, float]
    notes: dict[str, Any]
    timed_out: bool = False


@dataclass(frozen=True, kw_only=True)
class Tests:
    """`keep` has the paths whose changes are the agent's work, even if tests run on such files."""

    words: Sequence[str]
    files: Mapping[str, File] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    timeout_s: float = TIMEOUT_S
    keep: Sequence[str] = ()
    prompt: str = ""
    is_harbor: bool = False

    @classmethod
    def of(cls, harbor: HarborTask) -> "Tests":
        """It blocks. Raises SandboxError."""
        return cls(
            words=shell_words(f"/tests/{TEST_SCRIPT}"),
            files=harbor.test_files(),
            env=harbor.verifier_env,
            timeout_s=harbor.verifier_timeout_s or TIMEOUT_S,
            is_harbor=True,
        )

    @cached_property
    def pytest(self) -> PytestWatch:
        sources = {name: file.data.decode(errors="replace") for name, file in self.files.items()}
        is_shell = list(self.words[:-1]) == shell_words("")[:-1]
        command = self.words[-1] if is_shell else " ".join(self.words)
        scripts = [text for name, text in sources.items() if f"/tests/{name}" in command]
        is_script = command.endswith(".sh") and scripts
        settings = [f"{name}={value}" for name, value in self.env.items()]
        return PytestWatch("\n".join([*settings, *(scripts if is_script else [command])]), sources)

    @cached_property
    def _text(self) -> str:
        return "\n".join([*self.words, *self.env.values(), *self.pytest.sources.values()])

    @property
    def reward_files(self) -> tuple[str, ...]:
        """Those that the tests may write. Code of the model's that they run could write another."""
        if named := tuple(name for name in _REWARD_FILES if name in self._text):
            return named
        return _REWARD_FILES if self.is_harbor or _FOLDER in self._text else ()

    @property
    def tools(self) -> Tools:
        asked = re.findall(r"(?<!\w)(\w+)\.py\b", f"{self.prompt} {self._text}")
        return Tools(list(self.keep), self.pytest.import_roots, list(set(asked)))


class _NoVerdict(Exception):
    pass


async def verify(running: Running, tests: Tests) -> Verdict:
    """Raises `SandboxLost`, or `SandboxError` for a command that no agent could have let run."""
    async with running.judging:
        output, restored = await _run(running, tests)
        if output.exit_code == _KILLED and not (output.timed_out or output.out_of_memory):
            output, _ = await _run(running, tests)  # The kill may have come from outside.
        program = tests.words[0]
        if output.exit_code == _NOT_FOUND and running.spec.image == HOST_IMAGE:
            found = Command(words=shell_words(f"command -v {shlex.quote(program)}"), timeout_s=60)
            if "/" not in program and (await running.run(found)).exit_code:
                raise SandboxError(f"script: there is no program {program!r:.100} in the sandbox")
        notes: dict[str, Any] = {"exit_code": output.exit_code, "output": redact(end_of(output))}
        notes |= {"restored": restored[:20]} if restored else {}
        try:
            reward, parts = await _reward(running, tests, output)
        except _NoVerdict as cause:
            reward, parts, notes["error"] = 0, {}, str(cause)
        await running.instance.end_processes()
    return Verdict(float(reward), parts, notes, output.timed_out)


async def _run(running: Running, tests: Tests) -> tuple[Output, list[str]]:
    """Also gives the paths of the tools that had to be restored."""
    instance, tools = running.instance, await asyncio.to_thread(lambda: tests.tools)
    env = {**tests.pytest.variables, **tests.env}
    await instance.end_processes()
    await instance.replace("/tests", tests.files)
    log = tests.pytest.unopened_log
    await instance.replace(_FOLDER, {posixpath.basename(BEGUN): File(log)} if log else {})
    restored = await instance.restore_tools(tools)
    command = Command(words=tests.words, env=env, timeout_s=tests.timeout_s)
    return await running.run(command), restored


async def _reward(running: Running, tests: Tests, output: Output) -> tuple[float, dict[str, float]]:
    if output.timed_out:
        raise _NoVerdict(f"the tests did not end within {tests.timeout_s:g} s")
    found = {
        name: data
        for name in _REWARD_FILES
        if (data := await _read(running, f"{_FOLDER}/{name}")) is not None
    }
    if strange := [name for name in found if name not in tests.reward_files]:
        raise _NoVerdict(f"something wrote {strange[0]}, which the tests never name")
    if tests.reward_files and not found:
        raise _NoVerdict(f"the tests wrote no {' or '.join(tests.reward_files)} in {_FOLDER}")
    if not found:
        reward, parts = float(output.exit_code == 0), dict[str, float]()
    else:
        name, data = next(iter(found.items()))
        reward, parts = read_reward(name, data)
        await _check_the_tests_wrote(running, name)
    if reward > 0 and tests.pytest.variables:
        await _check_pytest(running, tests.pytest, is_full_reward=reward >= 1 and not parts)
    return reward, parts


def read_reward(name: str, data: bytes) -> tuple[float, dict[str, float]]:
    """Several numbers are parts. Without one named `reward`, their mean is the reward."""
    try:
        given = json.loads(data) if name.endswith(".json") else float(data)
        named = given if isinstance(given, dict) else {"reward": given}
        parts = {k: float(v) for k, v in named.items() if isinstance(v, int | float)}
    except (ValueError, OverflowError, RecursionError):
        named = parts = {}
    is_sound = all(abs(value) < limits.REWARD for value in parts.values())
    if not (parts and is_sound) or ("reward" in named) != ("reward" in parts):
        raise _NoVerdict(f"{name} holds no finite number: {data[:100]!r}")
    reward = parts.pop("reward") if "reward" in parts else math.fsum(parts.values()) / len(parts)
    return reward, parts


async def _check_the_tests_wrote(running: Running, name: str) -> None:
    """The file must be one that they could write, and that nothing goes on writing after them."""
    path = f"{_FOLDER}/{name}"
    emptying = Command(words=["/bin/sh", "-c", 'echo > "$1"', "sh", path], timeout_s=60)
    if (await running.run(emptying)).exit_code:
        raise _NoVerdict(f"{name} was planted: the tests could not have written it")
    await asyncio.sleep(_WATCH_S)
    if await _read(running, path) != b"\n":
        raise _NoVerdict(f"a process went on writing {name} after the tests")


async def _check_pytest(running: Running, watch: PytestWatch, *, is_full_reward: bool) -> None:
    has_begun = await _read(running, BEGUN) != watch.unopened_log
    report = await _read(running, ENDED)
    objection = partial(watch.objection, has_begun, report, is_full_reward=is_full_reward)
    if cause := await asyncio.to_thread(objection):
        raise _NoVerdict(cause)


async def _read(running: Running, path: str) -> bytes | None:
    """None if there is no such file. One that cannot be read counts as empty."""
    try:
        return await running.instance.read(path)
    except FileNotFoundError:
        return None
    except OSError:
        return b""
