"""Starts a row's sandbox: its provider, its network and its setup."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from rolloutd.config import Config
from rolloutd.config.private_columns import Row
from rolloutd.config.sandbox import SandboxSettings
from rolloutd.config.script import scripts_in
from rolloutd.config.task import Task
from rolloutd.errors import SetupError
from rolloutd.sandbox import specs
from rolloutd.sandbox.base import (
    Command,
    Instance,
    Output,
    Provider,
    SandboxError,
    SandboxUnavailable,
    Spec,
)
from rolloutd.sandbox.bubblewrap import Bubblewrap
from rolloutd.sandbox.harbor_provider import Harbor
from rolloutd.sandbox.harbor_task import (
    HarborTask,
    check_harbor_tasks,
    forget_harbor_tasks,
    harbor_task_of,
)
from rolloutd.sandbox.network import Network

Amend = Callable[[Spec], Spec]

_SHOWN_BYTES = 2000


@dataclass(frozen=True)
class Running:
    instance: Instance
    spec: Spec
    settings: SandboxSettings
    harbor: HarborTask | None
    variables: Mapping[str, str]  # Each command needs them to reach the network.
    judging: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def run(self, command: Command) -> Output:
        began = time.monotonic()
        output = await self.instance.run(replace(command, env={**self.variables, **command.env}))
        return output._replace(seconds=output.seconds or time.monotonic() - began)


class Sandboxes:
    """Those of one service. Leave it as a context manager, so that its providers are closed."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._network = Network(config)
        self._providers: dict[str, Provider] = {}  # By name and options.
        self._opening = asyncio.Lock()

    async def __aenter__(self) -> "Sandboxes":
        """Raises SetupError if a task is known to need a sandbox, and none can run."""
        try:
            await self.prepare(self._config)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def prepare(self, config: Config) -> None:
        """Checks a config, which may be a reloaded one. Its files are hidden from now on."""
        forget_harbor_tasks()
        self._hidden = list(dict.fromkeys([*self._hidden, *specs.hidden_paths(config)]))
        for task in filter(specs.uses_sandbox, config.all_tasks):
            await self._provider_of(task)
            await asyncio.to_thread(check_harbor_tasks, task)

    async def __aexit__(self, *_: object) -> None:
        for provider in self._providers.values():
            await provider.close()

    @asynccontextmanager
    async def running(
        self, task: Task, row: Row, amend: Amend | None = None
    ) -> AsyncIterator[Running]:
        """Raises `SandboxError`, `SandboxUnavailable` or `SandboxLost`."""
        if task.sandbox is None:
            raise SandboxError(f"task {task.name} has sandbox: false")
        try:
            provider = await self._provider_of(task)
        except SetupError as error:
            raise SandboxUnavailable(str(error)) from None
        setup, harbor = specs.setup_for(task, row), None
        if task.dataset.is_harbor:
            harbor = await asyncio.to_thread(harbor_task_of, task, row.metadata)
        settings = specs.settings_for(task.sandbox, harbor)
        spec = specs.spec_for(settings, harbor, self._hidden)
        spec = await asyncio.to_thread(amend, spec) if amend else spec
        async with AsyncExitStack() as stack:
            instance = await provider.start(spec)
            stack.push_async_callback(instance.stop)
            variables: dict[str, str] = {}
            if instance.can_listen:
                network = self._network.attached(instance, spec.network, settings.ports)
                variables = await stack.enter_async_context(network)
            running = Running(instance, spec, settings, harbor, variables)
            if harbor:
                await harbor.prepare(instance)
            if setup:
                await _set_up(running, setup)
            if (harbor or setup) and any(scripts_in(task.judge)):
                await instance.remember_tools()
            yield running

    @cached_property
    def _hidden(self) -> list[Path]:
        return specs.hidden_paths(self._config)

    async def _provider_of(self, task: Task) -> Provider:
        assert task.sandbox
        name, options = task.sandbox.provider, task.sandbox.options
        key = json.dumps([name, options], sort_keys=True, default=str)
        async with self._opening:
            if key not in self._providers:
                try:
                    provider = Bubblewrap() if name == "bubblewrap" else self._harbor(options)
                    await provider.open()
                except (SetupError, ValueError) as error:
                    bare = ". With sandbox: false, a program runs with all of this user's rights"
                    advice = bare * (task.agent.name == "program")
                    raise SetupError(f"the sandbox of task {task.name}: {error}{advice}") from None
                self._providers[key] = provider
        return self._providers[key]

    def _harbor(self, options: Mapping[str, Any]) -> Harbor:
        """No proxy of ours stands between Harbor's sandboxes and the buffer."""
        config, shares_loopback = self._config, options.get("environment") == "singularity"
        if not config.token and (shares_loopback or config.buffer.allow_anonymous):
            raise ValueError(
                "the model could call the buffer, and read its labels. Set ROLLOUTD_TOKEN"
            )
        return Harbor(options, config.state_dir)


def shell_words(script: str) -> list[str]:
    """For bash, or for sh in an image that has no other."""
    choose = 'command -v bash >/dev/null && exec bash -c "$1"; exec sh -c "$1"'
    return ["/bin/sh", "-c", choose, "sh", script]


def end_of(output: Output) -> str:
    """For a message: the last of what a command printed."""
    return (output.stdout + output.stderr)[-_SHOWN_BYTES:].decode(errors="replace").strip()


async def _set_up(running: Running, words: Sequence[str]) -> None:
    limit_s = running.settings.setup_timeout_s
    output = await running.run(Command(words=words, timeout_s=limit_s))
    if output.timed_out:
        raise SandboxError(f"sandbox.setup did not end within {limit_s:g} s, its setup_timeout_s")
    if output.exit_code:
        raise SandboxError(
            f"sandbox.setup exited with status {output.exit_code}: {end_of(output)} (it sees only "
            "the files that sandbox.read lists, and the hosts that sandbox.network does)"
        )
