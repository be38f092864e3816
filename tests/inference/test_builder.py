"""Whatever a rollout does between two reports, the reported bytes join into that rollout."""

import random

import numpy as np
import pytest

from rolloutd.buffer.rules import summary
from rolloutd.buffer.state.status import Status
from rolloutd.core import payloads
from rolloutd.core.group import read_group
from rolloutd.inference.jobs.reporter import Reporter
from rolloutd.inference.rollouts.builder import RolloutBuilder
from rolloutd.v1 import rollout_pb2 as pb
from rolloutd.v1 import worker_pb2

PROMPT = [1, 2, 3]


def reporter_of(token):
    return Reporter(worker_pb2.Assignment(lease={"token": token}))


def change(builder, draw):
    sequence, count = draw.choice(builder.sequences), draw.randint(1, 4)
    ids = draw.choices(range(100), k=count)
    match draw.choice(["sample"] * 4 + ["reply", "note", "fork", "experts", "top", "column"]):
        case "sample":
            sequence.add_sampled(ids, [-0.5] * count, draw.randint(0, 2))
        case "top":
            sequence.add_sampled(ids, [-1] * count, 2, {"top": [[i, i] for i in ids]})
        case "reply":
            sequence.add_unsampled(ids)
        case "note":
            builder.note({"call": count})
        case "fork":
            builder.sequences.append(
                builder.new_sequence(draw.choice([PROMPT, ids]), cause="forked")
            )
        case "experts":
            sequence.add_experts(np.full((count, 2, 2), draw.choice([7, 700]), np.int32))
        case "column":
            sequence.set_column("value", [draw.random() for _ in sequence.ids])


def plain(rollout):
    (read,) = read_group(pb.Group(rollouts=[rollout])).rollouts
    return list(rollout.journal), [
        {
            name: {key: own.tolist() for key, own in value.items()}
            if isinstance(value, dict)
            else np.asarray(value).tolist()
            for name, value in vars(one).items()
        }
        for one in read.sequences
    ]


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(20))
def test_reports_join_into_the_rollout(seed, monkeypatch):
    monkeypatch.setattr(payloads, "PIECE_BYTES", 50)
    draw, builder = random.Random(seed), RolloutBuilder(pb.Rollout(rollout_id=1), PROMPT)
    reporter, redis, deltas = reporter_of("first"), {}, 0
    for _ in range(60):
        builder.note({})
        for _ in range(draw.randint(0, 2)):
            change(builder, draw)
        new = reporter.add([builder])
        assert not new.keys() & redis.keys(), "no name is used twice"
        redis |= new
        (own,) = reporter.report.rollouts
        pieces = [redis[name] for name in payloads.piece_names(own.stored.name, own.stored.more)]
        assert own.stored.size == sum(map(len, pieces))
        deltas += bool(own.stored.delta_size)

        stored = payloads.read_stored(pieces, own.stored.delta_size)
        builder.write(whole := pb.Rollout())
        assert plain(stored) == plain(whole)
        measured = summary.summarize(stored, Status.RUNNING, len(PROMPT))
        reported = summary.as_reported(measured, own)
        assert (reported.tokens, reported.lengths) == (measured.tokens, measured.lengths)
        assert reported.trainable_by_step == tuple(sorted(measured.trainable_by_step))
        assert dict(reported.trainable_by_step) == dict(own.summary.trainable)
        if draw.random() < 0.1:  # Another service takes it over.
            builder, reporter = RolloutBuilder(stored, PROMPT), reporter_of(f"lease{len(redis)}")
    assert deltas > 30


def test_a_turn_reports_only_its_own_experts():
    builder, sizes = RolloutBuilder(pb.Rollout(rollout_id=1), PROMPT), []
    reporter = reporter_of("first")
    for _ in range(20):
        builder.sequences[0].add_experts(np.ones((100, 60, 8), np.int32))
        builder.sequences[0].add_sampled([5] * 100, [-1] * 100, 0)
        sizes.append(sum(map(len, reporter.add([builder]).values())))

    assert 100 * 60 * 8 < min(sizes) <= max(sizes) < 100 * (60 * 8 + 10)
