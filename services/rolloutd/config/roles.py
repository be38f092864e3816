"""Who takes turns in a task's rollouts: the model in training, or a model on another server."""

from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    HttpUrl,
    PositiveInt,
    SecretStr,
    field_validator,
)

from rolloutd.config.section import Name, Seconds, Section
from rolloutd.core import limits


class FrozenRole(Section):
    """A model on a chat-completions server. Its turns are never trained on."""

    url: HttpUrl = Field(repr=False)
    """A chat-completions server's base URL."""
    model: str = Field(min_length=1)
    """The model's name there."""
    api_key: SecretStr | None = None
    """The server's key, a [secret](#secrets)."""
    headers: dict[str, str] = Field(default_factory=dict, repr=False)
    """More HTTP headers, which are secrets too."""
    request: dict[str, Any] = Field(default_factory=dict)
    """Fields for each request. They override the agent's."""
    timeout_s: Seconds = 300
    """A longer request is sent again."""
    concurrency: PositiveInt = 256
    """Requests at once from each inference service."""

    @field_validator("request")
    @classmethod
    def _leaves_the_question(cls, request: dict[str, Any]) -> dict[str, Any]:
        if taken := request.keys() & {"model", "messages", "stream", "n"}:
            raise ValueError(f"it may not set {taken.pop()}")
        return request


def _one_kind(value: Any) -> Any:
    """A union's own errors would describe both of its kinds."""
    if isinstance(value, dict | FrozenRole):
        return FrozenRole.model_validate(value)
    if value != "policy":
        raise ValueError("a role is `policy`, or a mapping with the `url` and `model` of a server")
    return value


def _one_is_trained(roles: dict[str, Any]) -> dict[str, Any]:
    if roles and "policy" not in roles.values():
        raise ValueError("at least one role must be `policy`")
    return roles


Roles = Annotated[
    dict[Name, Annotated[Literal["policy"] | FrozenRole, BeforeValidator(_one_kind)]],
    Field(max_length=limits.ROLES),
    AfterValidator(_one_is_trained),
]
