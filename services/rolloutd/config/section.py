"""What every part of the config has in common."""

import difflib
import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationInfo, model_validator

Seconds = Annotated[float, Field(gt=0)]
# Names become parts of Redis keys and file names.
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,99}$"
Name = Annotated[str, Field(pattern=NAME_PATTERN)]


def config_folder(info: ValidationInfo) -> Path:
    return Path(info.context["folder"]) if info.context else Path.cwd()


def _from_config_folder(path: Path, info: ValidationInfo) -> Path:
    return config_folder(info) / path.expanduser()


ConfigPath = Annotated[Path, AfterValidator(_from_config_folder)]
"""A path that, if relative, starts at the config file's folder."""


def _distinct_http_urls(urls: tuple[str, ...]) -> tuple[str, ...]:
    urls = tuple(url.rstrip("/") for url in urls)
    for url in urls:
        if "@" in url:
            raise ValueError("a URL may hold no password; use api_key")
        if not url.startswith(("http://", "https://")):
            raise ValueError(f"'{url}' must start with http:// or https://")
        if urls.count(url) > 1:
            raise ValueError(f"'{url}' is listed twice")
    return urls


ServerUrls = Annotated[tuple[str, ...], AfterValidator(_distinct_http_urls)]


def words_of(name: str) -> str:
    """Both `hfToken` and `HF_TOKEN` give "hf token"."""
    return " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)).lower()


def suggest(word: str, choices: Collection[str]) -> str:
    spelled_out = [own for own in choices if "".join(re.findall(r"(?:^|_)(.)", own)) == word]
    if nearest := spelled_out * (len(word) > 1) or difflib.get_close_matches(word, choices, n=1):
        return f"did you mean '{nearest[0]}'?"
    return f"the choices are {', '.join(choices)}"


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, validate_default=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if isinstance(data, dict):
            for key in data:
                if key not in cls.model_fields:
                    raise ValueError(f"unknown key '{key}'; {suggest(str(key), cls.model_fields)}")
        return data
