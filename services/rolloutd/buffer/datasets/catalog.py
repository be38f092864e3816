"""What a buffer process reads from its files, at start-up or in a reload."""

import json

from rolloutd.buffer.datasets.maker import PromptMaker
from rolloutd.buffer.datasets.source import PromptSource
from rolloutd.buffer.rules.call_prompts import CallPrompts
from rolloutd.buffer.rules.config_drift import READING
from rolloutd.config import Config
from rolloutd.config.fingerprint import digest, fingerprint, node_settings, of_evaluation
from rolloutd.config.section import suggest
from rolloutd.config.task import Task
from rolloutd.core import limits
from rolloutd.core.sessions import session_ids
from rolloutd.errors import InvalidRequest, LimitExceeded, NotFound, SetupError
from rolloutd.model.files import ModelFiles
from rolloutd.plugins.tools import server_settings
from rolloutd.v1.buffer_pb2 import ProduceBatchRequest


class Datasets:
    """Every task's prompts and fingerprint. The constructor and the methods block."""

    def __init__(self, config: Config, model: ModelFiles) -> None:
        self.model = model
        self.sources = {
            t.name: PromptSource(t, model, config) for t in config.all_tasks if t.has_dataset
        }
        self.fingerprints = fingerprint(config, model)
        self.node_settings = node_settings(config, model) | server_settings(config)
        for name, source in self.sources.items():
            self.fingerprints[name] |= source.fingerprint()
            if name in config.task_by_name:
                self.fingerprints[name][READING] = source.reading
        self.config = config
        self._makers = {task.name: PromptMaker(task, model, config) for task in config.tasks}
        for task in config.eval_tasks:
            if (rows := len(self.sources[task.name].files)) > limits.BATCH_SIZE:
                raise SetupError(
                    f"the eval task {task.name} has {rows} rows; the limit is {limits.BATCH_SIZE}"
                )

    @property
    def checksum(self) -> str:
        """Of all that a reload can change in the buffer."""
        tasks = self.config.all_tasks
        return digest(self.fingerprints, [(t.dataset.model_dump(), t.pass_reward) for t in tasks])

    def become(self, other: "Datasets") -> None:
        """All who hold this object, or its `sources`, then have the other's files."""
        sources = self.sources
        sources.clear()
        sources.update(other.sources)
        vars(self).update(vars(other), sources=sources)

    def prompts_of(self, request: ProduceBatchRequest, in_force: Config) -> CallPrompts:
        """The digest is the same if `in_force` has another group size, so a replay still works."""
        rows = list(request.prompts_json)
        if len(rows) > limits.BATCH_SIZE or request.group_size > limits.GROUP_SIZE:
            raise LimitExceeded(
                f"the limits are {limits.BATCH_SIZE} prompts, in groups of {limits.GROUP_SIZE}"
            )
        try:
            task = self.config.find_task(request.task_name)
        except ValueError as error:
            raise InvalidRequest(f"task_name: {error}") from None
        arguments = request.chat_template_kwargs_json
        maker, size = self._maker(task, arguments), request.group_size or task.group_size
        prompts, count = [], request.group_size or in_force.task_by_name[task.name].group_size
        for place, text in enumerate(rows):
            origin = f"{task.name}:{task.dataset.seed}:step {request.train_step}:{place}"
            try:
                value = json.loads(text)
                row = maker.read(value) if isinstance(value, dict) else maker.read_prompt(value)
                prompts.append(maker.prompt(row, place, 0, session_ids(origin, count)))
            except (ValueError, RecursionError) as error:
                raise InvalidRequest(f"prompt {place}: {error}") from None
        return CallPrompts(
            task.name, prompts, digest(task.name, size, rows, *filter(None, [arguments]))
        )

    def _maker(self, task: Task, arguments_json: str) -> PromptMaker:
        own = task.dataset.chat_template_kwargs
        try:
            arguments = own | json.loads(arguments_json or "{}")
        except (ValueError, TypeError, RecursionError):
            raise InvalidRequest("chat_template_kwargs must be a JSON object") from None
        if arguments == own:
            return self._makers[task.name]
        if task.agent.name != "single_turn":  # An agent's later turns follow the config.
            raise InvalidRequest(
                f"task {task.name} has an agent, so a call cannot change its chat_template_kwargs. "
                f"Set dataset.chat_template_kwargs to {json.dumps(arguments, default=str):.200}."
            )
        dataset = task.dataset.model_copy(update={"chat_template_kwargs": arguments})
        changed = task.model_copy(update={"dataset": dataset})
        return PromptMaker(changed, self.model, self.config)

    def evaluation_of(self, task_name: str) -> CallPrompts:
        tasks = {task.name: task for task in self.config.eval_tasks}
        if not task_name and len(tasks) == 1:
            (task_name,) = tasks
        if task_name not in tasks:
            hint = suggest(task_name, tasks) if tasks else "the config has no eval_tasks"
            raise NotFound(f"there is no eval task {task_name!r:.100}; {hint}")
        source = self.sources[task_name]
        prompts = source.prompts(range(len(source.files)), epoch=0)
        own = of_evaluation(tasks[task_name], self.fingerprints[task_name])
        return CallPrompts(task_name, prompts, own)
