"""Reads a YAML file, lays the environment over it, and explains what is wrong.

pydantic-settings would pass over a misspelled variable such as `ROLLOUTD_REDIS_ULR` in silence, and
takes a list or a mapping only as JSON, not as YAML.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from rolloutd import redaction
from rolloutd.config.run import Config
from rolloutd.config.secrets import secrets_in
from rolloutd.config.section import Section
from rolloutd.config.variables import Filled, with_variables
from rolloutd.errors import SetupError

S = TypeVar("S", bound=Section)

_PREFIX = "ROLLOUTD_"


def load_config(path: Path, environ: Mapping[str, str] = os.environ) -> Config:
    data = _read_yaml(path)
    overrides = sorted(name for name in environ if name.startswith(_PREFIX) and environ[name])
    for name in overrides:
        _override(data, name, environ[name])
    try:
        filled = with_variables(data, environ)
    except ValueError as error:
        raise SetupError(f"{path}: {error}") from None
    redaction.register(_secrets(filled, environ))
    file = path.absolute()
    context: dict[str, Any] = {"file": file, "folder": file.parent, "as_written": filled.as_written}
    context["environ"] = dict(environ)
    try:
        return Config.model_validate(filled.data, context=context)
    except ValidationError as error:
        source = f"{path} (with {', '.join(overrides)})" if overrides else str(path)
        raise SetupError(f"{source}: {'; '.join(map(describe_problem, error.errors()))}") from None


def _secrets(filled: Filled, environ: Mapping[str, str]) -> dict[str, str]:
    """Each with what stands for it. The user's code may read a key from the environment itself."""
    # `tls.key` is only the name of a file.
    named = dict.fromkeys(
        secrets_in([filled.data | {"tls": None}, dict(environ)]), redaction.HIDDEN
    )
    return named | {value: f"${{{name}}}" for value, name in filled.in_options.items()}


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        data = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise SetupError(f"cannot read the config {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SetupError(f"{path}{line}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError:
        raise SetupError(f"{path} is not a text file in UTF-8 or UTF-16") from None
    if not isinstance(data, dict):
        raise SetupError(f"{path} must be a YAML mapping with at least `model` and `tasks`")
    return data


def _override(data: dict[str, Any], name: str, text: str) -> None:
    *sections, key = name.removeprefix(_PREFIX).lower().split("__")
    for section in sections:
        data = data.setdefault(section, {})
        if not isinstance(data, dict):
            raise SetupError(f"{name} cannot be applied: '{section}' is not a mapping")
    # Scalars stay text for pydantic to convert, so that a key such as 0123 is not read as a number.
    is_yaml = text == "null" or text.startswith(("[", "{"))
    try:
        data[key] = yaml.safe_load(text) if is_yaml else text
    except yaml.YAMLError:
        raise SetupError(f"{name} is not a valid YAML list or mapping") from None


def read_options(shape: type[S], options: Mapping[str, Any]) -> S:
    """Checks a built-in plugin's options. Raises ValueError with one line."""
    try:
        return shape.model_validate(dict(options))
    except ValidationError as error:
        raise ValueError(f"options: {'; '.join(map(describe_problem, error.errors()))}") from None


def describe_problem(error: ErrorDetails) -> str:
    where = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in error["loc"]).lstrip(".")
    message = {
        "missing": "this key is required",
        "model_type": "must be a mapping",
        "tuple_type": "must be a list",
        "string_pattern_mismatch": "may hold only letters, digits, '_', '.' and '-' (at most 100)",
    }.get(error["type"], error["msg"].removeprefix("Value error, "))
    return f"{where}: {message}" if where else message
