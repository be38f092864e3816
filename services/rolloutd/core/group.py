"""Groups and rollouts as Python code sees them: in a trainer, a judge or a filter."""

import json
from collections.abc import Callable
from dataclasses import InitVar, dataclass, field
from functools import cache
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rolloutd.core import packing
from rolloutd.core.columns import Columns
from rolloutd.core.images import as_bytes, wire_images
from rolloutd.core.messages import Messages, WithMessages, pack_messages
from rolloutd.core.sequence import (
    ARRAYS,
    READERS,
    UNSET,
    Prompt,
    Sequence,
    TurnSpan,
    integers,
    only_step,
    prompt_of,
    read_prompts,
    turns_in,
    wire_sequences,
    write_sequence,
)
from rolloutd.core.shortcuts import Sequences, as_sequences, shortcut
from rolloutd.errors import InvalidRequest
from rolloutd.v1 import rollout_pb2 as pb

STATUSES = {number: name.removeprefix("STATUS_").lower() for name, number in pb.Status.items()}
FINISH_REASONS = {
    number: name.removeprefix("FINISH_REASON_").lower()
    for name, number in pb.FinishReason.items()
    if number
}
UNPENALIZED = "unpenalized"
"""The part of a reward that holds it before its length penalty."""
TURN_REWARDS = "turn_rewards"
"""The key of those in a judge's result, and so in a rollout's `metadata["judge"]`."""


class _FoundTurns(list[TurnSpan]):
    """`dataclasses.replace` passes these back, perhaps beside other arrays than they came from."""


class _WithSequences(WithMessages):
    sequences: list[Sequence]  # `Rollout` makes these two into properties.
    turns: list[TurnSpan]
    _turns: list[TurnSpan] | None = None  # None if each run of the model's tokens is a turn.

    def _all_turns(self) -> list[TurnSpan]:
        if self._turns is not None:
            return self._turns
        masks = [one.response_mask for one in self._sequences]
        return _FoundTurns(turns_in(masks, [one.response_model_steps for one in self._sequences]))


