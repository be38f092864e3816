"""What the next batch takes from each task, and whether that is there yet."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from rolloutd.buffer.rules.due import Line
from rolloutd.buffer.rules.shares import apportion, coming_places, limit_to_supply
from rolloutd.buffer.state.lanes import TRAINER_LANE, task_lane
from rolloutd.buffer.state.ledger import Ledger
from rolloutd.buffer.state.records import GroupRecord
from rolloutd.buffer.state.staleness import (
    lifetime,
    model_step_needed,
    waiting_lifetime,
)
from rolloutd.buffer.state.status import UNDELIVERED, Status

_FARTHEST = 256  # Batches. Under a wider bound, no more are generated ahead than so many can hold.


@dataclass(frozen=True)
class TaskPlan:
    name: str
    share: int  # Groups in the next batch.
    usual_share: float  # Groups in a later batch, on average.
    ready: int  # Completed groups that count towards the share.
    reserved: list[GroupRecord]  # Groups at `max_attempts` that the batch waits for.
    carry: float  # To store if this batch is taken.
    draws: bool  # It has a dataset that has not ended.
    dataset_ended: bool
    places: Sequence[int]  # In the next batch, in the next two, and so on.
    line: Line | None  # Set under `on_stale: wait`, if there is a bound.
    needs_model_step: int | None  # Set while today's weights are too old to generate with.

    @property
    def full(self) -> bool:
        return self.ready == self.share


@dataclass(frozen=True)
class Plan:
    batch_size: int
    tasks: list[TaskPlan]
    of_prompts: bool = False  # The batch is a call's own prompts, which its one task has reserved.

    @property
    def needed(self) -> int:
        return sum(task.share for task in self.tasks)

    @property
    def ready(self) -> int:
        return sum(task.ready for task in self.tasks)

    @property
    def lacking(self) -> list[TaskPlan]:
        return [task for task in self.tasks if not task.full]


def dataset_ended(ledger: Ledger, task_name: str) -> bool:
    epochs = ledger.config.task_by_name[task_name].dataset.epochs
    cursor = ledger.task(task_name).cursor
    has_new_rows = cursor.added_visited < len(ledger.prompts(task_name).added)
    return epochs is not None and cursor.epoch >= epochs and not has_new_rows


def plan_batch(ledger: Ledger) -> Plan | None:
    """None until a call has said how large a batch is."""
    if ledger.run.prompts_digest:
        return _plan_prompts(ledger)
    return None if ledger.run.batch_size is None else _plan_tasks(ledger, ledger.run.batch_size)


def _plan_prompts(ledger: Ledger) -> Plan:
    groups = ledger.lane(TRAINER_LANE)
    name = groups[0].task_name
    task = TaskPlan(
        name=name,
        share=len(groups),
        usual_share=0,
        ready=ledger.count(TRAINER_LANE, Status.COMPLETED),
        reserved=groups,
        carry=ledger.task(name).carry,
        draws=False,
        dataset_ended=False,
        places=[len(groups)],
        line=None,
        needs_model_step=_awaited_model_step(ledger, name),
    )
    return Plan(len(groups), [task], of_prompts=True)


def _plan_tasks(ledger: Ledger, batch_size: int) -> Plan:
    weights = {task.name: task.weight for task in ledger.config.tasks}
    supply = {
        n: ledger.count(task_lane(n), *UNDELIVERED) for n in weights if dataset_ended(ledger, n)
    }
    shares, carry = apportion(batch_size, weights, {n: ledger.task(n).carry for n in weights})
    # The later batches keep an optional task's places, so that its groups displace few others.
    optional = (task.name for task in ledger.config.tasks if task.optional)
    at_hand = {name: ledger.count(task_lane(name), Status.COMPLETED) for name in optional}
    shares = limit_to_supply(shares, weights, supply | at_hand)
    live_weight = sum(weight for name, weight in weights.items() if supply.get(name) != 0)
    later = coming_places(
        batch_size,
        tuple((name, weight, carry[name]) for name, weight in weights.items()),
        frozenset(name for name in supply if not supply[name]),
        _horizon(ledger),
    )

    tasks = []
    for name, share in shares.items():
        places = [share, *(share + more for more in later[name])]
        settings = ledger.settings(name)
        waits = settings.on_stale == "wait" and waiting_lifetime(settings) < math.inf
        line = Line(ledger, name, places) if waits else None
        reserved = list(islice(ledger.reserved(name), share))
        awaited = sum(group.status is not Status.COMPLETED for group in reserved)
        completed = ledger.count(task_lane(name), Status.COMPLETED)
        has_dataset = ledger.config.task_by_name[name].has_dataset
        tasks.append(
            TaskPlan(
                name=name,
                share=share,
                usual_share=batch_size * weights[name] / live_weight if live_weight else 0,
                ready=line.ready if line else min(share - awaited, completed),
                reserved=reserved,
                carry=carry[name],
                draws=has_dataset and name not in supply,
                dataset_ended=name in supply,
                places=places,
                line=line,
                needs_model_step=_awaited_model_step(ledger, name) if has_dataset else None,
            )
        )
    return Plan(batch_size, tasks)


def _horizon(ledger: Ledger) -> int:
    """How many batches after the next a deadline can reach."""
    bounds = (
        lifetime(bound, settings)
        for settings in ledger.config.task_production.values()
        for bound in (settings.max_staleness, settings.max_token_staleness)
    )
    return int(min(max((one for one in bounds if one < math.inf), default=1), _FARTHEST) - 1)


def _awaited_model_step(ledger: Ledger, task_name: str) -> int | None:
    needed = model_step_needed(ledger.run.next_step, ledger.settings(task_name))
    return needed if ledger.run.weights.model_step < needed else None
