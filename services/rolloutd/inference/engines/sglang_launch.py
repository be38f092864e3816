"""An SGLang server that this service launches, and restarts when it dies."""

import asyncio
import logging
import os
import random
import secrets
import socket
import sys
import time
from collections.abc import Sequence

from rolloutd.config import Config
from rolloutd.errors import SetupError
from rolloutd.inference.engines.base import EngineError, ServerInfo
from rolloutd.inference.engines.sglang import SGLang
from rolloutd.processes import Child
from rolloutd.tasks import keep_cancellation, run_together

log = logging.getLogger(__name__)

STARTUP_TIMEOUT_S = 1_800  # It may have to download a model and capture CUDA graphs.
_FIRST_BACKOFF_S, _LONGEST_BACKOFF_S = 1.0, 60.0
_STOP_GRACE_S = 5
_PORTS = range(20_000, 32_000)  # Below the ports that the kernel gives to outgoing connections.


class LaunchedSGLang(SGLang):
    def __init__(self, config: Config, gpus: Sequence[str]) -> None:
        settings, port = config.inference, _free_port()
        given = settings.admin_api_key
        admin_key = given.get_secret_value() if given else secrets.token_urlsafe()
        super().__init__(
            f"{socket.gethostname()}:{port}",
            f"http://127.0.0.1:{port}",
            api_key=settings.api_key.get_secret_value() if settings.api_key else None,
            admin_api_key=admin_key,
            abort_timeout_s=settings.abort_timeout_s,
        )
        self.initial_weights = config.model
        wants_experts = any(task.return_routed_experts for task in config.all_tasks)
        self._command = [
            *(settings.sglang_command or (sys.executable, "-m", "sglang.launch_server")),
            *("--model-path", config.model, "--host", "127.0.0.1", "--port", str(port)),
            *("--tp-size", str(settings.tensor_parallel_size), "--incremental-streaming-output"),
            *["--trust-remote-code"] * config.trust_remote_code,
            *(["--enable-return-routed-experts"] if wants_experts else []),
            *["--enable-memory-saver"] * (settings.memory_saver or settings.start_released),
            *settings.sglang_args,
        ]
        # The key goes in the environment, as every user of the machine can read a command line.
        self._env = {"SGLANG_ADMIN_API_KEY": admin_key} | _loopback_without_proxy()
        if gpus:
            self._env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        self._log = config.state_dir / "logs" / f"sglang-{socket.gethostname()}-{port}.log"
        self._startup_timeout_s = settings.startup_timeout_s or STARTUP_TIMEOUT_S
        self._up = asyncio.Event()
        self._unwanted = asyncio.Event()
        self._ever_up = False

    async def probe(self) -> ServerInfo:
        if not self._up.is_set():
            try:
                await self._send("/ready", {}, None, timeout_s=5)
            except EngineError:
                raise EngineError(f"SGLang is not up yet (see {self._log})") from None
            self._up.set()
            self._ever_up = True
        return await super().probe()

    def restart(self) -> None:
        if self._up.is_set():
            self._unwanted.set()

    async def _keep_up(self) -> None:
        backoff_s = _FIRST_BACKOFF_S
        while True:
            started = time.monotonic()
            with keep_cancellation():
                ending = await self._run_once()
            if not self._ever_up:
                raise SetupError(f"SGLang did not start: it {ending}")
            if time.monotonic() - started > 10 * _LONGEST_BACKOFF_S:
                backoff_s = _FIRST_BACKOFF_S
            log.warning("worker %s %s; restarting it in %g s", self.name, ending, backoff_s)
            await asyncio.sleep(backoff_s)
            backoff_s = min(2 * backoff_s, _LONGEST_BACKOFF_S)

    async def _run_once(self) -> str:
        """Runs the server until it ends or must be ended, and says which."""
        log.info("launching worker %s, which logs to %s", self.name, self._log)
        server = await Child.start(
            self._command, log=self._log, grace_s=_STOP_GRACE_S, env=self._env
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
    """SGLang warms up by calling itself, and exits if a proxy takes that call."""
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    hosts = listed if listed == "*" else ",".join(filter(None, (listed, "127.0.0.1,localhost")))
    return {"no_proxy": hosts, "NO_PROXY": hosts}


def _free_port() -> int:
    """A random choice, as SGLang binds late and another service here may be choosing too."""
    for port in random.sample(_PORTS, 100):
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port
    raise SetupError(f"found no free port for SGLang between {_PORTS.start} and {_PORTS.stop}")
