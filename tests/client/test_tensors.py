"""From a batch to arrays: advantages, tensors, micro-batches and shards."""

import functools
import itertools

import numpy as np
import pytest
import torch

import rolloutd
from rolloutd import advantages
from tests.support import models
from tests.support.cluster import outside_group, rollouts_of, rows_of, task


def group(rewards, lengths=None, prompt=(5, 6)):
    rollouts = [
        rolloutd.Rollout(
            response_ids=range(10, 10 + n), logprobs=[-1] * n, reward=r, model_step=3, rollout_id=i
        )
        for i, (r, n) in enumerate(
            zip(rewards, lengths or [1] * len(rewards), strict=True), start=1
        )
    ]
    return rolloutd.Group(prompt_ids=prompt, rollouts=rollouts)


def batch_of(*groups):
    plain = {"train_step": 1, "model_step": 0, "replayed": False, "short": False}
    return rolloutd.Batch(groups=list(groups), stats=None, trainable_tokens=0, **plain)


PASS_AT_2 = functools.partial(advantages.pass_at_k, k=2)


@pytest.mark.parametrize(
    ("estimate", "expected"),
    [
        (advantages.dr_grpo, [0.75, -0.25, -0.25, -0.25]),  # The mean is 1/4.
        (advantages.grpo, [1.5, -0.5, -0.5, -0.5]),  # The sample std is 1/2.
        (advantages.rloo, [1, -1 / 3, -1 / 3, -1 / 3]),
        (advantages.opo, [0.5, -0.5, -0.5, -0.5]),  # The winner has half of the tokens.
        (PASS_AT_2, [1, -1 / 3, -1 / 3, -1 / 3]),  # Half of all pairs pass, so the std is 1/2.
    ],
)
def test_advantages_on_a_worked_example(estimate, expected):
    assert estimate(group([1, 0, 0, 0], [3, 1, 1, 1])) == pytest.approx(expected, abs=1e-5)
    for rewards in [1], [0], [0.1] * 3, [1] * 3:
        assert estimate(group(rewards)).tolist() == [0] * len(rewards)


def test_pass_at_k_equals_the_mean_over_all_subsets_that_hold_a_rollout():
    rewards = np.array([1, 0, 0, 1, 0, 0, 0])
    subsets = list(itertools.combinations(range(7), 3))
    passes = np.array([rewards[list(subset)].max() for subset in subsets])
    scores = (passes - passes.mean()) / passes.std()

    expected = [scores[[place in subset for subset in subsets]].mean() for place in range(7)]

    assert advantages.pass_at_k(group(rewards.tolist()), k=3) == pytest.approx(expected)


def test_pass_at_k_looks_at_the_reward_before_its_length_penalty():
    penalized = group([0.8, 0, 0])
    penalized.rollouts[0].reward_parts["unpenalized"] = 1

    assert (advantages.pass_at_k(penalized, 2) == advantages.pass_at_k(group([1, 0, 0]), 2)).all()


def test_an_unjudged_group_has_no_advantages_but_still_has_tensors():
    batch = batch_of(group([None]))

    with pytest.raises(rolloutd.InvalidRequest, match="not judged"):
        batch.padded()
    assert batch.padded(advantages=None).advantages is None


@pytest.mark.parametrize("name", ["response_mask", "response_model_steps"])
def test_an_array_that_a_trainer_has_cut_is_refused_and_shifts_no_other_rollout(name):
    cut = group([1, 0], lengths=[3, 3])
    setattr(cut.rollouts[0], name, np.array([1, 1]))

    with pytest.raises(rolloutd.InvalidRequest, match=f"{name} is not as long"):
        batch_of(cut).packed()


def test_padded_and_packed_arrays_line_up_with_the_ids():
    one = group([1, 0], [2, 1])
    one.rollouts[0].response_mask = np.array([0, 1])

    padded, packed = batch_of(one).padded(advantages="dr_grpo", pad_id=9), batch_of(one).packed()

    assert padded.input_ids.tolist() == [[5, 6, 10, 11], [5, 6, 10, 9]]
    assert padded.attention_mask.tolist() == [[1, 1, 1, 1], [1, 1, 1, 0]]
    assert padded.loss_mask.tolist() == [[0, 0, 0, 1], [0, 0, 1, 0]]
    assert padded.old_logprobs.tolist() == [[0, 0, -1, -1], [0, 0, -1, 0]]
    assert padded.model_steps.tolist() == [[-1, -1, 3, 3], [-1, -1, 3, -1]]
    assert padded.advantages.tolist() == [[0, 0, 0, 0.5], [0, 0, -0.5, 0]]
    assert packed.input_ids.tolist() == [[5, 6, 10, 11, 5, 6, 10]]
    assert (packed.position_ids.tolist(), packed.cu_seqlens.tolist()) == (
        [[0, 1, 2, 3, 0, 1, 2]],
        [0, 4, 7],
    )
    assert (packed.rewards.tolist(), packed.to_torch().input_ids.dtype) == ([1, 0], torch.int64)


@pytest.mark.parametrize("packed", [False, True])
def test_a_models_own_logprobs_meet_the_old_ones(cluster, model_dir, packed):
    cluster.start(task(sampling={"max_tokens": 9, "temperature": 0.7, "top_p": 0.8}), workers=0)
    cluster.start_inference(engine="transformers")
    model, batch = models.load(model_dir), cluster.batch(1, size=11)

    for part in batch.micro_batches(200, packed=packed, advantages=None):
        part = part.to_torch()
        inputs = {"position_ids": part.position_ids, "attention_mask": part.attention_mask}
        logits = model(part.input_ids, **inputs, use_cache=False).logits[:, :-1]
        logprobs = (logits / 0.7).log_softmax(-1).gather(-1, part.input_ids[:, 1:, None])[..., 0]
        assert ((logprobs - part.old_logprobs[:, 1:]) * part.loss_mask[:, 1:]).abs().max() < 1e-3


