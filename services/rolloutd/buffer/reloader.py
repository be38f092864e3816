"""Reloads the tasks' datasets, judges and filters on every node, or on none.

The buffer and each service first load the new files beside the running ones, while the run goes on.
Only if all have the same, and the judges and filters pass their trials, are the groups recalled.
One commit then brings the files into force, so no group is judged by both the old and the new.
"""

import asyncio
import logging
import math
from contextlib import aclosing

from rolloutd.buffer.datasets.files.generated_rows import FIRST_ROWS
from rolloutd.buffer.datasets.source import PromptSource
from rolloutd.buffer.inputs import Inputs
from rolloutd.buffer.loop.nodes import Service
from rolloutd.buffer.loop.offers import answers_to, offered
from rolloutd.buffer.loop.scheduler import Scheduler
from rolloutd.buffer.operations.service_stream import unlike
from rolloutd.buffer.rules import config_drift
from rolloutd.errors import Conflict, SetupError, Stalled
from rolloutd.plugins.judges.label_check import LabelCheck
from rolloutd.plugins.trials import is_worth_a_trial
from rolloutd.v1.rollout_pb2 import Group
from rolloutd.v1.worker_pb2 import Offer

log = logging.getLogger(__name__)

_SAMPLED_ROWS = 1000


class Reloader:
    def __init__(self, scheduler: Scheduler, inputs: Inputs) -> None:
        self._scheduler, self._inputs = scheduler, inputs
        self._ledger, self._mailbox = scheduler.ledger, scheduler.mailbox

    async def reload(self) -> list[str]:
        """Gives what has changed."""
        try:
            changed = await self._scheduler.weight_sync.serial.run(self._reload)
        except SetupError as error:
            raise SetupError(f"nothing was reloaded: {error}") from None
        log.info("the config was reloaded; changed: %s", ", ".join(changed) or "nothing")
        return changed

    async def _reload(self) -> list[str]:
        ledger, mailbox = self._ledger, self._mailbox
        offer, limit_s = Offer(reload=True), ledger.config.production.stall_timeout_s
        async with aclosing(await self._inputs.read_anew()) as fresh:
            for name, source in fresh.datasets.sources.items():
                if fresh.datasets.fingerprints[name] != ledger.fingerprints[name]:
                    offer.trials.extend(await asyncio.to_thread(_trials_of, source))
            await answers_to(offer, lambda: offered(offer, self._connected()), mailbox, limit_s)
            try:
                self._check_replies(offer, fresh)
                with self._scheduler.recalling():
                    if not await mailbox.until(lambda: not ledger.running(), limit_s):
                        raise Stalled(f"nothing was reloaded: groups ran on for {limit_s:g} s")
                    return await mailbox.apply(lambda: self._commit(offer, fresh))
            except (SetupError, Stalled, Conflict):
                await mailbox.apply(lambda: self._tell(reloaded=False))
                raise

    def _commit(self, offer: Offer, fresh: Inputs) -> list[str]:
        scheduler, new = self._scheduler, fresh.datasets
        self._check_replies(offer, fresh)  # Another service may have connected meanwhile.
        now, void = scheduler.clock(), scheduler.fleet.void_lease
        changed = config_drift.reload(
            self._ledger, new.config, new.fingerprints, new.checksum, now, void
        )
        self._inputs.take(fresh)
        scheduler.follow_sources()
        self._tell(reloaded=True)
        return changed

    def _check_replies(self, offer: Offer, fresh: Inputs) -> None:
        new = fresh.datasets
        for service in self._connected():
            reply, name = service.offer_reply, f"inference service {service.service_id}"
            if not service.has_answered(offer):
                raise SetupError(f"{name} has not loaded its files in time, or has just connected")
            if reply.refusal:
                raise SetupError(f"{name}: {reply.refusal}")
            if faults := unlike(reply.fingerprint, new.fingerprints, new.node_settings):
                raise SetupError(f"{name} says that its files are not the buffer's: {faults}")

    def _tell(self, *, reloaded: bool) -> None:
        for service in self._connected():
            service.pending.reloaded = reloaded

    def _connected(self) -> list[Service]:
        return [service for service in self._scheduler.fleet.services.values() if service.outbox]


def _trials_of(source: PromptSource) -> list[Group]:
    """Prompts for the nodes to try. Raises SetupError if the judge can read no sampled label."""
    task, count = source.maker.task, len(source.files)
    count = min(count, FIRST_ROWS) if task.dataset.generator else count
    numbers = range(0, count, math.ceil(count / _SAMPLED_ROWS))
    check, faults = LabelCheck(task.judge), []
    trials: list[Group] = []
    for number in numbers:
        try:
            row = source.row_of(number, ())
            read = check.read(row.label, row.data_source, row.metadata, row.messages)
        except ValueError as error:  # One bad row fails only its own group.
            faults.append(f"{source.files.where(number)}: the judge of task {task.name} {error}")
            continue
        if is_worth_a_trial(task, read, row.data_source, [one.data_source for one in trials]):
            made = (one for one in source.prompts([number], epoch=0) if not one.error)
            trials += [Group.FromString(prompt.payload) for prompt in made]
    if len(faults) == len(numbers):
        raise SetupError(faults[0])
    for trial in trials:
        trial.task_name = task.name
    return trials