@dataclass(kw_only=True, eq=False)
class Rollout(_WithSequences):
    """One answer to a prompt.

    The per-token arrays have one length. In a batch they are read-only; copy one to change it. They
    are those of the rollout's one sequence, which follows the group's prompt. If an agent has made
    other sequences, reading them raises `InvalidRequest`: use `sequences`, which always works.

    To make one for `put_groups`, give `response_ids`, `logprobs`, `reward`, and `model_step` if one
    set of weights sampled all its tokens. Or give `sequences` and `reward`. Lists do for arrays.
    To give it text, add `response`, and `messages` if you have them. Or give `messages` alone: the
    buffer then makes its tokens, whose turns have mask 1, model step -1 and NaN for logprobs.

    Attributes:
        rollout_id: Unique within the run.
        session_id: Keeps the rollout on one worker, and seeds its sampling.
        status: "completed" in a batch.
        response: `response_ids` as text, without special tokens. A line break goes between two
            sequences.
        answer: The model's last turn as text, without its reasoning and tool calls. It is "" if the
            turn ended inside its reasoning. It never holds a tool's or an environment's words.
        messages: The whole conversation, the prompt's messages included. Each of the model's turns
            has `content`, and may have `reasoning_content` and `tool_calls`.
        finish_reason: "stop", "length", "context_limit", "max_turns" or "timeout". None if
            unfinished.
        reward: None if the rollout was not judged.
        reward_parts: Named parts of the reward.
        role_rewards: Empty, or a reward for each role that has a sequence.
        metadata: Whatever the agent recorded.
        error: Why the rollout failed, or None.
        response_ids: The sampled ids, with the token that ended the answer.
        logprobs: After temperature. Before top-p and top-k, unless there is a `sampling_mask`.
        response_mask: 1 where the token should be trained on, else 0. It is 0 for a token that no
            model sampled, such as tool output, which has logprob 0 and model step -1.
        response_model_steps: The model step of the weights that sampled each token.
        model_step: The same, if one set of weights sampled them all. Otherwise None.
        routed_experts: Shaped [rows, layers, top_k], with a row for each token of prompt and
            response but the last. None unless the task has `return_routed_experts`.
        columns: Further arrays by name, each with an entry for every token of the response.
        sequences: All that the model saw and wrote, context by context.
        turns: Each of the model's turns, as its `sequence`, and its `start` and `end` in that
            sequence's response.
        turn_rewards: What the judge gave each of `turns`. None if it gave no such rewards.
        tool_seconds: The time that the agent spent between the model's turns.
        replaced: What raised in each earlier try that this rollout replaces: "agent", "engine",
            "teacher" or "judge".
    """

    rollout_id: int = 0
    session_id: int = 0
    status: str = "completed"
    response: str = ""
    finish_reason: str | None = "stop"
    reward: float | None = None
    reward_parts: dict[str, float] = field(default_factory=dict)
    role_rewards: dict[str, float] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    messages: Messages = field(default=UNSET, repr=False)
    response_ids: NDArray[np.int32] = field(default=UNSET, repr=False)
    logprobs: NDArray[np.float32] = field(default=UNSET, repr=False)
    response_mask: NDArray[np.int32] = field(default=UNSET, repr=False)
    response_model_steps: NDArray[np.int32] = field(default=UNSET, repr=False)
    routed_experts: NDArray[np.integer[Any]] | None = field(default=UNSET, repr=False)
    columns: Columns = field(default=UNSET, repr=False)
    tool_seconds: float = field(default=0.0, repr=False)
    replaced: list[str] = field(default_factory=list, repr=False)
    model_step: InitVar[int | None] = None
    sequences: InitVar[list[Sequence]] = UNSET
    turns: InitVar[list[TurnSpan]] = UNSET

    def __post_init__(
        self, model_step: int | None, sequences: list[Sequence], turns: list[TurnSpan]
    ) -> None:
        arrays = {name: value for name in ARRAYS if (value := vars(self).pop(name)) is not None}
        if self._given and sequences is UNSET and not arrays:  # The buffer will make its tokens.
            arrays = {name: [] for name in ("response_ids", "logprobs", "response_model_steps")}
        self._sequences = as_sequences(sequences, arrays, model_step)
        if turns is not UNSET and not isinstance(turns, _FoundTurns):
            self._turns = [TurnSpan(*turn) for turn in turns]

    def __copy__(self) -> Self:
        """Giving the copy another array leaves this rollout as it is."""
        own = object.__new__(type(self))
        vars(own).update(vars(self), _sequences=self._sequences.copied())
        return own

    @property
    def turn_rewards(self) -> list[float] | None:
        match self.metadata:
            case {"judge": {"turn_rewards": list(rewards)}}:
                return rewards
        return None


# In the class's body, each of these would become its argument's default.
for _name, _property in {
    "messages": property(Rollout._all_messages, Rollout._give_messages),
    "model_step": property(lambda rollout: only_step(rollout.sequences)),
    "sequences": property(lambda rollout: rollout._sequences),
    "turns": property(Rollout._all_turns),
    **{name: shortcut(name) for name in ARRAYS},
}.items():
    setattr(Rollout, _name, _property)


