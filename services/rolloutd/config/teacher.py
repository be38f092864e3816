"""The model that a task is distilled from."""

from pydantic import Field, PositiveInt, SecretStr

from rolloutd.config.section import Seconds, Section, ServerUrls
from rolloutd.core import limits


class Teacher(Section):
    """Servers of one model, which scores every sampled token."""

    urls: ServerUrls = Field(min_length=1)
    """Engine servers that hold the teacher."""
    top_k: int = Field(0, ge=0, le=limits.TOP_LOGPROBS)
    """How many of its likeliest tokens are kept at each position, up to 256."""
    api_key: SecretStr | None = None
    """The servers' `--api-key`."""
    concurrency: PositiveInt = 16
    """Requests at once from each inference service to each server."""
    timeout_s: Seconds = 300
    """A longer request is sent again, to another server if possible."""
