"""What decides the meaning of a task's groups, in a form that can be stored and compared.

The buffer holds this against what a run was made with, and against each inference service's. These
values are stored, so the way in which they are computed must not change, unless the buffer's
`old_formats` gives the new value for the old.
"""

import ast
import contextlib
import hashlib
import json
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from typing import Any

from rolloutd.config import Config
from rolloutd.config.own_code import OwnFile, own_files
from rolloutd.config.script import scripts_in
from rolloutd.config.secrets import apart_from_secrets
from rolloutd.config.task import Judge, Plugin, Task
from rolloutd.core.nesting import texts_in
from rolloutd.core.trees import tree_digest
from rolloutd.model.files import ModelFiles

COLUMNS, SANDBOX = "columns", "sandbox"
USUAL = {COLUMNS: "none", SANDBOX: "default"}
"""A part with its usual value is left out, so a run that was stored without it is unchanged."""

OF_FILE = "'s file "  # As in the part "judge's file rewards.py".


def digest(*values: Any) -> str:
    text = json.dumps(values, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def fingerprint(config: Config, model: ModelFiles) -> dict[str, dict[str, str]]:
    """By task and part: everything but the datasets, which only the buffer reads."""
    vocabulary = digest(model.tokenizer.get_vocab())
    return {
        task.name: {
            "tokenizer": vocabulary,
            **_of_task(task, config.folder),
            **_of_files(task, config),
            **_of_tests(task, config.folder),
        }
        for task in config.all_tasks
    }


def of_evaluation(task: Task, parts: Mapping[str, str]) -> str:
    """`parts` is the task's fingerprint, through which the settings for columns count."""
    return digest(task.name, parts, task.sampling.model_dump(exclude={"top_logprobs", "keep_mask"}))


def node_settings(config: Config, model: ModelFiles) -> dict[str, str]:
    """What must be alike on all nodes at any one time, as `TASK/PART`. It is not stored."""
    settings = {
        "inference/lora": json.dumps(config.inference.lora),
        "production/keep_cache": json.dumps(config.production.keep_cache),
    }
    for task in config.all_tasks:
        sampling = task.sampling.model_dump(exclude={"temperature"})  # The fingerprint has it.
        settings |= {f"{task.name}/{key}": json.dumps(value) for key, value in sampling.items()}
        settings[f"{task.name}/{COLUMNS}"] = _columns(task)
        settings[f"{task.name}/{SANDBOX}"] = _of_sandbox(task)
        dataset = task.dataset  # Agents render the tokens between turns on their node.
        template = (model.tokenizer.chat_template, dataset.chat_template_kwargs)
        settings[f"{task.name}/chat template and tools"] = digest(
            dataset.apply_chat_template and template, dataset.tools
        )
    return settings


def flat(fingerprints: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
    return {
        f"{task_name}/{part}": value
        for task_name, parts in fingerprints.items()
        for part, value in parts.items()
    }


def _of_task(task: Task, folder: Path) -> dict[str, str]:
    optional = {COLUMNS: _columns(task), SANDBOX: _of_sandbox(task)}
    return {part: value for part, value in optional.items() if value != USUAL[part]} | {
        "group_size": str(task.group_size),
        "temperature": str(task.sampling.temperature),  # Logprobs include it.
        "return_routed_experts": str(task.return_routed_experts),
        "agent": of_plugin(task.agent, folder) + _of_roles(task),
        "judge": of_plugin(task.judge, folder),
        "filter": of_plugin(task.filter, folder),
    }


def _of_roles(task: Task) -> str:
    """A frozen role's server and key may change, but not its model or what it is asked with."""
    frozen = {
        name: (own.model, apart_from_secrets(own.request))
        for name, own in task.roles.items()
        if not isinstance(own, str)
    }
    return f" with roles#{digest(task.policy_roles, frozen)}" if task.roles else ""


def _of_sandbox(task: Task) -> str:
    """What is in it, and what it can reach. Its provider and its limits may change under a run."""
    if task.sandbox is None:
        return "false"
    given = task.sandbox.model_dump(
        include={"image", "setup", "env", "network"}, exclude_defaults=True
    )
    return digest(apart_from_secrets(given)) if given else USUAL[SANDBOX]


def _of_tests(task: Task, folder: Path) -> dict[str, str]:
    """The files of `script` that all rows share, if this machine has them."""
    parts = {}
    for script in scripts_in(task.judge):
        if script.files_root and not script.has_files_by_row:
            with contextlib.suppress(OSError):  # Loading the judge will say why.
                if (path := folder / script.files_root).exists():
                    parts[f"judge{OF_FILE}{script.files}"] = tree_digest(path, [path])[:12]
    return parts


def _of_files(task: Task, config: Config) -> dict[str, str]:
    """A part for each of the user's files. Only the parts that both sides have are compared, so a
    package that is installed on the inference nodes alone makes no difference.
    """
    return {
        f"{kind}{OF_FILE}{file.name}": _of_file(file)
        for (name, kind), files in config.own_code.items()
        if name == task.name
        for file in files
    }


def _of_file(file: OwnFile) -> str:
    with contextlib.suppress(SyntaxError, ValueError):  # Loading the module will say why.
        if file.path.suffix == ".py":
            return _of_python(file.text)
    return hashlib.sha256(file.text).hexdigest()[:12]


def _columns(task: Task) -> str:
    """The task's extra columns, in words. The teacher's URLs are left out, since they may move."""
    k, teacher = task.sampling.top_logprobs, task.teacher
    named = [f"top_logprobs {k}"] if k else []
    named += ["keep_mask"] if task.sampling.keep_mask else []
    named += [f"teacher with top_k {teacher.top_k}"] if teacher else []
    return " and ".join(named) or USUAL[COLUMNS]


def of_plugin(
    plugin: Plugin, folder: Path, plain: Callable[[Any], Any] = apart_from_secrets
) -> str:
    """The plugin's name, options and code. Secrets are left out, as they change no reward."""
    given = plugin.model_dump(exclude_defaults=True)
    settings = plain(_without_limits(given) if isinstance(plugin, Judge) else given)
    del settings["name"]
    names = list(texts_in(plugin.model_dump()))
    if plugin.name == "program":  # Its Python scripts beside the config, named as modules are.
        names = [
            f"{name.removeprefix('{config_dir}/')}:main" for name in names if name.endswith(".py")
        ]
    code = [source for name in names if (source := _code(name, folder))]
    return f"{plugin.name}#{digest(settings, sorted(code))}" if settings or code else plugin.name


def of_code(plugin: Plugin, folder: Path) -> str:
    """As `of_plugin`, with all of the user's files that it imports."""
    return digest(of_plugin(plugin, folder), sorted(map(_of_file, own_files(plugin, folder))))


def _without_limits(judge: Any) -> Any:
    """A judge as it is written, less its own and its parts' `Judge.LIMITS`."""
    if not isinstance(judge, dict):
        return judge
    judge = {key: deepcopy(value) for key, value in judge.items() if key not in Judge.LIMITS}
    places: list[tuple[Any, str]] = []  # Each part is a mapping's value.
    match judge:
        case {"name": "weighted", "options": {"parts": dict(parts)}}:
            places = [(part, "judge") for part in parts.values() if isinstance(part, dict)]
        case {"name": "by_source", "options": {"sources": dict(sources)} as options}:
            places = [*((sources, source) for source in sources), (options, "default")]
    for holder, key in places:
        if isinstance(written := holder.get(key), dict):
            part = _without_limits(written)
            # To get its limits, a part that was a bare name had to become a mapping.
            holder[key] = part["name"] if part != written and part.keys() == {"name"} else part
    return judge


def _code(name: str, folder: Path) -> str:
    """A digest of the module without comments and layout, if it is a file beside the config."""
    module, _, attribute = name.rpartition(":")
    path = folder / (module if module.endswith(".py") else f"{module.replace('.', '/')}.py")
    try:
        return _of_python(path.read_bytes()) if module and attribute else ""
    except (OSError, SyntaxError, ValueError):  # Installed elsewhere, or loading it will say why.
        return ""


@lru_cache(maxsize=256)
def _of_python(text: bytes) -> str:
    return digest(_tree(ast.parse(text)))


def _tree(node: object) -> object:
    """Unlike `ast.dump` and `ast.unparse`, this is the same in each version of Python."""
    if isinstance(node, ast.AST):
        fields = {name: _tree(v) for name, v in ast.iter_fields(node) if v not in (None, [])}
        return type(node).__name__, fields
    return list(map(_tree, node)) if isinstance(node, list) else node
