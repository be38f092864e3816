"""Trainers pickle batches, to send them to other ranks or to keep them."""

import pickle
from pathlib import Path

import rolloutd


def test_groups_and_statistics_that_the_first_release_pickled_still_load():
    group, stats = pickle.loads(Path(__file__).with_name("0.1.0.pickle").read_bytes())

    (rollout,) = group.rollouts
    assert (type(group), type(stats)) == (rolloutd.Group, rolloutd.BatchStats)
    assert (list(rollout.response_ids), rollout.reward, rollout.answer) == ([7, 8], 1.0, "Yes")
    assert stats.produced_tokens == 2
