"""A rollout while this service works on it."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from rolloutd.core import images, packing, payloads
from rolloutd.core.group import to_json, wire_finish_reason
from rolloutd.core.messages import pack_messages, unpack_messages
from rolloutd.core.sequence import SHARED, TurnSpan, own_prompt, runs_as_turns, wire_sequences
from rolloutd.inference.rollouts import journal
from rolloutd.inference.rollouts.sequence_builder import Mark, SequenceBuilder
from rolloutd.v1 import rollout_pb2 as pb
from rolloutd.v1 import worker_pb2

_HELD_APART: tuple[Any, ...] = (*SHARED, "sequences", "journal", "messages_json", "images")


class _Extent(NamedTuple):
    """How far a rollout had got."""

    marks: tuple[Mark, ...]  # One for each sequence.
    journal: int
    is_plain: bool


class RolloutBuilder:
    """Holds a rollout's sequences and journal, and knows how much of them it has reported.

    - A report is a delta if the rollout has only grown since the last one. Otherwise it is whole.
    - `sequences` is never empty. Several may grow at once, and an agent may replace the list.
    """

    def __init__(
        self,
        stored: pb.Rollout,
        prompt_ids: list[int],
        prompt_images: Sequence[bytes] = (),
    ) -> None:
        self._prompt_ids, self._prompt_images = prompt_ids, list(prompt_images)
        self._shared = {images.digest_of(image): image for image in prompt_images}
        known = self._shared | images.by_digest(stored.images)
        self.sequences = [
            SequenceBuilder(one, prompt_ids, [*(() if own_prompt(one) else prompt_images), *own])
            for one in wire_sequences(stored)
            for own in [[known[digest] for digest in one.image_digests]]
        ]
        self.journal = list(stored.journal)
        self._messages = unpack_messages(stored.messages_json or "[]", stored.response)
        for name in _HELD_APART:
            stored.ClearField(name)
        self.rollout = pb.Rollout()  # Everything but the arrays and the messages.
        self.rollout.CopyFrom(stored)
        self._reported = self._extent
        self._whole_is_due = False
        self.is_urgent = False  # It goes into its job's next report, though it is still running.

    @property
    def finished(self) -> bool:
        """Ready for its judge. One that has ended with only its tokens needs its messages."""
        return bool(self.rollout.finish_reason) and (bool(self._messages) or self.completed)

    @property
    def completed(self) -> bool:
        return self.rollout.status == pb.STATUS_COMPLETED

    @property
    def tokens(self) -> int:
        return sum(len(sequence.ids) for sequence in self.sequences)

    @property
    def turns(self) -> list[TurnSpan]:
        stored = [TurnSpan(turn.sequence, turn.start, turn.end) for turn in self.rollout.turns]
        return stored or self._runs_as_turns()

    @property
    def is_dirty(self) -> bool:
        return self._whole_is_due or self._extent != self._reported

    def new_sequence(
        self, prompt_ids: Sequence[int], images: Sequence[bytes] = (), cause: str = ""
    ) -> SequenceBuilder:
        """Gives an empty sequence, which counts once it is in `sequences`.

        With no ids, it follows the group's prompt.
        """
        shared = self._prompt_images
        is_groups = (list(prompt_ids), list(images[: len(shared)])) == (self._prompt_ids, shared)
        own = b"" if is_groups else packing.pack_ids(prompt_ids)
        stored = pb.Sequence(prompt_ids=own, cause=cause)
        sequence = SequenceBuilder(stored, self._prompt_ids, () if own else shared)
        sequence.add_images(images[len(sequence.images) :])
        return sequence

    def note(self, entry: journal.Entry) -> None:
        self.journal.append(journal.line(entry))

    def finish(
        self,
        reason: str,
        metadata_json: str,
        messages: list[dict[str, Any]],
        turns: Sequence[TurnSpan] = (),
    ) -> None:
        for sequence in self.sequences:
            sequence.drop_unanswered()
        if len(turns) > 1 and list(turns) != self._runs_as_turns():
            self.rollout.turns.extend(pb.TurnSpan(**turn._asdict()) for turn in turns)
        self.rollout.finish_reason = wire_finish_reason(reason)
        self.rollout.metadata_json = metadata_json
        self.journal.clear()
        self.set_messages(messages)

    def unfinish(self) -> None:
        results: tuple[Any, ...] = ("finish_reason", "metadata_json", "turns", "response")
        for name in results:
            self.rollout.ClearField(name)
        self.set_messages([])

    def set_messages(self, messages: list[dict[str, Any]]) -> None:
        self._messages = messages
        self.report_in_full()

    def complete(self) -> None:
        self.rollout.status = pb.STATUS_COMPLETED
        self.journal.clear()
        self.report_in_full()

    def fail(self, error: str) -> None:
        self.rollout.status, self.rollout.error = pb.STATUS_FAILED, error
        self.report_in_full()

    def report_in_full(self) -> None:
        self._whole_is_due = True

    def take_news(self, *, may_append: bool) -> tuple[bytes, bool]:
        """The bytes for its next report, and whether they are Deltas to follow the earlier ones."""
        message: pb.Rollout | worker_pb2.Deltas
        if is_delta := may_append and self._has_only_grown():
            self._write_delta((message := worker_pb2.Deltas()).deltas.add())
        else:
            self.write(message := pb.Rollout())
        self._reported = self._extent
        self._whole_is_due = self.is_urgent = False
        return message.SerializeToString(), is_delta

    def write(self, rollout: pb.Rollout) -> None:
        """Fills in `rollout`, in place so that large messages are not copied."""
        rollout.CopyFrom(self.rollout)
        rollout.journal.extend(self.journal)
        for sequence in self.sequences:
            sequence.write(rollout if self._is_plain else rollout.sequences.add())
        self._write_images(rollout, known=frozenset())
        if self._messages:
            rollout.messages_json = to_json(pack_messages(self._messages, rollout.response))

    @property
    def _is_plain(self) -> bool:
        """It is one sequence, which follows the group's prompt."""
        return len(self.sequences) == 1 and not self.sequences[0].own_prompt

    @property
    def _extent(self) -> _Extent:
        marks = tuple([one.mark for one in self.sequences])
        return _Extent(marks, len(self.journal), self._is_plain)

    def _has_only_grown(self) -> bool:
        now, then = self._extent, self._reported
        editions = [mark.edition for mark in now.marks[: len(then.marks)]]
        return (
            not self._whole_is_due
            and now.is_plain == then.is_plain
            and editions == [mark.edition for mark in then.marks]
        )

    def _write_delta(self, delta: pb.Rollout) -> None:
        delta.journal.extend(self.journal[self._reported.journal :])
        is_plain = self._is_plain
        for sequence, mark in zip_longest(self.sequences, self._reported.marks):
            own = delta if is_plain else delta.sequences.add()
            if sequence.mark is not mark or sequence.column_names:  # Each delta names its columns.
                sequence.write(own, mark)
        if any(sequence.image_digests for sequence in self.sequences):
            self._write_images(delta, known=self._reported_images())

    def _reported_images(self) -> frozenset[str]:
        pairs = zip(self.sequences, self._reported.marks, strict=False)
        return frozenset(
            digest for one, mark in pairs for digest in one.image_digests[: mark.images]
        )

    def _write_images(self, rollout: pb.Rollout, known: frozenset[str]) -> None:
        own: dict[str, bytes] = {}
        for one in self.sequences:
            own.update(zip(reversed(one.image_digests), reversed(one.images), strict=False))
        for digest in sorted(own.keys() - known - self._shared.keys()):
            rollout.images.add(digest=digest, data=own[digest])

    def summary(self) -> worker_pb2.Summary:
        counts = payloads.add_counts([one.counts for one in self.sequences])
        lengths = [len(one.prompt_ids) + len(one.ids) for one in self.sequences]
        return worker_pb2.Summary(
            **counts._replace(turns=len(self.rollout.turns) or counts.turns)._asdict(),
            lengths=() if self._is_plain else lengths,
            finished=bool(self.rollout.finish_reason),
            tool_seconds=self.rollout.tool_seconds,
            causes=payloads.cause_names(one.cause for one in self.sequences),
            reward=self.rollout.reward if self.rollout.HasField("reward") else None,
            truncated=payloads.is_truncated(self.rollout),
            reward_parts=self.rollout.reward_parts,
            role_rewards=self.rollout.role_rewards,
            roles=payloads.role_names(one.role for one in self.sequences),
            replaced=self.rollout.replaced,
        )

    def _runs_as_turns(self) -> list[TurnSpan]:
        return runs_as_turns(np.array(one.mask, bool) for one in self.sequences)
