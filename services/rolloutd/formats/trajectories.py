"""Writes groups to JSONL or Parquet, with one row for each rollout. This blocks."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from google.protobuf.message import Message

from rolloutd.core.columns import as_lists
from rolloutd.core.group import Group, Rollout
from rolloutd.core.images import data_uri
from rolloutd.core.sequence import Sequence
from rolloutd.errors import InvalidRequest
from rolloutd.formats import arrow
from rolloutd.system.disk import sync
from rolloutd.v1 import rollout_pb2 as pb


def _types(kind: type[Message], *left_out: str) -> dict[str, pa.DataType]:
    return {name: own for name, own in arrow.types_of(kind).items() if name not in left_out}


# An export is read with no rolloutd at hand, so it has columns as JSON, and images as they came.
_PACKED = ("routed_experts", "columns", "image_digests")
_UNPACKED = {"columns_json": pa.string(), "images": pa.list_(pa.large_binary())}
_OF_SEQUENCE = _types(pb.Sequence, *_PACKED) | _UNPACKED
_OF_PLAIN = [name for name in _OF_SEQUENCE if name not in ("prompt_ids", "cause")]
_OF_GROUP = _types(pb.Group, "rollouts", "images", "status", "metadata_json")
_OF_ROLLOUT = _types(pb.Rollout, *_PACKED, *_OF_PLAIN, "journal", "messages_json", "sequences")
_TYPES = {
    **_OF_GROUP,
    **dict.fromkeys(("group_status", "group_metadata_json"), pa.string()),
    **_OF_ROLLOUT,
    "answer": pa.string(),
    "conversation_json": pa.string(),  # The rollout's `messages`. That name is the group's.
    **{name: _OF_SEQUENCE[name] for name in _OF_PLAIN},  # Either these are null, or `sequences` is.
    "sequences": pa.list_(arrow.struct(_OF_SEQUENCE)),
}

Write = Callable[[Iterable[Group]], None]


@contextmanager
def open_trajectories(path: Path) -> Iterator[Write]:
    """The file appears whole when the block ends, or not at all. Its suffix names the format."""
    if path.suffix not in (".jsonl", ".parquet"):
        raise InvalidRequest(f"{path} must end in .jsonl or .parquet")
    unfinished = path.with_name(f".{path.name}.unfinished")
    try:
        with unfinished.open("wb") as file:
            if path.suffix == ".jsonl":
                yield lambda groups: write_jsonl(file, groups)
            else:
                with pq.ParquetWriter(file, pa.schema(_TYPES)) as writer:
                    yield lambda groups: writer.write_table(_table(groups))
        sync(unfinished)
        unfinished.replace(path)
        sync(path.parent)
    finally:
        unfinished.unlink(missing_ok=True)


def write_jsonl(file: IO[bytes], groups: Iterable[Group]) -> None:
    for row in _rows(groups, as_text=False):
        # Escaping all but ASCII keeps U+2028 from looking like the end of a line.
        file.write(json.dumps(row, default=_as_json).encode() + b"\n")


def _as_json(value: Any) -> Any:
    if isinstance(value, bytes):
        return data_uri(value)
    if isinstance(value, np.ndarray) and value.dtype.kind == "f" and np.isnan(value).any():
        value, unknown = value.astype(object), np.isnan(value)
        value[unknown] = None  # JSON has no NaN.
    return value.tolist()


def _table(groups: Iterable[Group]) -> pa.Table:
    rows = list(_rows(groups, as_text=True))
    return arrow.to_table({name: [row[name] for row in rows] for name in _TYPES}, _TYPES)


def _rows(groups: Iterable[Group], *, as_text: bool) -> Iterator[dict[str, Any]]:
    """A value whose shape differs from row to row is NAME_json as text, and otherwise NAME."""

    def fields(owner: Group | Rollout | Sequence | None, names: Iterable[str]) -> dict[str, Any]:
        row: dict[str, Any] = {}
        for name in names:
            bare = name.removesuffix("_json")
            value = owner and getattr(owner, bare)
            value = as_lists(value) if bare == "columns" and value else value
            row |= {name: json.dumps(value)} if as_text and name != bare else {bare: value}
        return row

    for group in groups:
        renamed = fields(group, ("status", "metadata_json"))
        shared = fields(group, _OF_GROUP) | {f"group_{name}": own for name, own in renamed.items()}
        for rollout in group.rollouts:
            row = shared | fields(rollout, (*_OF_ROLLOUT, "answer"))
            row["turns"] = [turn._asdict() for turn in row["turns"]]
            row["conversation_json"] = json.dumps(rollout.messages)
            only = rollout.sequences[0] if rollout._sequences.is_plain else None
            several = None if only else [fields(one, _OF_SEQUENCE) for one in rollout.sequences]
            yield row | fields(only, _OF_PLAIN) | {"sequences": several}
