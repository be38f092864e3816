"""A batch, and the ways from it to a gradient."""

import threading
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, Self

import numpy as np

from rolloutd.advantages import Estimator
from rolloutd.client.shards import Shard, totals
from rolloutd.client.splitting import split
from rolloutd.client.tensors import Tensors, to_tensors
from rolloutd.core.estimators import BY_NAME
from rolloutd.core.group import Group, read_group
from rolloutd.core.results import BatchStats
from rolloutd.core.sequence import Sequence, by_sequence, is_array
from rolloutd.core.table import Table
from rolloutd.errors import InvalidRequest

_MOST_REPLACED = 0.05
_READING = threading.Lock()


@dataclass
class HeldGroups:
    """They stay messages until someone asks for objects. From then on the objects count."""

    items: list[Any] = field(default_factory=list)
    are_read: bool = False

    def read(self) -> list[Group]:
        with _READING:
            for place, item in enumerate(() if self.are_read else self.items):
                if not isinstance(item, Group):  # Ctrl-C may have ended an earlier reading.
                    self.items[place] = read_group(item)  # It frees the message.
            self.are_read = True
        return self.items

    def table(self) -> Table:
        with _READING:
            if not (self.are_read or any(isinstance(item, Group) for item in self.items[:1])):
                return Table.of_messages(self.items)
        return Table.of_groups(self.read())

    def take(self, places: Iterable[int]) -> Self:
        with _READING:
            return type(self)([self.items[place] for place in places], self.are_read)


class _Delivered:
    """What stands behind the properties of a `Batch`, and is none of its fields."""

    _held: HeldGroups
    _delivered_total: int


