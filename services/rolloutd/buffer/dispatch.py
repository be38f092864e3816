"""Turns what admission allows into drawn prompts and leases."""

import asyncio
from collections import deque
from collections.abc import Mapping

from rolloutd.buffer.fleet import Fleet, Service
from rolloutd.buffer.prompts.source import PromptSource
from rolloutd.buffer.rules import admission, lifecycle
from rolloutd.buffer.rules.ledger import Ledger
from rolloutd.buffer.rules.plan import Plan
from rolloutd.buffer.rules.records import GroupRecord

# Small rounds let the engines start while later prompts are still being tokenized.
_GROUPS_A_ROUND = 32


async def draw_prompts(
    ledger: Ledger, plan: Plan, sources: Mapping[str, PromptSource], now: float
) -> bool:
    """Draws what the tasks may start but do not hold. Returns whether any cursor moved."""
    moved = False
    for task in plan.tasks:
        if count := admission.admit(ledger, task, _GROUPS_A_ROUND).new_prompts:
            record, moved = ledger.task(task.name), True
            draw = sources[task.name].draw
            prompts, record.cursor = await asyncio.to_thread(draw, record.cursor, count)
            for prompt in prompts:
                lifecycle.add(ledger, task.name, prompt.payload, prompt.session_ids, now)
    return moved


def lease_groups(
    ledger: Ledger, plan: Plan, fleet: Fleet, now: float
) -> list[tuple[Service, GroupRecord]]:
    """Gives the neediest task's next group to the roomiest service, for one round."""
    queues = [
        (task, deque(admission.admit(ledger, task, _GROUPS_A_ROUND).groups)) for task in plan.tasks
    ]
    leased: list[tuple[Service, GroupRecord]] = []
    while len(leased) < _GROUPS_A_ROUND and (service := fleet.roomiest()):
        waiting = [(task, queue) for task, queue in queues if queue]
        if not waiting:
            break
        _, queue = min(waiting, key=lambda entry: admission.need(ledger, entry[0]))
        leased.append((service, lifecycle.lease(ledger, queue.popleft(), service.service_id, now)))
    return leased
