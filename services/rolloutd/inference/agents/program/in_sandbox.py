"""Runs a program in its rollout's sandbox, which the model's shell may share.

The result is read only once every process has ended, and only if the order of its writes does not
show another writer.
"""

import asyncio
import os
import stat
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path

from rolloutd.config.own_code import OwnFile
from rolloutd.config.script import leaves_of
from rolloutd.config.task import Task
from rolloutd.core.contexts import Endpoint
from rolloutd.inference.agents.base import AgentError
from rolloutd.inference.agents.program import ending
from rolloutd.inference.agents.program.copying import copy_out
from rolloutd.inference.agents.program.ending import Ending
from rolloutd.inference.agents.program.options import INPUT, RESULT, Options
from rolloutd.inference.agents.result_writes import Writes
from rolloutd.inference.agents.session import Session
from rolloutd.plugins.judges.registry import BUILT_IN
from rolloutd.sandbox.base import Command, File, Instance, Output, Spec
from rolloutd.sandbox.network import ENDPOINT_PORT
from rolloutd.sandbox.own_command import OwnCommand
from rolloutd.system.aio import finish_in_thread

_FOLDER = Path("/run/rollout")
_CANNOT_RUN = 126
_AGAIN_S = 1
_ADVICE = "If it lacks a file or a host, list that in the task's sandbox.read or sandbox.network"


class InSandbox:
    def __init__(
        self,
        options: Options,
        task: Task,
        folder: Path,
        files: list[OwnFile],
        advertised_host: str | None,
    ) -> None:
        """Raises ValueError."""
        assert task.sandbox
        self._options, self._folder = options, folder
        self._command = OwnCommand(options.command, options.env, folder, files, task)
        judges = {leaf.name for leaf in leaves_of(task.judge)}
        self._is_copied_out, self._owes_a_result = not judges <= set(BUILT_IN), "agent" in judges
        self._memory_mb = task.sandbox.memory_mb
        self._endpoint_host = None
        if task.sandbox.provider != "bubblewrap":
            if not advertised_host:
                raise ValueError(
                    f"under the provider {task.sandbox.provider} it must reach the endpoint from "
                    "elsewhere. Set inference.endpoint.host and inference.endpoint.advertised_host"
                )
            self._endpoint_host = advertised_host

    def _amend(self, spec: Spec) -> Spec:
        if self._endpoint_host and spec.network is not True:
            spec = replace(spec, network=(*(spec.network or ()), self._endpoint_host))
        return self._command.amend(spec)

    async def run(self, context: Session, given: str) -> Ending:
        context.lazy_sandbox.amend = self._amend
        box = await context.lazy_sandbox.running()
        instance, options = box.instance, self._options
        await instance.replace(str(_FOLDER), {INPUT: File(given.encode())})
        async with _served(context, instance) as (endpoint, writes):
            words = [self._command.executable(box.spec)]
            words += options.arguments(context, endpoint, self._folder)
            env = {**self._command.inherited(box.spec), **box.variables}
            env |= options.variables(endpoint, self._folder, _FOLDER)
            ending.check_arguments(words, env)
            kept = 2 * ending.STDERR_BYTES
            command = Command(words=words, env=env, timeout_s=None, output_bytes=kept)
            output = await _run(instance, command, options.timeout_s, context)
            stderr = ending.stderr_of(output)
            if output.timed_out:
                ended = ending.overrun(options.timeout_s)
            elif output.exit_code == _CANNOT_RUN and "Argument list too long" in stderr:
                raise ending.not_started(OSError(stderr))
            else:
                ended = await self._ending(context, instance, output, writes)
        if self._is_copied_out and instance.can_listen:
            await _copy_out(instance, context.workdir)
        return replace(ended, stderr=stderr)

    async def _ending(
        self, context: Session, instance: Instance, output: Output, writes: Writes | None
    ) -> Ending:
        """`writes` is None in a sandbox elsewhere, whose folder cannot be watched."""
        if writes and (tampering := await _tampering(instance, writes)):
            return Ending(failure=f"has no result, as {tampering}", is_models_doing=True)
        if output.exit_code:
            return self._failed(output)
        if writes and writes.is_unknown:
            raise AgentError("another sandbox's flood of writes hid those to ROLLOUT_RESULT")
        try:
            data = await instance.read(str(_FOLDER / RESULT))
            if context.ran_out and not writes:
                return Ending(failure="may have left ROLLOUT_RESULT to the model, as it ran out")
            if context.ran_out and writes and not writes.is_fresh:
                return Ending(failure="wrote no ROLLOUT_RESULT after its budget was used up")
            return Ending(result=await asyncio.to_thread(ending.parse_result, data))
        except FileNotFoundError:
            return Ending()
        except (OSError, ValueError) as error:
            # Where the program need write no result, a bad one may well be the model's.
            is_its_own = self._owes_a_result and (not writes or writes.is_fresh)
            return replace(ending.unreadable(error), is_models_doing=not is_its_own)

    def _failed(self, output: Output) -> Ending:
        failure = ending.exit_words(output.exit_code)
        if output.out_of_memory:
            failure += f", and its sandbox ran out of its {self._memory_mb} MB of memory_mb"
        # Nothing outside signals one process of a sandbox that lives on.
        is_models_doing = output.out_of_memory or bool(ending.signal_of(output.exit_code))
        advice = "" if is_models_doing else _ADVICE
        return Ending(failure=failure, is_models_doing=is_models_doing, advice=advice)


