"""An SGLang server that this service launches, and restarts when it dies."""

import asyncio
import logging
import os
import secrets
import shlex
import socket
import sys
import time
from collections.abc import Mapping, Sequence

from rolloutd.config import Config
from rolloutd.errors import SetupError
from rolloutd.inference.engines.base import EngineError, ServerInfo
from rolloutd.inference.engines.gpus import showing_only
from rolloutd.inference.engines.sglang import lora
from rolloutd.inference.engines.sglang.engine import SGLang
from rolloutd.inference.engines.sglang.flags import Layout, for_other_node
from rolloutd.inference.engines.sglang.ports import hold_port
from rolloutd.model.files import text_config
from rolloutd.system.aio import keep_cancellation, run_together
from rolloutd.system.child import Child

log = logging.getLogger(__name__)

_FIRST_BACKOFF_S, _LONGEST_BACKOFF_S = 1.0, 60.0
_STOP_GRACE_S = 5
_SAVE_GRAPHS = "SGLANG_MEMORY_SAVER_CUDA_GRAPH"


class LaunchedSGLang(SGLang):
    def __init__(self, config: Config, layout: Layout, gpus: Sequence[str]) -> None:
        self._ports = hold_port(), hold_port()  # For HTTP, and for NCCL.
        settings, port = config.inference, self._ports[0].getsockname()[1]
        name, url = f"{socket.gethostname()}:{port}", f"http://127.0.0.1:{port}"
        super().__init__(name, url, settings, spare_key=secrets.token_urlsafe())
        self.initial_weights = config.model
        self._sets_nccl_port = layout.replicas == 1 and not layout.names_nccl_port
        program = settings.sglang_command or (sys.executable, "-m", "sglang.launch_server")
        flags, variables = _flags(config, layout), _variables(config)
        self._command = [*program, *flags]
        # The key goes in the environment, as every user of the machine can read a command line.
        self._env = {"SGLANG_ADMIN_API_KEY": self._admin_key} | _loopback_without_proxy()
        self._env |= showing_only(gpus) | variables
        for node in range(1, layout.nodes):
            _ask_to_start(node, [*program, *for_other_node(flags, node)], variables)
        self._log = config.state_dir / "logs" / f"sglang-{socket.gethostname()}-{port}.log"
        self._startup_timeout_s = settings.launch_timeout_s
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
                raise SetupError(f"SGLang did not start: it {ending}")
            if time.monotonic() - started > 10 * _LONGEST_BACKOFF_S:
                backoff_s = _FIRST_BACKOFF_S
            log.warning("worker %s %s; restarting it in %g s", self.name, ending, backoff_s)
            await asyncio.sleep(backoff_s)
            backoff_s = min(2 * backoff_s, _LONGEST_BACKOFF_S)

    def _move_to_other_ports(self) -> None:
        others = hold_port(), hold_port()
        self._let_ports_go()
        self._ports, self._url = others, f"http://127.0.0.1:{others[0].getsockname()[1]}"
        log.warning("another program took a port of worker %s, now at %s", self.name, self._url)

    def _let_ports_go(self) -> None:
        for holder in self._ports:
            holder.close()

    async def _run_once(self) -> str:
        """Runs the server until it ends or must be ended, and says which."""
        log.info("launching worker %s, which logs to %s", self.name, self._log)
        http, nccl = (str(holder.getsockname()[1]) for holder in self._ports)
        ports = ["--port", http, *["--nccl-port", nccl] * self._sets_nccl_port]
        server = await Child.start(
            [*self._command, *ports], log=self._log, grace_s=_STOP_GRACE_S, env=self._env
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


def _flags(config: Config, layout: Layout) -> list[str]:
    settings = config.inference
    wants_experts = any(task.return_routed_experts for task in config.all_tasks)
    flags = [
        *("--model-path", config.model, "--host", "127.0.0.1"),
        *("--tp-size", str(settings.tensor_parallel_size), "--incremental-streaming-output"),
        *["--trust-remote-code"] * config.trust_remote_code,
        *["--enable-return-routed-experts"] * wants_experts,
        *["--enable-memory-saver"] * settings.saves_memory,
        # Updates bring no weights for a draft model, so its own must survive a release.
        *["--enable-draft-weights-cpu-backup"] * (settings.saves_memory and layout.is_speculative),
    ]
    if settings.lora:
        model_config = text_config(config.model)
        flags += lora.launch_flags(model_config, is_installed_here=not settings.sglang_command)
    return [*flags, *settings.sglang_args]


def _variables(config: Config) -> dict[str, str]:
    variables = {}
    if config.inference.saves_memory:  # Without this, releasing CUDA graphs frees nothing.
        variables[_SAVE_GRAPHS] = os.environ.get(_SAVE_GRAPHS, "1")
    if config.production.keep_cache:  # Only a flush would drop the old weights' image embeddings.
        variables["SGLANG_VLM_CACHE_SIZE_MB"] = "0"
    return variables


def _ask_to_start(node: int, command: Sequence[str], variables: Mapping[str, str]) -> None:
    """The ranks of a server must agree on their flags, including those that the service adds."""
    words = [*(f"{name}={value}" for name, value in variables.items()), *command]
    log.warning("the server spans nodes. On node %d, run: %s", node, shlex.join(words))


def _loopback_without_proxy() -> dict[str, str]:
    """SGLang warms up by calling itself, and exits if a proxy takes that call."""
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    hosts = listed if listed == "*" else ",".join(filter(None, (listed, "127.0.0.1,localhost")))
    return {"no_proxy": hosts, "NO_PROXY": hosts}
