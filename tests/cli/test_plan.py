"""`rolloutd plan`, called in this process."""

import json

import numpy as np
import pytest
import yaml
from typer.testing import CliRunner

import rolloutd
from rolloutd.cli.commands import app
from rolloutd.planner import candidates
from tests.support.cluster import rollouts_of, task


@pytest.fixture
def plan(cluster, monkeypatch):
    monkeypatch.setattr(candidates, "_SLICE_GROUPS", 8)
    monkeypatch.setattr(candidates, "_SYNC_GROUPS", 160)

    def plan(*words, gpus=4, batch_size=8, train_s=1):
        sizes = ("--gpus", gpus, "--batch-size", batch_size, "--train-s", train_s)
        words = map(str, ("plan", cluster.write_config(), *sizes, *words))
        return CliRunner().invoke(app, list(words), catch_exceptions=False).stdout

    return plan


def test_sync_takes_as_long_as_its_tokens_and_its_training(cluster, plan):
    cluster.configure(task(group_size=1))
    alike = ("--median-tokens", 100, "--prompt-sigma", 0, "--rollout-sigma", 0)
    engine = ("--decode-ms", 12, "--load-s", 3, "--prompt-tokens", 1)

    found = json.loads(plan(*alike, *engine, "--max-staleness", 0, "--json", gpus=8, train_s=5))

    [sync] = found["candidates"]
    assert sync["figures"]["step_s"] == pytest.approx(100 * 0.012 + 5 + 3, rel=0.01)
    assert (found["best"], found["simulated"]) == (sync, True)


@pytest.mark.slow
def test_it_prints_settings_that_a_config_takes_and_splits_only_whole_engines(cluster, plan):
    cluster.configure(task(sampling={"max_tokens": 9000}), inference={"tensor_parallel_size": 2})

    text = plan("--median-tokens", 500, batch_size=64)
    found = json.loads(plan("--median-tokens", 500, "--json", batch_size=64))

    assert "These figures are simulated" in text
    splits = [(one["generating_gpus"], one["training_gpus"]) for one in found["candidates"]]
    assert splits == [(4, 4), (4, 4), (2, 2)]
    assert found["best"]["figures"]["step_s"] < found["candidates"][0]["figures"]["step_s"]
    config = cluster.config(**yaml.safe_load(text[text.index("production:") :]))
    assert (config.production.over_sample_threshold, config.production.warnings()) == ("auto", [])


def test_it_takes_lengths_from_a_live_run_or_a_checkpoint(cluster, plan):
    buffer = cluster.start(task(group_size=4), simulator={"median_tokens": 40})
    with pytest.raises(rolloutd.InvalidRequest, match="no finished group of task sums"):
        plan("--address", cluster.address)
    mean = np.mean([len(r.response_ids) for r in rollouts_of(cluster.batch(1, size=16))])
    sources = ("--address", cluster.address), ("--checkpoint", buffer.save("a", train_step=0).path)

    live, saved = (json.loads(plan(*source, "--max-staleness", 0, "--json")) for source in sources)

    for found in live, saved:
        assert found["best"]["figures"]["response_tokens"] == pytest.approx(mean, rel=0.1)
    with pytest.raises(rolloutd.InvalidRequest, match="give one of"):
        plan(*sources[0], *sources[1])
