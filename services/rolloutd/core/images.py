"""Images as they are stored and sent: encoded as they came, and named by their hash."""

import base64
import hashlib
import io
from collections.abc import Iterable
from typing import Any

from rolloutd.core import limits
from rolloutd.v1 import rollout_pb2 as pb

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def wire_images(images: Iterable[bytes]) -> list[pb.Image]:
    return [pb.Image(digest=digest_of(data), data=data) for data in images]


def by_digest(images: Iterable[pb.Image]) -> dict[str, bytes]:
    return {image.digest: image.data for image in images}


def as_bytes(images: Iterable[Any]) -> list[bytes]:
    """Raises TypeError for anything but encoded images."""
    listed = list(images)
    if not all(isinstance(one, bytes | bytearray | memoryview) for one in listed):
        raise TypeError("images must be a list of bytes, each the content of a picture's file")
    return list(map(bytes, listed))


def open_image(data: bytes) -> Any:
    """Reads only the header, and raises ValueError past a limit. It needs Pillow."""
    from PIL import Image

    if len(data) > limits.IMAGE_BYTES:
        raise ValueError(f"it is over the limit of {limits.IMAGE_BYTES} bytes")
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ValueError(f"it has more than {limits.IMAGE_PIXELS} pixels") from None
    except (OSError, SyntaxError):
        raise ValueError(f"it is damaged, or none of {', '.join(FORMATS)}") from None
    if image.width * image.height > limits.IMAGE_PIXELS:
        raise ValueError(f"it has more than {limits.IMAGE_PIXELS} pixels")
    return image


def decode(data: bytes) -> Any:
    """Gives its pixels as servers read them, in RGB. Raises ValueError."""
    image = open_image(data)
    try:
        return image.convert("RGB")
    except (OSError, SyntaxError) as error:
        raise ValueError(f"it is damaged: {error}") from None


def data_uri(data: bytes) -> str:
    return f"data:{open_image(data).get_format_mimetype()};base64,{base64.b64encode(data).decode()}"


def from_data_uri(uri: str) -> bytes:
    head, _, body = uri.partition(",")
    if not (head.startswith("data:") and head.endswith(";base64")):
        raise ValueError(f"{uri!r:.60} is no data URI in base64, and no URL is fetched")
    if len(body) > limits.IMAGE_BYTES * 3 // 2:
        raise ValueError(f"it is over the limit of {limits.IMAGE_BYTES} bytes")
    return base64.b64decode(body)
