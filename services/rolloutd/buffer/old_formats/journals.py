"""The journals of release 0.1.0.

It wrote an entry for each `reply`, where today one stands for all between two turns. Its
`multi_turn` agent stored an environment's reply without the metadata.
"""

import json
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from rolloutd.buffer.state.ledger import Ledger
from rolloutd.buffer.state.records import GroupRecord, RolloutRecord, RunRecord
from rolloutd.buffer.store import codec
from rolloutd.buffer.store.store import Store
from rolloutd.config import Config
from rolloutd.core.payloads import read_stored
from rolloutd.v1 import rollout_pb2 as pb

_PART_BYTES, _PART_GROUPS = 8 << 20, 500


def convert(run: RunRecord, config: Config, task_name: str, rollout: pb.Rollout) -> bool:
    """Gives whether the rollout has changed."""
    if not rollout.journal:
        return False
    is_multi_turn = _agent_of(run, config, task_name) == "multi_turn"
    old = list(map(json.loads, rollout.journal))
    new: list[dict[str, Any]] = []
    last_step: dict[str, Any] = {}
    for entry in map(dict, old):
        if "reply" in entry and "reply" in last_step:
            last_step["reply"] = entry["reply"]
            continue
        if "reply" in entry or "turn" in entry:
            last_step = entry
        elif is_multi_turn and not isinstance(entry.get("result", {}), dict):
            entry["result"] = {"reply": entry["result"], "metadata": {}}
        new.append(entry)
    if new != old:
        rollout.journal[:] = map(json.dumps, new)
    return new != old


async def convert_stored(store: Store, ledger: Ledger) -> None:
    run, config = ledger.run, ledger.config
    begun = [
        group
        for group in ledger.groups.values()
        if any(map(_is_begun, group.rollouts))
        and _agent_of(run, config, group.task_name) != "single_turn"
    ]

    def converted(
        group: GroupRecord, record: RolloutRecord, stored: Mapping[str, bytes]
    ) -> RolloutRecord:
        if not _is_begun(record):
            return record
        with codec.still_stored(group):
            rollout = read_stored([stored[name] for name in record.payloads], record.delta_size)
        if not convert(run, config, group.task_name, rollout):
            return record
        return ledger.stage_rollout(group.key, record, rollout.SerializeToString())

    for part in codec.in_parts(begun, _PART_BYTES, _PART_GROUPS):
        for group, stored in zip(part, await store.pieces.read(part), strict=True):
            rollouts = tuple(converted(group, record, stored) for record in group.rollouts)
            if rollouts != group.rollouts:
                ledger.put(replace(group, rollouts=rollouts))
        await store.commit(ledger)


def _is_begun(record: RolloutRecord) -> bool:
    return bool(record.payload) and not record.finished


def _agent_of(run: RunRecord, config: Config, task_name: str) -> str:
    """The agent that wrote the task's journals, which the config may since have replaced."""
    if (task := run.tasks.get(task_name)) and "agent" in task.fingerprint:
        return task.fingerprint["agent"].partition("#")[0]
    return next((own.agent.name for own in config.all_tasks if own.name == task_name), "")
