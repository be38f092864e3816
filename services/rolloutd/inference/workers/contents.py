"""What an update holds, as far as a service looks into it. Every call on files may block."""

import json
import math
import os
import socket
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from rolloutd.core import samples
from rolloutd.core.weights_check import WRITTEN_BY_CLIENT, may_be_infinite, not_numbers
from rolloutd.errors import brief
from rolloutd.inference.engines.base import Refused
from rolloutd.v1.buffer_pb2 import Bucket

T = TypeVar("T")

_NOT_SHARED = (
    "A folder of weights must be shared with each inference service and its servers, at the same "
    "path. Under Compose, put it in WEIGHTS_DIR."
)
_DIGESTED_BYTES = 64 << 10  # Of each tensor that the digest covers.
_SCANNED_BYTES = 4 << 20  # At a time.
_SCANNING_THREADS = 8
# By dtype: its width in bytes, and its lowest bit pattern, less the sign, that is not finite.
_FIRST_NON_FINITE = {
    "F64": (8, 0x7FF << 52),
    "F32": (4, 0x7F80_0000),
    "BF16": (2, 0x7F80),
    "F16": (2, 0x7C00),
    "F8_E4M3": (1, 0x7F),
    "F8_E5M2": (1, 0x7C),
}
_scanning = threading.Lock()


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


Tensors = Mapping[str, Tensor]


class _Stamp(NamedTuple):
    file: Path
    size: int
    modified_ns: int


class _Extent(NamedTuple):
    """Where a tensor's bytes are. safetensors has no reader for bfloat16 without torch."""

    name: str
    tensor: Tensor
    file: Path
    start: int
    end: int
    is_from_client: bool

    def chunks(self, size: int) -> Iterator[bytes]:
        with self.file.open("rb") as file:  # Not mapped: the trainer may cut it short meanwhile.
            file.seek(self.start)
            for at in range(self.start, self.end, size):
                yield file.read(min(size, self.end - at))


@dataclass(frozen=True)
class Contents:
    """It is empty for weights that the service has not seen."""

    tensors: Tensors = field(default_factory=dict)
    sample: samples.Sample = field(default_factory=dict)
    digest: str = ""
    stamps: tuple[_Stamp, ...] = ()

    @classmethod
    def of_broadcast(cls, buckets: Iterable[Bucket]) -> "Contents":
        specs = [spec for bucket in buckets for spec in bucket.tensors]
        return cls(
            {spec.name: Tensor(tuple(spec.shape), spec.dtype) for spec in specs},
            {spec.name: np.array(spec.sample, np.float32) for spec in specs if spec.sample},
            samples.digest(spec.name for spec in specs),
        )

    @classmethod
    def of_files(cls, files: Sequence[Path], settings: bytes = b"") -> "Contents":
        """It reads a few megabytes. The digest also covers `settings`."""
        stamps = _stamps(files)
        extents = {extent.name: extent for extent in _extents(stamps)}
        tensors = {name: extent.tensor for name, extent in extents.items()}
        heads = {
            name: next(extents[name].chunks(_DIGESTED_BYTES), b"")
            for name in samples.spread(extents)
        }
        sample = {
            name: _floats(heads[name], tensors[name].dtype)[: samples.SAMPLE_VALUES]
            for name in samples.sampled_names(extents)
            if tensors[name].dtype in ("F32", "BF16", "F16")
        }
        digest = samples.digest(tensors, b"".join([*heads.values(), settings]))
        return cls(tensors, sample, digest, stamps)

    def check_numbers(self) -> None:
        """Raises `Refused`. The workers of a service share one pass over the files."""
        with _scanning:
            if names := _non_finite(self.stamps):
                raise Refused(not_numbers(names))

    def is_rewritten(self) -> bool:
        """Whether a file has changed since it was read. One that is gone has not."""
        try:
            return _stamps([stamp.file for stamp in self.stamps]) != self.stamps
        except FileNotFoundError:
            return False


def read_folder(path: str, read: Callable[[Path], T], *, must_see: bool) -> T | None:
    """Raises `Refused` for a folder that is damaged, or with `must_see` for one that it cannot see.

    It gives None for what only the engine can judge.
    """
    folder = Path(path)
    try:
        return read(folder)
    except PermissionError as error:
        trouble = _unreadable(Path(error.filename))
    except (OSError, SafetensorError, ValueError, KeyError) as error:
        if folder.exists():
            raise Refused(f"{path} is damaged or still being written: {brief(error)}") from None
        trouble = f"{socket.gethostname()} has no such folder. {_NOT_SHARED}"
    if must_see and folder.is_absolute():  # Any other path may be a model on the hub.
        raise Refused(trouble)
    return None


@contextmanager
def hinting_at_sharing(is_unseen: bool) -> Iterator[None]:
    """An engine that refuses a folder which this service cannot see may not see it either."""
    try:
        yield
    except Refused as refusal:
        if is_unseen:
            raise Refused(f"{refusal} {_NOT_SHARED}") from None
        raise


def read_headers(files: Sequence[Path]) -> Tensors:
    return {extent.name: extent.tensor for extent in _extents(_stamps(files))}


def _unreadable(path: Path) -> str:
    owner = next(place.stat() for place in (path, *path.parents) if os.access(place, os.F_OK))
    return (
        f"this worker runs as user {os.getuid()}, who may not read {path}, of user {owner.st_uid}. "
        "Run both as one user, under Compose with "
        f"RUN_AS={owner.st_uid}:{owner.st_gid}, or make the files readable."
    )


def _stamps(files: Sequence[Path]) -> tuple[_Stamp, ...]:
    return tuple(_Stamp(file, (stat := file.stat()).st_size, stat.st_mtime_ns) for file in files)


def _extents(stamps: Iterable[_Stamp]) -> Iterator[_Extent]:
    for path in (stamp.file for stamp in stamps if stamp.size):  # The simulator's files are empty.
        # safetensors checks the header against the file, but would call an unreadable one missing.
        with path.open("rb") as file, safe_open(path, framework="numpy"):
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data_at = file.tell()
        is_ours = WRITTEN_BY_CLIENT.items() <= (header.pop("__metadata__", None) or {}).items()
        for name, entry in header.items():
            start, end = (data_at + offset for offset in entry["data_offsets"])
            yield _Extent(
                name, Tensor(tuple(entry["shape"]), entry["dtype"]), path, start, end, is_ours
            )


def _floats(data: bytes, dtype: str) -> NDArray[np.float32]:
    if dtype == "BF16":
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(data, "<f4" if dtype == "F32" else "<f2").astype(np.float32)


@lru_cache(maxsize=1)
def _non_finite(stamps: tuple[_Stamp, ...]) -> list[str]:
    """The client has checked what it wrote, on the trainer's GPUs."""
    floats = [
        extent
        for extent in _extents(stamps)
        if extent.tensor.dtype in _FIRST_NON_FINITE and not extent.is_from_client
        if not may_be_infinite(extent.name, math.prod(extent.tensor.shape))
    ]
    with ThreadPoolExecutor(_SCANNING_THREADS) as threads:
        verdicts = threads.map(_is_finite, floats)
        return [extent.name for extent, is_ok in zip(floats, verdicts, strict=True) if not is_ok]


def _is_finite(extent: _Extent) -> bool:
    width, first = _FIRST_NON_FINITE[extent.tensor.dtype]
    unsigned = (1 << 8 * width - 1) - 1
    return all(
        (np.frombuffer(chunk, f"<u{width}") & unsigned).max() < first
        for chunk in extent.chunks(_SCANNED_BYTES)
    )
