"""The inputs of a forward pass with images. It needs torch.

Pixels are made where the model runs, as they are hundreds of times the size of an encoded image.
"""

from collections.abc import Sequence
from typing import Any

import torch

from rolloutd.core.images import decode
from rolloutd.errors import InvalidRequest

_OF_EACH_TOKEN = ("mm_token_type_ids", "token_type_ids")  # They mark the image tokens.


def model_inputs(
    input_ids: Any, attention_mask: Any, images: Sequence[list[bytes]], processor: Any, device: Any
) -> dict[str, Any]:
    ids = torch.as_tensor(input_ids).cpu()
    inputs = {"input_ids": ids, "attention_mask": torch.as_tensor(attention_mask)}
    if rows := [row for row, own in enumerate(images) if own]:
        # Only rows with images are given, as models take the images of all rows in order.
        decoded = {data: decode(data) for data in {data for row in rows for data in images[row]}}
        made = processor(
            text=[processor.image_token * len(images[row]) for row in rows],
            images=[[decoded[data] for data in images[row]] for row in rows],
            padding=True,
            return_tensors="pt",
        )
        is_image = ids == processor.image_token_id
        if not is_image[rows].sum(1).equal((made["input_ids"] == processor.image_token_id).sum(1)):
            raise InvalidRequest(
                "this processor makes another number of tokens of an image than the run's did. "
                "Load it from the run's model, with no other settings."
            )
        inputs |= {name: made[name] for name in made if name not in inputs}
        inputs |= {name: is_image.long() for name in _OF_EACH_TOKEN if name in made}
    return {name: tensor.to(device) for name, tensor in inputs.items()}
