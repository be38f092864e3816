"""The groups of formats 1 and 2.

Their pieces lay in the slot of the run's records, under the group's id. In format 1, a record also
has no sizes, row or epoch, and each piece after a rollout's first is a Rollout of its own with the
tokens that came next.
"""

import logging
from collections.abc import Mapping

from msgspec.structs import replace

from rolloutd.buffer.state.ledger import Ledger
from rolloutd.buffer.state.records import FORMAT_VERSION, GroupRecord, RolloutRecord
from rolloutd.buffer.store import codec
from rolloutd.buffer.store.connection import store_errors
from rolloutd.buffer.store.keys import Keys
from rolloutd.buffer.store.store import Store
from rolloutd.core.payloads import add_deltas
from rolloutd.v1 import rollout_pb2 as pb

log = logging.getLogger(__name__)

PART_GROUPS = 32  # A record of format 1 does not say how large its group is.
# A scan may give a key twice, and a request may be sent twice.
_RENAME = "if redis.call('EXISTS', KEYS[1]) == 1 then redis.call('RENAME', KEYS[1], KEYS[2]) end"


async def convert(store: Store, ledger: Ledger) -> None:
    old = [replace(g, key=str(g.group_id)) for g in ledger.groups.values() if not g.key]
    if not old and ledger.run.format_version == FORMAT_VERSION:
        return
    log.info("migrating %d groups to format %d", len(old), FORMAT_VERSION)
    ledger.run.format_version = FORMAT_VERSION
    await store.commit(ledger)  # From here on, an older release refuses the run.
    await _move_pieces(store, Keys(ledger.config.run))
    for start in range(0, len(old), PART_GROUPS):
        part = old[start : start + PART_GROUPS]
        unmeasured = [group for group in part if not group.size]
        for group in part:
            ledger.put(group)
        for group, pieces in zip(unmeasured, await store.pieces.read(unmeasured), strict=True):
            with codec.still_stored(group):
                ledger.put(_measured(ledger, group, pieces))
        await store.commit(ledger)


async def _move_pieces(store: Store, keys: Keys) -> None:
    """No older release took a cluster. Pieces that no record names are collected later."""
    redis, prefix = store.database.records, f"{keys.prefix}payload:"
    with store_errors():
        async for found in store.database.scan(f"{prefix}*"):
            async with redis.pipeline(transaction=False) as pipe:
                for key in found:
                    new = keys.pieces + key.decode().removeprefix(prefix)
                    pipe.eval(_RENAME, 2, key, new)
                await pipe.execute()
        await redis.unlink(*(keys.prefix + name for name in ("trash", "staged", "pending")))


def _measured(ledger: Ledger, group: GroupRecord, pieces: Mapping[str, bytes]) -> GroupRecord:
    def joined(record: RolloutRecord) -> RolloutRecord:
        if not record.pieces:
            return replace(record, size=len(pieces[record.payload])) if record.payload else record
        rollout, *later = (pb.Rollout.FromString(pieces[name]) for name in record.payloads)
        add_deltas(rollout, later)
        return ledger.stage_rollout(group.key, record, rollout.SerializeToString())

    prompt = pb.Group.FromString(data := pieces[group.prompt])
    rollouts = tuple(map(joined, group.rollouts))
    return replace(
        group, prompt_size=len(data), row=prompt.row, epoch=prompt.epoch, rollouts=rollouts
    )
