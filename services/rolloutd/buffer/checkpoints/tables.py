"""A checkpoint's groups as two Parquet files. This blocks.

Row group N of `rollouts.parquet` holds the rollouts of row group N of `groups.parquet`, so both are
written and read a part at a time. The columns are a stored format: they may only be added to.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from rolloutd.buffer.state.records import GroupRecord
from rolloutd.core import packing
from rolloutd.core.group import FINISH_REASONS, STATUSES, wire_finish_reason, wire_status
from rolloutd.v1 import rollout_pb2 as pb

GROUPS_FILE, ROLLOUTS_FILE = "groups.parquet", "rollouts.parquet"

_EXPERTS: Any = [
    ("data", pa.binary()),
    ("dtype", pa.string()),
    ("layers", pa.int32()),
    ("top_k", pa.int32()),
]
_GROUPS: dict[str, pa.DataType] = {
    "group_id": pa.int64(),
    "task_name": pa.string(),
    "status": pa.string(),
    "staleness": pa.int64(),
    "reward_mean": pa.float64(),
    "response_tokens": pa.int64(),
    "attempts": pa.int64(),
    "created_at": pa.float64(),
    "generation_s": pa.float64(),
    "train_step": pa.int64(),
    "origin": pa.string(),
    "error": pa.string(),
    "row": pa.int64(),
    "epoch": pa.int64(),
    "data_source": pa.string(),
    "messages_json": pa.string(),
    "label_json": pa.string(),
    "metadata_json": pa.string(),
    "prompt_ids": pa.list_(pa.int32()),
}
_ROLLOUTS: dict[str, pa.DataType] = {
    "group_id": pa.int64(),
    "rollout_id": pa.int64(),
    "session_id": pa.int64(),
    "status": pa.string(),
    "finish_reason": pa.string(),
    "reward": pa.float64(),
    "reward_parts": pa.map_(pa.string(), pa.float64()),
    "response": pa.string(),
    "messages_json": pa.string(),
    "metadata_json": pa.string(),
    "error": pa.string(),
    "journal": pa.list_(pa.string()),
    "routed_experts": pa.struct(_EXPERTS),
    "response_ids": pa.list_(pa.int32()),
    "logprobs": pa.list_(pa.float32()),
    "response_mask": pa.list_(pa.int32()),
    "response_model_steps": pa.list_(pa.int32()),
}
_FROM_RECORD = ("reward_mean", "created_at", "generation_s", "train_step", "origin", "error")
_OF_GROUP = (
    *("group_id", "task_name", "staleness", "attempts", "row", "epoch", "data_source"),
    *("messages_json", "label_json", "metadata_json"),
)
_OF_ROLLOUT = ("rollout_id", "session_id", "response", "metadata_json", "error")

Row = dict[str, Any]


class TableWriter:
    def __init__(self, folder: Path) -> None:
        options: Any = {"compression": "lz4", "use_dictionary": ["task_name", "status"]}
        options["write_statistics"] = ["group_id", "task_name", "status"]
        with ExitStack() as stack:
            self._groups, self._rollouts = (
                stack.enter_context(pq.ParquetWriter(folder / name, pa.schema(types), **options))
                for name, types in ((GROUPS_FILE, _GROUPS), (ROLLOUTS_FILE, _ROLLOUTS))
            )
            self.close = stack.pop_all().close

    def write(self, groups: Sequence[tuple[GroupRecord, pb.Group]]) -> None:
        group_rows = [_group_row(record, group) for record, group in groups]
        rollout_rows = [_rollout_row(group, r) for _, group in groups for r in group.rollouts]
        self._groups.write_table(_table(group_rows, _GROUPS), len(group_rows))
        self._rollouts.write_table(_table(rollout_rows, _ROLLOUTS), len(rollout_rows))


def read_tables(folder: Path) -> Iterator[list[tuple[Row, pb.Group]]]:
    """Gives the groups a part at a time, each with its row of `groups.parquet`."""
    with (
        pq.ParquetFile(folder / GROUPS_FILE) as groups,
        pq.ParquetFile(folder / ROLLOUTS_FILE) as rollouts,
    ):
        for part in range(groups.num_row_groups):
            by_group = defaultdict(list)
            for row in _rows(rollouts.read_row_group(part, use_threads=False)):
                by_group[row["group_id"]].append(row)
            rows = _rows(groups.read_row_group(part, use_threads=False))
            yield [(row, _group(row, by_group[row["group_id"]])) for row in rows]


def _group_row(record: GroupRecord, group: pb.Group) -> Row:
    return {
        **{name: getattr(group, name) for name in _OF_GROUP},
        **{name: getattr(record, name) for name in _FROM_RECORD},
        "status": record.status.value,
        "response_tokens": record.tokens,
        "prompt_ids": packing.unpack_ids(group.prompt_ids),
    }


def _rollout_row(group: pb.Group, rollout: pb.Rollout) -> Row:
    experts = {name: getattr(rollout.routed_experts, name) for name, _ in _EXPERTS}
    return {
        **{name: getattr(rollout, name) for name in _OF_ROLLOUT},
        "group_id": group.group_id,
        "messages_json": rollout.messages_json,
        "status": STATUSES[rollout.status],
        "finish_reason": FINISH_REASONS.get(rollout.finish_reason),
        "reward": rollout.reward if rollout.HasField("reward") else None,
        "reward_parts": sorted(rollout.reward_parts.items()),
        "journal": list(rollout.journal),
        "routed_experts": experts if rollout.HasField("routed_experts") else None,
        "response_ids": packing.unpack_ids(rollout.response_ids),
        "logprobs": packing.unpack_logprobs(rollout.logprobs),
        "response_mask": packing.unpack_runs(rollout.response_mask),
        "response_model_steps": packing.unpack_runs(rollout.response_model_steps),
    }


def _group(row: Row, rollouts: Sequence[Row]) -> pb.Group:
    group = pb.Group(
        **{name: row[name] for name in _OF_GROUP},
        status=wire_status(row["status"]),
        train_step=row["train_step"],
        prompt_ids=packing.pack_ids(row["prompt_ids"]),
    )
    for rollout in rollouts:
        group.rollouts.add(
            **{
                name: rollout[name]
                for name in (*_OF_ROLLOUT, "reward", "journal", "routed_experts")
            },
            messages_json=rollout.get("messages_json"),  # Older checkpoints lack the column.
            status=wire_status(rollout["status"]),
            finish_reason=wire_finish_reason(rollout["finish_reason"]),
            reward_parts=dict(rollout["reward_parts"]),
            response_ids=packing.pack_ids(rollout["response_ids"]),
            logprobs=packing.pack_logprobs(rollout["logprobs"]),
            response_mask=packing.pack_runs(rollout["response_mask"]),
            response_model_steps=packing.pack_runs(rollout["response_model_steps"]),
        )
    return group


def _is_per_token(kind: pa.DataType) -> bool:
    return kind in (pa.list_(pa.int32()), pa.list_(pa.float32()))


def _table(rows: Sequence[Row], types: dict[str, pa.DataType]) -> pa.Table:
    columns: dict[str, Any] = {}
    for name, kind in types.items():
        values = [row[name] for row in rows]
        if _is_per_token(kind):
            ends = pa.array(np.cumsum([0, *map(len, values)]), pa.int32())
            columns[name] = pa.ListArray.from_arrays(ends, pa.array(np.concatenate(values)))
        else:
            columns[name] = pa.array(values, kind)
    return pa.table(columns)


def _rows(table: pa.Table) -> list[Row]:
    """Like `to_pylist`, but with per-token columns as numpy arrays."""
    columns: dict[str, Sequence[Any]] = {}
    for name in table.column_names:
        column: Any = table[name].combine_chunks()
        if _is_per_token(column.type):
            flat: NDArray[Any] = column.values.to_numpy()
            columns[name] = np.split(flat, column.offsets.to_numpy()[1:-1])
        else:
            columns[name] = column.to_pylist()
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
