"""Runs the checks in order, and leaves out those that an earlier failure makes pointless."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from importlib.util import find_spec

from rolloutd.config import Config
from rolloutd.doctor import machine
from rolloutd.doctor.adapter import check_adapter
from rolloutd.doctor.examination import STOP_THE_RUN, Examination
from rolloutd.doctor.findings import Failed, Finding, Result, Skipped
from rolloutd.errors import Error, SetupError
from rolloutd.inference.engines.base import EngineError
from rolloutd.inference.engines.gpus import visible_gpus
from rolloutd.inference.engines.selection import sampling_fault, select_engines
from rolloutd.model.files import ModelFiles
from rolloutd.system.aio import run_side_by_side, run_together

_REMEDIES = {
    "redis": "Check redis_url, and that server's settings.",
    "ports": "Stop what listens there, or change that setting.",
    "gpus": "Check CUDA_VISIBLE_DEVICES, inference.tensor_parallel_size and the servers' flags.",
    "start": "Read the server's log, and check inference.urls or the servers' flags.",
    "generation": "Read the server's log. In float16, try --dtype bfloat16.",
    "abort": "Let aborts reach the server itself, or raise inference.abort_timeout_s.",
    "reload": (
        "The server needs the model at the same path, and inference.admin_api_key. One that "
        "quantizes while loading can generate data, but cannot train."
    ),
    "release": "Give the server a smaller share of the memory, or do without release_memory.",
    "broadcast": (
        "Open the way from the servers to this machine, set NCCL_SOCKET_IFNAME or "
        "GLOO_SOCKET_IFNAME, or update from a folder."
    ),
    "adapter": "Check the server's LoRA flags, and that it can read state_dir.",
}


class Doctor:
    def __init__(
        self, config: Config, model: ModelFiles, on_finding: Callable[[Finding], None]
    ) -> None:
        self.findings: list[Finding] = []
        unused = "broadcast" if config.inference.lora else "adapter"
        self._checks = [name for name in _REMEDIES if name != unused]
        self._config = config
        self._model = model
        self._on_finding = on_finding
        self._examinations: list[Examination] = []

    @property
    def passed(self) -> bool:
        results = [finding.result for finding in self.findings]
        return len(results) == len(self._checks) and "failed" not in results

    async def run(self) -> None:
        """Every check gets a finding."""
        await self._check("redis", lambda: machine.check_redis(self._config))
        await self._check("ports", lambda: machine.check_ports(self._config))
        if await self._check("gpus", self._choose_engines):
            servers = run_side_by_side(examination.run() for examination in self._examinations)
            try:
                await run_together(servers, self._check_engines())
            except SetupError as error:  # A launched server did not start.
                self._note(Finding("start", "failed", str(error), _REMEDIES["start"]))
        for name in self._checks[len(self.findings) :]:
            cause = [finding.check for finding in self.findings if finding.result == "failed"][-1]
            self._note(Finding(name, "skipped", f"{cause} failed"))

    async def _choose_engines(self) -> str:
        config = self._config
        if run := await machine.run_using_engines(config):
            raise Failed(f"the live run '{run}' is using these engines", STOP_THE_RUN)
        if fault := sampling_fault(config, self._model):
            raise Failed(fault, "Change that task, or inference.engine.")
        engines = await asyncio.to_thread(select_engines, config, self._model)
        self._examinations = [Examination(engine, config, self._model) for engine in engines]
        if config.inference.urls:
            raise Skipped("attached servers have their own")
        gpus = await asyncio.to_thread(visible_gpus)
        kind = engines[0].kind
        return f"{len(gpus)} visible, for {len(engines)} {kind} worker{'s' * (len(engines) > 1)}"

    async def _check_engines(self) -> None:
        def on_each(check: Callable[[Examination], Awaitable[str]]) -> Callable[[], Awaitable[str]]:
            return lambda: _on_each(self._examinations, check)

        if not await self._check("start", on_each(Examination.reach)):
            return
        if not await self._check("generation", on_each(Examination.check_generation)):
            return
        await self._check("abort", on_each(Examination.check_abort))
        # The last two spoil the weights, so they run only where a reload can mend them.
        if not await self._check("reload", on_each(Examination.check_reload)):
            return
        if not await self._check("release", on_each(Examination.check_release)):
            return
        if self._config.inference.lora:
            await self._check("adapter", on_each(lambda one: check_adapter(one, self._config)))
        else:
            await self._check("broadcast", self._check_broadcast)

    async def _check_broadcast(self) -> str:
        if find_spec("torch") is None:
            raise Skipped("sending tensors needs torch, which is not installed here")

        from rolloutd.doctor.broadcast import check_broadcast

        return await check_broadcast(self._examinations, self._config)

    async def _check(self, name: str, check: Callable[[], Awaitable[str]]) -> bool:
        """Gives False if it failed."""
        settings, began = self._config.inference, time.monotonic()
        limit_s = settings.load_timeout_s + settings.launch_timeout_s * (name == "start")

        def note(result: Result, detail: str, remedy: str = "") -> bool:
            self._note(Finding(name, result, detail, remedy, round(time.monotonic() - began, 2)))
            return result != "failed"

        try:
            return note("ok", await asyncio.wait_for(check(), limit_s))
        except Skipped as reason:
            return note("skipped", str(reason))
        except Failed as failure:
            return note("failed", str(failure), failure.remedy or _REMEDIES[name])
        except (Error, EngineError, OSError) as error:
            late = isinstance(error, TimeoutError)
            detail = f"it did not end within {limit_s:g} s" if late else str(error)
            return note("failed", detail, _REMEDIES[name])

    def _note(self, finding: Finding) -> None:
        self.findings.append(finding)
        self._on_finding(finding)


async def _on_each(
    examinations: Sequence[Examination], check: Callable[[Examination], Awaitable[str]]
) -> str:
    """Gives the first engine's result if all pass. Otherwise it names each that did not."""
    results = await asyncio.gather(*map(check, examinations), return_exceptions=True)
    failures = {}
    for examination, result in zip(examinations, results, strict=True):
        if isinstance(result, Failed | EngineError):
            failures[examination.engine.name] = result
        elif isinstance(result, BaseException) and not isinstance(result, Skipped):
            raise result
    if failures:
        first = next(iter(failures.values()))
        raise Failed(f"{', '.join(failures)}: {first}", getattr(first, "remedy", ""))
    if skipped := next((result for result in results if isinstance(result, Skipped)), None):
        raise skipped
    return f"{results[0]}" + (f" (the first of {len(results)})" if len(results) > 1 else "")
