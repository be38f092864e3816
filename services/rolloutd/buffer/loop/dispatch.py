"""Turns what admission allows into drawn prompts and leases."""

import logging
from collections import deque
from collections.abc import Mapping
from itertools import chain, islice

from rolloutd.buffer.loop.fleet import Fleet, Service
from rolloutd.buffer.loop.read_ahead import ReadAhead
from rolloutd.buffer.rules import admission, draws, lifecycle
from rolloutd.buffer.rules.plan import Plan
from rolloutd.buffer.state.lanes import EVAL_LANE, TRAINER_LANE, eval_lane
from rolloutd.buffer.state.ledger import Ledger
from rolloutd.buffer.state.records import GroupRecord
from rolloutd.buffer.state.status import Status
from rolloutd.errors import Error, brief

log = logging.getLogger(__name__)

_GROUPS_A_ROUND = 32  # Small rounds keep a tick short.

Leased = list[tuple[Service, GroupRecord]]


def recall_unwanted(ledger: Ledger, fleet: Fleet, plan: Plan | None, *, evaluating: bool) -> None:
    """`plan` is None if nothing should be generated for a batch."""
    wanted = {EVAL_LANE: evaluating, TRAINER_LANE: bool(plan and plan.of_prompts)}
    wanted |= dict.fromkeys(ledger.task_lanes, bool(plan and not plan.of_prompts))
    unwanted = (ledger.queue(lane, Status.RUNNING) for lane in wanted if not wanted[lane])
    for group in chain(ledger.too_stale(), *unwanted):
        fleet.recall(group)


def draw_prompts(ledger: Ledger, plan: Plan, ahead: Mapping[str, ReadAhead], now: float) -> bool:
    """Adds the prompts that the tasks may start, as far as those have been read.

    Returns whether any task moved. A task that cannot draw is suspended, so the next call tries
    again.
    """
    moved = False
    for task in plan.tasks:
        if count := admission.admit(ledger, plan, task, _GROUPS_A_ROUND).new_prompts:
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
    for group in list(islice(waiting, _GROUPS_A_ROUND)):
        if service := fleet.roomiest():
            leased.append(_lease(ledger, group, fleet.service_for(group, service), now))
    return leased


def lease_groups(ledger: Ledger, plan: Plan, fleet: Fleet, now: float) -> Leased:
    """Gives the neediest task's next group to the roomiest service, for one round."""
    queues = [
        (task, deque(admission.admit(ledger, plan, task, _GROUPS_A_ROUND).groups))
        for task in plan.tasks
    ]
    leased: Leased = []
    while len(leased) < _GROUPS_A_ROUND and (service := fleet.roomiest()):
        waiting = [(task, queue) for task, queue in queues if queue]
        if not waiting:
            break
        _, queue = min(waiting, key=lambda entry: admission.need(ledger, entry[0]))
        group = queue.popleft()
        leased.append(_lease(ledger, group, fleet.service_for(group, service), now))
    return leased


def _lease(
    ledger: Ledger, group: GroupRecord, service: Service, now: float
) -> tuple[Service, GroupRecord]:
    return service, lifecycle.lease(ledger, group, service.service_id, now)
