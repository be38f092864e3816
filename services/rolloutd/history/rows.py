"""Between groups and a history's rows: one for each rollout, with its group's fields. This blocks.

The columns are those of rollout.proto, as `formats/arrow.py` gives them, and those of `Stamp`.
They are named as in an export. But an export's `conversation_json` would hold the text once more,
so a history has `replies_json`: the messages after the prompt, which may point into `response`.
"""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import pyarrow as pa

from rolloutd.core.messages import stored_answer
from rolloutd.core.nesting import texts_in
from rolloutd.core.packing import ID_BYTES
from rolloutd.core.sequence import wire_sequences
from rolloutd.formats import arrow
from rolloutd.history.layout import Outcome
from rolloutd.v1 import rollout_pb2 as pb


class Stamp(NamedTuple):
    """What became of some rollouts of one group.

    Attributes:
        entry: Shared by those rollouts, which lie together, and by no others. A `group_id` can come
            again: on another branch, or after its rollouts have expired or failed.
        train_step: The batch that delivered them, or else the one that was being made. For an
            evaluation, it is `model_step`.
        model_step: The run's at that time.
        origin: "dataset", "put", "trainer" (a call's own prompts) or "eval".
        at: Unix time.
    """

    entry: str
    branch: str
    train_step: int
    model_step: int = 0
    outcome: Outcome = "delivered"
    origin: str = "dataset"
    at: float = 0.0


Stamped = tuple[Stamp, pb.Group]


def _columns(kind: Any, renamed: dict[str, str], *left_out: str) -> dict[str, str]:
    return {renamed.get(name, name): name for name in arrow.types_of(kind) if name not in left_out}


# Each column, with its field.
_OF_GROUP = _columns(
    pb.Group,
    {name: f"group_{name}" for name in ("status", "metadata_json", "images")},
    *("rollouts", "train_step"),
)
_OF_ROLLOUT = _columns(pb.Rollout, {"messages_json": "replies_json"}, "journal", "routed_experts")
_TYPES: dict[str, Any] = {
    **dict.fromkeys(("entry", "branch", "outcome", "origin"), pa.string()),
    **dict.fromkeys(("train_step", "model_step", "prompt_tokens", "response_tokens"), pa.int64()),
    "at": pa.float64(),
    "weight": pa.float64(),  # How many rollouts it stands for: 1 until its step is thinned.
    "answer": pa.string(),
    "other_turns": pa.string(),
    **{column: arrow.types_of(pb.Group)[name] for column, name in _OF_GROUP.items()},
    **{column: arrow.types_of(pb.Rollout)[name] for column, name in _OF_ROLLOUT.items()},
}
SCHEMA = pa.schema(_TYPES)

TOKEN_COLUMNS = (
    *("prompt_ids", "response_ids", "logprobs", "response_mask", "response_model_steps"),
    *("columns", "sequences", "turns", "group_images", "images", "image_digests"),
)
"""These are null in old steps, once the history has passed its bound."""


def to_table(stamped: Sequence[Stamped]) -> pa.Table:
    """Only a group's first row has `group_images`. Routed experts are cleared from the groups."""
    rollouts = [rollout for _, group in stamped for rollout in group.rollouts]
    for rollout in rollouts:
        for sequence in wire_sequences(rollout):
            sequence.ClearField("routed_experts")
    owners = [(i, n) for i, (_, group) in enumerate(stamped) for n in range(len(group.rollouts))]
    of_groups = arrow.columns_of([group for _, group in stamped], pb.Group, _OF_GROUP.values())
    of_rollouts = arrow.columns_of(rollouts, pb.Rollout, _OF_ROLLOUT.values())
    columns = {
        **{name: [getattr(stamped[i][0], name) for i, _ in owners] for name in Stamp._fields},
        **{column: [of_groups[name][i] for i, _ in owners] for column, name in _OF_GROUP.items()},
        **{column: of_rollouts[name] for column, name in _OF_ROLLOUT.items()},
        "group_images": [[] if n else of_groups["images"][i] for i, n in owners],
        "answer": list(map(stored_answer, rollouts)),
        "other_turns": list(map(_other_turns, rollouts)),
        "response_tokens": [
            sum(len(one.response_ids) for one in wire_sequences(rollout)) // ID_BYTES
            for rollout in rollouts
        ],
        "weight": [1.0] * len(rollouts),
    }
    columns["prompt_tokens"] = list(map(len, columns["prompt_ids"]))
    return arrow.to_table(columns, _TYPES)


def _other_turns(rollout: pb.Rollout) -> str | None:
    """What roles said that `response` lacks. A search would be slow if it had to parse JSON."""
    if '"role_turns"' not in (text := rollout.metadata_json):
        return None
    turns, response = json.loads(text).get("role_turns"), rollout.response
    said = []
    for turn in turns if isinstance(turns, list) else ():
        if isinstance(turn, dict):
            calls = turn.get("tool_calls")
            if not isinstance(calls, list):  # A producer may have put anything here.
                calls = []
            functions = [call.get("function") for call in calls if isinstance(call, dict)]
            said += [
                one for one in texts_in([turn.get("content"), functions]) if one not in response
            ]
    return "\n".join(said).encode(errors="replace").decode() or None


def to_groups(table: pa.Table) -> list[Stamped]:
    """Takes whole entries, in the order of their rows. `TOKEN_COLUMNS` may be null or left out."""

    def messages(columns: dict[str, str], kind: Any) -> list[Any]:
        present = {name: table[own] for own, name in columns.items() if own in table.column_names}
        return arrow.to_messages(pa.table(present), kind)

    stamps = [Stamp(**row) for row in table.select(list(Stamp._fields)).to_pylist()]
    rows = zip(
        stamps, messages(_OF_GROUP, pb.Group), messages(_OF_ROLLOUT, pb.Rollout), strict=True
    )
    stamped = []
    for stamp, together in groupby(rows, key=lambda row: row[0]):
        _, (group, *_), rollouts = zip(*together, strict=True)
        group.rollouts.extend(rollouts)
        if stamp.outcome == "delivered":
            group.train_step = stamp.train_step
        stamped.append((stamp, group))
    return stamped
