"""A checkpoint's groups as two Parquet files. This blocks.

Each is written and read a row group at a time. A group's rollouts may lie in several row groups.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rolloutd.buffer.state.records import GroupRecord
from rolloutd.formats import arrow
from rolloutd.v1 import rollout_pb2 as pb

GROUPS_FILE, ROLLOUTS_FILE = "groups.parquet", "rollouts.parquet"

Row = dict[str, Any]

_OF_RECORD: dict[str, pa.DataType] = {
    "reward_mean": pa.float64(),
    "created_at": pa.float64(),
    "generation_s": pa.float64(),
    "origin": pa.string(),
    "export_number": pa.int64(),
    "start_rank": pa.float64(),
    "max_tokens": pa.int64(),
    "error": pa.string(),
}
_GROUPS = arrow.types_of(pb.Group) | _OF_RECORD | {"response_tokens": pa.int64()}
del _GROUPS["rollouts"]
_ROLLOUTS = {"group_id": pa.int64(), **arrow.types_of(pb.Rollout)}
_WHOLE_GROUPS_BYTES = 4 << 20


class TableWriter:
    """Parquet encodes one part in a thread of its own, while the caller converts the next.

    So a call may raise the error of the part before, and `close` that of the last.
    """

    def __init__(self, folder: Path) -> None:
        options: Any = {"compression": "lz4", "use_dictionary": ["task_name", "status"]}
        options["write_statistics"] = ["group_id", "task_name", "status"]
        options |= {"write_batch_size": 1 << 14, "data_page_size": 1 << 18}  # A fifth faster.
        with ExitStack() as stack:
            self._groups, self._rollouts = (
                stack.enter_context(pq.ParquetWriter(folder / name, pa.schema(types), **options))
                for name, types in ((GROUPS_FILE, _GROUPS), (ROLLOUTS_FILE, _ROLLOUTS))
            )
            self._thread = stack.enter_context(ThreadPoolExecutor(1))
            self._writing: Future[None] | None = None
            stack.callback(self._finish_part)
            self.close = stack.pop_all().close

    def write_groups(self, groups: Sequence[tuple[GroupRecord, pb.Group]]) -> None:
        """Leaves out their rollouts."""
        columns = arrow.columns_of([group for _, group in groups], pb.Group)
        columns |= {name: [getattr(record, name) for record, _ in groups] for name in _OF_RECORD}
        columns["response_tokens"] = [record.tokens for record, _ in groups]
        self._write(self._groups, arrow.to_table(columns, _GROUPS))

    def write_rollouts(self, groups: Sequence[pb.Group]) -> None:
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        columns = arrow.columns_of(rollouts, pb.Rollout)
        columns["group_id"] = [group.group_id for group in groups for _ in group.rollouts]
        self._write(self._rollouts, arrow.to_table(columns, _ROLLOUTS))

    def _write(self, file: pq.ParquetWriter, part: pa.Table) -> None:
        self._finish_part()
        self._writing = self._thread.submit(file.write_table, part, len(part))

    def _finish_part(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()


def read_groups(folder: Path) -> Iterator[list[tuple[Row, pb.Group]]]:
    """Gives the groups a part at a time, each with its row, and without its rollouts."""
    for part in _parts(folder / GROUPS_FILE):
        rows = part.drop_columns("prompt_ids").to_pylist()
        yield list(zip(rows, arrow.to_messages(part, pb.Group), strict=True))


def read_rollouts(folder: Path) -> Iterator[list[tuple[int, pb.Rollout]]]:
    """Gives the rollouts a part at a time, in order, each with its group's id."""
    for part in _parts(folder / ROLLOUTS_FILE):
        ids: list[Any] = part["group_id"].to_pylist()
        yield list(zip(ids, arrow.to_messages(part, pb.Rollout), strict=True))


def read_whole_groups(folder: Path) -> Iterator[list[pb.Group]]:
    """Gives the groups a few MiB at a time. Both files have them in one order."""
    runs = groupby(chain.from_iterable(read_rollouts(folder)), key=lambda pair: pair[0])
    part, size = [], 0
    for (_, bare), (_, own) in zip(chain.from_iterable(read_groups(folder)), runs, strict=False):
        group = pb.Group(rollouts=[rollout for _, rollout in own])
        group.MergeFrom(bare)  # `bare` lives as long as its row group does, so it gets no tokens.
        part.append(group)
        if (size := size + group.ByteSize()) >= _WHOLE_GROUPS_BYTES:
            yield part
            part, size = [], 0
    if part:
        yield part


def _parts(path: Path) -> Iterator[pa.Table]:
    """Parquet decodes the next part in a thread, while the caller converts this one."""
    with pq.ParquetFile(path) as file, ThreadPoolExecutor(1) as thread:
        reads: deque[Future[pa.Table]] = deque()
        for part in range(file.num_row_groups):
            reads.append(thread.submit(file.read_row_group, part, use_threads=False))
            if len(reads) > 1:
                yield reads.popleft().result()
        yield from (last.result() for last in reads)
