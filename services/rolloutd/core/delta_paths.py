"""The path of a delta update is `PLACE/RUN/step-N-ID.delta`, and is all that the buffer keeps."""

import re
import secrets

DAMAGED = "is damaged or missing"
"""In a worker's error, these words tell the trainer that its next update must be a whole copy."""

NAME = re.compile(r"step-[0-9]+-[0-9a-f]{16}\.delta")


def new_name(model_step: int) -> str:
    """It is never used again, so a node's copy of this name always has the same bytes."""
    return f"step-{model_step}-{secrets.token_hex(8)}.delta"


def name_of(path: str) -> str:
    return path.rpartition("/")[2]


def is_delta(path: str) -> bool:
    return bool(NAME.fullmatch(name_of(path)))


def place_of(path: str) -> str:
    """The `path` that the trainer gave to `update_weights`, with or without `delta`."""
    return path.rsplit("/", 2)[0] if is_delta(path) else path