@dataclass(kw_only=True, eq=False)
class Group:
    """One prompt, answered several times.

    To make one for `put_groups`, give `task_name`, `prompt_ids` and `rollouts`. If a rollout is
    messages alone, `prompt_ids` may be left out.

    Attributes:
        group_id: Unique within the run.
        task_name: The task that drew the prompt.
        prompt_ids: The prompt as the model saw it.
        messages: The prompt as chat messages. Empty if the dataset gave token ids.
        label: The reference answer, or None.
        data_source: The row's `data_source` column, or "".
        row: The place of the prompt in its dataset, from 0.
        epoch: The pass over the dataset, from 0.
        metadata: The row's other columns.
        status: "completed" in a batch.
        staleness: `train_step - model_step - 1` for the group's oldest token.
        attempts: How often the group expired, or was started again after an interruption.
        train_step: The batch that delivered it. None if none has.
        rollouts: The answers.
        images: Those of the prompt, in order, each encoded as it came. `prompt_ids` has the tokens
            that stand for them, and `messages` has `{"type": "image", "digest": SHA256}` for each.
    """

    group_id: int = 0
    task_name: str = ""
    prompt_ids: NDArray[np.int32] = field(default_factory=lambda: np.zeros(0, np.int32), repr=False)
    messages: list[dict[str, Any]] = field(default_factory=list)
    label: Any = None
    data_source: str = ""
    row: int = 0
    epoch: int = 0
    metadata: dict[str, Any] = field(default_factory=dict)
    status: str = "completed"
    staleness: int = 0
    attempts: int = 0
    train_step: int | None = None
    rollouts: list[Rollout] = field(repr=False)
    images: list[bytes] = field(default_factory=list, repr=False)

    def __post_init__(self) -> None:
        self.prompt_ids = integers(self.prompt_ids, "prompt_ids")
        self._share_prompt()

    def _share_prompt(self) -> None:
        for rollout in self.rollouts:
            rollout._prompt = self.messages
            rollout._sequences.follow(self.prompt_ids, self.images)


def _read_rollout(rollout: pb.Rollout, group: pb.Group, of_group: Prompt) -> Rollout:
    read = object.__new__(Rollout)  # It needs none of the checks, and a batch has thousands.
    read.rollout_id = rollout.rollout_id
    read.session_id = rollout.session_id
    read.status = STATUSES[rollout.status]
    read.response = rollout.response
    read._stored = (text, read.response) if (text := rollout.messages_json) else None
    read.finish_reason = FINISH_REASONS.get(rollout.finish_reason)
    read.reward = rollout.reward if rollout.HasField("reward") else None
    read.reward_parts = dict(parts) if (parts := rollout.reward_parts) else {}
    read.role_rewards = dict(by_role) if (by_role := rollout.role_rewards) else {}
    read.metadata = json.loads(text) if (text := rollout.metadata_json) else {}
    read.error = rollout.error or None
    read.tool_seconds = rollout.tool_seconds
    read.replaced = list(causes) if (causes := rollout.replaced) else []
    read._turns = read_turns(rollout)
    read._sequences = sequences = Sequences()
    sequences.prompt_ids, sequences.images = of_group
    prompts = read_prompts(rollout, group, of_group)
    for message, prompt in zip(wire_sequences(rollout), prompts, strict=True):
        sequences.append(one := object.__new__(Sequence))
        one.__dict__ = {name: reader(message) for name, reader in READERS.items()}
        one.prompt_ids, one.images = prompt
    return read


def read_turns(rollout: pb.Rollout) -> list[TurnSpan] | None:
    turns = rollout.turns
    return [TurnSpan(turn.sequence, turn.start, turn.end) for turn in turns] if turns else None


def read_group(group: pb.Group) -> Group:
    prompt = prompt_of(group)
    return Group(
        group_id=group.group_id,
        task_name=group.task_name,
        prompt_ids=prompt.ids,
        messages=json.loads(text) if (text := group.messages_json) else [],
        label=json.loads(text) if (text := group.label_json) else None,
        data_source=group.data_source,
        row=group.row,
        epoch=group.epoch,
        metadata=json.loads(text) if (text := group.metadata_json) else {},
        status=STATUSES[group.status],
        staleness=group.staleness,
        attempts=group.attempts,
        train_step=group.train_step if group.HasField("train_step") else None,
        rollouts=[_read_rollout(rollout, group, prompt) for rollout in group.rollouts[:]],
        images=prompt.images,
    )