@asynccontextmanager
async def _served(
    context: Session, instance: Instance
) -> AsyncIterator[tuple[Endpoint, Writes | None]]:
    if not instance.can_listen:
        yield context.endpoint, None
        return
    async with instance.folder(str(_FOLDER)) as folder:
        with await instance.listen(ENDPOINT_PORT) as listener:
            async with context.host.server.also_on(listener) as url:
                with context.host.results.watching(folder / RESULT) as writes:
                    context.responder.on_turn = writes.note_turn
                    context.responder.on_no_room = writes.note_no_room
                    yield replace(context.endpoint, base_url=url), writes


async def _run(instance: Instance, command: Command, timeout_s: float, context: Session) -> Output:
    """No process is left when it returns."""
    running = asyncio.create_task(instance.run(command))
    try:
        is_in_time = await ending.ends_in_time(running, timeout_s, context)
        await instance.end_processes()
        # Ending the program, and not cancelling it, gives its stderr too.
        while not (await asyncio.wait([running], timeout=_AGAIN_S))[0]:
            await instance.end_processes()  # It had not yet begun.
        return running.result()._replace(timed_out=not is_in_time)
    finally:
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)


async def _tampering(instance: Instance, writes: Writes) -> str:
    """What shows that another process has written the result, or has kept the program from it."""
    writes.catch_up()
    if writes.count > 1:
        return "ROLLOUT_RESULT was written more than once after the last turn"
    if writes.is_flooded:
        return "the folder of ROLLOUT_RESULT was flooded with changes"
    try:
        async with instance.folder(str(_FOLDER)) as now:
            is_as_given = _is_as_given(writes, now)
    except OSError:
        is_as_given = False
    return "" if is_as_given else "ROLLOUT_RESULT was removed, blocked, or no plain file"


def _is_as_given(writes: Writes, folder_now: Path) -> bool:
    result = writes.path
    folder, room = result.parent.stat(), os.statvfs(result.parent)
    is_open = folder.st_mode & stat.S_IRWXU == stat.S_IRWXU and room.f_bfree and room.f_ffree
    if not (is_open and os.path.samestat(folder, folder_now.stat())):
        return False
    if not os.path.lexists(result):
        return not writes.was_written
    found, both = result.lstat(), stat.S_IRUSR | stat.S_IWUSR
    return stat.S_ISREG(found.st_mode) and found.st_nlink == 1 and found.st_mode & both == both


async def _copy_out(instance: Instance, target: Path) -> None:
    async with AsyncExitStack() as stack:
        try:
            source = await stack.enter_async_context(instance.folder(instance.workdir))
        except OSError:
            return  # The model has removed or locked it, and the judge finds it empty.
        try:
            await finish_in_thread(copy_out, source, target, instance.workdir)
        except OSError as error:
            raise AgentError(f"the program's folder could not be copied out: {error}") from None
