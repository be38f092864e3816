"""A Harbor task, read without Harbor's library.

A task may be a stranger's. So it gets no file from outside its folder, and no variable but those
that the config hands it. Reading blocks.
"""

import asyncio
import functools
import re
import time
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rolloutd.config.harbor_folders import TASK_FILE, task_folders
from rolloutd.config.harbor_toml import Healthcheck, TaskToml
from rolloutd.config.loading import describe_problem
from rolloutd.config.task import Task
from rolloutd.core.trees import tree_digest
from rolloutd.errors import SetupError
from rolloutd.sandbox import harbor_task_files as files
from rolloutd.sandbox import harbor_task_needs as needs
from rolloutd.sandbox.base import FILE_BYTES, Command, File, Instance, SandboxError

NAME_COLUMN, DIGEST_COLUMN = "harbor_task", "harbor_digest"
TEST_SCRIPT, SOLUTION_SCRIPT = "test.sh", "solve.sh"

_VARIABLE = re.compile(r"\$\{(?P<name>[^}:]+)(?::-(?P<default>.*))?\}")


class HarborTask:
    """None stands for what the task does not state. The methods raise `SandboxError`.

    Attributes:
        image: An image's name, or the folder that holds the Dockerfile or the compose file.
        network: As `Spec.network`. Where a task says nothing, Harbor gives it the internet.
        metadata: The author's own table, which may describe the solution.
    """

    def __init__(self, folder: Path, toml: TaskToml, variables: Mapping[str, str]) -> None:
        environment, home = toml.environment, folder / "environment"
        self.folder, self.metadata, self.workdir = folder, toml.metadata, environment.workdir
        self.memory_mb, self.disk_mb = environment.memory_mb, environment.storage_mb
        self.network = environment.network if toml.agent.network is None else toml.agent.network
        self.build_timeout_s = environment.build_timeout_sec
        self.agent_timeout_s = toml.agent.timeout_sec
        self.verifier_timeout_s = toml.verifier.timeout_sec
        self._healthcheck = environment.healthcheck
        solution = folder / "solution"
        self.solution = solution if (solution / SOLUTION_SCRIPT).exists() else None

        self._lacking = list(needs.beyond_every_provider(folder, toml))
        self.instruction = "" if self._lacking else _checked_instruction(folder)

        has_dockerfile = (home / "Dockerfile").exists()
        is_built = has_dockerfile or (home / needs.COMPOSE_FILE).exists()
        self.image = environment.docker_image or (home if is_built else None)
        dockerfile = files.read_text(folder, "environment/Dockerfile") if has_dockerfile else ""
        self._beyond_bubblewrap = list(needs.beyond_bubblewrap(folder, self.network, dockerfile))
        # Harbor copies the folder to the working folder if nothing is built from it.
        self._workdir_files = {} if is_built else files.files_under(folder, "environment")
        self._lacking += [
            f"a file of over {FILE_BYTES >> 20} MiB outside an image (environment/{name})"
            for name, path in self._workdir_files.items()
            if path.stat().st_size > FILE_BYTES
        ]

        self.env = _filled(environment.env, variables, self._lacking)
        self.verifier_env = _filled(toml.verifier.env, variables, self._lacking)
        self.solution_env = _filled(toml.solution.env, variables, [])  # Training needs no solution.

    def unsupported(self, provider: str) -> list[str]:
        """Names each feature of this task that we cannot give it under the provider."""
        more = self._beyond_bubblewrap if provider == "bubblewrap" else []
        return list(dict.fromkeys(self._lacking + more))

    def digest(self) -> str:
        """Covers all that a rollout meets, and so not the solution or a README."""
        with _reading(self.folder):
            top = self.folder.resolve()
            parts = [top / name for name in (TASK_FILE, "instruction.md", "environment", "tests")]
            sent = [*files.files_under(top, "tests").values(), *self._workdir_files.values()]
            linked = [path for path in sent if not any(map(path.is_relative_to, parts))]
            return tree_digest(top, [*parts, *linked])[:16]

    def test_files(self) -> dict[str, File]:
        """What `/tests` is to hold."""
        with _reading(self.folder):
            return files.load(files.files_under(self.folder, "tests"), TEST_SCRIPT)

    def solution_files(self) -> dict[str, File]:
        """What `/solution` is to hold."""
        with _reading(self.folder):
            files.check_script(self.folder, f"solution/{SOLUTION_SCRIPT}")
            return files.load(files.files_under(self.folder, "solution"), SOLUTION_SCRIPT)

    async def prepare(self, instance: Instance) -> None:
        """Does what Harbor does between a sandbox's start and the agent's first command."""
        with _reading(self.folder):
            await _must_run(instance, "mkdir", "-p", "/logs/agent", "/logs/artifacts")
            if self._workdir_files:
                await _copy_in(instance, await asyncio.to_thread(files.load, self._workdir_files))
            if self._healthcheck:
                await _wait_until_healthy(instance, self._healthcheck)


