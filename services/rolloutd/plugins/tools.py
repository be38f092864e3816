"""The tools of the `tool` agent. The buffer needs their schemas, and the agent the functions."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rolloutd.config.task import Task
from rolloutd.errors import SetupError, brief
from rolloutd.plugins import lookup
from rolloutd.plugins.calculator import calculator


def load_tools(names: Sequence[str], folder: Path) -> dict[str, Callable[..., Any]]:
    """The tools, by the names that the model calls. Raises ValueError with the cause."""
    if isinstance(names, str) or not names:
        raise ValueError("options.tools must list at least one tool")
    tools = {}
    for name in names:
        function = (
            calculator if name == "calculator" else lookup.find(str(name), folder, ["calculator"])
        )
        if (called := name.rpartition(":")[2]) in tools:
            raise ValueError(f"two tools are named {called}")
        tools[called] = function
    return tools


def schema_of(name: str, function: Callable[..., Any]) -> dict[str, Any]:
    from transformers.utils.chat_template_utils import get_json_schema

    try:
        schema: dict[str, Any] = get_json_schema(function)
    except Exception as error:  # transformers' exceptions have no common base.
        raise ValueError(
            f"the tool {name} needs type hints and a docstring with Args: {brief(error)}"
        ) from error
    schema["function"]["name"] = name
    return schema


def tool_schemas(task: Task, folder: Path) -> list[dict[str, Any]]:
    if task.agent.name != "tool":
        return []
    try:
        tools = load_tools(task.agent.options.get("tools", ()), folder)
        return [schema_of(name, function) for name, function in tools.items()]
    except ValueError as error:
        raise SetupError(f"the agent of task {task.name}: {error}") from None


def known_schemas(task: Task, folder: Path) -> list[dict[str, Any]]:
    """The schemas that give a call's arguments their types. Raises ValueError with the cause.

    A function's own comes after the one in `dataset.tools`, and so overrides it.
    """
    schemas = list(task.dataset.tools)
    if task.agent.name == "tool":
        for name, function in load_tools(task.agent.options.get("tools", ()), folder).items():
            try:
                schemas.append(schema_of(name, function))
            except ValueError:
                if not task.dataset.tools:  # Otherwise the function needs no docstring.
                    raise
    return schemas
