"""Messages with images. Their `content` is a list of parts, as chat templates take it:

    {"type": "text", "text": ...}    {"type": "image", "digest": ...}

While a message is worked on, an image's part also has its bytes, under `data`.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rolloutd.core import images, limits

Part = dict[str, Any]
Content = str | list[Part]

IMAGE_TYPES = ("image", "image_url", "input_image")
_URL = re.compile(r"data:|(?!file:)\w+://")
_SOURCES = ("bytes", "image_url", "image", "url", "source", "path", "value")


def image_part(source: Any, folder: Path | None = None) -> Part:
    """Takes bytes, a data URI, or an object that holds one. Raises ValueError.

    A path is read only if there is a `folder` for it to start at. The image is not decoded.
    """
    match source:
        case bytes(data):
            pass
        case {"type": "base64", "data": str(body)}:  # Anthropic's form.
            data = images.from_data_uri(f"data:;base64,{body}")
        case Mapping() if inner := source_in(source):
            return image_part(inner, folder)
        case str() if folder and not _URL.match(source):
            data = _read(folder / source.removeprefix("file://"))
        case str():
            data = images.from_data_uri(source)
        case _:
            raise ValueError(f"an image must be a data URI{', a path or bytes' * bool(folder)}")
    try:
        images.open_image(data)
    except ValueError as error:
        raise ValueError(f"{_name_of(source)} cannot be used: {error}") from None
    return {"type": "image", "digest": images.digest_of(data), "data": data}


def source_in(holder: Mapping[str, Any]) -> Any:
    """What a part or a table's cell gives for its image. None if it gives nothing."""
    return next(filter(None, map(holder.get, _SOURCES)), None)


def has_image(content: Any) -> bool:
    return isinstance(content, list) and any(map(is_image, content))


def is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in IMAGE_TYPES


def read_content(given: Sequence[Any]) -> list[Part]:
    """Takes parts in OpenAI's, Anthropic's or Hugging Face's form. Raises ValueError."""
    content = []
    for part in given:
        if is_image(part):
            content.append(image_part(part))
        elif isinstance(part, Mapping) and isinstance(part.get("text"), str):
            content.append({"type": "text", "text": part["text"]})
        else:
            raise ValueError("each part of a message must be text or an image")
    return content


def with_text(content: Content, change: Callable[[str], str]) -> Content:
    if isinstance(content, str):
        return change(content)
    return [part if is_image(part) else part | {"text": change(part["text"])} for part in content]


def images_in(messages: Iterable[Mapping[str, Any]]) -> list[bytes]:
    contents = (m["content"] for m in messages if isinstance(m.get("content"), list))
    return [part["data"] for content in contents for part in content if is_image(part)]


def check_pixels(encoded: Iterable[bytes]) -> None:
    """Decodes each, and raises ValueError for a damaged one."""
    for number, data in enumerate(encoded, 1):
        try:
            images.decode(data)
        except ValueError as error:
            raise ValueError(f"image {number} cannot be used: {error}") from None


def as_stored(message: Mapping[str, Any]) -> dict[str, Any]:
    if not has_image(content := message.get("content")):
        return dict(message)
    parts = [{key: part[key] for key in part if key != "data"} for part in content or ()]
    return {**message, "content": parts}


def with_data_uris(
    messages: Iterable[Mapping[str, Any]], encoded: Iterable[bytes]
) -> list[dict[str, Any]]:
    """Stored messages in the form of OpenAI's Chat Completions, with each image as a data URI."""
    known = {images.digest_of(data): data for data in encoded}

    def whole(part: Any) -> Any:
        if not (is_image(part) and (data := known.get(part.get("digest", "")))):
            return part
        return {"type": "image_url", "image_url": {"url": images.data_uri(data)}}

    return [
        {**one, "content": list(map(whole, one["content"]))}
        if has_image(one.get("content"))
        else dict(one)
        for one in messages
    ]


def _read(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise ValueError(f"there is no image file {path}")
        with path.open("rb") as file:
            return file.read(limits.IMAGE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read the image {path}: {error.strerror}") from None


def _name_of(source: Any) -> str:
    is_path = isinstance(source, str) and not source.startswith("data:")
    return f"the image {source:.200}" if is_path else "an image"
