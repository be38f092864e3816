"""What a judge's function may return, and the `Score` that it becomes."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from rolloutd.core import limits
from rolloutd.core.columns import as_column, check_columns, pack_columns
from rolloutd.core.group import TURN_REWARDS, Rollout
from rolloutd.core.nesting import MAX_DEPTH, is_too_deep
from rolloutd.core.rewards import for_roles
from rolloutd.core.sequence import by_sequence, is_array
from rolloutd.errors import InvalidRequest

ROLE_REWARDS = "role_rewards"

_MAX_NOTE_BYTES = 1 << 20
_MAX_COLUMN_BYTES = 256 << 20  # For one rollout.


class BadResult(Exception):
    """A judge or filter answered with something that is no result."""


class Score(msgspec.Struct):
    reward: float | None  # None if the rollout is not judged.
    parts: dict[str, float] = {}
    notes: dict[str, Any] = {}  # Results that are no numbers, for the rollout's metadata.
    timed_out: bool = False  # The nearest judge with `on_timeout` gives the reward.
    columns: dict[str, list[bytes]] = {}  # By name, a serialized Column for each sequence.
    role_rewards: dict[str, float] = {}
    is_stand_in: bool = False  # The reward is for a rollout that could not be scored.


def listed(results: Any, count: int) -> list[Any]:
    """A function's results as a list. Raises BadResult unless there are `count` of them."""
    is_list = isinstance(results, Iterable) and not isinstance(results, Mapping | str)
    items = list(results) if is_list else []
    if len(items) != count:
        raise BadResult(f"returned {results!r:.200}, not one result for each rollout")
    return items


def read_score(result: Any, rollout: Rollout) -> Score:
    """A Score, a number, or a mapping with `reward` (or verl's `score`) and more by name."""
    if isinstance(result, Score):
        return result
    named = dict(result) if isinstance(result, Mapping) else {"reward": result}
    key, total, by_role = TURN_REWARDS, None, {}
    try:
        if is_array(named.get(key)):
            named[key] = _turn_rewards(named[key], rollout)
            total = sum(named[key])
        key = ROLE_REWARDS
        if (given := named.pop(key, None)) is not None:
            by_role = _role_rewards(given, rollout)
            total = math.fsum(by_role.values())
        key = "columns"
        columns = _columns(named.pop(key), rollout) if _are_columns(named.get(key)) else {}
    except (ValueError, TypeError, OverflowError, InvalidRequest) as error:
        raise BadResult(f"returned {key} that do not fit: {error}") from None
    reward = named.pop("reward" if "reward" in named else "score", total)
    parts = {str(name): float(value) for name, value in named.items() if _is_number(value)}
    if not _is_number(reward) or not all(map(math.isfinite, (reward, *parts.values()))):
        wanted = "a finite number, or a mapping with one under 'reward' and no NaN"
        raise BadResult(f"returned {result!r:.200}, not {wanted}")
    notes = _notes({str(name): value for name, value in named.items() if not _is_number(value)})
    return Score(float(reward), parts, notes, columns=columns, role_rewards=by_role)


def check_size(score: Score) -> None:
    turns = score.notes.get(TURN_REWARDS)
    for number in (
        score.reward or 0,
        *score.parts.values(),
        *score.role_rewards.values(),
        *(turns if isinstance(turns, list) else ()),
    ):
        if not abs(number) <= limits.REWARD:
            raise BadResult(f"gave a reward of {number:g}; the limit is ±{limits.REWARD:g}")


def _turn_rewards(given: Any, rollout: Rollout) -> list[float]:
    rewards, count = np.asarray(given), len(rollout.turns)
    if rewards.shape != (count,) or not _is_numeric(rewards) or not np.isfinite(rewards).all():
        raise ValueError(f"{given!r:.200} is not a finite number for each of {count} turns")
    return list(map(float, rewards))


def _role_rewards(given: Any, rollout: Rollout) -> dict[str, float]:
    if not isinstance(given, Mapping) or not all(map(_is_number, given.values())):
        raise ValueError(f"{given!r:.200} does not map roles to numbers")
    return for_roles(given, (sequence.role for sequence in rollout.sequences))


def _are_columns(value: Any) -> bool:
    """Anything else under `columns`, such as the names in a table, is an ordinary note."""
    return isinstance(value, Mapping) and any(map(_holds_numbers, filter(is_array, value.values())))


def _columns(given: Mapping[Any, Any], rollout: Rollout) -> dict[str, list[bytes]]:
    read: dict[str, list[bytes]] = {}
    for name, values in ((str(name), values) for name, values in given.items()):
        if any(name in sequence.columns for sequence in rollout.sequences):
            raise ValueError(f"the rollout has the column {name!r} already")
        read[name] = []
        for own in by_sequence(values, rollout.sequences, f"the column {name!r}"):
            if np.isnan(array := as_column(name, own)).any():
                raise ValueError(f"the column {name!r} holds NaN")
            check_columns(packed := pack_columns({name: array}), len(array))
            read[name].append(packed[0].SerializeToString())
    if (size := sum(len(one) for own in read.values() for one in own)) > _MAX_COLUMN_BYTES:
        raise ValueError(f"they have {size} bytes; the limit is {_MAX_COLUMN_BYTES}")
    return read


def _notes(named: dict[str, Any]) -> dict[str, Any]:
    """As JSON values. Arrays become lists, and an object that holds no others becomes its text."""
    try:
        stored = msgspec.json.encode(named, enc_hook=_plain)
        notes: dict[str, Any] = msgspec.json.decode(stored)
        msgspec.msgpack.encode(notes)  # Notes leave the plugin process as msgpack.
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise BadResult(f"returned notes that are not JSON: {error}") from None
    if is_too_deep(notes):
        raise BadResult(f"returned notes that are nested over {MAX_DEPTH} levels deep")
    if len(stored) > _MAX_NOTE_BYTES:
        raise BadResult(f"returned notes of {len(stored)} bytes; the limit is {_MAX_NOTE_BYTES}")
    return notes


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # numpy and torch
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence):
        return str(value) if isinstance(value, str) else list(value)
    if isinstance(value, Iterable):  # str() may shorten a long collection.
        raise TypeError(f"convert the {type(value).__name__} to a list or a dict")
    return str(value)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.integer | np.floating | np.bool_)


def _holds_numbers(value: Any) -> bool:
    return any(map(_holds_numbers, value)) if is_array(value) else _is_numeric(value)


def _is_numeric(value: Any) -> bool:
    return np.asarray(value).dtype.kind in "biuf"
