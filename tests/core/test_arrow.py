"""Every field of rollout.proto reaches Parquet, and comes back as it was."""

import numpy as np
import pyarrow.parquet as pq
import pytest

from rolloutd.formats import arrow
from rolloutd.v1 import rollout_pb2 as pb


def fill(message):
    """Sets every field at every depth, so that a new one is tested too."""
    for field in message.DESCRIPTOR.fields:
        own = getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            own.update({"b": 0.0, "a": 1.5})
        elif isinstance(own, pb.Runs):
            own.MergeFrom(pb.Runs(values=[1, -1], lengths=[field.number, 2]))
        elif field.message_type:
            for inner in [own.add(), own.add()] if field.is_repeated else [own]:
                fill(inner)
        else:
            samples = {field.TYPE_STRING: field.name, field.TYPE_BYTES: np.int32([7, 8]).tobytes()}
            value = samples.get(field.type, 3)
            message.MergeFrom(
                type(message)(**{field.name: [value] if field.is_repeated else value})
            )
    return message


@pytest.mark.parametrize("kind", [pb.Group, pb.Rollout, pb.Sequence])
def test_full_and_empty_messages_come_back_from_parquet(kind, tmp_path):
    messages = [kind(), fill(kind()), kind(), fill(kind())]
    table = arrow.to_table(arrow.columns_of(messages, kind), arrow.types_of(kind))

    pq.write_table(table, tmp_path / "a.parquet")

    read = pq.read_table(tmp_path / "a.parquet")
    assert arrow.to_messages(read, kind) == messages
    assert arrow.to_messages(read.slice(1, 2), kind) == messages[1:3]


def test_a_zero_that_was_set_differs_from_none():
    rollouts = [pb.Rollout(reward=0, columns=[pb.Column(lengths=b""), pb.Column()]), pb.Rollout()]

    table = arrow.to_table(arrow.columns_of(rollouts, pb.Rollout), arrow.types_of(pb.Rollout))

    assert table["reward"].to_pylist() == [0, None]
    assert arrow.to_messages(table, pb.Rollout) == rollouts
