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
    """A built-in name, `module:function` or `file.py:function`."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Its options."""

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
    """A file, a glob, or a list of them."""
    generator: Plugin | None = None
    """In place of `path`: [a function that makes rows](datasets.md#rows-from-a-function)."""
    rows: int | None = Field(None, gt=0, le=limits.GENERATED_ROWS)
    """How many rows the generator makes. Unset means up to 2 billion."""
    shuffle: bool = True
    """Whether each epoch is shuffled."""
    seed: int = Field(1, ge=0, lt=2**32)
    """For [the order and the sampling](datasets.md#order)."""
    epochs: PositiveInt | None = None
    """Passes over the rows. Unset means no end."""
    sampler: Plugin = Plugin(name="shuffle")
    """[Which rows are drawn](prompts.md#samplers)."""
    prompt_key: str | None = None
    """The prompt's column. Unset means [the usual names](datasets.md#rows)."""
    prompt_template: str | None = None
    """In place of `prompt_key`: [text with columns in
    braces](datasets.md#a-prompt-from-several-columns)."""
    label_key: str | None = None
    """The label's column. In columns' names, dots reach into nested objects."""
    private_columns: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """More [private columns](datasets.md#private-columns)."""
    public_columns: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """Columns that are not private, whatever their names."""
    choices_key: str | None = None
    """The column of a question's [options](datasets.md#multiple-choice). Unset means `choices` or
    `options`."""
    choice_label: Literal["index", "number", "letter", "text"] | None = None
    """How a label names an option: `index` counts from 0, `number` from 1. If unset, its form
    decides."""
    continue_final_message: bool = False
    """The model continues a row's final assistant message, which is otherwise left out."""
    system_prompt: str | None = None
    """For rows that have no system message."""
    tools: tuple[dict[str, Any], ...] = ()
    """The tool schemas that the prompt shows. Empty means the agent's."""
    apply_chat_template: bool = True
    """Whether prompts go through the chat template."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """More arguments for that template."""
    max_prompt_tokens: PositiveInt | None = None
    """The bound on a prompt."""
    overlong: Literal["skip", "refuse"] = "skip"
    """What happens to a longer one."""
    unsupported: Literal["skip", "refuse"] = "refuse"
    """What happens to a [Harbor task](harbor.md) that cannot run."""
    variables: dict[str, str] = Field(default_factory=dict)
    """The values for `${NAME}` in a `task.toml`."""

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
    """The most tokens in a response, over all its turns. For agents other than `single_turn`, the
    default is the model's context."""
    min_tokens: NonNegativeInt = 0
    """The fewest tokens in a response."""
    temperature: float = Field(1.0, ge=0)
    """At 0, sampling is greedy."""
    top_p: float = Field(1.0, gt=0, le=1)
    """At 1, no token is left out."""
    top_k: PositiveInt | None = None
    """-1 and 0 are the same as unset."""
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    """From -2 to 2."""
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    """From -2 to 2."""
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """Texts that end a response, and stay part of it."""
    stop_token_ids: tuple[NonNegativeInt, ...] = ()
    """Tokens that end a response, and stay part of it."""
    seeded: bool = True
    """Gives each rollout a seed, so that a run can be repeated."""
    top_logprobs: int = Field(0, ge=0, le=limits.TOP_LOGPROBS)
    """How many of the likeliest tokens are [kept](distillation.md) at each position, up to 256."""
    keep_mask: bool = False  # With it, `top_k` is always set.
    """Keeps [the ids that each token was sampled from](sequences.md#sampling-masks) under `top_p`
    or `top_k`, and gives `logprobs` over those. `top_k` is then at most 2,048, also its default."""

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
    scope: Literal["rollout", "group"] = "rollout"
    """What your function scores in one call."""
    timeout_s: Seconds | None = None
    """[The limit](judges.md#limits-and-failures) for one call."""
    concurrency: PositiveInt | None = None
    """Calls at once on each node."""
    on_timeout: float | None = None
    """The reward for an overrun, which is otherwise a failure."""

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
    """The task's name in calls and statistics."""
    dataset: Dataset = Dataset()
    """A path, a list of paths, or the keys below. With none, groups and prompts come only from
    calls."""
    group_size: int = Field(8, gt=0, le=limits.GROUP_SIZE)
    """Rollouts for each prompt."""
    pilot_size: PositiveInt | None = None
    """So many are generated first, and the rest only if [the filter](strategies.md#filters) keeps
    them."""
    weight: float = Field(1.0, ge=0)
    """The task's relative share of a batch. It may be 0."""
    optional: bool = False
    """With no dataset: no batch waits for [its groups](datasets.md#groups-from-outside), and other
    tasks fill in."""
    sampling: Sampling = Sampling()
    """[How tokens are sampled](#sampling)."""
    agent: Plugin = Plugin(name="single_turn")
    """[What runs a rollout's turns](agents.md)."""
    roles: Roles = Field(default_factory=dict)
    """[Who takes turns](roles.md), by name. Each is `policy`, or a frozen model."""
    judge: Judge = Judge(name="math")
    """[What gives the reward](judges.md)."""
    filter: Plugin = Plugin(name="none")
    """What keeps or rejects a judged group."""
    sandbox: SandboxSettings | None = SandboxSettings()  # None for `sandbox: false`.
    """Each rollout's [sandbox](sandboxes.md). `false` means none."""
    teacher: Teacher | None = None
    """A model that scores every sampled token, for [distillation](distillation.md)."""
    pass_reward: float = 1.0
    """The least reward that passes, in evaluations and [a prompt's history](prompts.md)."""
    return_routed_experts: bool = False
    """Records each token's experts. The `transformers` engine cannot."""
    every_model_steps: PositiveInt | None = None
    """An eval task [runs by itself](datasets.md#evaluation) this often."""
    production: TaskProduction = TaskProduction()
    """Overrides of [production](#production)."""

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
