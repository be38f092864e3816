"""Groups from an outside producer, as JSON. XTuner's field names are accepted, old and new."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, field_validator

from rolloutd.buffer.api.rest.common import Body
from rolloutd.core.group import Group, Rollout

ForeignId = int | str | None

_GROUP_KEYS = ("task_name", "prompt_ids", "messages", "message", "label", "group_id", "message_uid")


def _alias(*names: str) -> Any:
    return Field(None, validation_alias=AliasChoices(*names))


class RolloutBody(Body):
    response_ids: list[int]
    logprobs: list[Annotated[float, Field(ge=-1e38, le=1)]]
    reward: float | None = None
    model_step: int | None = Field(None, description="Or `response_model_steps`, for each token.")
    response_model_steps: list[int] | None = None
    response_mask: list[int] | None = None
    response: str = ""
    messages: list[dict[str, Any]] | None = Field(None, description="The whole conversation.")
    finish_reason: Literal["stop", "length", "context_limit", "max_turns"] = "stop"
    reward_parts: dict[str, float] = Field(default_factory=dict)
    metadata: dict[str, Any] = Field(default_factory=dict)
    rollout_id: ForeignId = _alias("rollout_id", "uid")
    session_id: ForeignId = _alias("session_id", "session_uid")
    group_id: ForeignId = _alias("group_id", "message_uid")

    @field_validator("reward", mode="before")
    @classmethod
    def _score(cls, reward: Any) -> Any:
        return reward["score"] if isinstance(reward, dict) and "score" in reward else reward

    def rollout(self) -> Rollout:
        fields = self.model_dump(exclude_none=True)
        return Rollout(**_with_foreign_ids(fields, "rollout_id", "session_id", "group_id"))


class GroupBody(Body):
    task_name: str = ""
    prompt_ids: list[int]
    rollouts: list[RolloutBody]
    messages: list[dict[str, Any]] | None = _alias("messages", "message")
    label: Any = None
    data_source: str = ""
    row: int = Field(0, ge=0, lt=2**53)
    epoch: int = Field(0, ge=0, lt=2**53)
    metadata: dict[str, Any] = Field(default_factory=dict)
    group_id: ForeignId = _alias("group_id", "message_uid")

    def group(self) -> Group:
        fields = _with_foreign_ids(
            self.model_dump(exclude_none=True, exclude={"rollouts"}), "group_id"
        )
        return Group(**fields, rollouts=[rollout.rollout() for rollout in self.rollouts])


def _from_list(group: Any) -> Any:
    """In XTuner a group is a list of rollouts, each with the prompt and many fields of its own."""
    if not (isinstance(group, list) and group and all(isinstance(item, dict) for item in group)):
        return group
    if any(item.get("prompt_ids") != group[0].get("prompt_ids") for item in group):
        raise ValueError("its rollouts have different prompt_ids")

    def picked(item: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
        return {key: item[key] for key in keys if item.get(key) is not None}

    # XTuner's `messages` are the prompt's, so they go to the group.
    fields = [name for name in RolloutBody.model_fields if name != "messages"]
    own = (*fields, "uid", "session_uid", "message_uid")
    return picked(group[0], _GROUP_KEYS) | {"rollouts": [picked(item, own) for item in group]}


class PutBody(Body):
    request_id: str = Field("", description="A repeat with the same id adds nothing.")
    groups: list[Annotated[GroupBody, BeforeValidator(_from_list)]]


def _with_foreign_ids(fields: dict[str, Any], *names: str) -> dict[str, Any]:
    """Foreign ids become text, since they may have 128 bits."""
    if foreign := {name: str(fields.pop(name)) for name in names if name in fields}:
        fields["metadata"] |= {"foreign_ids": foreign}
    return fields
