"""Samples and records the turns of one rollout, for every kind of agent, within its budget.

An agent's own `generate` calls grow the first sequence, which follows the group's prompt. A turn
that is asked for at the endpoint goes on with its parent's sequence, or begins another.

A turn counts only if the agent is given it on the node that finishes the rollout.

Each role has the whole budget for itself, so that none can win by leaving another no room.
"""

import math
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

from rolloutd.core import limits
from rolloutd.core.messages import with_text_arguments
from rolloutd.core.sequence import TurnSpan
from rolloutd.inference.rollouts import journal
from rolloutd.inference.rollouts.builder import RolloutBuilder
from rolloutd.inference.rollouts.generation import Generation, Goal, GroupContext
from rolloutd.inference.rollouts.turns import RecordedTurn, chains_of, sequence_of

_SEED_STRIDE = 0x9E3779B97F4A7C15  # Two samples of one prompt must not draw the same numbers.


class Recorder:
    def __init__(self, group: GroupContext, builder: RolloutBuilder, max_turns: int) -> None:
        self._group, self._builder, self.max_turns = group, builder, max_turns
        self.own_sequence = builder.sequences[0]
        self.own_sequence.role = next(iter(group.task.policy_roles), "")
        self.role_turns: list[dict[str, Any]] = []  # What each role said, frozen ones too.
        self.kept: list[RecordedTurn] = []  # In the order in which the agent got them.
        self._asked: Counter[str] = Counter()  # By role: turns at the endpoint, in this run.
        self.ending = "stop"  # The rollout's finish reason, as far as the endpoint decides it.
        self.refusal = ""  # Why the last request that got no turn got none.
        self._own: list[RecordedTurn] = []
        self._open: set[RecordedTurn] = set()  # Those that were asked for, and have not ended.
        self._ended_tokens: Counter[str] = Counter()  # In the others, by role.
        self._unclaimed = _asked_before(builder)
        self._numbers = count(max((turn.number for turn in self._unclaimed), default=-1) + 1)
        self._idle: Generation | None = None  # It holds the rollout's place on a worker.
        self._awaited = 0  # Turns.
        self._between_turns_since: float | None = None
        self._tool_seconds = 0.0
        self._awaited_s = self._awaited_since = 0.0  # On the gate's clock.

    def room(self, role: str, own_tokens: int | None = None) -> int:
        """In tokens. The first sequence counts with its replies, the others by what was sampled.

        A replay gives `own_tokens`, to leave out the stored tokens that it has yet to reach.
        """
        used = self._ended_tokens[role] + sum([t.length for t in self._open if t.role == role])
        if role == self.own_sequence.role:
            used += len(self.own_sequence.ids) if own_tokens is None else own_tokens
        return self._group.task.sampling.max_tokens - used

    def why_exhausted(self, role: str, own_tokens: int | None = None) -> str:
        """Why no further turn may begin, or nothing if one may."""
        own = len(self._own) if role == self.own_sequence.role else 0
        if own + self._asked[role] >= self.max_turns:
            return "max_turns"
        return "length" if self.room(role, own_tokens) <= 0 else ""

    @property
    def idle_s(self) -> float:
        """For how long the agent has awaited no turn."""
        if self._between_turns_since is None:
            return 0 if self._awaited else math.inf
        return time.monotonic() - self._between_turns_since

    def agent_clock(self) -> float:
        """In seconds. It stands still while the agent awaits a turn, and during a pause."""
        now = self._awaited_since if self._awaited else self._group.gate.clock()
        return now - self._awaited_s

    @contextmanager
    def awaiting_a_turn(self) -> Iterator[None]:
        """The time between two such blocks is the rollout's tool time."""
        if self._between_turns_since is not None:
            self._tool_seconds += self.idle_s
        if not self._awaited:
            self._awaited_since = self._group.gate.clock()
        self._awaited, self._between_turns_since = self._awaited + 1, None
        try:
            yield
        finally:
            self._awaited -= 1
            if not self._awaited:
                self._awaited_s += self._group.gate.clock() - self._awaited_since
            self._between_turns_since = None if self._awaited else time.monotonic()

    async def own_turn(self, start: int, stored: journal.OwnTurn | None) -> RecordedTurn:
        """The next turn of the first sequence. `stored` is its journal entry, if it has ended."""
        turn = RecordedTurn(self.own_sequence, start, self._own[-1] if self._own else None)
        if stored:
            turn.end, turn.finish = stored.end, stored.finish
        await self.sample(turn)
        if turn.length:
            self._own.append(turn)
            self.keep(turn)
        return turn

    def claim(self, digest: str) -> RecordedTurn | None:
        """A turn, whole or begun, that an earlier run of the agent asked for in the same words."""
        for turn in self._unclaimed:
            is_due = turn.digest == digest and (turn.parent is None or turn.parent.is_kept)
            if is_due and not self.why_exhausted(turn.role) and turn.length <= self.room(turn.role):
                self._unclaimed.remove(turn)
                self._add_asked(turn)
                return turn
        return None

    def can_store(self, context_length: int) -> bool:
        """Whether there is room for one more sequence of this length."""
        sequences = self._builder.sequences
        tokens = context_length + sum([len(one.prompt_ids) + len(one.ids) for one in sequences])
        return len(sequences) < limits.SEQUENCES and tokens <= limits.ENDPOINT_TOKENS

    def begin(
        self,
        digest: str,
        role: str,
        parent: RecordedTurn | None,
        ids: list[int],
        images: list[bytes],
    ) -> RecordedTurn:
        """A turn that follows `parent`, if there is one, and then `ids`, which hold `images`."""
        if parent and parent.end == len(parent.sequence.ids):
            (sequence := parent.sequence).add_unsampled(ids)
            sequence.add_images(images)
        else:
            earlier = parent.sequence.context(parent.context_end) if parent else []
            seen = parent.sequence.images if parent else []
            seen = seen[: self._group.model.vision.count_in(earlier, seen)]
            sequence = self._builder.new_sequence(earlier + ids, seen + images)
            sequence.role = role
            self._builder.sequences.append(sequence)
        turn = RecordedTurn(sequence, len(sequence.ids), parent, next(self._numbers), digest)
        self._add_asked(turn)
        self._builder.note(_asking(turn, self._builder.sequences.index(sequence), turn.start))
        return turn

    async def sample(
        self, turn: RecordedTurn, stop: Sequence[str] = (), max_tokens: int | None = None
    ) -> None:
        """Returns once the turn has ended. It raises as `Generation.turn` does."""
        if turn.finish:
            return
        place = self._builder.sequences.index(turn.sequence)
        most = max_tokens or limits.ROLLOUT_TOKENS
        goal = Goal(
            sequence=turn.sequence,
            start=turn.start,
            stop=tuple(stop),
            seed=(self._builder.rollout.session_id ^ place * _SEED_STRIDE) % 2**53,
            room=lambda: min(self.room(turn.role), most - turn.length),
            on_end=lambda reason: self._end(turn, reason),
        )
        generation, self._idle = self._idle or Generation(self._group), None
        try:
            await generation.turn(goal)
        finally:
            self.leave()
            self._idle = generation

    def keep(self, turn: RecordedTurn, cause: str = "") -> None:
        turn.is_kept, turn.cause = True, cause
        if turn.parent:
            turn.parent.is_continued = True
        self.kept.append(turn)
        if turn.digest and self.ending in ("stop", "context_limit"):
            is_the_agents_limit = turn.finish == "length" and self.room(turn.role) > 0
            self.ending = "stop" if is_the_agents_limit else turn.finish

    def note_message(self, role: str, message: Mapping[str, Any]) -> None:
        """Without its reasoning. Arguments are text, as no depth of theirs may fail the rollout."""
        if role:
            said = with_text_arguments(message)
            calls = {"tool_calls": said["tool_calls"]} if "tool_calls" in said else {}
            self.role_turns.append({"role": role, "content": said["content"], **calls})

    def note_refusal(self, reason: str, detail: str) -> None:
        self.ending, self.refusal = reason, detail

    def leave(self) -> None:
        """Gives up the rollout's place on its worker."""
        if self._idle:
            self._idle.leave()

    def finish(
        self, reason: str, metadata_json: str, messages: list[dict[str, Any]], *, replayable: bool
    ) -> None:
        """With `replayable`, the journal stays until the rollout is judged. See `reopen`."""
        builder = self._builder
        chains = sorted(chains_of(self.kept), key=lambda chain: bool(chain[0].digest))
        builder.sequences = [sequence_of(chain, builder.new_sequence) for chain in chains]
        spans = {
            turn: turn.span_after(chain[0], place)
            for place, chain in enumerate(chains)
            for turn in chain
        }
        entries = self._journal_of(spans) if replayable else []
        builder.rollout.tool_seconds = self._tool_seconds
        builder.finish(reason, metadata_json, messages, [spans[turn] for turn in self.kept])
        for sequence in builder.sequences:
            sequence.drop_unseen_images(self._group.model.vision)
        builder.journal += map(journal.line, entries)

    def _add_asked(self, turn: RecordedTurn) -> None:
        self._asked[turn.role] += 1
        if turn.finish:
            self._ended_tokens[turn.role] += turn.length
        else:
            self._open.add(turn)

    def _end(self, turn: RecordedTurn, reason: str) -> None:
        turn.end, turn.finish = len(turn.sequence.ids), reason
        if turn.digest:
            self._open.remove(turn)
            self._ended_tokens[turn.role] += turn.length
            self._builder.note(journal.Answered(turn.number, turn.end, reason))
            self._builder.is_urgent = True
            self._group.on_change()
        else:
            self._builder.note(journal.OwnTurn(turn.end, reason))

    def _journal_of(self, spans: Mapping[RecordedTurn, TurnSpan]) -> list[journal.Entry]:
        """For the final sequences, behind a first one that is empty if the agent never used it."""
        length = self._own[-1].end if self._own else 0
        entries: list[journal.Entry] = [
            entry
            for entry in journal.read(self._builder.journal)
            if isinstance(entry, dict | journal.FrozenTurn)
            or (isinstance(entry, journal.Own) and entry.end <= length)
        ]
        for turn in (turn for turn in self.kept if turn.digest):
            place, start, end = spans[turn]
            entries.append(_asking(turn, place + (not self._own), start))
            entries.append(journal.Answered(turn.number, end, turn.finish))
        return entries


def reopen(builder: RolloutBuilder) -> None:
    """Makes a finished rollout a running one again, for its agent to replay."""
    if not any(isinstance(entry, journal.OwnTurn) for entry in journal.read(builder.journal)):
        builder.sequences.insert(0, builder.new_sequence(()))
    builder.unfinish()


def _asking(turn: RecordedTurn, place: int, start: int) -> journal.Asked:
    after = turn.parent.number if turn.parent else None
    return journal.Asked(turn.number, turn.digest, after, place, start)


def _asked_before(builder: RolloutBuilder) -> list[RecordedTurn]:
    turns: dict[int | None, RecordedTurn] = {}
    for entry in journal.read(builder.journal):
        match entry:
            case journal.Asked(number, digest, after, place, start):
                sequence = builder.sequences[place]
                turns[number] = RecordedTurn(sequence, start, turns.get(after), number, digest)
            case journal.Answered(number, end, finish):
                turns[number].end, turns[number].finish = end, finish
    return list(turns.values())
