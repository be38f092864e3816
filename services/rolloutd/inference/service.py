"""Puts the inference service together."""

import asyncio
import resource
import time
from collections.abc import Sequence
from contextlib import closing

from rolloutd.config import Config
from rolloutd.errors import SetupError
from rolloutd.inference.agents.base import Agent, Host
from rolloutd.inference.agents.held_folder import HeldFolder
from rolloutd.inference.agents.registry import load_agent
from rolloutd.inference.agents.slots import Slots
from rolloutd.inference.agents.workdirs import remove_abandoned
from rolloutd.inference.buffer_stream import BufferStream
from rolloutd.inference.endpoint.frozen import frozen_models
from rolloutd.inference.endpoint.server import Server
from rolloutd.inference.engines.selection import select_engines
from rolloutd.inference.jobs.job import Resources
from rolloutd.inference.probes import serve_probes
from rolloutd.inference.reloads import Reloads
from rolloutd.inference.teacher.pool import open_teachers
from rolloutd.inference.workers.copies import Copies
from rolloutd.inference.workers.footprint import Footprint
from rolloutd.inference.workers.tensor_names import TensorNames
from rolloutd.inference.workers.trial import trial_prompt
from rolloutd.inference.workers.worker import Worker
from rolloutd.model.files import ModelFiles
from rolloutd.plugins import lookup
from rolloutd.plugins.pool import open_plugins
from rolloutd.sandbox.running import Sandboxes
from rolloutd.system.aio import run_side_by_side, run_together
from rolloutd.system.cores import usable_cores

_OPEN_FILES = 65_536  # Each request in flight holds a socket.
_PROGRAMS_A_CORE = 8  # A program mostly waits for the model.


async def run_inference(config: Config, model: ModelFiles, buffer_address: str) -> None:
    """Works for the buffer until cancelled, and then hands its groups back."""
    config = config.for_context(model.context_length)
    agents = load_agents(config, model)
    _allow_many_sockets()
    dirty = asyncio.Event()
    engines = await asyncio.to_thread(select_engines, config, model)
    names = TensorNames(config.model, enabled=config.inference.weights_check.names)
    trial = trial_prompt(model)
    footprints = {task.name: Footprint(task) for task in config.all_tasks}
    trained = [footprints[task.name] for task in config.tasks]

    def paths_in_use() -> list[str]:
        return [path for w in workers for path in (w.server.order.path, w.loader.path)]

    copies = Copies(config.state_dir / "deltas", config.inference.load_timeout_s, paths_in_use)
    workers = [Worker(one, config, names, copies, trial, trained, dirty.set) for one in engines]
    programs = config.inference.max_programs or _PROGRAMS_A_CORE * usable_cores()
    host = Host(Server(config), Slots(programs), frozen_models(config, dirty.set))
    await asyncio.to_thread(remove_abandoned)
    async with (
        open_plugins(config, on_outage=dirty.set) as plugins,
        open_teachers(config, model, dirty.set) as teachers,
        host.serving(),
        Sandboxes(config) as sandboxes,
    ):
        resources = Resources(
            config, model, workers, plugins, agents, teachers, host, footprints, sandboxes
        )
        stream = BufferStream(buffer_address, Reloads(resources, load_agents), dirty)

        async def serve() -> None:
            try:
                if config.inference.urls:
                    await _reach_one(workers, config.inference.attach_timeout_s)
                await asyncio.Future()
            finally:
                await stream.hand_back()

        def is_ready() -> bool:
            return stream.connected and any(w.state not in ("starting", "failed") for w in workers)

        async with serve_probes(config, is_ready):
            scorers = {server for pool in teachers.values() for server in pool.servers}
            servers = run_side_by_side([*(w.run() for w in workers), *(s.run() for s in scorers)])
            with closing(copies):
                await run_together(servers, stream.run(), serve())


async def _reach_one(workers: Sequence[Worker], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while not any(worker.server.info or worker.server.in_use_since for worker in workers):
        if time.monotonic() > deadline:
            cause = workers[0].server.error or "no answer"
            raise SetupError(f"none of inference.urls answered within {timeout_s:g} s: {cause}")
        await asyncio.sleep(0.1)


def load_agents(config: Config, model: ModelFiles) -> dict[str, Agent]:
    """By task. It also checks what else a task asks of the model."""
    lookup.hold(config.own_sources)
    agents = {}
    for task in config.all_tasks:
        try:
            files = config.own_code[task.name, "agent"]
            held = HeldFolder(config.folder, files, config.state_dir / "code")
            agents[task.name] = load_agent(task, model, config, held)
            if task.return_routed_experts and not model.experts_per_token:
                raise ValueError("return_routed_experts needs a mixture-of-experts model")
            model.check_ids(task.sampling.stop_token_ids)
        except ValueError as error:
            raise SetupError(f"task {task.name}: {error}") from None
    return agents


def _allow_many_sockets() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