@pytest.mark.parametrize("packed", [False, True])
def test_micro_batches_keep_the_budget_every_rollout_and_its_groups_advantage(packed):
    draw = np.random.default_rng(1)
    batch = batch_of(group(draw.random(40).tolist(), draw.integers(1, 60, 40).tolist()))

    parts = batch.micro_batches(100, packed=packed, advantages="rloo")

    assert max(part.input_ids.size for part in parts) <= 100
    assert sorted(i for part in parts for i in part.rollout_ids) == list(range(1, 41))
    whole = batch.padded(advantages="rloo").advantages
    assert sum(np.abs(part.advantages).sum() for part in parts) == pytest.approx(
        np.abs(whole).sum(), 1e-5
    )
    with pytest.raises(rolloutd.InvalidRequest, match="over max_tokens 30"):
        batch.micro_batches(30, packed=packed)


def test_routed_experts_line_up_with_the_tokens_that_they_took():
    one = group([1], [2])
    one.rollouts[0].routed_experts = np.arange(1, 4, dtype=np.uint16).reshape(3, 1, 1)

    assert batch_of(one).packed().to_torch().routed_experts.flatten().tolist() == [1, 2, 3, 0]


def test_shards_are_whole_groups_balanced_by_tokens_whenever_ranks_ask(cluster):
    cluster.start(task(judge="plugins:length"), simulator={"prompt_sigma": 1})
    early = [cluster.threads.submit(cluster.batch, 1, 24, shard=(rank, 3)) for rank in (0, 1)]
    shards = [call.result() for call in early]
    cluster.restart_buffer()
    shards.append(cluster.batch(1, 24, shard=(2, 3)))

    whole = cluster.batch(1, 24)

    assert sorted(row for shard in shards for row in rows_of(shard)) == rows_of(whole)
    sizes = [shard.packed().input_ids.size for shard in shards]
    assert max(sizes) < 1.1 * min(sizes)
    assert {(s.trainable_tokens, s.stats == whole.stats) for s in shards} == {
        (whole.padded().loss_mask.sum(), True)
    }
    for budget in 150, 300, 10_000:
        assert len({len(shard.micro_batches(budget)) for shard in shards}) == 1


def test_an_empty_shard_gets_as_many_micro_batches_all_padding(cluster):
    buffer = cluster.start({"name": "outside"}, workers=0)
    buffer.put_groups([outside_group([0, 1, 1])])

    full, empty = (cluster.batch(1, 1, shard=(rank, 2)) for rank in (0, 1))

    assert (len(rollouts_of(full)), empty.groups, len(full.micro_batches(5))) == (3, [], 3)
    assert [(p.input_ids.shape, p.loss_mask.sum()) for p in empty.micro_batches(5)] == [
        ((1, 2), 0)
    ] * 3
    with pytest.raises(rolloutd.InvalidRequest, match="rank < world"):
        cluster.batch(1, 1, shard=(2, 2))


def test_the_total_of_trainable_tokens_leaves_out_tool_output_and_stale_tokens(cluster):
    buffer = cluster.start({"name": "outside"}, workers=0, max_staleness=3, max_token_staleness=0)
    buffer.put_groups([outside_group()])
    cluster.batch(1, 1)
    steps = [0, 0, -1, 1, 1, 1]
    rollout = rolloutd.Rollout(response_ids=[7] * 6, logprobs=[0] * 6, response_model_steps=steps)
    buffer.put_groups([outside_group(rollouts=[rollout])])

    batch = cluster.batch(2, 1)

    assert (batch.trainable_tokens, batch.padded(advantages=None).loss_mask.sum()) == (3, 3)


def test_statistics_flatten_for_a_logger(cluster):
    cluster.start(task("a", judge="plugins:constant"), task("b"))

    flat = cluster.batch(1, size=4).stats.as_dict("rollout/")

    assert (flat["rollout/groups"], flat["rollout/tasks/a/reward_mean"]) == (4, 1)
    assert "rollout/tasks/b/reward_mean" not in flat
    assert {type(value) for value in flat.values()} == {int, float}


def test_the_total_follows_a_rollout_that_the_trainer_adds(cluster):
    cluster.start({"name": "outside"}, workers=0).put_groups([outside_group()])
    batch = cluster.batch(1, 1)
    assert batch.trainable_tokens == 6

    batch.groups[0].rollouts += group([1], [4]).rollouts

    assert batch.trainable_tokens == batch.padded().loss_mask.sum() == 10


def test_a_changed_shard_gives_no_total_and_never_puts_the_ranks_out_of_step(cluster):
    cluster.start({"name": "outside"}, workers=0).put_groups([outside_group()] * 2)
    grown, shrunk = (cluster.batch(1, 2, shard=(rank, 2)) for rank in (0, 1))

    grown.groups[0].rollouts += group([1], [3]).rollouts
    shrunk.groups[0].rollouts.pop()

    with pytest.raises(rolloutd.InvalidRequest, match="different numbers of micro-batches"):
        grown.micro_batches(5)
    assert len(shrunk.micro_batches(5)) == 2
    for shard in grown, shrunk:
        with pytest.raises(rolloutd.InvalidRequest, match="no rank knows the batch's total"):
            _ = shard.trainable_tokens
