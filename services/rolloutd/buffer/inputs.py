"""All that a buffer process has from the config's files. It outlasts the process's leases."""

import asyncio
import logging

from rolloutd.buffer.datasets.catalog import Datasets
from rolloutd.buffer.puts.preparer import Preparer
from rolloutd.config.reloading import read_anew
from rolloutd.errors import SetupError
from rolloutd.plugins.pool import PluginPool

log = logging.getLogger(__name__)


class Inputs:
    def __init__(self, datasets: Datasets, filters: PluginPool) -> None:
        self.datasets, self._filters = datasets, filters
        self.preparer = Preparer(datasets.config, datasets.model, filters)

    async def read_anew(self) -> "Inputs":
        """Changes nothing here. Raises SetupError. Close what it gives, even after `take`."""
        model = self.datasets.model
        config = await asyncio.to_thread(read_anew, self.datasets.config, model.context_length)
        datasets = await asyncio.to_thread(Datasets, config, model)
        return Inputs(datasets, await self._filters.opened_anew(config))

    def take(self, fresh: "Inputs") -> None:
        """`fresh` is left with the old filters."""
        self._filters, fresh._filters = fresh._filters, self._filters
        self.datasets.become(fresh.datasets)
        self.preparer.follow(self.datasets.config, self._filters)

    async def catch_up(self, reloaded_as: str) -> None:
        """For a process that takes the lead, and may have stood by during a reload."""
        if reloaded_as in ("", self.datasets.checksum):
            return
        try:
            fresh = await self.read_anew()
        except SetupError as error:  # The run then stops for a decision, as after any change.
            log.error("cannot follow the run's last reload: %s", error)
        else:
            self.take(fresh)
            await fresh.aclose()

    async def aclose(self) -> None:
        await self._filters.close()
