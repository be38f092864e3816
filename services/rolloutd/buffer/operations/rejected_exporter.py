"""Writes filtered and failed groups to files. A group stays in Redis until that has worked."""

import asyncio
import logging
from functools import partial
from itertools import islice

import pyarrow as pa

from rolloutd.buffer.loop.scheduler import Scheduler
from rolloutd.buffer.operations.exporter import RETRY_S, write_groups
from rolloutd.buffer.rules import rejected
from rolloutd.buffer.store import codec
from rolloutd.buffer.store.connection import StoreError
from rolloutd.config.services import Export
from rolloutd.errors import brief
from rolloutd.system.aio import keep_cancellation

log = logging.getLogger(__name__)

_GROUPS_A_FILE = 1_000
_WAIT_S = 30


async def export_rejected(scheduler: Scheduler, settings: Export) -> None:
    """Writes after each batch, when a request for one has failed, and at least every `_WAIT_S`.

    A file is named by the number of its first group's rejection. So a write that is repeated after
    a crash replaces its file, and no group is in two.
    """
    ledger, written_at = scheduler.ledger, None

    def is_time() -> bool:
        is_idle = not (ledger.run.requested or ledger.strategy.runs_ahead)
        has_cause = is_idle or ledger.run.train_step != written_at
        return ledger.unexported_count >= (1 if has_cause else _GROUPS_A_FILE)

    while True:
        await scheduler.mailbox.until(is_time, _WAIT_S)
        groups, step = await scheduler.mailbox.apply(
            lambda: (list(islice(ledger.unexported(), _GROUPS_A_FILE)), ledger.run.next_step)
        )
        if not groups:
            continue
        name = f"rejected/{groups[0].export_number:09}"
        with keep_cancellation():  # An error in closing the file would hide a cancellation.
            try:
                serialize = partial(codec.serialized, train_step=step)
                await write_groups(scheduler, settings, name, groups, serialize)
            except (OSError, pa.ArrowException, StoreError) as error:
                if all(ledger.groups.get(group.group_id) is group for group in groups):
                    log.error("cannot export %d rejected groups: %s", len(groups), brief(error))
                    await asyncio.sleep(RETRY_S)
            else:
                await scheduler.mailbox.apply(partial(rejected.mark_exported, ledger, groups))
                written_at = step - 1
