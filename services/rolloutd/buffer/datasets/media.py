"""Finds a row's images. It refuses other media, as a prompt without them is another question."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rolloutd.buffer.datasets.columns import find, plain
from rolloutd.buffer.datasets.files.base import Columns
from rolloutd.core import limits
from rolloutd.core.parts import Part, image_part

Message = dict[str, Any]

MEDIA_NAME = re.compile("image|img|picture|photo|figure|video|audio")
IMAGE_MARK = "<image>"
_IMAGE_KEYS = ("images", "image", "image_data")
_OTHER_KEYS = ("video", "videos")
_MARK = re.compile(r"<\|?(image|img|video|audio)([ _]?\d+|_pad|_context)?\|?>", re.IGNORECASE)


def not_supported(cause: str) -> ValueError:
    return ValueError(f"a prompt takes text and images, but {cause}. Leave such rows out.")


def find_images(columns: Columns, messages: list[Message]) -> tuple[str | None, list[Any]]:
    """Gives the column that has the images, if one does, and each image as the row gives it.

    It takes them out of `messages`, and leaves a mark for each in their text. A message's `images`
    has None for a part that only stands for the column's next image.
    """
    for other in _OTHER_KEYS:
        if find(columns, (other,))[1] or any(message.get(other) for message in messages):
            raise not_supported(f"the row has '{other}'")
    key, listed = next(
        (found for name in _IMAGE_KEYS if (found := find(columns, (name,)))[1]), (None, [])
    )
    of_column = _as_list(listed)
    own = [_take_own(message) for message in messages]
    if not (of_column or any(own)):
        _refuse_unfilled_marks(columns, messages)
        return None, []
    if not messages:
        raise ValueError("it has images, so its prompt must be text or messages")
    if not any(IMAGE_MARK in message["content"] for message in messages):
        asking = next((m for m in messages if m["role"] == "user"), messages[0])
        asking["content"] = IMAGE_MARK * len(of_column) + asking["content"]
    marks = [message["content"].count(IMAGE_MARK) for message in messages]
    places = [s for n, some in zip(marks, own, strict=True) for s in some or [None] * n]
    if sum(marks) != len(places) or places.count(None) != len(of_column):
        given = len(of_column) + len(places) - places.count(None)
        raise ValueError(f"its prompt marks {sum(marks)} images, but it has {given}")
    if len(places) > limits.IMAGES:
        raise ValueError(f"it has {len(places)} images, over the limit of {limits.IMAGES}")
    rest = iter(of_column)
    return key, [next(rest) if source is None else source for source in places]


def with_images(messages: list[Message], sources: list[Any], folder: Path | None) -> list[Message]:
    """Reads the images, and puts each in the place of its mark."""
    unplaced = (image_part(source, folder) for source in sources)

    def content(text: str) -> list[Part]:
        parts = []
        for place, piece in enumerate(text.split(IMAGE_MARK)):
            parts += [next(unplaced)] if place else []
            parts += [{"type": "text", "text": piece}] if piece else []
        return parts

    return [
        message | {"content": content(message["content"])}
        if sources and IMAGE_MARK in message["content"]
        else message
        for message in messages
    ]


def _as_list(value: Any) -> list[Any]:
    return [one for one in (value if isinstance(value, list) else [value]) if one is not None]


def _take_own(message: Message) -> list[Any]:
    key = next((key for key in _IMAGE_KEYS if message.get(key)), None)
    given = message.pop(key) if key else []
    sources = given if isinstance(given, list) else [given]
    if IMAGE_MARK not in message["content"]:
        message["content"] = IMAGE_MARK * len(sources) + message["content"]
    return sources


def _refuse_unfilled_marks(columns: Columns, messages: list[Message]) -> None:
    """A mark alone is text, as in a question about SVG. With a column to fill it, it is not."""
    for message in messages:
        if (mark := _MARK.search(message["content"])) and (key := next(_media_in(columns), "")):
            raise ValueError(
                f"the row has '{key}' for the {mark[0]} in its prompt. Images go in a column named "
                f"images, with {IMAGE_MARK} in the prompt for each. Video and sound are not taken."
            )


def _media_in(columns: Columns) -> Iterator[str]:
    for name, value in columns.items():
        if MEDIA_NAME.search(plain(name)) and find(columns, (name,))[1]:
            yield name
        elif isinstance(value, dict):
            yield from (f"{name}.{inner}" for inner in _media_in(value))
