"""Refuses rows with images, video or sound, since a prompt without them is another question."""

import re
from collections.abc import Iterator
from typing import Any

from rolloutd.buffer.datasets.columns import find, plain
from rolloutd.buffer.datasets.files.base import Columns

MEDIA_NAME = re.compile("image|img|picture|photo|figure|video|audio")
_MEDIA_KEYS = ("image", "images", "image_data", "video", "videos")
_MARK = re.compile(r"<\|?(image|img|video|audio)([ _]?\d+|_pad|_context)?\|?>", re.IGNORECASE)


def not_text(cause: str) -> ValueError:
    return ValueError(
        f"prompts must be text, but {cause}. Images, video and sound are not supported yet; leave "
        "such rows out of the file."
    )


def refuse_media(columns: Columns, messages: list[dict[str, Any]]) -> None:
    """A mark alone is text, as in a question about SVG. With a column to fill it, it is not."""
    for key in _MEDIA_KEYS:
        if find(columns, (key,))[1]:
            raise not_text(f"the row has '{key}'")
    for message in messages:
        if key := next((key for key in _MEDIA_KEYS if message.get(key)), ""):
            raise not_text(f"a message has '{key}'")
        if (mark := _MARK.search(message["content"])) and (key := next(_media_in(columns), "")):
            raise not_text(f"the row has '{key}' for the {mark[0]} in its prompt")


def _media_in(columns: Columns) -> Iterator[str]:
    for name, value in columns.items():
        if MEDIA_NAME.search(plain(name)) and find(columns, (name,))[1]:
            yield name
        elif isinstance(value, dict):
            yield from (f"{name}.{inner}" for inner in _media_in(value))
