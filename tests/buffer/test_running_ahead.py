"""How far ahead a task generates, and which of its groups start first."""

import pytest

from rolloutd.config import Config
from rolloutd.planner.engines import Engines
from rolloutd.planner.lengths import lognormal
from rolloutd.planner.trial import Trial
from rolloutd.simulator.settings import Settings
from tests.support.cluster import rows_of, task

AUTO = {"over_sample_threshold": "auto", "max_staleness": 2}


def on_paper(train_s=0, sigma=0.72, **production):
    """The rules, on a simulated clock."""
    spec = {"dataset": "unread.jsonl", "sampling": {"max_tokens": 16_000}}
    config = Config.model_validate({"model": "m", "production": production, "tasks": [spec]})
    trial = Trial(config, Engines(Settings(), 1), {"default": lognormal(150, 466, 0.2, sigma)})
    return trial.run(32, train_s, warm_up=8, measured=24)


@pytest.mark.slow
def test_auto_is_faster_than_a_small_fraction_and_trains_on_every_token():
    auto = on_paper(strategy="async", **AUTO)
    too_little = on_paper(strategy="async", over_sample_threshold=0.1, max_staleness=2)

    assert auto.tokens_per_s > 1.1 * too_little.tokens_per_s
    assert auto.trained == too_little.trained == 1


@pytest.mark.slow
def test_a_bare_continuous_trains_on_every_token():
    assert on_paper(train_s=4, strategy="continuous").trained == 1


def test_for_a_slow_trainer_nothing_is_late_or_wasted():
    figures = on_paper(train_s=100, strategy="continuous")

    assert (figures.step_s, figures.trained) == pytest.approx((100, 1), rel=0.01)


def test_with_no_waste_it_runs_ahead_as_far_as_the_bound_allows(cluster):
    cluster.start(strategy="continuous", max_staleness=4, max_buffered_batches=1)

    cluster.batch(1), cluster.batch(2), cluster.batch(3), cluster.batch(4)

    cluster.until_counts(completed=2)


def test_auto_can_be_steered_and_fills_most_of_the_later_batches(cluster):
    cluster.start(strategy="async", max_staleness=2)
    status, reply = cluster.http(
        "PATCH", "/v1/config", {"production": {"over_sample_threshold": "x"}}
    )
    assert (status, "auto, or a number" in reply["error"]["message"]) == (400, True)
    cluster.api("PATCH", "config", {"production": {"over_sample_threshold": "auto"}})

    stats = cluster.batch(1, size=4).stats

    assert stats.leftover_completed + stats.leftover_aborted == 6


def test_rows_that_were_long_start_first(cluster):
    one_at_a_time = {"max_concurrency": 1}
    spec = task(rows=12, group_size=1)
    cluster.start(spec, simulator={"prompt_sigma": 0.6}, inference=one_at_a_time)
    first = cluster.step(1, size=12)
    lengths = {group.row: len(group.rollouts[0].response_ids) for group in first.groups}
    rows = {tuple(group.prompt_ids): group.row for group in first.groups}

    second = cluster.batch(2, size=12)

    started = [rows[tuple(body["input_ids"])] for body in cluster.simulator.requests]
    assert started[:12] == rows_of(first) == rows_of(second) == list(range(12))
    assert [lengths[row] for row in started[12:]] == sorted(lengths.values(), reverse=True)
