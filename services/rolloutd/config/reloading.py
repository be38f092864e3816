"""What a reload takes from the config file. The buffer and each node read their own copy."""

from rolloutd.config.loading import load_config
from rolloutd.config.run import Config
from rolloutd.config.task import Task
from rolloutd.errors import SetupError

RELOADED = {"dataset", "judge", "filter", "pass_reward"}


def read_anew(config: Config, context_length: int | None) -> Config:
    """`config`, with those keys of its tasks as the file has them now. Raises SetupError."""
    if config.file is None:
        raise SetupError("the config came from no file")
    fresh = load_config(config.file, config.environ).for_context(context_length)
    lists = {}
    for key in "tasks", "eval_tasks":
        running, given = getattr(config, key), {task.name: task for task in getattr(fresh, key)}
        if given.keys() != {task.name for task in running}:
            raise _needs_restart(f"the list of {key}")
        lists[key] = tuple(_reloaded(task, given[task.name]) for task in running)
    new = config.reloaded(fresh, **lists)
    for task in config.all_tasks:  # Agents run inside the service, which cannot import them anew.
        for file in new.own_code[task.name, "agent"]:
            if file not in config.own_code[task.name, "agent"]:
                raise _needs_restart(f"{file.name}, which the agent of task {task.name} uses,")
    return new


def _reloaded(running: Task, given: Task) -> Task:
    old, new = running.model_dump(exclude=RELOADED), given.model_dump(exclude=RELOADED)
    if keys := [key for key in old if old[key] != new[key]]:
        raise _needs_restart(f"the {keys[0]} of task {running.name}")
    return running.model_copy(update={key: getattr(given, key) for key in RELOADED})


def _needs_restart(what: str) -> SetupError:
    return SetupError(
        f"{what} has changed, and a reload takes only datasets, judges and filters. Put it back, "
        "or restart the services."
    )
