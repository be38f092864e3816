"""The model that a task is distilled from."""

from pydantic import Field, PositiveInt, SecretStr

from rolloutd.config.section import Seconds, Section, ServerUrls
from rolloutd.core import limits


class Teacher(Section):
    """Servers of one model, which scores every sampled token."""

    urls: ServerUrls = Field(min_length=1)
    top_k: int = Field(0, ge=0, le=limits.TOP_LOGPROBS)
    api_key: SecretStr | None = None
    concurrency: PositiveInt = 16  # On each server, from each inference service.
    timeout_s: Seconds = 300
