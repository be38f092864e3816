"""The embedded engine, with a real (tiny) model."""

from concurrent.futures import wait

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import rolloutd
from rolloutd.config.task import Sampling
from rolloutd.inference.engines.base import Request
from rolloutd.inference.engines.transformers.batch import Batch
from rolloutd.inference.engines.transformers.sampling import sample
from tests.support import models
from tests.support.cluster import rollouts_of, task

ROWS = [
    {"question": "Why? " * n} for n in range(1, 40)
]  # Of many lengths, so that padding matters.


def start(cluster, sampling, group_size=3, **production):
    cluster.start(
        task(rows=ROWS, group_size=group_size, sampling=sampling), workers=0, **production
    )
    cluster.start_inference(engine="transformers")
    return cluster.client


@pytest.mark.slow
def test_logprobs_match_a_forward_pass_before_and_after_an_update(cluster, model_dir, tmp_path):
    buffer = start(cluster, {"max_tokens": 60, "temperature": 0.7, "top_p": 0.9, "top_k": 50})
    changed = models.write_changed_weights(model_dir, tmp_path / "changed", seed=1)
    old, new = models.load(model_dir), models.load(changed)

    first = cluster.batch(1, size=30)  # More than one batch of the engine's.
    buffer.update_weights(model_step=1, path=changed)
    second = cluster.batch(2, size=4)

    assert models.worst_logprob_error(first.groups + second.groups, {0: old, 1: new}, 0.7) < 1e-4
    assert models.worst_logprob_error(second.groups, {1: old}, 0.7) > 1e-2
    assert {rollout.finish_reason for rollout in rollouts_of(first)} == {"stop", "length"}


@pytest.fixture
def interrupt_at(monkeypatch, cluster):
    """Runs `action` once the engine has decoded some tokens, and slows it until that is done."""
    advance = Batch.advance

    def arrange(tokens, action):
        calls, done = [], []

        def counted(batch, *args):
            calls.append(None)
            if len(calls) == tokens:
                done.append(cluster.threads.submit(action))
            if done:
                wait(done, timeout=0.2)
            advance(batch, *args)

        monkeypatch.setattr(Batch, "advance", counted)
        return done

    return arrange


@pytest.mark.parametrize("strategy", ["async", "continuous"])
def test_a_rollout_continues_under_new_weights(
    cluster, model_dir, tmp_path, interrupt_at, strategy
):
    sampling = {"max_tokens": 40, "min_tokens": 40}
    buffer = start(cluster, sampling, strategy=strategy, max_staleness=None, max_buffered_batches=1)
    changed = models.write_changed_weights(model_dir, tmp_path / "changed", seed=1)
    interrupt_at(39 + 10, lambda: buffer.update_weights(model_step=1, path=changed))
    cluster.batch(1)

    batch = cluster.batch(2)

    assert [set(r.response_model_steps) for r in rollouts_of(batch)] == [{0, 1}] * 6
    by_step = {0: models.load(model_dir), 1: models.load(changed)}
    assert models.worst_logprob_error(batch.groups, by_step, banned=[models.EOS]) < 1e-4


def test_a_broken_rollout_equals_an_unbroken_one_penalties_included(cluster, interrupt_at):
    buffer = start(cluster, {"max_tokens": 40, "min_tokens": 30, "frequency_penalty": 2})
    unbroken = cluster.batch(1)
    buffer.start(fresh=True)

    def pause():
        buffer.pause_produce()
        aborted = buffer.status().counts["aborted"]
        buffer.continue_produce()
        return aborted

    paused = interrupt_at(10, pause)
    broken = cluster.batch(1)

    assert paused[0].result() == 2
    for one, other in zip(rollouts_of(unbroken), rollouts_of(broken), strict=True):
        assert one.response_ids.tolist() == other.response_ids.tolist()
        assert np.allclose(one.logprobs, other.logprobs, atol=1e-4)


def test_a_stop_string_ends_the_response(cluster):
    start(cluster, {"max_tokens": 500, "stop": [" 1"], "min_tokens": 500})

    for rollout in rollouts_of(cluster.batch(1)):
        assert rollout.finish_reason == "stop"
        assert " 1" in rollout.response
        assert " 1" not in cluster.model.decode(rollout.response_ids[:-1])


def test_an_incomplete_checkpoint_is_refused_and_the_old_weights_serve(
    cluster, model_dir, tmp_path
):
    buffer = start(cluster, {"max_tokens": 5}, max_staleness=None)
    cluster.batch(1)
    path = models.write_changed_weights(model_dir, tmp_path / "incomplete", seed=1)
    tensors = load_file(path / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file({name: t.clone() for name, t in tensors.items()}, path / "model.safetensors")

    with pytest.raises(rolloutd.WeightsRejected, match=r"lacks model\.norm\.weight"):
        buffer.update_weights(model_step=1, path=path)
    with pytest.raises(rolloutd.WeightsRejected, match="no such folder"):
        buffer.update_weights(model_step=1, path=tmp_path / "absent")

    assert models.worst_logprob_error(cluster.batch(2).groups, {0: models.load(model_dir)}) < 1e-4


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        ({}, [0.1, 0.5, 0.15, 0.25]),
        ({"top_k": 2}, [0, 2 / 3, 0, 1 / 3]),
        ({"top_p": 0.8}, [0, 5 / 9, 1.5 / 9, 2.5 / 9]),
        ({"temperature": 0}, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_the_right_frequencies(sampling, expected):
    logits = torch.tensor([0.1, 0.5, 0.15, 0.25]).log()

    def draw(seed):
        return sample(logits, Request([0], 1, Sampling(**sampling), 1, seed=seed), [0], ())

    tokens, logprobs, *_ = zip(*map(draw, range(3000)), strict=True)
    assert np.allclose(np.bincount(tokens, minlength=4) / 3000, expected, atol=0.03)
    assert np.allclose(logprobs, logits[list(tokens)], atol=1e-6)
