"""A service's side of a reload. New judges load beside the running ones, until it is decided."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from rolloutd.config import Config
from rolloutd.config.fingerprint import fingerprint, flat, node_settings
from rolloutd.config.reloading import read_anew
from rolloutd.config.task import Task
from rolloutd.errors import Error, SetupError, brief
from rolloutd.inference.agents.base import Agent
from rolloutd.inference.jobs.job import Resources
from rolloutd.model.files import ModelFiles
from rolloutd.plugins.pool import open_plugins
from rolloutd.plugins.tools import server_settings
from rolloutd.plugins.trials import try_plugins
from rolloutd.redaction import redact
from rolloutd.system.aio import run_side_by_side
from rolloutd.v1 import worker_pb2 as pb
from rolloutd.v1.rollout_pb2 import Group

log = logging.getLogger(__name__)

_TRIALS_S = 60

LoadAgents = Callable[[Config, ModelFiles], Mapping[str, Agent]]


class Loaded(NamedTuple):
    resources: Resources
    fingerprint: dict[str, str]


class Reloads:
    """Owns the plugins of `current`, and of the reload that is not decided yet."""

    def __init__(self, resources: Resources, load_agents: LoadAgents) -> None:
        self.current = Loaded(resources, _fingerprint(resources.config, resources.model))
        self._load_agents = load_agents
        self._loading: asyncio.Task[Loaded] | None = None

    async def prepare(self, trials: Sequence[Group] = ()) -> pb.OfferReply:
        """Reads the files. The reply has their fingerprint, or why they cannot be used."""
        await self.end(use=False)
        loading = self._loading = asyncio.create_task(self._load(trials))
        await asyncio.wait([loading])
        if loading.cancelled():
            return pb.OfferReply(refusal="the reload was given up")
        if error := loading.exception():
            cause = str(error) if isinstance(error, Error) else brief(error)
            return pb.OfferReply(refusal=redact(cause).encode(errors="replace").decode())
        return pb.OfferReply(fingerprint=loading.result().fingerprint)

    async def end(self, *, use: bool) -> None:
        """Goes on with what was prepared, or lets go of it."""
        loading, self._loading = self._loading, None
        if loading is None:
            return
        if loading.cancel():
            await asyncio.wait([loading])
        if not (loading.cancelled() or loading.exception()):
            unused = loading.result()
            if use:
                self.current, unused = unused, self.current
            await unused.resources.plugins.close()

    async def close(self) -> None:
        await self.end(use=False)
        await self.current.resources.plugins.close()

    async def _load(self, trials: Sequence[Group]) -> Loaded:
        old = self.current.resources
        config = await asyncio.to_thread(read_anew, old.config, old.model.context_length)
        # An agent's code stays, but it must follow the dataset's template and private columns.
        agents = await asyncio.to_thread(self._load_agents, config, old.model)
        own = await asyncio.to_thread(_fingerprint, config, old.model)
        await old.sandboxes.prepare(config)
        if trials:
            await _try_all(config, old.model, trials)
        plugins = await old.plugins.opened_anew(config)
        return Loaded(replace(old, config=config, agents=agents, plugins=plugins), own)


async def _try_all(config: Config, model: ModelFiles, trials: Sequence[Group]) -> None:
    """Raises SetupError. A judge that is only slow passes, before the buffer's wait ends."""
    limit_s = min(_TRIALS_S, config.production.stall_timeout_s / 2)

    async def try_task(task: Task) -> None:
        prompts = [prompt for prompt in trials if prompt.task_name == task.name]
        if failure := await try_plugins(pool, task, model, prompts):
            words = f"at row {failure.row} of task {task.name}, {failure}"
            if not failure.excuse:
                raise SetupError(words)
            log.warning("%s", words)

    async with open_plugins(config, on_outage=None) as pool:
        try:
            await asyncio.wait_for(run_side_by_side(map(try_task, config.all_tasks)), limit_s)
        except TimeoutError:
            log.warning("the reload goes on, though its trials took over %g s", limit_s)


def _fingerprint(config: Config, model: ModelFiles) -> dict[str, str]:
    return flat(fingerprint(config, model)) | node_settings(config, model) | server_settings(config)
