"""The ids that each token was sampled from stay with it, wherever it goes."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

import rolloutd
from rolloutd import Ragged, losses
from rolloutd.config.task import Sampling
from rolloutd.core.group import read_group
from rolloutd.errors import SetupError
from rolloutd.history.rows import to_groups
from rolloutd.inference.engines.base import Chunk, EngineError, Request
from rolloutd.inference.engines.sglang.wire import ServerSettings
from rolloutd.inference.service import run_inference
from rolloutd.inference.workers.worker import _check_chunk
from tests.support import models
from tests.support.cluster import outside_group, rollouts_of, task
from tests.support.endpoint import parrot, program, sampled_texts
from tests.support.history import settled
from tests.support.loop import until

MASKED = {"top_k": 5, "keep_mask": True}
TURNS = {"name": "multi_turn", "options": {"environment": "plugins:says_again", "turns": 2}}


def check_masks(groups):
    """The simulator keeps a token and the ids below it, and finds them all as likely."""
    for one in (one for group in groups for r in group.rollouts for one in r.sequences):
        sizes = (1 + one.response_ids % MASKED["top_k"]) * (one.response_model_steps >= 0)
        pairs = zip(one.response_ids, sizes, strict=True)
        expected = [list(range(token, token - size, -1)) for token, size in pairs]
        assert one.columns["sampling_mask"].tolist() == expected
        np.testing.assert_allclose(one.logprobs, -np.log(np.maximum(sizes, 1)), rtol=1e-6)


def test_a_mask_needs_a_truncation_and_is_bounded():
    assert Sampling(top_p=0.9, keep_mask=True).top_k == 2048
    assert Sampling(top_p=0.9).top_k is None
    for settings, cause in (
        ({}, "needs top_p or top_k"),
        ({"top_k": 2049}, "at most 2048"),
        ({"top_k": 1}, "greedy"),
        ({"top_p": 0.9, "temperature": 0}, "greedy"),
    ):
        with pytest.raises(ValueError, match=cause):
            Sampling(keep_mask=True, **settings)


@pytest.mark.parametrize(
    "lists", [None, [[7]], [[7], []], [[7], [7, 9]], [[7, 7], [8]], [[7], range(4097)]]
)
def test_no_token_is_taken_without_a_sound_mask(lists):
    request = Request([1], 1, Sampling(**MASKED), 2)

    with pytest.raises(EngineError, match=r"sampling[ _]mask"):
        _check_chunk(Chunk(None, [7, 8], [0, 0], mask=lists and Ragged.of_ids(lists)), request, "")


def test_a_server_that_cannot_give_masks_is_refused_at_start_up(cluster):
    cluster.start(task(sampling=MASKED), workers=0)
    urls = [cluster.add_simulator(sampling_mask_max_tokens=64).url]
    config = cluster.config(inference=cluster.settings["inference"] | {"urls": urls})

    with pytest.raises(SetupError, match=r"keep_mask, but .* --sampling-mask-max-tokens 4096"):
        cluster.loop.run(run_inference(config, cluster.model, cluster.address))
    assert "speculative" in ServerSettings(9, speculative_algorithm="EAGLE").mask_obstacle


@pytest.mark.slow
@pytest.mark.parametrize("incremental", [False, True])
def test_masks_pass_through_turns_an_update_a_checkpoint_files_and_puts(cluster, incremental):
    spec = task(agent=TURNS, sampling=MASKED | {"max_tokens": 600, "top_logprobs": 2})
    cluster.configure(spec, strategy="continuous", max_staleness=None)
    cluster.settings |= {"history": {}, "export": {"dir": "out"}}
    cluster.start_buffer()
    lengths = {"median_tokens": 200, "prompt_sigma": 0, "rollout_sigma": 0}
    server = cluster.add_simulator(incremental_streaming_output=incremental, **lengths)
    server.faults(hold_all_at=150)
    cluster.start_inference(server)
    cluster.client.put_groups([outside_group(), outside_group()])
    cluster.batch(1)
    until(lambda: len(server.state.engine.held) >= 4)
    cluster.update(1)
    cluster.client.save("held")
    cluster.client.resume("held", replace=True)
    server.faults()

    batch = cluster.batch(2)

    check_masks(batch.groups)
    assert any(set(r.response_model_steps) == {-1, 0, 1} for r in rollouts_of(batch))
    masks = [rollout.columns["sampling_mask"].tolist() for rollout in rollouts_of(batch)]
    packed = batch.packed(advantages=None)
    assert np.array_equal(packed.columns["sampling_mask"].lengths > 0, packed.loss_mask == 1)
    until((path := cluster.folder / "out" / cluster.run / "step-000002.parquet").exists)
    exported = pq.read_table(path)["columns_json"].to_pylist()
    assert [json.loads(one)["sampling_mask"] for one in exported] == masks
    settled(cluster)
    kept = pq.read_table(cluster.config().history_location, filters=[("origin", "=", "dataset")])
    check_masks(past := [read_group(group) for _, group in to_groups(kept)])
    assert {group.group_id for group in past} >= {group.group_id for group in batch.groups}


@pytest.mark.slow
def test_a_program_gets_masks_in_every_sequence_and_in_turns_replayed_on_another_node(cluster):
    body = """
    first = chat(say("Father"))
    chat(say("Aside"))
    chat(say("Father"), first, say("A long second answer"))
    """
    cluster.start(task(agent=program(cluster.folder, body), sampling=MASKED, group_size=1))
    parrot(cluster.simulator).faults(hold_all_at=12)
    waiting = cluster.batch_later(1, size=1)
    cluster.simulator.until_held(1)
    cluster.services.pop().stop()
    cluster.start_inference(parrot(cluster.add_simulator()))

    batch = waiting.result(30)

    assert sampled_texts(cluster, rollouts_of(batch)[0]) == ["FatherA long second answer", "Aside"]
    check_masks(batch.groups)


def test_a_put_brings_masks_that_hold_their_tokens(cluster):
    buffer = cluster.start({"name": "outside"}, workers=0)
    arrays = {"response_ids": [7, 8], "logprobs": [-1, -1], "model_step": 0, "reward": 1}

    def post(mask):
        rollout = arrays | {"columns": {"sampling_mask": mask}}
        groups = [{"prompt_ids": [5], "rollouts": [rollout]}]
        return cluster.http("POST", "/v1/groups", {"groups": groups})

    for mask, cause in (
        ([[7], [9]], "hold its token"),
        ([[7], [8, 10**6]], "vocabulary"),
        ([[7], [8.5]], "integer"),
        ([7, 8], "list"),
    ):
        status, reply = post(mask)
        assert (400 <= status < 500, cause in json.dumps(reply)) == (True, True), reply
    plain = rolloutd.Rollout(**arrays, columns={"sampling_mask": [[7, 3], [8, 3]]})
    with pytest.raises(rolloutd.InvalidRequest, match="must be a Ragged"):
        buffer.put_groups([outside_group(rollouts=[plain])])
    assert post([[3, 7], []])[0] == 200
    assert cluster.batch(1, size=1).packed().columns["sampling_mask"].tolist() == [[], [3, 7], []]


def test_the_transformers_engine_and_the_trainers_scores_agree_with_a_forward_pass(cluster):
    sampling = {"max_tokens": 140, "temperature": 0.7, "top_p": 0.1, "top_k": 20, "keep_mask": True}
    cluster.start(task(sampling=sampling), workers=0)
    cluster.start_inference(engine="transformers")
    model, batch = models.load(cluster.model_dir), cluster.batch(1)

    for rollout in rollouts_of(batch):
        assert models.mask_error(model, rollout.sequences[0], Sampling(**sampling)) < 1e-4
    part = batch.padded(advantages=None).to_torch()
    found = losses.score(model, part, temperature=0.7).logprobs
    assert (found - part.old_logprobs).abs().max() < 1e-4
