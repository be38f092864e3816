"""A server that this service launches, and restarts when it dies."""

import asyncio
import logging
import os
import socket
import time
from abc import abstractmethod
from collections.abc import Sequence

from rolloutd.config import Config
from rolloutd.errors import SetupError
from rolloutd.inference.engines.base import EngineError, ServerInfo
from rolloutd.inference.engines.gpus import showing_only
from rolloutd.inference.engines.ports import hold_port
from rolloutd.inference.engines.remote import Remote
from rolloutd.system.aio import keep_cancellation, run_together
from rolloutd.system.child import Child

log = logging.getLogger(__name__)

_FIRST_BACKOFF_S, _LONGEST_BACKOFF_S = 1.0, 60.0
_STOP_GRACE_S = 5


class Launched(Remote):
    """It goes before a driver among the bases of a class, which sets `_command` and `_env`."""

    _ready_route: str
    _port_count = 1  # The first is for HTTP.
    _command: list[str]

    def __init__(self, config: Config, gpus: Sequence[str]) -> None:
        self._ports = [hold_port() for _ in range(self._port_count)]
        machine, port = socket.gethostname(), self._ports[0].getsockname()[1]
        super().__init__(f"{machine}:{port}", f"http://127.0.0.1:{port}", config)
        self.initial_weights = config.model
        self._env = _loopback_without_proxy() | showing_only(gpus)
        self._log = config.state_dir / "logs" / f"{self.kind.lower()}-{machine}-{port}.log"
        self._startup_timeout_s = config.inference.launch_timeout_s
        self._up = asyncio.Event()
        self._unwanted = asyncio.Event()
        self._ever_up = False

    @abstractmethod
    def _address_flags(self, ports: Sequence[str]) -> list[str]:
        """They go last, so that no other flag overrides them."""

    async def probe(self) -> ServerInfo:
        if not self._up.is_set():
            try:
                await self._send(self._ready_route, {}, None, timeout_s=5)
            except EngineError:
                raise EngineError(f"{self.kind} is not up yet (see {self._log})") from None
            self._up.set()
            self._ever_up = True
        return await super().probe()  # type: ignore[safe-super] # It is the driver's.

    def restart(self) -> None:
        if self._up.is_set():
            self._unwanted.set()

    async def _keep_up(self) -> None:
        try:
            await self._launch_again_and_again()
        finally:
            self._let_ports_go()

    async def _launch_again_and_again(self) -> None:
        backoff_s, may_move = _FIRST_BACKOFF_S, True
        while True:
            started = time.monotonic()
            with keep_cancellation():
                ending = await self._run_once()
            if (may_move or self._ever_up) and "already in use" in ending.lower():
                may_move = False
                self._move_to_other_ports()
            elif not self._ever_up:
                raise SetupError(f"{self.kind} did not start: it {ending}")
            if time.monotonic() - started > 10 * _LONGEST_BACKOFF_S:
                backoff_s = _FIRST_BACKOFF_S
            log.warning("worker %s %s; restarting it in %g s", self.name, ending, backoff_s)
            await asyncio.sleep(backoff_s)
            backoff_s = min(2 * backoff_s, _LONGEST_BACKOFF_S)

    def _move_to_other_ports(self) -> None:
        others = [hold_port() for _ in self._ports]
        self._let_ports_go()
        self._ports, self._url = others, f"http://127.0.0.1:{others[0].getsockname()[1]}"
        log.warning("another program took a port of worker %s, now at %s", self.name, self._url)

    def _let_ports_go(self) -> None:
        for holder in self._ports:
            holder.close()

    async def _run_once(self) -> str:
        """Runs the server until it ends or must be ended, and says which."""
        log.info("launching worker %s, which logs to %s", self.name, self._log)
        address = self._address_flags([str(holder.getsockname()[1]) for holder in self._ports])
        server = await Child.start(
            [*self._command, *address], log=self._log, grace_s=_STOP_GRACE_S, env=self._env
        )
        try:
            await run_together(server.wait(), self._until_unwanted())
            return server.describe_exit() if server.exited else "stopped responding"
        except TimeoutError:
            return f"was not ready after {self._startup_timeout_s:g} s (see {self._log})"
        finally:
            self._up.clear()
            self._unwanted.clear()
            await server.stop()
            self._up.clear()  # A probe may have reached it while it was stopping.

    async def _until_unwanted(self) -> None:
        async with asyncio.timeout(self._startup_timeout_s):
            await self._up.wait()
        await self._unwanted.wait()


def _loopback_without_proxy() -> dict[str, str]:
    """A server may warm up by calling itself, and exit if a proxy takes that call."""
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    hosts = listed if listed == "*" else ",".join(filter(None, (listed, "127.0.0.1,localhost")))
    return {"no_proxy": hosts, "NO_PROXY": hosts}
