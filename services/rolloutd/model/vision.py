"""The tokens that stand for images, as the model's own processor makes them. This blocks.

A chat template writes one *placeholder* for an image. The model sees its *expansion*: many image
tokens, perhaps with markers between them. Stored ids are always expanded.
"""

import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from rolloutd.core import images as pictures
from rolloutd.core import limits
from rolloutd.errors import brief

_SIZES_KEPT = 4096
_MEDIA_TOKEN = re.compile(r"(image|video|audio|vision_start|boi)_token_(id|index)")


def media_ids(config: Mapping[str, Any]) -> list[int]:
    """The model may sample none of these, or an engine or a trainer would look for its data."""
    named = (value for key, value in config.items() if _MEDIA_TOKEN.fullmatch(key))
    return sorted({value for value in named if isinstance(value, int)})


class Vision:
    """Its methods raise ValueError for images that the model cannot be given."""

    def __init__(self, model: str, config: Mapping[str, Any], *, trusts_code: bool) -> None:
        # That of an image token. None for a model of text.
        self.token_id: int | None = config.get("image_token_id") or config.get("image_token_index")
        self.media_ids = media_ids(config)
        self._model, self._config, self._trusts_code = model, config, trusts_code
        self.lock = threading.Lock()  # Held while the processor runs, as it is not thread-safe.
        self._of_size = lru_cache(_SIZES_KEPT)(self._expand_blank)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy in another process loads the processor itself."""
        return partial(Vision, trusts_code=self._trusts_code), (self._model, self._config)

    def check_it_sees(self) -> None:
        if self.token_id is None:
            raise ValueError("it has an image, but the model takes only text")

    def expand(self, ids: Sequence[int], images: Sequence[bytes]) -> list[int]:
        """Replaces each placeholder with its image's tokens."""
        if not images:
            return list(ids)
        if len(images) > limits.IMAGES:
            raise ValueError(f"it has {len(images)} images, over the limit of {limits.IMAGES}")
        places = [place for place, token in enumerate(ids) if token == self._placeholder]
        if len(places) != len(images):
            raise ValueError(
                f"it has {len(images)} images, but the chat template shows {len(places)}"
            )
        expanded, start = list[int](), 0
        for place, image in zip(places, images, strict=True):
            expanded += [*ids[start:place], *self._expansion(image)]
            start = place + 1
        return [*expanded, *ids[start:]]

    def collapse(self, ids: Sequence[int], images: Sequence[bytes]) -> list[int]:
        """Undoes `expand`. It also checks that `ids` hold just these images' tokens."""
        collapsed, start, spans = list[int](), 0, list(self._spans(ids, images))
        if len(spans) < len(images):
            raise ValueError(f"its tokens stand for {len(spans)} of its {len(images)} images")
        for first, end in spans:
            collapsed += [*ids[start:first], self._placeholder]
            start = end
        if self.token_id in ids[start:]:
            raise ValueError("it has image tokens beyond those of its images")
        return [*collapsed, *ids[start:]]

    def count_in(self, ids: Sequence[int], images: Sequence[bytes]) -> int:
        """`ids` are the start of a sequence that has these images. Gives how many they hold."""
        return len(list(self._spans(ids, images))) if images else 0

    @cached_property
    def processor(self) -> Any:
        from transformers import AutoProcessor

        self.check_it_sees()
        load: Any = AutoProcessor.from_pretrained
        try:
            return load(self._model, trust_remote_code=self._trusts_code)
        except Exception as error:  # noqa: BLE001 - transformers raises many unrelated types
            raise ValueError(f"the model's processor cannot be loaded: {brief(error)}") from None

    @cached_property
    def _placeholder(self) -> int:
        return int(self.processor.tokenizer.convert_tokens_to_ids(self.processor.image_token))

    def _expansion(self, image: bytes) -> list[int]:
        return self._of_size(pictures.open_image(image).size)

    def _expand_blank(self, size: tuple[int, int]) -> list[int]:
        """An expansion depends on the image's size, and not on its pixels."""
        from PIL import Image

        text, blank = self.processor.image_token, Image.new("RGB", size)
        try:
            with self.lock:
                made = self.processor(text=[text], images=[[blank]], add_special_tokens=False)
        except Exception as error:  # noqa: BLE001 - as above
            raise ValueError(f"the model's processor refuses an image: {brief(error)}") from None
        return list(map(int, made["input_ids"][0]))

    def _spans(self, ids: Sequence[int], images: Sequence[bytes]) -> Iterator[tuple[int, int]]:
        """Where each image's expansion lies, for as long as `ids` have image tokens left."""
        places, taken = np.flatnonzero(np.asarray(ids) == self.token_id).tolist(), 0
        for number, image in enumerate(images, 1):
            if taken >= len(places) or self.token_id is None:
                return
            own = self._expansion(image)
            first = places[taken] - own.index(self.token_id)
            if list(ids[max(0, first) : first + len(own)]) != own:
                raise ValueError(f"its tokens for image {number} are not the model's processor's")
            yield first, first + len(own)
            taken += own.count(self.token_id)
