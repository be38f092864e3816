"""A task: a dataset, and how its prompts are answered and judged."""

import contextlib
import re
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)

from rolloutd.config.harbor_folders import holds_tasks
from rolloutd.config.production import TaskProduction
from rolloutd.config.roles import Roles
from rolloutd.config.sandbox import SandboxSettings
from rolloutd.config.section import ConfigPath, Name, Seconds, Section
from rolloutd.config.teacher import Teacher
from rolloutd.core import limits

TEMPLATE_FIELD = re.compile(r"\{(?P<literal>\{[^{}]*\})\}|\{(?P<column>[^\W\d][\w .-]*)\}")
"""`{column}` in a `prompt_template`, or `{{text}}` for `{text}`. Other braces are plain text."""


class Plugin(Section):
    """An agent, judge, filter or sampler: a built-in name or `module:function`, with options."""

    name: str
    options: dict[str, Any] = Field(default_factory=dict)

    @property
    def is_none(self) -> bool:
        return self.name == "none"

    @model_validator(mode="wrap")
    @classmethod
    def _name_alone(cls, value: Any, validate: Any) -> Any:
        return validate({"name": value or "none"} if isinstance(value, str | None) else value)


class Dataset(Section):
    """With no path and no generator, a task's groups and prompts come only from calls."""

    path: tuple[ConfigPath, ...] = ()
    generator: Plugin | None = None
    rows: int | None = Field(None, gt=0, le=limits.GENERATED_ROWS)
    shuffle: bool = True
    seed: int = Field(1, ge=0, lt=2**32)
    epochs: PositiveInt | None = None
    sampler: Plugin = Plugin(name="shuffle")
    prompt_key: str | None = None
    prompt_template: str | None = None
    label_key: str | None = None
    private_columns: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    public_columns: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    choices_key: str | None = None
    choice_label: Literal["index", "number", "letter", "text"] | None = None
    continue_final_message: bool = False
    system_prompt: str | None = None
    tools: tuple[dict[str, Any], ...] = ()
    apply_chat_template: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    max_prompt_tokens: PositiveInt | None = None
    overlong: Literal["skip", "refuse"] = "skip"
    unsupported: Literal["skip", "refuse"] = "refuse"  # A Harbor task that cannot run.
    variables: dict[str, str] = Field(default_factory=dict)  # For `${NAME}` in a task.toml.

    @cached_property
    def is_harbor(self) -> bool:
        """Whether the rows are folders of Harbor tasks."""
        return any(map(holds_tasks, self.path))

    @property
    def is_endless(self) -> bool:
        """No row comes twice, so the run keeps no history of rows."""
        return self.generator is not None and self.rows is None

    @field_validator("path", mode="before")
    @classmethod
    def _one_path(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | Path) else value

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.generator and self.path:
            raise ValueError("set path or generator, not both")
        if self.rows and not self.generator:
            raise ValueError("rows says how many a generator makes, and there is none")
        if self.is_endless and (self.epochs or self.sampler.name == "difficulty"):
            raise ValueError("epochs and the difficulty sampler need an end: set rows")
        return self

    @model_validator(mode="after")
    def _template_names_columns(self) -> Self:
        if self.prompt_template is None:
            return self
        if self.prompt_key:
            raise ValueError("set prompt_key or prompt_template, not both")
        if not any(field["column"] for field in TEMPLATE_FIELD.finditer(self.prompt_template)):
            raise ValueError("prompt_template names no column; write one as in {question}")
        return self


class Sampling(Section):
    max_tokens: int = Field(2048, gt=0, le=limits.ROLLOUT_TOKENS)
    min_tokens: NonNegativeInt = 0
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: PositiveInt | None = None
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    stop_token_ids: tuple[NonNegativeInt, ...] = ()
    seeded: bool = True
    top_logprobs: int = Field(0, ge=0, le=limits.TOP_LOGPROBS)
    keep_mask: bool = False  # With it, `top_k` is always set.

    @field_validator("top_k", mode="before")
    @classmethod
    def _off(cls, value: Any) -> Any:
        """Other programs write "off" as -1 or as 0."""
        return None if value in (-1, 0, "-1", "0") else value

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-6 or self.top_k == 1

    @model_validator(mode="after")
    def _min_within_max(self) -> Self:
        if self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens {self.min_tokens} exceeds max_tokens {self.max_tokens}")
        return self

    @model_validator(mode="after")
    def _mask_is_bounded(self) -> Self:
        if not self.keep_mask:
            return self
        if self.greedy:
            raise ValueError("keep_mask would leave nothing to learn, as the sampling is greedy")
        if self.top_k is None and self.top_p == 1:
            raise ValueError("keep_mask needs top_p or top_k; with neither, no id is left out")
        if self.top_k is None:  # The nucleus of a flat distribution is most of the vocabulary.
            object.__setattr__(self, "top_k", limits.MASK_TOP_K)
        elif self.top_k > limits.MASK_TOP_K:
            raise ValueError(f"with keep_mask, top_k may be at most {limits.MASK_TOP_K}")
        return self


