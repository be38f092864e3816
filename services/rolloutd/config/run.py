"""The whole config of one run."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PrivateAttr, SecretStr, ValidationInfo, field_validator, model_validator

from rolloutd.config.own_code import OwnFile, own_files
from rolloutd.config.production import Production
from rolloutd.config.section import ConfigPath, Name, Section, config_folder, suggest
from rolloutd.config.services import Buffer, Checkpoints, Export, History, Inference, Tls, Token
from rolloutd.config.task import Task
from rolloutd.config.train import Train
from rolloutd.config.variables import Place
from rolloutd.core import limits

_USUAL_CONTEXT = 32_768  # For a model that does not state its own.


class Config(Section):
    run: Name = "default"
    """The run's name. Runs with different names can share a Redis."""
    model: str = Field(min_length=1)
    """A Hugging Face hub name or a folder. It gives the tokenizer and the first weights."""
    trust_remote_code: bool = False
    """Lets the Python files of `model` run, for its tokenizer and in launched engines. Give
    attached servers `--trust-remote-code` yourself."""
    state_dir: ConfigPath = Path(".rolloutd")
    """The folder for the embedded Redis, checkpoints, delta updates and the servers' logs."""
    redis_url: SecretStr | None = None
    """The [Redis](durability.md#redis) to use. If unset, the buffer embeds one."""
    redis_memory_gb: float | None = Field(None, gt=0, le=1e6)
    """The embedded Redis's limit in GiB. Unset means a quarter of the machine's, container's or
    Slurm job's memory."""
    token: Token | None = None
    """The [access token](deployment.md#access) that callers must give."""
    read_token: Token | None = None
    """A second token, which may only read."""
    tls: Tls | None = None
    """Turns TLS on."""
    buffer: Buffer = Buffer()
    """See [buffer](#buffer)."""
    checkpoints: Checkpoints = Checkpoints()
    """See [checkpoints](durability.md#checkpoints)."""
    history: History | None = History()
    """[Keeps every finished rollout](history.md). `null` turns it off."""
    export: Export | None = None
    """[Writes every batch to a file](operating.md#exports)."""
    log_format: Literal["text", "json"] = "text"
    """The form of log lines."""
    inference: Inference = Inference()
    """See [inference](#inference)."""
    production: Production = Production()
    """See [production](#production)."""
    tasks: tuple[Task, ...]
    """See [tasks](#tasks)."""
    eval_tasks: tuple[Task, ...] = ()
    """Tasks for [evaluation](datasets.md#evaluation), without `weight`, `production`, a filter or a
    sampler."""
    train: Train | None = None
    """See [train](#train)."""

    _folder: Path = PrivateAttr()
    _file: Path | None = PrivateAttr(None)
    _as_written: dict[Place, str] = PrivateAttr(default_factory=dict)
    _environ: Mapping[str, str] = PrivateAttr(default_factory=dict)

    @property
    def folder(self) -> Path:
        """The config file's folder, where the user's judges and filters are looked up first."""
        return self._folder

    @property
    def file(self) -> Path | None:
        return self._file

    @property
    def as_written(self) -> Mapping[Place, str]:
        """The text that the file has wherever a variable was filled in."""
        return self._as_written

    @property
    def environ(self) -> Mapping[str, str]:
        """The variables under which the file was read."""
        return self._environ

    @property
    def checkpoint_folder(self) -> Path:
        return (self.checkpoints.dir or self.state_dir / "checkpoints") / self.run

    @property
    def history_location(self) -> str | None:
        """A folder or an `s3://` URL. None if no history is kept."""
        if self.history is None:
            return None
        return f"{self.history.dir or self.state_dir / 'history'}/{self.run}"

    @property
    def all_tasks(self) -> tuple[Task, ...]:
        return (*self.tasks, *self.eval_tasks)

    @cached_property
    def task_by_name(self) -> Mapping[str, Task]:
        return {task.name: task for task in self.tasks}

    @cached_property
    def own_code(self) -> Mapping[tuple[str, str], list[OwnFile]]:
        """By task and `agent`, `judge` or `filter`: the user's files, as they were at first use."""
        return {
            (task.name, kind): own_files(getattr(task, kind), self.folder)
            for task in self.all_tasks
            for kind in ("agent", "judge", "filter")
        }

    @property
    def own_sources(self) -> dict[str, bytes]:
        """The text of all those files, by path."""
        return {str(file.path): file.text for files in self.own_code.values() for file in files}

    def find_task(self, name: str) -> Task:
        """An empty name will do if there is only one task. Raises ValueError."""
        if not name and len(self.tasks) == 1:
            return self.tasks[0]
        if name not in self.task_by_name:
            raise ValueError(f"there is no task {name!r:.100}; {suggest(name, self.task_by_name)}")
        return self.task_by_name[name]

    @property
    def inference_target(self) -> str:
        """Where an inference service finds the buffer."""
        return self.inference.buffer_address or self.buffer.local_address(self.buffer.grpc_port)

    def production_of(self, task_name: str) -> Production:
        """An eval task, and a task that has left the config, have the run's settings."""
        return self.task_production.get(task_name, self.production)

    @cached_property
    def task_production(self) -> Mapping[str, Production]:
        """Each task's production settings: the run's, with the task's own on top."""
        return {task.name: self.production.for_task(task.production) for task in self.tasks}

    @property
    def shortest_lease_s(self) -> float:
        return min(own.lease_s for own in (self.production, *self.task_production.values()))

    def replaced(self, **changes: Any) -> Self:
        """A copy with these fields changed. They are not validated."""
        copy = self.model_copy(update=changes)
        for cached in "task_by_name", "task_production":
            copy.__dict__.pop(cached, None)
        return copy

    def reloaded(self, fresh: "Config", **tasks: tuple[Task, ...]) -> Self:
        """A copy with these tasks, which `fresh` has given. It reads the user's files anew."""
        copy = self.replaced(**tasks)
        copy.__dict__.pop("own_code", None)
        copy._as_written = {p: text for p, text in self.as_written.items() if p[0] not in tasks}
        copy._as_written |= {p: text for p, text in fresh.as_written.items() if p[0] in tasks}
        return copy

    def for_context(self, context_length: int | None) -> Self:
        """Gives the tasks of agents their default `max_tokens`, which depends on the model."""
        tokens = min(context_length or _USUAL_CONTEXT, limits.ROLLOUT_TOKENS)

        def sized(task: Task) -> Task:
            if task.agent.name == "single_turn" or "max_tokens" in task.sampling.model_fields_set:
                return task
            sampling = task.sampling.model_copy(update={"max_tokens": tokens})
            return task.model_copy(update={"sampling": sampling})

        return self.replaced(
            tasks=tuple(map(sized, self.tasks)), eval_tasks=tuple(map(sized, self.eval_tasks))
        )

    def warnings(self) -> list[str]:
        found = [
            f"task {name}: {message}"
            for name, production in self.task_production.items()
            for message in production.warnings()
        ]
        found += [
            f"task {task.name} has no dataset, so it gets only groups and prompts from calls"
            for task in self.tasks
            if not task.has_dataset
        ]
        stall_timeout_s = min(own.stall_timeout_s for own in self.task_production.values())
        if self.inference.request_timeout_s >= stall_timeout_s:
            found.append(
                "inference.request_timeout_s is not below production.stall_timeout_s, so one long "
                "answer can end a call as stalled"
            )
        return found

    @field_validator("eval_tasks")
    @classmethod
    def _judged_as_in_training(
        cls, eval_tasks: tuple[Task, ...], info: ValidationInfo
    ) -> tuple[Task, ...]:
        trained = info.data.get("tasks")  # It is missing if it has an error of its own.
        return tuple(_with_judge(task, trained) for task in eval_tasks) if trained else eval_tasks

    @field_validator("model")
    @classmethod
    def _folder_or_hub_name(cls, model: str, info: ValidationInfo) -> str:
        path = config_folder(info) / Path(model).expanduser()
        return str(path) if model.startswith((".", "/", "~")) or path.exists() else model

    @model_validator(mode="after")
    def _distinct_tasks(self) -> Self:
        if not self.tasks:
            raise ValueError("tasks: at least one task is needed")
        if not any(task.weight and not task.optional for task in self.tasks):
            raise ValueError("tasks: at least one task must have a weight, and not be optional")
        names = [task.name for task in self.all_tasks]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"two tasks are named '{name}'")
        for task in self.eval_tasks:
            if not task.has_dataset or not task.filter.is_none:
                raise ValueError(f"the eval task '{task.name}' needs a dataset, and no filter")
            if task.model_fields_set & {"weight", "production"} or task.dataset.epochs:
                raise ValueError(
                    f"the eval task '{task.name}' has no use for weight, production or epochs"
                )
            if task.dataset.sampler.name != "shuffle":
                raise ValueError(f"the eval task '{task.name}' uses every row, and no sampler")
            if task.dataset.is_endless:
                raise ValueError(f"the eval task '{task.name}' needs dataset.rows")
            made = task.dataset.generator, task.dataset.seed
            if made[0] and made in [(t.dataset.generator, t.dataset.seed) for t in self.tasks]:
                raise ValueError(
                    f"the eval task '{task.name}' would have rows that are trained on; give it "
                    "another dataset.seed"
                )
        for task in self.tasks:
            if task.every_model_steps:
                raise ValueError(f"every_model_steps is for eval_tasks, not the task '{task.name}'")
        return self

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        for name, production in self.task_production.items():
            if production.restarts_rollouts and production.on_stale != "expire":
                raise ValueError(
                    f"task {name}: on_stale: {production.on_stale} needs enable_partial_rollout, "
                    "as each interruption would otherwise discard the longest answers"
                )
        if self.production.keep_cache and self.inference.lora:
            raise ValueError(
                "production.keep_cache cannot work with inference.lora, as a server has a separate "
                "cache for each adapter"
            )
        if self.read_token and self.token in (None, self.read_token):
            raise ValueError("read_token needs a token too, and must differ from it")
        return self

    @model_validator(mode="after")
    def _can_be_trained(self) -> Self:
        if self.train is None:
            return self
        if self.inference.lora and not self.train.lora:
            raise ValueError("inference.lora needs train.lora, as the workers take only an adapter")
        if self.train.save_every and self.checkpoints.keep < 2:
            raise ValueError("train needs a checkpoints.keep of 2 or more, to outlive a kill")
        distils = self.train.advantages == "reverse_kl"
        for task in self.tasks:
            if distils and not task.teacher:
                raise ValueError(
                    f"train.advantages is reverse_kl, so task {task.name} needs a teacher"
                )
            if not distils and task.has_dataset and task.judge.is_none:
                raise ValueError(f"train needs rewards, so task {task.name} needs a judge")
            if not distils and task.has_dataset and task.group_size == 1:
                raise ValueError(
                    f"train compares rollouts, so task {task.name} needs a group_size above 1"
                )
        return self

    @model_validator(mode="after")
    def _remember_file(self, info: ValidationInfo) -> Self:
        self._folder = config_folder(info)
        self._file = (info.context or {}).get("file")
        self._as_written = (info.context or {}).get("as_written", {})
        self._environ = (info.context or {}).get("environ", {})
        return self


def _with_judge(task: Task, trained: Sequence[Task]) -> Task:
    """An eval task that names no judge gets the one that training uses, with its pass mark."""
    if "judge" in task.model_fields_set:
        return task
    first = trained[0]
    is_shared = all(one.judge == first.judge for one in trained)
    lacks_agent = first.judge.name == "agent" and task.agent.name == "single_turn"
    lacks_tests = first.dataset.is_harbor and first.judge.name == "script"
    if not is_shared or first.judge.is_none or lacks_agent or lacks_tests:
        raise ValueError(
            f"give the eval task '{task.name}' a judge, as it cannot take one from the tasks"
        )
    marked = task if "pass_reward" in task.model_fields_set else first
    return task.model_copy(update={"judge": first.judge, "pass_reward": marked.pass_reward})
