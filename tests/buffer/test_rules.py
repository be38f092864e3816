"""The plain functions under the scheduler."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rolloutd.buffer.rules import controls
from rolloutd.buffer.rules.shares import apportion, limit_to_supply
from rolloutd.buffer.rules.stats import generation_times
from rolloutd.buffer.state.ledger import Ledger
from rolloutd.buffer.state.records import GroupRecord, RolloutRecord, RunRecord, Weights
from rolloutd.buffer.state.status import Status, status_at_rest
from rolloutd.config import Config
from rolloutd.config.steering import ConfigPatch
from rolloutd.core import packing

seeded = settings(derandomize=True, database=None, deadline=None)
WEIGHTS = st.dictionaries(st.sampled_from("abcde"), st.floats(0.01, 100), min_size=1)


def test_shares_go_by_largest_remainder():
    assert apportion(10, {"a": 1, "b": 1, "c": 1}, {})[0] == {"a": 4, "b": 3, "c": 3}
    assert apportion(7, {"a": 0.5, "b": 0.3, "c": 0.2}, {})[0] == {"a": 4, "b": 2, "c": 1}


@seeded
@given(WEIGHTS, st.lists(st.integers(1, 50), min_size=1, max_size=60))
def test_shares_fill_each_batch_and_never_drift_from_the_weights(weights, sizes):
    carry, totals = {}, dict.fromkeys(weights, 0)
    for size in sizes:
        shares, carry = apportion(size, weights, carry)
        assert sum(shares.values()) == size
        assert min(shares.values()) >= 0
        totals = {name: totals[name] + shares[name] for name in weights}
    for name, weight in weights.items():
        assert abs(totals[name] - sum(sizes) * weight / sum(weights.values())) < 2


@seeded
@given(WEIGHTS, st.integers(1, 50), st.data())
def test_an_unfilled_share_goes_to_whoever_can_fill_it(weights, size, data):
    supply = data.draw(st.dictionaries(st.sampled_from(sorted(weights)), st.integers(0, 20)))

    shares = limit_to_supply(apportion(size, weights, {})[0], weights, supply)

    assert all(shares[name] <= supply[name] for name in supply)
    assert sum(shares.values()) == min(size, sum(supply.get(name, size) for name in weights))


def test_percentiles_are_items_of_the_sorted_times():
    stats = generation_times([float(seconds) for seconds in range(200, 0, -1)])

    assert (stats.group_gen_p50_s, stats.group_gen_p99_s, stats.group_gen_mean_s) == (
        101,
        199,
        100.5,
    )
    assert stats.group_gen_p99_p50_ratio == 199 / 101


def test_a_group_at_rest_takes_its_worst_rollouts_status():
    order = [Status.FAILED, Status.EXPIRED, Status.ABORTED, Status.FILTERED, Status.COMPLETED]

    assert [status_at_rest(order[start:][::-1]) for start in range(5)] == order


def test_steering_reaches_the_groups_of_a_task_that_has_left_the_config():
    stays = {"name": "stays", "production": {"max_staleness": 0}}
    config = Config.model_validate({"model": "m", "tasks": [stays]})
    rollout = RolloutRecord(1, 1, Status.COMPLETED, oldest_step=0, newest_step=0, finished=True)
    group = GroupRecord(1, "left", Status.COMPLETED, "prompt", 0, (rollout,))
    ledger = Ledger(config, RunRecord(Weights.new("run", 0, "m")), [group])

    controls.steer(ledger, ConfigPatch.model_validate({"production": {"max_staleness": 5}}))
    ledger.run.train_step = 1

    assert ledger.too_stale() == []


@seeded
@given(st.lists(st.integers(-1, 2)))
def test_runs_round_trip(values):
    runs = packing.pack_runs(values)

    assert packing.unpack_runs(runs).tolist() == values
    assert np.diff(runs.values).all(), "neighbouring runs differ"


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [(0, 255, "uint8"), (0, 256, "uint16"), (-1, 127, "int8"), (-1, 128, "int16")],
)
def test_experts_take_the_smallest_type_that_fits(low, high, dtype):
    packed = packing.pack_experts(np.array([[[low, high]]], np.int32))

    assert (packed.dtype, packing.unpack_experts(packed).tolist()) == (dtype, [[[low, high]]])