class Judge(Plugin):
    scope: Literal["rollout", "group"] = "rollout"  # What the user's function scores in one call.
    timeout_s: Seconds | None = None
    concurrency: PositiveInt | None = None
    on_timeout: float | None = None

    LIMITS: ClassVar = ("timeout_s", "concurrency")
    """A judge's parts inherit these. They may change under a run, and differ between nodes."""

    @property
    def needs_label(self) -> bool:
        return self.name in ("math", "exact", "choice")

    @property
    def misses_letters(self) -> bool:
        """Whether this judge overlooks the letter of a choice inside a sentence."""
        return self.name in ("math", "exact")


class Task(Section):
    name: Name = "default"
    dataset: Dataset = Dataset()
    group_size: int = Field(8, gt=0, le=limits.GROUP_SIZE)
    pilot_size: PositiveInt | None = None
    weight: float = Field(1.0, ge=0)
    optional: bool = False
    sampling: Sampling = Sampling()
    agent: Plugin = Plugin(name="single_turn")
    roles: Roles = Field(default_factory=dict)
    judge: Judge = Judge(name="math")
    filter: Plugin = Plugin(name="none")
    sandbox: SandboxSettings | None = SandboxSettings()  # None for `sandbox: false`.
    teacher: Teacher | None = None
    pass_reward: float = 1.0
    return_routed_experts: bool = False
    every_model_steps: PositiveInt | None = None  # Only for an eval task.
    production: TaskProduction = TaskProduction()

    @property
    def has_dataset(self) -> bool:
        return bool(self.dataset.path or self.dataset.generator)

    @property
    def policy_roles(self) -> list[str]:
        return [name for name, kind in self.roles.items() if kind == "policy"]

    @field_validator("dataset", mode="before")
    @classmethod
    def _path_alone(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | list) else value

    @field_validator("sandbox", mode="before")
    @classmethod
    def _on_or_off(cls, value: Any) -> Any:
        """Only `false` turns it off. A key with nothing after it must not."""
        return None if value is False else {} if value is True or value is None else value

    @field_serializer("sandbox", mode="wrap")
    def _off_as_written(self, value: SandboxSettings | None, dump: Any) -> Any:
        return dump(value) if value else False

    @model_validator(mode="before")
    @classmethod
    def _harbor_defaults(cls, data: Any, info: ValidationInfo) -> Any:
        if isinstance(data, dict) and "dataset" in data:
            with contextlib.suppress(ValidationError):  # The field's own turn reports it.
                given = cls._path_alone(data["dataset"])
                dataset = Dataset.model_validate(given, context=info.context)
                defaults = {"agent": "shell", "judge": "script"} if dataset.is_harbor else {}
                return defaults | data | {"dataset": dataset}
        return data

    @model_validator(mode="after")
    def _harbor_has_a_sandbox(self) -> Self:
        if self.sandbox is None and self.dataset.is_harbor:
            raise ValueError("Harbor tasks run only in a sandbox; remove sandbox: false")
        return self

    @model_validator(mode="after")
    def _pilot_and_optional_apply(self) -> Self:
        if self.optional and self.has_dataset:
            raise ValueError("only a task with no dataset, fed by put_groups, can be optional")
        if self.pilot_size and self.filter.is_none:
            raise ValueError("pilot_size needs a filter, such as mixed_rewards")
        if self.pilot_size and self.pilot_size > self.group_size:
            raise ValueError(f"pilot_size {self.pilot_size} exceeds group_size {self.group_size}")
        return self

    @model_validator(mode="after")
    def _filter_can_pass(self) -> Self:
        if self.filter.name == "mixed_rewards":
            causes = {
                "group_size is 1": self.group_size == 1,
                "pilot_size is 1": self.pilot_size == 1,
                "there is no judge": self.judge.is_none and self.has_dataset,
                "greedy sampling makes all rollouts the same": self.sampling.greedy,
            }
            for cause, applies in causes.items():
                if applies:
                    raise ValueError(f"mixed_rewards would reject every group, because {cause}")
        return self


class UntilPassed(Task):
    """A task of `rolloutd generate --passes`. No config file can ask for it.

    A group grows by `round_size` rollouts until `passes` of them pass, or it has `group_size`.
    """

    passes: int
    round_size: int
