"""Groups from an outside producer, as JSON. XTuner's field names are accepted, old and new."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    BeforeValidator,
    Field,
    TypeAdapter,
    field_validator,
    model_validator,
)

from rolloutd.buffer.api.rest.common import Body
from rolloutd.core.columns import SAMPLING_MASK
from rolloutd.core.group import Group, Rollout
from rolloutd.core.images import from_data_uri
from rolloutd.core.ragged import Ragged
from rolloutd.core.sequence import Sequence, TurnSpan
from rolloutd.errors import InvalidRequest

ForeignId = int | str | None

# XTuner may mean other things by these.
_NOT_XTUNERS = ("sequences", "columns", "turns", "tool_seconds")
_GROUP_KEYS = ("task_name", "prompt_ids", "messages", "message", "label", "group_id", "message_uid")
_ID_LISTS = TypeAdapter(list[list[Annotated[int, Field(ge=0, lt=2**31)]]])


def _alias(*names: str) -> Any:
    return Field(None, validation_alias=AliasChoices(*names))


Logprobs = list[Annotated[float, Field(ge=-1e38, le=1)]]


Images = list[Annotated[str, Field(description="A data URI.")]]


class _Arrays(Body):
    model_step: int | None = Field(None, description="Or `response_model_steps`, for each token.")
    response_model_steps: list[int] | None = None
    response_mask: list[int] | None = None
    columns: dict[str, list[Any]] | None = Field(None, description="An entry for each token.")

    @field_validator("columns")
    @classmethod
    def _mask_has_ids(cls, columns: dict[str, list[Any]] | None) -> Any:
        _ID_LISTS.validate_python((columns or {}).get(SAMPLING_MASK, []), strict=True)
        return columns


class SequenceBody(_Arrays):
    prompt_ids: list[int] | None = Field(None, description="Leave it out for the group's prompt.")
    response_ids: list[int]
    logprobs: Logprobs
    cause: str = ""
    role: str = ""
    images: Images = Field(default_factory=list, description="All, unless just the group's.")


class TurnBody(Body):
    sequence: int = Field(0, ge=0, lt=2**31)
    start: int = Field(ge=0, lt=2**31)
    end: int = Field(ge=0, lt=2**31)


class RolloutBody(_Arrays):
    response_ids: list[int] | None = Field(None, description="With `logprobs`. Or `sequences`.")
    logprobs: Logprobs | None = None
    sequences: list[SequenceBody] | None = None
    turns: list[TurnBody] | None = None
    tool_seconds: float = 0.0
    reward: float | None = None
    response: str = ""
    messages: list[dict[str, Any]] | None = Field(None, description="The whole conversation.")
    finish_reason: Literal["stop", "length", "context_limit", "max_turns", "timeout"] = "stop"
    reward_parts: dict[str, float] = Field(default_factory=dict)
    role_rewards: dict[str, float] = Field(default_factory=dict)
    metadata: dict[str, Any] = Field(default_factory=dict)
    rollout_id: ForeignId = _alias("rollout_id", "uid")
    session_id: ForeignId = _alias("session_id", "session_uid")
    group_id: ForeignId = _alias("group_id", "message_uid")

    @field_validator("reward", mode="before")
    @classmethod
    def _score(cls, reward: Any) -> Any:
        return reward["score"] if isinstance(reward, dict) and "score" in reward else reward

    @model_validator(mode="after")
    def _has_tokens(self) -> Self:
        is_text = self.messages and self.response_ids is None and self.logprobs is None
        if not is_text and self.sequences is None and None in (self.response_ids, self.logprobs):
            raise ValueError("a rollout needs response_ids and logprobs, or sequences, or messages")
        return self

    def rollout(self) -> Rollout:
        fields = self.model_dump(exclude_none=True)
        for columns in (own.get("columns", {}) for own in (fields, *fields.get("sequences", ()))):
            if SAMPLING_MASK in columns:
                columns[SAMPLING_MASK] = Ragged.of_ids(columns[SAMPLING_MASK])
        if self.sequences is not None:
            fields["sequences"] = [Sequence(**_with_images(own)) for own in fields["sequences"]]
        if self.turns is not None:
            fields["turns"] = [TurnSpan(**own) for own in fields["turns"]]
        return Rollout(**_with_foreign_ids(fields, "rollout_id", "session_id", "group_id"))


class GroupBody(Body):
    task_name: str = ""
    prompt_ids: list[int] | None = Field(None, description="Optional if a rollout has no tokens.")
    rollouts: list[RolloutBody]
    messages: list[dict[str, Any]] | None = _alias("messages", "message")
    images: Images = Field(default_factory=list)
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
        return Group(
            **_with_images(fields), rollouts=[rollout.rollout() for rollout in self.rollouts]
        )


def _from_list(group: Any) -> Any:
    """In XTuner a group is a list of rollouts, each with the prompt and many fields of its own."""
    if not (isinstance(group, list) and group and all(isinstance(item, dict) for item in group)):
        return group
    if any(item.get("prompt_ids") != group[0].get("prompt_ids") for item in group):
        raise ValueError("its rollouts have different prompt_ids")

    def picked(item: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
        return {key: item[key] for key in keys if item.get(key) is not None}

    # XTuner's `messages` are the prompt's, so they go to the group.
    fields = RolloutBody.model_fields.keys() - {"messages", *_NOT_XTUNERS}
    own = (*fields, "uid", "session_uid", "message_uid")
    return picked(group[0], _GROUP_KEYS) | {"rollouts": [picked(item, own) for item in group]}


class PutBody(Body):
    request_id: str = Field("", description="A repeat with the same id adds nothing.")
    groups: list[Annotated[GroupBody, BeforeValidator(_from_list)]]


def _with_images(fields: dict[str, Any]) -> dict[str, Any]:
    try:
        return fields | {"images": list(map(from_data_uri, fields["images"]))}
    except ValueError as error:
        raise InvalidRequest(f"images: {error}") from None


def _with_foreign_ids(fields: dict[str, Any], *names: str) -> dict[str, Any]:
    """Foreign ids become text, since they may have 128 bits."""
    if foreign := {name: str(fields.pop(name)) for name in names if name in fields}:
        fields["metadata"] |= {"foreign_ids": foreign}
    return fields
