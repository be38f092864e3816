"""Starts a server's command: in a sandbox, or on the node if its task has `sandbox: false`."""

import asyncio
import socket
from pathlib import Path

from rolloutd.config import Config
from rolloutd.config.own_code import own_files
from rolloutd.config.task import Plugin, Task
from rolloutd.plugins.mcp.settings import McpSettings
from rolloutd.plugins.mcp.stdio import Launch
from rolloutd.sandbox.base import Command, Output
from rolloutd.sandbox.own_command import NodeCommand, OwnCommand, running_on_node
from rolloutd.sandbox.running import Running

_STDERR_BYTES = 4000


class InSandbox:
    def __init__(self, settings: McpSettings, task: Task, config: Config) -> None:
        """Raises ValueError."""
        if task.sandbox and task.sandbox.provider != "bubblewrap":
            raise ValueError(f"the provider {task.sandbox.provider} cannot run it; give a url")
        self._settings, self._folder = settings, config.folder.absolute()
        files = config.own_code[task.name, "agent"]
        own = _own_paths(settings, self._folder)
        self._command = OwnCommand(
            settings.command, settings.env, self._folder, (f for f in files if f.path in own), task
        )
        self.amend = self._command.amend

    def launch(self, running: Running) -> Launch:
        arguments, env = _filled(self._settings, self._folder)
        words = [self._command.executable(running.spec), *arguments]
        env = self._command.inherited(running.spec) | env
        return lambda stream: running.run(
            Command(words=words, env=env, timeout_s=None, output_bytes=_STDERR_BYTES, stream=stream)
        )


class OnNode:
    def __init__(self, settings: McpSettings, folder: Path) -> None:
        """Raises ValueError."""
        self._settings = settings
        self._command = NodeCommand(settings.command, settings.env, folder.absolute())

    def launch(self, config_dir: Path, workdir: Path) -> Launch:
        """`config_dir` may be a copy of the config's folder. `HOME` is made beside `workdir`."""
        arguments, env = _filled(self._settings, config_dir)
        (home := workdir.with_name("home")).mkdir(exist_ok=True)
        env = {"HOME": str(home), "TMPDIR": str(home), **self._command.inherited, **env}
        words = [self._command.executable(config_dir), *arguments]

        async def run(stream: socket.socket) -> Output:
            async with running_on_node(words, workdir, env, stream) as running:
                return await asyncio.shield(running)

        return run


def _own_paths(settings: McpSettings, folder: Path) -> set[Path]:
    """The command's own. The task's Python tools are trusted with more, and stay outside."""
    program = Plugin(name="program", options={"command": list(settings.command)})
    return {file.path for file in own_files(program, folder)}


def _filled(settings: McpSettings, config_dir: Path) -> tuple[list[str], dict[str, str]]:
    def filled(text: str) -> str:
        return text.replace("{config_dir}", str(config_dir))

    env = {name: filled(value) for name, value in settings.env.items()}
    return list(map(filled, settings.command[1:])), env
