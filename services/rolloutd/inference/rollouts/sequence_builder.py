"""A sequence while it grows."""

from array import array
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rolloutd.core import packing
from rolloutd.core.columns import as_column, filled, joined, pack_columns, unpack_columns
from rolloutd.core.images import digest_of
from rolloutd.core.payloads import TokenCounts, count_tokens
from rolloutd.core.sequence import WireSequence, own_prompt
from rolloutd.model.vision import Vision
from rolloutd.v1 import rollout_pb2 as pb


class Mark(NamedTuple):
    """How far a sequence had got. What it has gained since is a delta, within one edition."""

    edition: object
    tokens: int
    expert_rows: int
    images: int


class SequenceBuilder:
    """Keeps all per-token arrays at one length.

    The arrays stay outside any message, since protobuf frees no old value of a field that grows.
    """

    def __init__(
        self, stored: WireSequence, group_prompt: list[int], images: Sequence[bytes] = ()
    ) -> None:
        """`images` are all that it holds, of which `stored` names the last."""
        self.own_prompt = own_prompt(stored)
        self.prompt_ids: list[int] = packing.unpack_ids(self.own_prompt).tolist() or group_prompt
        self.cause = stored.cause if isinstance(stored, pb.Sequence) else ""
        self.role = stored.role
        self.images, self.image_digests = list(images), list(stored.image_digests)
        # The stored bytes are little-endian, as is every machine that torch runs on.
        self.ids = array("i", stored.response_ids)
        self._logprobs = array("f", stored.logprobs)
        self._mask = _Runs(stored.response_mask)
        self._steps = _Runs(stored.response_model_steps)
        self._columns = {name: _Rows(own) for name, own in unpack_columns(stored.columns).items()}
        self._experts = _Rows()
        if stored.HasField("routed_experts"):
            self._experts.extend(packing.unpack_experts(stored.routed_experts))
        self._edition = object()  # Another one after each change that does not only append.
        # Each report asks every sequence for these two, and few have changed since the last.
        self._mark: Mark | None = None
        self._counts: TokenCounts | None = None

    @property
    def mark(self) -> Mark:
        if self._mark is None:
            self._mark = Mark(
                self._edition, len(self.ids), self.expert_rows, len(self.image_digests)
            )
        return self._mark

    @property
    def counts(self) -> TokenCounts:
        if self._counts is None:
            self._counts = count_tokens([self.outline])
        return self._counts

    @property
    def expert_rows(self) -> int:
        return self._experts.count

    @property
    def column_names(self) -> set[str]:
        return set(self._columns)

    @property
    def mask(self) -> list[int]:
        mask: list[int] = packing.unpack_runs(self.outline.response_mask).tolist()
        return mask

    @property
    def outline(self) -> pb.Sequence:
        """Only its mask and its model steps."""
        outline = pb.Sequence()
        self._mask.write(outline.response_mask, 0)
        self._steps.write(outline.response_model_steps, 0)
        return outline

    def context(self, length: int) -> list[int]:
        """The first ids of prompt and response together."""
        in_response = max(0, length - len(self.prompt_ids))
        return self.prompt_ids[:length] + self.ids[:in_response].tolist()

    def follow(self, other: "SequenceBuilder", length: int) -> None:
        """Goes on with `other`, which begins with all that this holds, up to `length` tokens."""
        own, offset = len(self.prompt_ids) + len(self.ids), len(other.prompt_ids)
        self.add_unsampled(other.prompt_ids[own:])
        part = slice(max(0, own - offset), length - offset)
        columns = {name: rows.since(0)[part] for name, rows in other._columns.items()}
        self._extend_columns(part.stop - part.start, columns)
        self.ids += other.ids[part]
        self._logprobs += other._logprobs[part]
        self._mask.follow(other._mask, part)
        self._steps.follow(other._steps, part)
        if other.expert_rows:
            rows = length - 1 - self.expert_rows
            self._experts.extend(other._experts.since(self.expert_rows)[:rows])
        self._note_growth()

    def add_sampled(
        self,
        ids: list[int],
        logprobs: list[float],
        model_step: int,
        columns: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        """`columns` have an entry for each of `ids`. Other tokens get each column's fill."""
        if columns or self._columns:
            self._extend_columns(len(ids), columns or {})
        self.ids.fromlist(ids)
        self._logprobs.fromlist(logprobs)
        self._mask.extend(1, len(ids))
        self._steps.extend(model_step, len(ids))
        self._note_growth()

    def add_unsampled(self, ids: Sequence[int]) -> None:
        self._extend_columns(len(ids), {})
        self.ids.extend(ids)
        self._logprobs.extend([0.0] * len(ids))
        self._mask.extend(0, len(ids))
        self._steps.extend(packing.NOT_SAMPLED, len(ids))
        self._note_growth()

    def add_images(self, images: Sequence[bytes]) -> None:
        """Their tokens are added like any others."""
        self.images += images
        self.image_digests += map(digest_of, images)
        self._note_growth()

    def drop_unseen_images(self, vision: Vision) -> None:
        """Those whose tokens have been cut off."""
        if self.image_digests:
            seen = vision.count_in([*self.prompt_ids, *self.ids], self.images)
            if unseen := len(self.images) - seen:
                del self.images[-unseen:], self.image_digests[-unseen:]
                self._note_edit()

    def add_experts(self, rows: NDArray[np.int32]) -> None:
        """Earlier rows stay as they are: they belong to the weights that sampled those tokens."""
        self._experts.extend(packing.unpack_experts(packing.pack_experts(rows)))
        self._note_growth()

    def has_column(self, name: str) -> bool:
        return name in self._columns

    def set_column(self, name: str, values: ArrayLike) -> None:
        self._columns[name] = _Rows(_with_length(name, values, len(self.ids)))
        self._note_edit()

    def drop_column(self, name: str) -> None:
        if self._columns.pop(name, None):
            self._note_edit()

    def drop_unanswered(self) -> None:
        """Cuts off a reply that no turn followed, as there is nothing to learn from it."""
        if unanswered := self._mask.drop_last(0):
            self._steps.drop_last(packing.NOT_SAMPLED)
            del self.ids[-unanswered:], self._logprobs[-unanswered:]
            for name, rows in self._columns.items():
                self._columns[name] = _Rows(rows.since(0)[:-unanswered])
            self._note_edit()

    def write(self, message: WireSequence, since: Mark | None = None) -> None:
        """Fills in `message` in place, so that large arrays are not copied."""
        start, first_row = (since.tokens, since.expert_rows) if since else (0, 0)
        if isinstance(message, pb.Sequence) and since is None:
            message.prompt_ids, message.cause = self.own_prompt, self.cause
        message.role = "" if since else self.role
        message.image_digests.extend(self.image_digests[since.images if since else 0 :])
        message.response_ids = self.ids[start:].tobytes()
        message.logprobs = self._logprobs[start:].tobytes()
        self._mask.write(message.response_mask, start)
        self._steps.write(message.response_model_steps, start)
        columns = {name: rows.since(start) for name, rows in self._columns.items()}
        message.columns.extend(pack_columns(columns))
        if self.expert_rows > first_row:
            message.routed_experts.CopyFrom(packing.pack_experts(self._experts.since(first_row)))

    def _note_growth(self) -> None:
        self._mark = self._counts = None

    def _note_edit(self) -> None:
        self._edition = object()
        self._note_growth()

    def _extend_columns(self, count: int, given: Mapping[str, ArrayLike]) -> None:
        arrays = {name: _with_length(name, values, count) for name, values in given.items()}
        for name, values in arrays.items():
            if name not in self._columns:
                self.set_column(name, filled((len(self.ids),), values))
        for name, rows in self._columns.items():
            own = arrays[name] if name in arrays else filled((count,), rows.first)
            rows.extend(own.astype(rows.first.dtype, copy=False))


def _with_length(name: str, values: ArrayLike, tokens: int) -> Any:
    if len(column := as_column(name, values)) != tokens:
        raise ValueError(f"the column {name!r} has {len(column)} entries for {tokens} tokens")
    return column


class _Rows:
    """An array that grows along its first axis, without being copied."""

    def __init__(self, *parts: NDArray[Any]) -> None:
        self._parts = list(parts)
        self.count = sum(map(len, parts))

    @property
    def first(self) -> NDArray[Any]:
        return self._parts[0]

    def extend(self, rows: NDArray[Any]) -> None:
        self._parts.append(rows)
        self.count += len(rows)

    def since(self, start: int) -> Any:
        parts = []
        for part in self._parts:
            parts.append(part[start:])
            start = max(0, start - len(part))
        return joined(parts)


class _Runs:
    def __init__(self, stored: pb.Runs) -> None:
        self._values, self._lengths = list(stored.values), list(stored.lengths)

    def extend(self, value: int, length: int) -> None:
        if self._values and self._values[-1] == value:
            self._lengths[-1] += length
        elif length:
            self._values.append(value)
            self._lengths.append(length)

    def follow(self, other: "_Runs", part: slice) -> None:
        start = 0
        for value, length in zip(other._values, other._lengths, strict=True):
            self.extend(value, max(0, min(start + length, part.stop) - max(start, part.start)))
            start += length

    def drop_last(self, value: int) -> int:
        """Drops the last run if it has this value, and gives its length."""
        if self._values[-1:] != [value]:
            return 0
        self._values.pop()
        return self._lengths.pop()

    def write(self, runs: pb.Runs, start: int) -> None:
        for value, length in zip(self._values, self._lengths, strict=True):
            if length > start:
                runs.values.append(value)
                runs.lengths.append(length - start)
            start = max(0, start - length)
