"""Writes groups to JSONL or Parquet, with one row for each rollout. This blocks."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rolloutd.core.group import Group
from rolloutd.errors import InvalidRequest

_INTEGERS = pa.list_(pa.int32())
_JSON = None  # Their shape differs from row to row, so Parquet holds them as text, in NAME_json.
_OF_GROUP: dict[str, pa.DataType | None] = {
    "group_id": pa.int64(),
    "task_name": pa.string(),
    "row": pa.int64(),
    "epoch": pa.int64(),
    "data_source": pa.string(),
    "train_step": pa.int64(),
    "staleness": pa.int64(),
    "attempts": pa.int64(),
    "messages": _JSON,
    "label": _JSON,
    "prompt_ids": _INTEGERS,
}
_OF_ROLLOUT: dict[str, pa.DataType | None] = {
    "rollout_id": pa.int64(),
    "session_id": pa.int64(),
    "status": pa.string(),
    "response": pa.string(),
    "answer": pa.string(),
    "finish_reason": pa.string(),
    "reward": pa.float64(),
    "reward_parts": pa.map_(pa.string(), pa.float64()),
    "metadata": _JSON,
    "error": pa.string(),
    "response_ids": _INTEGERS,
    "logprobs": pa.list_(pa.float32()),
    "response_mask": _INTEGERS,
    "response_model_steps": _INTEGERS,
}
_TYPES = _OF_GROUP | {"group_status": pa.string(), "group_metadata": _JSON} | _OF_ROLLOUT
_TYPES["conversation_json"] = pa.string()  # The rollout's `messages`. That name is the group's.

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
                with pq.ParquetWriter(file, _table([]).schema) as writer:
                    yield lambda groups: writer.write_table(_table(groups))
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def write_jsonl(file: IO[bytes], groups: Iterable[Group]) -> None:
    for row in _rows(groups):
        # Escaping all but ASCII keeps U+2028 from looking like the end of a line.
        file.write(json.dumps(row, default=np.ndarray.tolist).encode() + b"\n")


def _rows(groups: Iterable[Group]) -> Iterator[dict[str, Any]]:
    for group in groups:
        shared = {name: getattr(group, name) for name in _OF_GROUP}
        shared |= {"group_status": group.status, "group_metadata": group.metadata}
        for rollout in group.rollouts:
            own = {name: getattr(rollout, name) for name in _OF_ROLLOUT}
            yield shared | own | {"conversation_json": json.dumps(rollout.messages)}


def _table(groups: Iterable[Group]) -> pa.Table:
    rows = list(_rows(groups))
    columns: dict[str, Any] = {}
    for name, kind in _TYPES.items():
        if kind is _JSON:
            columns[f"{name}_json"] = pa.array([json.dumps(row[name]) for row in rows], pa.string())
        else:
            columns[name] = pa.array([row[name] for row in rows], kind)
    return pa.table(columns)
