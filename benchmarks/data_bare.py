"""What the libraries alone take for a checkpoint and for `packed()`, with no code of rolloutd's."""

import hashlib
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import redis

import rolloutd
from benchmarks.report import timed
from rolloutd.core.columns import FIELDS
from rolloutd.v1 import rollout_pb2 as pb

_PART_GROUPS = 32  # About 4 MiB, as in a checkpoint.


def checkpoint(groups: Sequence[rolloutd.Group], redis_port: int) -> dict[str, float]:
    """The seconds to move only the per-token arrays between Redis and a checked Parquet file."""
    rollouts = [rollout for group in groups[:_PART_GROUPS] for rollout in group.rollouts]
    part = pa.table({name: pa.array([getattr(r, name) for r in rollouts]) for name in FIELDS})
    stored = os.urandom(sum(r.response_ids.nbytes + r.logprobs.nbytes for r in rollouts))
    parts = range(len(groups) // _PART_GROUPS)
    options: Any = {"compression": "lz4", "use_dictionary": False, "write_statistics": False}
    options |= {"write_batch_size": 1 << 14, "data_page_size": 1 << 18}

    def save() -> None:
        with pq.ParquetWriter(file.name, part.schema, **options) as writer:
            for _ in parts:
                store.get("bare:0")
                writer.write_table(part)
        checksum()
        os.fsync(file.fileno())

    def resume() -> None:
        checksum()
        with pq.ParquetFile(file.name) as reader:
            for number in parts:
                reader.read_row_group(number, use_threads=False)
                store.set(f"bare:{number}", stored)

    def checksum() -> None:
        with Path(file.name).open("rb") as written:
            hashlib.file_digest(written, "sha256")

    with tempfile.NamedTemporaryFile() as file, redis.Redis("127.0.0.1", redis_port) as store:
        store.set("bare:0", stored)
        return {"Save": timed(save), "Resume": timed(resume)}


def packed(groups: Sequence[pb.Group], like: Sequence[Any]) -> list[Any]:
    """Lays out the ids and logprobs, reads the other fields, and fills arrays like these."""
    ids, logprobs = np.empty(like[0].size, np.int64), np.empty(like[0].size, np.float32)
    end, small = 0, []
    for group in groups:
        prompt = np.frombuffer(group.prompt_ids, np.int32)
        for rollout in group.rollouts:
            response = np.frombuffer(rollout.response_ids, np.int32)
            start, middle, end = end, end + len(prompt), end + len(prompt) + len(response)
            ids[start:middle], ids[middle:end] = prompt, response
            logprobs[middle:end] = np.frombuffer(rollout.logprobs, np.float32)
            runs = rollout.response_mask, rollout.response_model_steps
            small.append([rollout.reward, *((own.values[0], own.lengths[0]) for own in runs)])
    return [ids, logprobs, small, *(np.ones_like(array) for array in like)]
