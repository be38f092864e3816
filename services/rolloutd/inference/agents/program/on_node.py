"""Runs a program with `sandbox: false`."""

import asyncio
import os
import stat
from dataclasses import replace
from pathlib import Path

from rolloutd.inference.agents.held_folder import HeldFolder
from rolloutd.inference.agents.program import ending
from rolloutd.inference.agents.program.ending import Ending
from rolloutd.inference.agents.program.options import INPUT, RESULT, Options
from rolloutd.inference.agents.session import Session
from rolloutd.sandbox.own_command import NodeCommand, running_on_node

_OF_THE_USER = ("USER", "LOGNAME", "SHELL")


class OnNode:
    def __init__(self, options: Options, held: HeldFolder) -> None:
        """Raises ValueError."""
        self._options, self._held = options, held
        self._command = NodeCommand(options.command, options.env, held.original)
        of_user = {name: os.environ[name] for name in _OF_THE_USER if name in os.environ}
        self._inherited = self._command.inherited | of_user

    async def run(self, context: Session, given: str) -> Ending:
        options, workdir, endpoint = self._options, context.workdir, context.endpoint
        folder = await asyncio.to_thread(self._held.current)
        words = [self._command.executable(folder), *options.arguments(context, endpoint, folder)]
        # In the user's home, an agent would find a login and send the prompts to its maker.
        private = {"HOME": workdir.with_name("home"), "TMPDIR": workdir.with_name("tmp")}
        env = {name: str(path) for name, path in private.items()} | self._inherited
        env |= options.variables(endpoint, folder, workdir.parent)
        ending.check_arguments(words, env)
        try:
            for path in private.values():
                path.mkdir()
            await asyncio.to_thread(workdir.with_name(INPUT).write_text, given)
            async with running_on_node(words, workdir, env) as running:
                is_in_time = await ending.ends_in_time(running, options.timeout_s, context)
        except (OSError, ValueError) as error:
            raise ending.not_started(error) from None
        if not is_in_time:
            ended = ending.overrun(options.timeout_s)
        elif status := running.result().exit_code:
            ended = Ending(failure=ending.exit_words(status))
        else:
            ended = await asyncio.to_thread(_with_result, workdir.with_name(RESULT))
        return replace(ended, stderr=ending.stderr_of(running.result()) if running.done() else "")


def _with_result(path: Path) -> Ending:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise ValueError(ending.NO_RESULT_FILE)
        with path.open("rb") as file:
            return Ending(result=ending.parse_result(file.read(ending.RESULT_BYTES + 1)))
    except FileNotFoundError:
        return Ending()
    except (OSError, ValueError) as error:
        return ending.unreadable(error)