def harbor_task_of(task: Task, metadata: Mapping[str, Any] | None) -> HarborTask | None:
    """The task that a group's row names, or None if the dataset is not one of Harbor tasks.

    Raises `SandboxError` if it is missing, unsupported, or not as the buffer read it.
    """
    if not task.dataset.is_harbor:
        return None
    metadata = metadata or {}
    name = metadata.get(NAME_COLUMN)
    if not isinstance(name, str):
        raise SandboxError(f"the row does not name its Harbor task under '{NAME_COLUMN}'")
    # Only a task that the dataset lists is ever opened, whatever a name may hold.
    if (folder := _listed(task.dataset.path).get(name)) is None:
        where = ", ".join(map(str, task.dataset.path))
        raise SandboxError(f"this node has no Harbor task {name!r:.200} under {where}")
    found = runnable_task(task, folder)
    # A row that a trainer gives may name a task alone.
    if DIGEST_COLUMN in metadata and metadata[DIGEST_COLUMN] != found.digest():
        raise SandboxError(
            f"the Harbor task {folder} differs from the one that the buffer read. Give every node "
            "the same files, or reload the config to read them anew."
        )
    return found


def runnable_task(task: Task, folder: Path) -> HarborTask:
    """Raises `SandboxError` if it is broken, or needs what the task's provider cannot give."""
    found = read_harbor_task(folder, task.dataset.variables)
    if task.sandbox and (lacking := found.unsupported(task.sandbox.provider)):
        raise SandboxError(f"the Harbor task {folder} needs {'; '.join(lacking)}")
    return found


def forget_harbor_tasks() -> None:
    """The datasets' folders are listed again at their next use."""
    _listed.cache_clear()


def check_harbor_tasks(task: Task) -> None:
    """Raises SetupError if a node's own copy of the dataset has a task that it must refuse."""
    if task.dataset.is_harbor and task.dataset.unsupported == "refuse":
        for folder in _listed(task.dataset.path).values():
            try:
                runnable_task(task, folder)
            except SandboxError as error:
                raise SetupError(f"task {task.name}: {error}") from None


def read_harbor_task(folder: Path, variables: Mapping[str, str] | None = None) -> HarborTask:
    """`variables` are all that `${NAME}` can stand for. Raises `SandboxError` for a broken task."""
    with _reading(folder):
        toml = TaskToml.model_validate(tomllib.loads(files.read_text(folder, TASK_FILE)))
        return HarborTask(folder, toml, variables or {})


_listed = functools.lru_cache(maxsize=64)(task_folders)


def _checked_instruction(folder: Path) -> str:
    files.check_script(folder, f"tests/{TEST_SCRIPT}")
    instruction = files.without_canary(files.read_text(folder, "instruction.md"))
    if not instruction.strip():
        raise ValueError("instruction.md is empty")
    return instruction


def _filled(env: Mapping[str, str], given: Mapping[str, str], lacking: list[str]) -> dict[str, str]:
    """Harbor fills in a whole value from its own environment, where our secrets lie."""
    filled = {}
    for key, text in env.items():
        if not (variable := _VARIABLE.fullmatch(text)):
            filled[key] = text
        elif (value := given.get(variable["name"], variable["default"])) is not None:
            filled[key] = value
        else:
            lacking.append(f"the variable {variable['name']} (give it in dataset.variables)")
    return filled


async def _copy_in(instance: Instance, loaded: Mapping[str, File]) -> None:
    for name, file in loaded.items():
        await instance.write(f"{instance.workdir}/{name}", file.data)
    if programs := [name for name, file in loaded.items() if file.is_executable]:
        await _must_run(instance, "chmod", "+x", "--", *programs)


async def _must_run(instance: Instance, *words: str) -> None:
    if (done := await instance.run(Command(words=words, timeout_s=60))).exit_code:
        raise ValueError(f"{words[0]} failed: {done.stderr.decode(errors='replace'):.500}")


async def _wait_until_healthy(instance: Instance, check: Healthcheck) -> None:
    command = Command(words=["bash", "-c", check.command], timeout_s=check.timeout_sec)
    counts_from, failures = time.monotonic() + check.start_period_sec, 0
    while True:
        counts = time.monotonic() >= counts_from
        if (done := await instance.run(command)).exit_code == 0:
            return
        failures += counts
        if counts and failures >= check.retries:
            said = (done.stdout + done.stderr).decode(errors="replace")[-500:].strip()
            raise ValueError(f"its healthcheck ended with status {done.exit_code}: {said}")
        await asyncio.sleep(check.interval_sec if counts else check.start_interval_sec)


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise SandboxError(f"the Harbor task {folder}: {_cause(error)}") from None


def _cause(error: Exception) -> str:
    if isinstance(error, ValidationError):
        return f"{TASK_FILE}: {'; '.join(map(describe_problem, error.errors()))}"
    if isinstance(error, tomllib.TOMLDecodeError):
        return f"{TASK_FILE} is not valid TOML: {error}"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)
