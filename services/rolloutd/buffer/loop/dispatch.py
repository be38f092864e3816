"""Turns what admission allows into drawn prompts and leases."""

import logging
from collections import deque
from collections.abc import Mapping
from itertools import chain, islice
from typing import Protocol

from rolloutd.buffer.loop.fleet import Fleet
from rolloutd.buffer.loop.nodes import Service
from rolloutd.buffer.rules import admission, draws, lifecycle
from rolloutd.buffer.rules.plan import Plan, plan_batch
from rolloutd.buffer.state.lanes import EVAL_LANE, TRAINER_LANE, eval_lane
from rolloutd.buffer.state.ledger import Ledger
from rolloutd.buffer.state.records import Cursor, GroupRecord, Prompt
from rolloutd.buffer.state.status import Status
from rolloutd.errors import Error, brief

log = logging.getLogger(__name__)

GROUPS_A_ROUND = 32  # Small rounds keep a tick short.

Leased = list[tuple[Service, GroupRecord]]


class PromptQueue(Protocol):
    def take(self, ledger: Ledger, count: int) -> tuple[list[Prompt], Cursor]:
        """Gives up to `count` of a task's next prompts, and the cursor after them."""


def produce(
    ledger: Ledger,
    fleet: Fleet,
    prompts: Mapping[str, PromptQueue],
    now: float,
    *,
    loading: bool = False,
    recalling: bool = False,
    evaluating: str = "",
) -> tuple[Leased, bool]:
    """Recalls, draws and leases one round. Also gives whether another round should follow.

    While weights are `loading`, nothing is leased. `recalling` asks for every lease back.
    """
    plan, may_generate = plan_batch(ledger), admission.may_generate(ledger) and not recalling
    if not (plan and may_generate and admission.is_producing(ledger, plan)):
        plan = None
    is_evaluating = may_generate and bool(evaluating)
    recall_unwanted(ledger, fleet, plan, evaluating=is_evaluating)
    if loading:
        return [], False
    leased = lease_evaluation(ledger, evaluating, fleet, now) if is_evaluating else []
    drew = False
    if plan and not leased and fleet.roomiest():
        drew = draw_prompts(ledger, plan, prompts, now)
        leased = lease_groups(ledger, plan, fleet, now)
    return leased, drew or bool(leased)


def recall_unwanted(ledger: Ledger, fleet: Fleet, plan: Plan | None, *, evaluating: bool) -> None:
    """`plan` is None if nothing should be generated for a batch."""
    wanted = {EVAL_LANE: evaluating, TRAINER_LANE: bool(plan and plan.of_prompts)}
    wanted |= dict.fromkeys(ledger.task_lanes, bool(plan and not plan.of_prompts))
    unwanted = (ledger.queue(lane, Status.RUNNING) for lane in wanted if not wanted[lane])
    for group in chain(ledger.too_stale(), *unwanted):
        fleet.recall(group)


def draw_prompts(ledger: Ledger, plan: Plan, ahead: Mapping[str, PromptQueue], now: float) -> bool:
    """Adds the prompts that the tasks may start, as far as those have been read.

    Returns whether any task moved. A task that cannot draw is suspended, so the next call tries
    again.
    """
    moved = False
    for task in plan.tasks:
        if count := admission.admit(ledger, plan, task, GROUPS_A_ROUND).new_prompts:
            try:
                prompts, cursor = ahead[task.name].take(ledger, count)
            except Exception as error:
                is_known = isinstance(error, Error)
                cause = (str(error) if is_known else brief(error)).encode(errors="replace").decode()
                log.warning("task %s is suspended: %s", task.name, cause, exc_info=not is_known)
                draws.suspend(ledger, task.name, cause)
                moved = True
            else:
                moved |= cursor != ledger.task(task.name).cursor
                draws.add_drawn(ledger, task.name, prompts, cursor, now)
    return moved


def lease_evaluation(ledger: Ledger, task_name: str, fleet: Fleet, now: float) -> Leased:
    """Leases one round of an eval task's groups, the interrupted ones first."""
    lane = eval_lane(task_name)
    waiting = chain(ledger.queue(lane, Status.ABORTED), ledger.queue(lane, Status.INIT))
    leased: Leased = []
    for group in list(islice(waiting, GROUPS_A_ROUND)):
        if service := fleet.roomiest(task_name):
            leased.append(_lease(ledger, group, fleet.service_for(group, service), now))
    return leased


def lease_groups(ledger: Ledger, plan: Plan, fleet: Fleet, now: float) -> Leased:
    """Gives the neediest task's next group to the roomiest service, for one round."""
    queues = [
        (task, deque(admission.admit(ledger, plan, task, GROUPS_A_ROUND).groups))
        for task in plan.tasks
    ]
    leased: Leased = []
    while len(leased) < GROUPS_A_ROUND and (waiting := [entry for entry in queues if entry[1]]):
        task, queue = min(waiting, key=lambda entry: admission.need(ledger, entry[0]))
        if service := fleet.roomiest(task.name):
            group = queue.popleft()
            leased.append(_lease(ledger, group, fleet.service_for(group, service), now))
        else:
            queue.clear()  # Another task may still have room.
    return leased


def _lease(
    ledger: Ledger, group: GroupRecord, service: Service, now: float
) -> tuple[Service, GroupRecord]:
    return service, lifecycle.lease(ledger, group, service.service_id, now)
