"""Copies groups between Redis and a checkpoint's tables, a few MiB or one rollout at a time."""

import asyncio
import math
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing
from itertools import chain
from pathlib import Path

import pyarrow as pa
from msgspec.structs import replace

from rolloutd.buffer.checkpoints import tables
from rolloutd.buffer.checkpoints.manifest import damaged
from rolloutd.buffer.rules.summary import strip_to_prompt, summarize
from rolloutd.buffer.state.lanes import Origin
from rolloutd.buffer.state.records import GroupRecord, RolloutRecord
from rolloutd.buffer.state.staleness import staleness
from rolloutd.buffer.state.status import Status
from rolloutd.buffer.store import codec
from rolloutd.buffer.store.pieces import Pieces
from rolloutd.core.group import STATUSES
from rolloutd.core.packing import ID_BYTES
from rolloutd.core.payloads import split
from rolloutd.errors import LimitExceeded, brief
from rolloutd.system.aio import finish_in_thread
from rolloutd.v1 import rollout_pb2 as pb

_PART_BYTES, _PART_GROUPS = 4 << 20, 500
_FOOTER_BYTES_A_PART = 45_000  # Parquet's writer and reader hold all of a file's footer in memory.
_COPIES_OF_A_PART = 5

Convert = Callable[[str, pb.Rollout], object]
"""Takes a task's name and a saved rollout, and gives that rollout today's form."""


async def write_groups(
    pieces: Pieces, groups: Sequence[GroupRecord], train_step: int, writer: tables.TableWriter
) -> None:
    by_id = {group.group_id: group for group in groups}

    def write_prompts(messages: Sequence[pb.Group]) -> None:
        for own in messages:
            own.staleness = staleness(by_id[own.group_id], train_step)
        writer.write_groups([(by_id[own.group_id], own) for own in messages])

    async def copy(
        slices: Iterable[GroupRecord], write: Callable[[Sequence[pb.Group]], None]
    ) -> None:
        def assemble_and_write(pairs: Iterable[tuple[GroupRecord, Mapping[str, bytes]]]) -> None:
            write([codec.assemble(*pair, train_step) for pair in pairs])

        async with aclosing(
            pieces.read_ahead(codec.in_parts(slices, part_bytes, _PART_GROUPS))
        ) as parts:
            async for pairs in parts:
                await finish_in_thread(assemble_and_write, pairs)

    part_bytes = _part_bytes(groups)
    await copy((replace(group, rollouts=()) for group in groups), write_prompts)
    await copy(chain.from_iterable(map(_slices, groups)), writer.write_rollouts)


def _part_bytes(groups: Sequence[GroupRecord]) -> int:
    """Memory is least when the footer is as large as the copies of one part."""
    total = sum(group.size for group in groups)
    return max(_PART_BYTES, math.isqrt(total * _FOOTER_BYTES_A_PART // _COPIES_OF_A_PART))


def _slices(group: GroupRecord) -> list[GroupRecord]:
    """A large group is read as several, each with one of its rollouts."""
    if group.size <= _PART_BYTES:
        return [group]
    return [replace(group, rollouts=(rollout,)) for rollout in group.rollouts]


async def stage_groups(
    pieces: Pieces, folder: Path, convert: Convert, staged: set[str]
) -> list[GroupRecord]:
    """Writes the checkpoint's tokens to Redis beside the run's own, and gives its records.

    Each key is added to `staged` before anything is written under it.
    """
    restored = _Restored(convert)

    async def stage(
        parts: Iterator[Sequence[tuple[object, object]]], add: Callable[..., None]
    ) -> None:
        def read() -> dict[str, dict[str, bytes]] | None:
            try:
                if (part := next(parts, None)) is None:
                    return None
                for pair in part:
                    add(*pair)
            except (OSError, pa.ArrowException, KeyError, ValueError) as error:
                raise damaged(folder, brief(error)) from error
            return restored.take_payloads()

        part = await asyncio.to_thread(read)
        while part is not None:
            following = asyncio.create_task(asyncio.to_thread(read))  # While Redis takes this part.
            try:
                staged.update(part)
                await pieces.write(part, overdraw=False)
            except LimitExceeded:
                raise LimitExceeded(
                    "Redis has no room for the checkpoint beside what the run holds. Raise its "
                    "maxmemory, or call start(fresh=True) first."
                ) from None
            finally:
                part = await following

    await stage(tables.read_groups(folder), restored.add_group)
    await stage(tables.read_rollouts(folder), restored.add_rollout)
    records = await asyncio.to_thread(restored.records)
    for start in range(0, len(records), _PART_GROUPS):
        await pieces.check(records[start : start + _PART_GROUPS])
    return records


class _Restored:
    """Makes records and payloads of a checkpoint's rows: first the groups', then the rollouts'."""

    def __init__(self, convert: Convert) -> None:
        self._convert = convert
        self._write = secrets.token_hex(4)  # It makes the keys unique.
        self._groups: dict[int, GroupRecord] = {}
        self._rollouts: dict[int, list[RolloutRecord]] = defaultdict(list)
        self._payloads: dict[str, dict[str, bytes]] = defaultdict(dict)

    def add_group(self, row: tables.Row, group: pb.Group) -> None:
        kept = ("group_id", "task_name", "attempts", "created_at", "generation_s", "train_step")
        prompt = strip_to_prompt(group)
        record = self._groups[row["group_id"]] = GroupRecord(
            **{name: row[name] for name in (*kept, "error", "row", "epoch")},
            **{name: row.get(name, 0) for name in ("export_number", "start_rank", "max_tokens")},
            status=Status(row["status"]),
            origin=Origin(row["origin"]),
            key=f"{row['group_id']}-{self._write}",
            prompt="prompt",
            prompt_tokens=len(group.prompt_ids) // ID_BYTES,
            prompt_size=len(prompt),
            rollouts=(),
        )
        self._payloads[record.key][record.prompt] = prompt

    def add_rollout(self, group_id: int, rollout: pb.Rollout) -> None:
        status, group = Status(STATUSES[rollout.status]), self._groups[group_id]
        self._convert(group.task_name, rollout)
        record = RolloutRecord(rollout.rollout_id, rollout.session_id, status)
        if rollout.response_ids or rollout.sequences or rollout.journal or rollout.error:
            pieces, name = split(rollout.SerializeToString()), f"r{record.rollout_id}"
            record = summarize(rollout, status, group.prompt_tokens).stored_as(name, pieces)
            self._payloads[group.key].update(zip(record.payloads, pieces, strict=True))
        self._rollouts[group_id].append(record)

    def take_payloads(self) -> dict[str, dict[str, bytes]]:
        taken, self._payloads = self._payloads, defaultdict(dict)
        return taken

    def records(self) -> list[GroupRecord]:
        groups = self._groups.items()
        return [replace(group, rollouts=tuple(self._rollouts[i])) for i, group in groups]
