"""Keeps a task from starting what would expire.

The staleness bound sets how many steps one version of the weights may serve. If production runs
ahead by all of those steps, a long group has no time to finish. So a task leaves some steps to
spare, and adjusts their number after each batch: up if more than `_WASTE` of its tokens expired,
and down otherwise. This feedback needs no model of lengths, tools, the fleet or the trainer.
"""

import math
from collections.abc import Sequence

from rolloutd.buffer.state.ledger import Ledger
from rolloutd.buffer.state.records import GroupRecord, Prompt
from rolloutd.buffer.state.staleness import last_step_of_weights
from rolloutd.core import limits

_WASTE = 0.06  # The share of tokens that may expire. With 0, each batch awaits its longest answer.
_GAIN = 0.08  # Steps that a batch without any waste takes off the spare.


def is_paced(ledger: Ledger, task_name: str) -> bool:
    strategy, settings = ledger.strategy, ledger.settings(task_name)
    return strategy.runs_ahead or (strategy.over_samples and settings.finds_its_level)


def batches_ahead(ledger: Ledger, task_name: str) -> float:
    """For how many batches, the next included, today's weights should generate."""
    settings, run = ledger.settings(task_name), ledger.run
    steps_left = last_step_of_weights(run.weights.model_step, settings) - run.train_step
    return min(steps_left - spare_steps(ledger, task_name), settings.max_buffered_batches)


def spare_steps(ledger: Ledger, task_name: str) -> float:
    settings = ledger.settings(task_name)
    lifetime, spare = last_step_of_weights(0, settings), ledger.task(task_name).spare_steps
    if math.isinf(lifetime) or not is_paced(ledger, task_name):
        return 0
    if spare is None:  # A trainer that runs beside the engines must not wait at first.
        spare = 0 if ledger.strategy.runs_ahead else lifetime / 2
    return min(spare, lifetime)


def review(
    ledger: Ledger, task_name: str, delivered: Sequence[GroupRecord], *, waited: bool
) -> None:
    """Adjusts the task's spare steps. Call it after a batch is taken, and before expiry runs.

    The spare falls only if the trainer has `waited` for the batch. Otherwise running further ahead
    would waste tokens and gain no time.
    """
    settings = ledger.settings(task_name)
    lifetime = last_step_of_weights(0, settings)
    if math.isinf(lifetime) or not is_paced(ledger, task_name):
        return
    stale = (g for g in ledger.too_stale() if g.task_name == task_name and g.policy.drawn)
    wasted = sum(group.tokens for group in stale)
    if total := wasted + sum(group.tokens for group in delivered if group.policy.drawn):
        # A spare of up to `idle` has no effect, as `max_buffered_batches` is the tighter limit.
        idle = max(0, lifetime - settings.sync_weights_interval - settings.max_buffered_batches)
        change = _GAIN * (wasted / total / _WASTE - waited)
        spare = max(spare_steps(ledger, task_name), idle) + change
        ledger.task(task_name).spare_steps = spare if spare > idle else 0


def start_rank(ledger: Ledger, task_name: str, prompt: Prompt) -> float:
    """Orders the groups drawn for one step: the longer a row's past responses, the earlier.

    Rows with no history go before all others, in the order of the draw.
    """
    history = ledger.prompts(task_name).history(prompt.row)
    if not history.finished_groups:
        return 0
    return ledger.run.next_step + 1 - min(1, history.response_tokens_mean / limits.ROLLOUT_TOKENS)