@dataclass(frozen=True, kw_only=True, eq=False)
class Batch(_Delivered):
    """The groups of one training step.

    Attributes:
        train_step: The step that names this batch.
        model_step: The run's model step when the batch was taken.
        replayed: The batch had been taken before this call.
        short: The datasets ended, so there are fewer groups than asked for.
        groups: Task by task, each in the order of its replay policy. With `shard`, only its own.
            They are made when first read, so a trainer that needs only tensors pays for none.
        stats: Timing, leftovers and counters, of the whole batch.
        trainable_tokens: Those with mask 1 in the whole batch. Divide a summed loss by this. It
            follows changes to `groups`. In a shard, such a change makes it raise `InvalidRequest`.
    """

    train_step: int
    model_step: int
    replayed: bool
    short: bool
    groups: list[Group] = field(repr=False)
    stats: BatchStats
    trainable_tokens: int = field(default=0, repr=False)
    _shard: Shard | None = field(default=None, repr=False)

    def padded(self, *, advantages: str | Estimator | None = "grpo", pad_id: int = 0) -> Tensors:
        """All rollouts in order, with a row for each of their sequences.

        Args:
            advantages: "grpo", "dr_grpo", "rloo", "opo", "reverse_kl", a function of a group, or
                None. A function gives each rollout a number, or an array for each sequence.
            pad_id: Any id that the model has. No loss falls on it.
        """
        return self._whole(advantages, packed=False, pad_id=pad_id)

    def packed(self, *, advantages: str | Estimator | None = "grpo", pad_id: int = 0) -> Tensors:
        """All rollouts in order, end to end in one row. The arguments are those of `padded`."""
        return self._whole(advantages, packed=True, pad_id=pad_id)

    def micro_batches(
        self,
        max_tokens: int,
        *,
        packed: bool = False,
        advantages: str | Estimator | None = "grpo",
        pad_id: int = 0,
    ) -> list[Tensors]:
        """Splits the sequences into parts of at most `max_tokens`, padding included.

        Advantages are those of the whole groups. All shards of a batch give the same number of
        parts, so ranks stay in step: one with too few sequences gets parts that are only padding.

        Raises:
            InvalidRequest: A sequence, in any shard, is longer than `max_tokens`; or this shard has
                grown, which the other ranks cannot know.
        """
        table, values = self._table(advantages)
        lengths, shard = table.lengths, self._shard
        by_rank = shard.lengths_by_rank() if shard else {}
        counts = (len(split(own, max_tokens, packed=packed)) for own in by_rank.values())
        count, came = max(counts, default=0), by_rank[shard.rank] if shard else lengths
        parts = split(lengths, max_tokens, packed=packed, at_least=count)
        if shard and (len(lengths) > len(came) or sum(lengths) > sum(came) or len(parts) > count):
            raise InvalidRequest(
                "this shard has grown since it was delivered, so the ranks would get different "
                "numbers of micro-batches. Add rollouts to a batch that was taken without shard=, "
                "or send whole groups through put_groups."
            )
        return to_tensors(table, values, parts, shard, packed=packed, pad_id=pad_id)

    def mini_batches(self, count: int) -> list[Self]:
        """Deals the groups out in turn to `count` batches, each for one step of the optimizer.

        A batch of fewer groups gives one for each. A mini-batch has the same groups for any number
        of ranks, so a rank may hold none of them. Its totals count those groups, on all ranks. Its
        `stats` are still the whole batch's. Give `produce_batch` the same `mini_batches`, so that
        the ranks have equal work in each.

        Raises:
            InvalidRequest: Groups were added to this shard, or dropped from it.
        """
        if not isinstance(count, Integral) or count < 1:
            raise InvalidRequest(f"count must be a whole number, at least 1, not {count!r:.60}")
        shard, held = self._shard, len(self._held.items)
        if shard and held != len(shard.own):
            raise InvalidRequest(
                f"this shard came with {len(shard.own)} groups and now has {held}, so the ranks "
                "cannot agree on mini-batches"
            )
        made = []
        for index in range(min(count, len(shard.groups) if shard else held)):
            own, places = shard.dealt(index, count) if shard else (None, range(index, held, count))
            groups: Any = self._held.take(places)
            total = totals(own.groups)[0] if own else int(groups.table().trainable_tokens.sum())
            made.append(replace(self, groups=groups, trainable_tokens=total, _shard=own))
        return made

    def _whole(self, advantages: str | Estimator | None, *, packed: bool, pad_id: int) -> Tensors:
        table, values = self._table(advantages)
        rows = list(range(len(table.rollout)))
        return to_tensors(table, values, [rows], self._shard, packed=packed, pad_id=pad_id)[0]

    def _table(self, advantages: str | Estimator | None) -> tuple[Table, Any]:
        """Its sequences, and the advantage of each: a number, or an array."""
        if isinstance(advantages, str):
            if advantages not in BY_NAME:
                raise InvalidRequest(
                    f"no advantages {advantages!r}; there are {', '.join(BY_NAME)}"
                )
            table = self._held.table()
            values = BY_NAME[advantages](table)
            if isinstance(values, list):
                values = list(map(_for_each_token, values, table.response_mask.arrays))
            return table, values
        if not advantages:
            return self._held.table(), None
        values = []
        for group in self.groups:
            group._share_prompt()  # A trainer may have changed the prompt, or added a rollout.
            for rollout, own in zip(group.rollouts, advantages(group), strict=True):
                values += _for_each_sequence(own, rollout.sequences)
        return self._held.table(), values

    def _hold(self, groups: list[Group] | HeldGroups) -> None:
        vars(self)["_held"] = groups if isinstance(groups, HeldGroups) else HeldGroups(groups, True)

    def _note_total(self, total: int) -> None:
        vars(self)["_delivered_total"] = total

    def _total(self) -> int:
        """Counts at each reading, once a trainer may have added, dropped or masked rollouts."""
        if not self._held.are_read:
            return self._delivered_total
        rollouts = (rollout for group in self.groups for rollout in group.rollouts)
        own = sum(int(np.count_nonzero(one.response_mask)) for r in rollouts for one in r.sequences)
        if self._shard and own != (came := totals(self._shard.own)[0]):
            raise InvalidRequest(
                f"this shard came with {came} trainable tokens and now "
                f"has {own}, so no rank knows the batch's total. Sum loss_mask over the ranks."
            )
        return self._delivered_total if self._shard else own


# In the class's body, each of these would become its argument's default.
for _name, _property in {
    "groups": property(lambda batch: batch._held.read(), Batch._hold),
    "trainable_tokens": property(Batch._total, Batch._note_total),
}.items():
    setattr(Batch, _name, _property)


def _for_each_sequence(given: Any, sequences: list[Sequence]) -> list[Any]:
    """Takes what a trainer's function gave one rollout."""
    if getattr(given, "shape", None) == (1,):  # A row of a result with the shape [rollouts, 1].
        given = given[0]
    if not is_array(given):
        return [float(given)] * len(sequences)
    arrays = by_sequence(given, sequences, "an advantage that is not a number")
    return list(map(_for_each_token, arrays, [one.response_mask for one in sequences]))


def _for_each_token(given: Any, mask: Any) -> Any:
    own = np.array(given, np.float32)
    own[np.asarray(mask) == 0] = 0
    if own.ndim > 1 or not np.isfinite(own).all():
        raise InvalidRequest("an advantage must be one finite number for each trainable token")
    return own


def warn_of_replacements(stats: BatchStats) -> None:
    """Replacing selects: a judge that fails at long answers favours short ones."""
    if (share := stats.replaced_share or 0) > _MOST_REPLACED:
        causes = ", ".join(f"{cause}: {n}" for cause, n in stats.replaced_rollouts.items())
        warnings.warn(
            f"{share:.0%} of this batch's rollouts replace one that failed ({causes}), which "
            "biases it towards what does not fail. The inference service's log has the errors.",
            stacklevel=3,
        )
