"""Samplers. Each pass visits every row, and a sampler gives the chance that the row is drawn."""

import inspect
import numbers
from collections.abc import Callable
from pathlib import Path

import numpy as np
from pydantic import Field

from rolloutd.config.loading import read_options
from rolloutd.config.section import Section
from rolloutd.config.task import Task
from rolloutd.core.contexts import SamplerContext
from rolloutd.errors import SetupError, brief
from rolloutd.plugins.lookup import find_anew

Sampler = Callable[[SamplerContext], float]

# Its multiples spread the revisits evenly over the passes, whatever period the file's rows have.
_GOLDEN = (5**0.5 - 1) / 2


class NoOptions(Section):
    pass


class DifficultyOptions(Section):
    revisit_epochs: int = Field(10, gt=0, le=1_000)


def load_sampler(task: Task, folder: Path) -> Sampler | None:
    """None stands for `shuffle`, which draws every row."""
    plugin = task.dataset.sampler
    try:
        if plugin.name == "shuffle":
            read_options(NoOptions, plugin.options)
            return None
        if plugin.name == "difficulty":
            if task.judge.is_none:
                raise ValueError("difficulty needs rewards, and the task has no judge")
            return _difficulty(read_options(DifficultyOptions, plugin.options))
        return _own(plugin.name, find_anew(plugin, folder, ("shuffle", "difficulty")))
    except ValueError as error:
        raise SetupError(f"the sampler of task {task.name}: {error}") from None


def _difficulty(options: DifficultyOptions) -> Sampler:
    def chance(context: SamplerContext) -> float:
        turn = int(context.row * _GOLDEN % 1 * options.revisit_epochs) + context.epoch
        if (rate := context.pass_rate) is None or turn % options.revisit_epochs == 0:
            return 1
        # A row that is solved half of the time gives this many equal results by luck.
        luck = 0.5 ** min(context.rollouts - 1, 64)
        return min(1, max(luck, 8 * rate * (1 - rate)))

    return chance


def _own(name: str, function: Callable[..., object]) -> Sampler:
    try:
        inspect.signature(function).bind(None)
    except TypeError as error:
        raise ValueError(f"cannot call '{name}' ({error}): it gets one argument") from None
    if inspect.iscoroutinefunction(function):
        raise ValueError(f"'{name}' must not be async")

    def chance(context: SamplerContext) -> float:
        try:
            given = function(context)
        except (Exception, SystemExit) as error:  # The user's code can raise anything.
            raise SetupError(
                f"the sampler {name} raised {brief(error)}, for row {context.row}"
            ) from error
        if not (isinstance(given, numbers.Real | np.bool_) and 0 <= float(given) <= 1):
            raise SetupError(
                f"the sampler {name} gave {given!r:.60} for row {context.row}, "
                "and must give a chance from 0 to 1"
            )
        return float(given)

    return chance
