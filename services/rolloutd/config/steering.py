"""The settings that can be changed on a live run."""

from collections.abc import Collection
from typing import Any

from pydantic import Field, StrictFloat, StrictInt, ValidationError, field_validator

from rolloutd.config.loading import describe_problem
from rolloutd.config.production import OverSample
from rolloutd.config.run import Config
from rolloutd.config.section import Section
from rolloutd.config.task import Sampling, Task
from rolloutd.config.variables import Place
from rolloutd.core import limits
from rolloutd.errors import InvalidRequest

_LARGE = 1_000_000
_OF_A_TASK = ("weight", "group_size")

Setting = tuple[str, str]
"""A task's name, or "" for the run, and a key."""


class ProductionPatch(Section):
    """A key that is left out stays as it is."""

    over_sample_threshold: OverSample = 0
    max_staleness: StrictInt | None = Field(None, ge=0, le=_LARGE)
    max_token_staleness: StrictInt | None = Field(None, ge=0, le=_LARGE)
    max_buffered_batches: StrictInt = Field(1, gt=0, le=_LARGE)

    @field_validator("over_sample_threshold", mode="before")
    @classmethod
    def _strictly(cls, value: Any) -> Any:
        if isinstance(value, bool | str) and value != "auto":
            raise ValueError("must be auto, or a number that is at least 0")
        return value


class SamplingPatch(Section):
    max_tokens: StrictInt = Field(1, gt=0, le=limits.ROLLOUT_TOKENS)


class TaskPatch(Section):
    name: str = Field("", description="It may be left out if the run has only one task.")
    weight: StrictFloat = Field(1, ge=0, le=_LARGE)
    group_size: StrictInt = Field(1, gt=0, le=limits.GROUP_SIZE)
    sampling: SamplingPatch = SamplingPatch()
    production: ProductionPatch = ProductionPatch()


class ConfigPatch(Section):
    """The same shape as the config file."""

    production: ProductionPatch = ProductionPatch()
    tasks: tuple[TaskPatch, ...] = ()

    def settings(self, config: Config) -> dict[Setting, Any]:
        given = [("", self.production.model_dump(exclude_unset=True))]
        for task in self.tasks:
            try:
                name = config.find_task(task.name).name
            except ValueError as error:
                raise InvalidRequest(str(error)) from None
            own = task.model_dump(exclude_unset=True, exclude={"name"})
            given.append((name, own.pop("production", {}) | own.pop("sampling", {}) | own))
        return {(name, key): value for name, own in given for key, value in own.items()}


def read_patch(text: str) -> ConfigPatch:
    try:
        return ConfigPatch.model_validate_json(text)
    except ValidationError as error:
        raise _refusal(error) from None


def can_steer(place: Place) -> bool:
    """Whether a patch can change the value at this place of the file."""
    keys = (*_OF_A_TASK, *SamplingPatch.model_fields, *ProductionPatch.model_fields)
    return "options" not in place and place[-1] in keys


def value_of(config: Config, setting: Setting) -> Any:
    name, key = setting
    if key in _OF_A_TASK:
        return getattr(config.task_by_name[name], key)
    if key in SamplingPatch.model_fields:
        return getattr(config.task_by_name[name].sampling, key)
    return getattr(config.task_production[name] if name else config.production, key)


def steered(config: Config, settings: dict[Setting, Any]) -> Config:
    """Raises InvalidRequest for what the file would be refused for."""

    def of(name: str, keys: Collection[str]) -> dict[str, Any]:
        return {key: settings[name, key] for key in keys if (name, key) in settings}

    def changed(task: Task) -> Task:
        sampling = task.sampling.model_copy(update=of(task.name, SamplingPatch.model_fields))
        production = task.production.model_copy(update=of(task.name, ProductionPatch.model_fields))
        sections = {"sampling": Sampling.model_validate(sampling), "production": production}
        return Task.model_validate(task.model_copy(update=of(task.name, _OF_A_TASK) | sections))

    # Validating an instance runs only the checks that compare its fields.
    try:
        production = config.production.model_copy(update=of("", ProductionPatch.model_fields))
        new = config.replaced(tasks=tuple(map(changed, config.tasks)), production=production)
        Config.model_validate(new.replaced())  # A copy, since this forgets the config's file.
    except ValidationError as error:
        raise _refusal(error) from None
    return new


def _refusal(error: ValidationError) -> InvalidRequest:
    return InvalidRequest("; ".join(map(describe_problem, error.errors())))
