"""What sandbox a row gets: the task's settings, over those of the row's Harbor task."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rolloutd.config import Config
from rolloutd.config.private_columns import Row, split_metadata
from rolloutd.config.sandbox import SandboxSettings
from rolloutd.config.script import filled_command, scripts_in
from rolloutd.config.task import Task
from rolloutd.sandbox.base import SandboxError, Spec
from rolloutd.sandbox.harbor_task import HarborTask

_LONGEST_HARBOR_COMMAND_S = 600


def uses_sandbox(task: Task) -> bool:
    """As far as the config tells. The user's own code may also ask for one."""
    is_asked = "sandbox" in task.model_fields_set or task.agent.name in ("shell", "program")
    return task.sandbox is not None and (is_asked or any(scripts_in(task.judge)))


def settings_for(settings: SandboxSettings, harbor: HarborTask | None) -> SandboxSettings:
    if not harbor:
        return settings
    limit_s = min(harbor.agent_timeout_s or _LONGEST_HARBOR_COMMAND_S, _LONGEST_HARBOR_COMMAND_S)
    stated: dict[str, Any] = {
        "network": True if harbor.network is None else harbor.network,
        "memory_mb": harbor.memory_mb,
        "disk_mb": harbor.disk_mb,
        "timeout_s": limit_s,
    }
    taken = {
        k: v for k, v in stated.items() if v is not None and k not in settings.model_fields_set
    }
    return settings.model_copy(update=taken | {"env": {**harbor.env, **settings.env}})


def spec_for(settings: SandboxSettings, harbor: HarborTask | None, hidden: Sequence[Path]) -> Spec:
    """Takes what `settings_for` gave."""
    own_image = harbor.image if harbor and "image" not in settings.model_fields_set else None
    return Spec(
        image=own_image or settings.image,
        workdir=harbor.workdir if harbor else None,
        env=settings.env,
        read=settings.read,
        hidden=hidden,
        network=settings.network,
        memory_mb=settings.memory_mb,
        disk_mb=settings.disk_mb,
        processes=settings.processes,
        build_timeout_s=(harbor and harbor.build_timeout_s) or Spec.build_timeout_s,
        harbor_task=harbor.folder if harbor else None,
    )


def hidden_paths(config: Config) -> list[Path]:
    """All of a run that holds a label, a test or a secret."""
    paths = [config.state_dir, config.checkpoints.dir, config.file, config.folder / ".env"]
    paths += [config.export.dir if config.export else None, config.tls.key if config.tls else None]
    if config.history and config.history.dir and "://" not in config.history.dir:
        paths.append(Path(config.history.dir))
    for task in config.all_tasks:
        for path in task.dataset.path:
            root = Path(path.absolute().anchor)
            paths += [path] if path.exists() else root.glob(str(path.absolute().relative_to(root)))
        roots = filter(None, (script.files_root for script in scripts_in(task.judge)))
        paths += [config.folder / root for root in roots]
    return list(filter(None, paths))


def setup_for(task: Task, row: Row) -> list[str]:
    """The model may find what `setup` was given, so it gets no private column."""
    if not (task.sandbox and task.sandbox.setup):
        return []
    public, private = split_metadata(row, task.dataset)
    try:
        return filled_command(task.sandbox.setup, public)
    except ValueError as error:
        raise SandboxError(f"sandbox.setup: {error}") from None
    except KeyError as error:
        name = error.args[0]
    if name == "label" or any(f"{name}.".startswith(f"{one}.") for one in private):
        cause = "is private. If the model may see it, add it to dataset.public_columns"
    else:
        cause = f"is not among the row's public columns ({', '.join(public) or 'it has none'})"
    raise SandboxError(f"sandbox.setup names {{{name}}}, which {cause}")
