"""Judges and samplers whose results depend only on the row and the epoch. A cluster gets a copy."""

import random
import time
from pathlib import Path

HERE = Path(__file__).parent


def by_chance(context):
    """A row's `solved` is its chance for each rollout, until the epoch `until`. Then it is 0.5."""
    group = context.group
    if group.metadata.get("fails"):
        raise RuntimeError("this row cannot be judged")
    is_changed = group.epoch >= group.metadata.get("until", group.epoch + 1)
    chance = 0.5 if is_changed else group.metadata["solved"]
    return [float(random.Random(r.session_id).random() < chance) for r in group.rollouts]


def unsolved_and_late(context):
    """Uses the history, the step and the row's columns."""
    if context.columns["solved"] == 0 and context.train_step < context.options["from_step"]:
        return 0
    return 1 - 0.7 * (context.pass_rate or 0)


def held_while_flagged(context):
    while (HERE / "busy").exists():
        (HERE / "sampling").touch()
        time.sleep(0.01)
    return True


def misbehaves_while_flagged(context):
    if not (flag := HERE / "busy").exists():
        return 1
    return {"raises": lambda: 1 / 0, "none": lambda: None, "zero": lambda: 0}[flag.read_text()]()
