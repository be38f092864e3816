"""Finds the prompt and the label in a dataset's row."""

from dataclasses import dataclass
from typing import Any

from rolloutd.config.task import Dataset

_PROMPT_KEYS = ("prompt", "messages", "question", "problem")
_LABEL_KEYS = ("reward_model.ground_truth", "label", "answer")
_MEDIA_KEYS = ("image", "images", "image_data", "video", "videos")


@dataclass(frozen=True)
class Row:
    messages: list[dict[str, Any]]  # Empty if the prompt is token ids.
    prompt_ids: list[int]  # Empty unless the prompt is token ids.
    label: Any
    data_source: str
    metadata: dict[str, Any]


def read_row(columns: dict[str, Any], dataset: Dataset) -> Row:
    """Raises ValueError, with the cause, for a row that cannot be used."""
    if media := next((key for key in _MEDIA_KEYS if columns.get(key)), None):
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
    if isinstance(label, str) and label_key == "answer" and "####" in label:
        label = label.rpartition("####")[2].strip()  # GSM8K: a worked solution, then the answer.

    is_ids = isinstance(prompt, list) and prompt and all(type(item) is int for item in prompt)
    used = (prompt_key, label_key, "data_source")
    return Row(
        messages=[] if is_ids else _messages(prompt, dataset.system_prompt),
        prompt_ids=prompt if is_ids else [],
        label=label,
        data_source=str(columns.get("data_source") or ""),
        metadata={key: value for key, value in columns.items() if key not in used},
    )


def _find(columns: dict[str, Any], keys: tuple[str, ...]) -> tuple[str | None, Any]:
    for key in keys:
        value: Any = columns
        for part in [key] if key in columns else key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        if value is not None:
            return key, value
    return None, None


def _messages(prompt: Any, system_prompt: str | None) -> list[dict[str, Any]]:
    if not prompt or not isinstance(prompt, str | list):
        raise ValueError("the prompt must be text, a list of messages or token ids, and not empty")
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    messages = [_message(message) for message in prompt]
    if system_prompt is not None and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system_prompt})
    return messages


def _message(message: Any) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError("each message must be an object with a role and content")
    content = message.get("content")
    parts = content if isinstance(content, list) else [{"text": content}]
    texts = [part.get("text") if isinstance(part, dict) else None for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("prompts must be text, but a message has other content")
    return message | {"content": "".join(map(str, texts))}
