"""The results of a judge that are finer than a rollout: for each token, and for each turn."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rolloutd.core.columns import as_column, check_columns, pack_columns
from rolloutd.core.group import Rollout
from rolloutd.core.sequence import by_sequence, is_array
from rolloutd.errors import InvalidRequest
from rolloutd.v1 import rollout_pb2 as pb

_MAX_COLUMN_BYTES = 256 << 20  # For one rollout.


def are_columns(value: Any) -> bool:
    """Anything else under `columns`, such as the names in a table, is an ordinary note."""
    if not isinstance(value, Mapping):
        return False
    return any(is_array(own) and _holds_numbers(own) for own in value.values())


def read_columns(given: Mapping[Any, Any], rollout: Rollout) -> dict[str, list[bytes]]:
    """By name, a serialized Column for each sequence. Raises ValueError or InvalidRequest."""
    read: dict[str, list[bytes]] = {}
    for name, values in ((str(name), values) for name, values in given.items()):
        if any(name in sequence.columns for sequence in rollout.sequences):
            raise InvalidRequest(f"the rollout has the column {name!r} already")
        arrays = by_sequence(values, rollout.sequences, f"the column {name!r}")
        arrays = [as_column(name, own) for own in arrays]
        if any(np.isnan(own).any() for own in arrays):
            raise InvalidRequest(f"the column {name!r} holds NaN")
        packed: list[pb.Column] = [pack_columns({name: own})[0] for own in arrays]
        for column, own in zip(packed, arrays, strict=True):
            check_columns([column], len(own))
        read[name] = [column.SerializeToString() for column in packed]
    if (size := sum(len(one) for own in read.values() for one in own)) > _MAX_COLUMN_BYTES:
        raise InvalidRequest(f"they have {size} bytes; the limit is {_MAX_COLUMN_BYTES}")
    return read


def read_turn_rewards(given: Any, rollout: Rollout) -> list[float]:
    """Raises ValueError or TypeError."""
    rewards, count = np.asarray(given), len(rollout.turns)
    if rewards.shape != (count,) or not _is_numeric(rewards) or not np.isfinite(rewards).all():
        raise ValueError(f"{given!r:.200} is not a finite number for each of {count} turns")
    return list(map(float, rewards))


def _holds_numbers(value: Any) -> bool:
    return any(map(_holds_numbers, value)) if is_array(value) else _is_numeric(value)


def _is_numeric(value: Any) -> bool:
    return np.asarray(value).dtype.kind in "biuf"
