"""Runs a command for each rollout, which takes its turns at the endpoint.

The result of a program that failed is never read. A failure that the model caused is scored, and
any other replaces the rollout.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rolloutd.config.loading import read_options
from rolloutd.config.task import Task
from rolloutd.inference.agents.base import AgentError
from rolloutd.inference.agents.held_folder import HeldFolder
from rolloutd.inference.agents.program.in_sandbox import InSandbox
from rolloutd.inference.agents.program.on_node import OnNode
from rolloutd.inference.agents.program.options import Options
from rolloutd.inference.agents.session import Session
from rolloutd.inference.endpoint.notices import Notices
from rolloutd.redaction import redact
from rolloutd.sandbox.needs import SCRIPT


class Program:
    def __init__(
        self, options: Mapping[str, Any], task: Task, held: HeldFolder, advertised_host: str | None
    ) -> None:
        """Raises ValueError."""
        self._options, self._task = read_options(Options, options), task
        self._notices = Notices(task)
        try:
            _check_scripts(self._options, held.original)
            self._place = (
                InSandbox(self._options, task, held.original, held.files, advertised_host)
                if task.sandbox
                else OnNode(self._options, held)
            )
        except ValueError as error:
            raise ValueError(f"options.command: {error}") from None

    async def run(self, context: Session) -> None:
        async with context.running_a_program():
            given = self._options.input_for(context, self._task.dataset)
            ended = await self._place.run(context, given)
        if ended.timed_out:
            context.note_timeout()
        refusal, no_turn = context.recorder.refusal, ""
        if not context.recorder.kept:
            no_turn = f"got no turn, as {refusal}" if refusal else "got no turn from the endpoint"
        faults = " and ".join(filter(None, (ended.failure, no_turn)))
        stderr = ended.stderr and f"Its stderr ends: {ended.stderr}"
        advice = "" if context.was_thwarted else ended.advice
        error = ". ".join(filter(None, (f"the program {faults}", advice, stderr)))
        # Most programs crash on the error that says that their budget is used up.
        is_scored = (
            ended.is_models_doing or context.was_thwarted or self._options.on_failure == "judge"
        )
        if no_turn or (ended.failure and not is_scored):
            raise AgentError(error)
        context.metadata = {"error": redact(error)} if ended.failure else ended.result
        if ended.is_models_doing:
            self._notices.log_once(
                ended.failure.partition(":")[0],
                f"a program {ended.failure}. That counts as the model's doing, so such a rollout "
                "is scored without a result",
            )


def _check_scripts(options: Options, folder: Path) -> None:
    for word in options.command:
        name = word.removeprefix("{config_dir}/")
        if name != word and SCRIPT.fullmatch(name) and not (folder / name).is_file():
            raise ValueError(f"there is no script '{folder / name}'")
