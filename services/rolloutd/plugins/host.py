"""The main loop of a plugin process. It answers the calls that come on its socket."""

import asyncio
import contextlib
import gc
import math
import os
import signal
import socket
import traceback
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NoReturn

import numpy as np

from rolloutd.config.task import Judge
from rolloutd.core.contexts import FilterContext
from rolloutd.core.group import Group, read_group
from rolloutd.errors import Unavailable, brief
from rolloutd.plugins import lookup, mixed_rewards, protocol
from rolloutd.plugins.judges.base import GroupToJudge, ServerBusy, ServerFailed, Traits
from rolloutd.plugins.judges.labels import BadLabel
from rolloutd.plugins.judges.registry import build_judge
from rolloutd.plugins.judges.results import BadResult
from rolloutd.plugins.protocol import Answer, Call, Outcome, Ready, Setup, Spec
from rolloutd.system.aio import resolved
from rolloutd.v1 import rollout_pb2

Serve = Callable[[Group], Awaitable[Outcome]]

FILTERS = {"mixed_rewards": mixed_rewards.keep}

_TICK_S = 0.25


def load(spec: Spec, folder: Path) -> tuple[Serve, Traits]:
    """Gives the function that answers a plugin's calls. Raises ValueError with the cause."""

    async def judge(group: Group) -> Outcome:
        return Outcome(scores=await scorer.score(group))

    async def keep(group: Group) -> Outcome:
        result = await resolved(function(FilterContext(group=group, options=plugin.options)))
        if not isinstance(result, bool | np.bool_):  # A forgotten `return` must not reject all.
            raise BadResult(f"returned {result!r:.200}, not True or False")
        return Outcome(keep=bool(result))

    plugin = Judge.model_validate(spec.plugin)  # A filter has only some of its keys.
    if spec.kind == "judge":
        scorer = build_judge(plugin, folder, spec.place)
        return judge, scorer.traits
    function = FILTERS.get(plugin.name) or lookup.find(plugin.name, folder, [*FILTERS, "none"])
    return keep, Traits()


async def run(serve: Serve, call: Call) -> Outcome:
    try:
        group = read_group(rollout_pb2.Group.FromString(call.group))
        if call.evidence:
            group = GroupToJudge(**vars(group), evidence=call.evidence)
        return await serve(group)
    except ServerBusy as error:
        return Outcome(str(error), retry_after_s=error.retry_after_s)
    except ServerFailed as error:
        return Outcome(str(error), server_failed=True, refused=bool(error.refusal))
    except Unavailable as error:
        return Outcome(f"is unavailable: {error}", retry_after_s=0)
    except BadResult as error:
        return Outcome(str(error))
    except BadLabel as error:
        return Outcome(f"cannot score this row: {error}")
    except Exception as error:  # noqa: BLE001 - the error becomes the rollout's
        place = traceback.extract_tb(error.__traceback__)[-1]
        return Outcome(f"raised {brief(error)} ({place.filename}, line {place.lineno})")


class _Host:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._pid = os.getpid()
        self._plugins: dict[int, Serve] = {}
        self._unanswered: dict[int, Call] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def set_up(self, setup: Setup) -> None:
        lookup.hold(setup.sources)
        ready = Ready()
        for number, spec in setup.specs.items():
            try:
                self._plugins[number], ready.traits[number] = load(spec, Path(setup.folder))
            except ValueError as error:
                ready = Ready(f"the {spec.kind} of task {spec.task_name}: {error}")
                break
        self._send(ready)

    async def serve(self) -> NoReturn:
        calls, _writer = await asyncio.open_unix_connection(sock=self._connection)
        while True:
            call = await protocol.receive(calls, Call)
            self._unanswered[call.id] = call
            self._set_alarm()
            running = self._keep(asyncio.create_task(self._run(call)))
            if call.is_async:
                self._keep(asyncio.create_task(self._watch(call, running)))

    def _keep(self, task: asyncio.Task[None]) -> asyncio.Task[None]:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _run(self, call: Call) -> None:
        try:
            outcome = await run(self._plugins[call.plugin], call)
        except BaseException as error:  # noqa: BLE001 - the error becomes the rollout's
            if os.getpid() != self._pid:  # A fork of the judge's has called sys.exit().
                os._exit(0 if isinstance(error, SystemExit) and not error.code else 1)
            outcome = Outcome(f"raised {brief(error)}")
        self._answer(call, outcome)

    async def _watch(self, call: Call, running: asyncio.Task[None]) -> None:
        """Begins once the call first waits, and ends a call that overruns.

        Time is counted in ticks, so a call is not charged for others that hold up the loop.
        """
        if not running.done():
            self._send(Answer(call.id, None))
        ticks = math.ceil(call.timeout_s / _TICK_S)
        for _ in range(ticks):
            await asyncio.wait([running], timeout=call.timeout_s / ticks)
            if running.done():
                return
        self._answer(call, protocol.overran(call.timeout_s))
        running.cancel()

    def _answer(self, call: Call, outcome: Outcome) -> None:
        if self._unanswered.pop(call.id, None):
            self._send(Answer(call.id, outcome))

    def _send(self, message: Ready | Answer) -> None:
        if os.getpid() != self._pid:  # A fork of the judge's must not answer too.
            os._exit(0)
        self._set_alarm()
        self._connection.setblocking(True)  # The next call may hold up the loop.
        self._connection.sendall(protocol.frame(message))
        self._connection.setblocking(False)

    def _set_alarm(self) -> None:
        """The service kills a process that is stuck. If the service is frozen, the alarm does."""
        call = next(iter(self._unanswered.values()), None)
        signal.alarm(math.ceil(call.silence_s) + 5 if call else 0)


def main(connection: socket.socket, setup: Setup) -> None:
    connection.set_inheritable(False)
    host, loop = _Host(connection), asyncio.new_event_loop()
    with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):  # The service has gone.
        # Modules load outside the loop, since one may call asyncio.run() as it is imported.
        host.set_up(setup)
        gc.set_threshold(2_000)  # As Python 3.13 has it.
        asyncio.set_event_loop(loop)
        loop.run_until_complete(host.serve())
