"""Finds the prompt and the label in a dataset's row."""

import functools
import json
import math
from dataclasses import dataclass
from typing import Any

from rolloutd.config.task import Dataset
from rolloutd.plugins.judges.answers import last_boxed

_PROMPT_KEYS = ("prompt", "messages", "question", "problem", "prompt_ids", "input_ids")
_LABEL_KEYS = ("reward_model.ground_truth", "label", "answer", "ground_truth", "solution")
_MEDIA_KEYS = ("image", "images", "image_data", "video", "videos")


@dataclass(frozen=True)
class Row:
    messages: list[dict[str, Any]]  # Empty if the prompt is token ids.
    prompt_ids: list[int]  # Empty unless the prompt is token ids.
    tools: list[dict[str, Any]]  # The row's own schemas, if it has any.
    label: Any
    data_source: str
    metadata: dict[str, Any]


def read_row(columns: dict[str, Any], dataset: Dataset) -> Row:
    """Raises ValueError, with the cause, for a row that cannot be used."""
    if media := next((key for key in _MEDIA_KEYS if _find(columns, (key,))[1]), None):
        raise ValueError(f"prompts must be text, but the row has '{media}'")
    prompt_keys = (dataset.prompt_key,) if dataset.prompt_key else _PROMPT_KEYS
    prompt_key, prompt = _find(columns, prompt_keys)
    if prompt_key is None:
        raise ValueError(
            f"no prompt under {' or '.join(prompt_keys)}; the row has {', '.join(columns)}. "
            "Set dataset.prompt_key."
        )
    label_key, label = _find(columns, (dataset.label_key,) if dataset.label_key else _LABEL_KEYS)
    if label_key is None and dataset.label_key:
        raise ValueError(f"no label under {dataset.label_key}; the row has {', '.join(columns)}")
    if isinstance(label, str) and label_key:
        label = _final_answer(label_key.strip().lower(), label)

    is_ids = isinstance(prompt, list) and prompt and all(type(item) is int for item in prompt)
    source_key, data_source = _find(columns, ("data_source",))
    used = (prompt_key, label_key, source_key)
    return Row(
        messages=[] if is_ids else _messages(prompt, dataset.system_prompt),
        prompt_ids=prompt if is_ids else [],
        tools=_tools(_find(columns, ("tools",))[1]),
        label=label,
        data_source=str(data_source or ""),
        metadata={key: value for key, value in columns.items() if key not in used},
    )


def _find(columns: dict[str, Any], keys: tuple[str, ...]) -> tuple[str | None, Any]:
    """The first key with a value, as the row spells it. NaN is how pandas writes an empty cell."""
    for key in keys:
        own = _spelling(columns, key)
        value: Any = columns
        for part in [own] if own else key.split("."):
            value = value.get(_spelling(value, part)) if isinstance(value, dict) else None
        if value is not None and not (isinstance(value, float) and math.isnan(value)):
            return own or key, value
    return None, None


def _spelling(columns: dict[str, Any], key: str) -> str | None:
    if key in columns:
        return key
    plain = key.lower()
    return next((name for name in columns if _plain(name) == plain), None)


@functools.lru_cache(maxsize=1024)
def _plain(name: str) -> str:
    return str(name).strip().lower().replace(" ", "_")


def _final_answer(key: str, label: str) -> str:
    """GSM8K and MATH give a worked solution, with the answer marked."""
    if key == "answer" and "####" in label:
        return label.rpartition("####")[2].strip()
    return (last_boxed(label) or label) if key == "solution" else label


def _tools(tools: Any) -> list[dict[str, Any]]:
    if isinstance(tools, str):
        try:
            tools = json.loads(tools or "[]")
        except ValueError:
            return []  # Some other column of that name.
    return tools if isinstance(tools, list) and all(isinstance(t, dict) for t in tools) else []


def _messages(prompt: Any, system_prompt: str | None) -> list[dict[str, Any]]:
    if not isinstance(prompt, str | list) or not (
        prompt.strip() if isinstance(prompt, str) else prompt
    ):
        raise ValueError("the prompt must be text, a list of messages or token ids, and not empty")
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    messages = [_message(message) for message in prompt]
    if system_prompt is not None and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system_prompt})
    return messages


def _message(message: Any) -> dict[str, Any]:
    if isinstance(message, dict):  # Parquet gives every message the keys that any has.
        message = {_plain(key): value for key, value in message.items() if value is not None}
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError("each message must be an object with a role and content")
    content = message.get("content", "" if "tool_calls" in message else None)
    parts = content if isinstance(content, list) else [{"text": content}]
    texts = [part.get("text") if isinstance(part, dict) else None for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("prompts must be text, but a message has other content")
    return message | {"content": "".join(map(str, texts))}