def write_group(group: Group) -> list[bytes]:
    """Pieces that join into a serialized Group. Protobuf would copy each token three more times."""
    try:
        head = pb.Group(
            group_id=group.group_id,
            task_name=group.task_name,
            prompt_ids=packing.pack_ids(group.prompt_ids),
            messages_json=to_json(group.messages or None),
            label_json=to_json(group.label),
            data_source=group.data_source,
            row=group.row,
            epoch=group.epoch,
            metadata_json=to_json(group.metadata or None),
            images=wire_images(as_bytes(group.images)),
        )
        pieces = [head.SerializeToString()]
        for rollout in group.rollouts:
            pieces += packing.as_field(
                pb.Group.ROLLOUTS_FIELD_NUMBER, _write_rollout(rollout, group)
            )
    except (TypeError, ValueError, IndexError) as error:
        raise InvalidRequest(f"a group cannot be sent: {error}") from None
    return pieces


def _write_rollout(rollout: Rollout, group: Group) -> list[bytes]:
    messages = rollout._known_messages(group.messages)
    head = pb.Rollout(
        rollout_id=rollout.rollout_id,
        session_id=rollout.session_id,
        response=rollout.response,
        messages_json=to_json(pack_messages(messages, rollout.response) or None),
        finish_reason=wire_finish_reason(rollout.finish_reason),
        reward=None if rollout.reward is None else float(rollout.reward),
        reward_parts=rollout.reward_parts or None,
        role_rewards=rollout.role_rewards or None,
        metadata_json=to_json(rollout.metadata or None),
        tool_seconds=rollout.tool_seconds,
    )
    for turn in rollout._turns or ():
        head.turns.add(**turn._asdict())
    rollout._sequences.follow(group.prompt_ids, group.images)
    if rollout._sequences.is_plain:
        (only,) = rollout._sequences
        if only.images is not group.images:
            head.image_digests.extend(_add_images(head, only, group, follows=True))
        return write_sequence(only, head)
    pieces = []
    for sequence in rollout._sequences:
        follows = np.array_equal(sequence.prompt_ids, group.prompt_ids)
        follows &= sequence.images[: len(group.images)] in ([], group.images)
        own = pb.Sequence(cause=sequence.cause)
        own.image_digests.extend(_add_images(head, sequence, group, follows=follows))
        if not follows:
            if not len(sequence.prompt_ids):
                raise ValueError("a sequence's prompt_ids are empty")
            own.prompt_ids = packing.pack_ids(sequence.prompt_ids)
        pieces += packing.as_field(pb.Rollout.SEQUENCES_FIELD_NUMBER, write_sequence(sequence, own))
    return [head.SerializeToString(), *pieces]


def _add_images(head: pb.Rollout, sequence: Sequence, group: Group, *, follows: bool) -> list[str]:
    """Gives the sequence's `image_digests`, and adds to `head` the images that are new."""
    images, shared = as_bytes(sequence.images), len(group.images) if follows else 0
    if images and images[:shared] != group.images[:shared]:
        raise ValueError("a sequence that follows the group's prompt must begin with its images")
    own = wire_images(images[shared:])
    for image in own:
        if image.data not in group.images and image not in head.images:
            head.images.append(image)
    return [image.digest for image in own]


@cache
def wire_status(name: str) -> pb.Status.ValueType:
    return pb.Status.Value(f"STATUS_{name.upper()}")


@cache
def wire_finish_reason(name: str | None) -> pb.FinishReason.ValueType:
    return pb.FinishReason.Value(f"FINISH_REASON_{(name or 'unspecified').upper()}")


def to_json(value: Any, default: Callable[[Any], Any] | None = None) -> str:
    """The text of a `_json` field. JSON has no NaN or infinity, so they become null."""
    if value is None:
        return ""
    text = json.dumps(value, default=default)
    if "NaN" in text or "Infinity" in text:
        return json.dumps(json.loads(text, parse_constant=lambda _: None))
    return text
