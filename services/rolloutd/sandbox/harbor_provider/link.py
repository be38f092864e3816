"""The service's end of the pipes to `worker.py`."""

import asyncio
import contextlib
import itertools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from rolloutd.sandbox.harbor_provider import worker
from rolloutd.system.child import open_log, start_tethered

_GRACE_S = 150  # For the worker to remove its sandboxes.
_NO_TELEMETRY = {
    "HARBOR_TELEMETRY": "0",
    "DO_NOT_TRACK": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OTEL_SDK_DISABLED": "true",
    "SKYPILOT_DISABLE_USAGE_COLLECTION": "1",
    "WANDB_ERROR_REPORTING": "false",
    "DOCKER_CLI_HINTS": "false",
}


class Failed(Exception):
    """A call raised in the worker. `kind` names the class."""

    def __init__(self, kind: str, text: str) -> None:
        super().__init__(text or kind)
        self.kind = kind


class WorkerEnded(Failed):
    def __init__(self, log: Path) -> None:
        super().__init__("WorkerEnded", f"the process that runs Harbor has ended (see {log})")


def worker_env(ours: Mapping[str, str]) -> dict[str, str]:
    """A task's compose file can read these variables, so the run's token is not among them."""
    return {k: v for k, v in ours.items() if not k.startswith("ROLLOUTD_")} | _NO_TELEMETRY


class Link:
    def __init__(self, process: asyncio.subprocess.Process, log: Path) -> None:
        assert process.stdin
        assert process.stdout
        self._process, self._calls, self._log = process, process.stdin, log
        self._ids = itertools.count()
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._reader = asyncio.create_task(self._read(process.stdout))

    @classmethod
    async def start(cls, python: str, *, scratch: Path, log: Path, lock: int) -> Self:
        """`lock` stays open until the worker has ended."""
        with open_log(log) as output:
            process = await start_tethered(
                [python, "-E", "-P", worker.__file__],
                _GRACE_S,
                share_input=True,
                stdout=asyncio.subprocess.PIPE,
                stderr=output,
                env=worker_env(os.environ) | {"TMPDIR": str(scratch)},
                limit=worker.LINE_BYTES,
                pass_fds=[lock],
            )
        return cls(process, log)

    @property
    def has_ended(self) -> bool:
        return self._reader.done()

    async def call(self, method: str, **arguments: Any) -> Any:
        """Raises `Failed`. The worker finishes a call even if its caller is cancelled."""
        if self.has_ended or self._calls.is_closing():
            raise WorkerEnded(self._log)
        call = {"id": (number := next(self._ids)), "method": method, "arguments": arguments}
        self._calls.write(json.dumps(call, default=str).encode() + b"\n")
        answer = self._waiting[number] = asyncio.get_running_loop().create_future()
        try:
            return await answer
        finally:
            del self._waiting[number]

    async def _read(self, answers: asyncio.StreamReader) -> None:
        try:
            while (line := await answers.readline()).endswith(b"\n"):
                with contextlib.suppress(KeyError, asyncio.InvalidStateError):  # The caller left.
                    answer = json.loads(line)
                    waiting = self._waiting[answer["id"]]
                    if "kind" in answer:
                        waiting.set_exception(Failed(answer["kind"], answer["error"]))
                    else:
                        waiting.set_result(answer["result"])
        finally:
            for waiting in self._waiting.values():
                if not waiting.done():
                    waiting.set_exception(WorkerEnded(self._log))

    async def close(self) -> None:
        """Returns once the worker has removed its sandboxes, or has run out of time for that."""
        self._calls.close()
        await self._process.wait()
        await self._reader
