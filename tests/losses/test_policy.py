"""The losses against TRL's code and the papers' formulas, and under every split of a batch."""

from collections import Counter, defaultdict
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from torch.testing import assert_close

import rolloutd
from rolloutd import losses
from tests.losses.batches import batch_of, looked_up, random_groups, table
from tests.support.cluster import outside_group

NAMES = ["grpo", "dapo", "gspo", "cispo"]
CLIPS = {"grpo": (0.2, 0.2), "dapo": (0.2, 0.28), "gspo": (0.05, 0.08), "cispo": (1, 0.3)}
PROXIMAL, REFERENCE, ENTROPY = table(1), table(2), -table(3)
WEIGHINGS = [(per, how) for per in ("token", "sequence") for how in ("truncate", "mask")]
BOUNDS = 0.6, 1.5


def ours(name, parts, weighing=None, **options):
    """The step's metrics, and its gradient."""
    policy, metrics = table(0).requires_grad_(), Counter()
    for part in parts:
        part = part.to_torch()
        given = {"entropy": looked_up(ENTROPY, part), "reference": looked_up(REFERENCE, part)}
        if weighing:
            given["proximal"] = looked_up(PROXIMAL, part)
            given["weights"] = losses.importance_weights(
                given["proximal"], part, per=weighing[0], outside=weighing[1], bounds=BOUNDS
            )
        loss = getattr(losses, name)(
            looked_up(policy, part), part, **{"clip": CLIPS[name]} | given | options
        )
        loss.value.backward()
        metrics.update({key: float(value) for key, value in loss.metrics.items()})
    return dict(metrics), policy.grad


def trls(name, part, weighing, kl_weight, kl_corrected):
    """Runs TRL's loss on a trainer that holds only the settings which the loss reads."""
    from trl import GRPOTrainer

    policy, ids, (low, high) = table(0).requires_grad_(), part.input_ids, CLIPS[name]
    trainer = object.__new__(GRPOTrainer)
    vars(trainer).update(
        loss_type="grpo" if name == "gspo" else name,
        importance_sampling_level="sequence" if name == "gspo" else "token",
        epsilon_low=low,
        epsilon_high=1 + high if name == "cispo" else high,
        beta=kl_weight,
        args=SimpleNamespace(
            delta=None, use_bias_correction_kl=kl_corrected, steps_per_generation=1
        ),
        use_vllm=bool(weighing),
        vllm_importance_sampling_correction=True,
        vllm_importance_sampling_mode="_".join(weighing or ()),
        vllm_importance_sampling_clip_min=BOUNDS[0],
        vllm_importance_sampling_clip_max=BOUNDS[1],
        top_entropy_quantile=1,
        off_policy_mask_threshold=None,
        aux_loss_enabled=False,
        _entropy_bonus_enabled=False,
        current_gradient_accumulation_steps=1,
        model=SimpleNamespace(training=True),
        accelerator=Accelerator(cpu=True),
        _metrics={"train": defaultdict(list)},
        _get_per_token_logps_and_entropies=lambda *_, **__: (policy[ids], ENTROPY[ids], None),
    )
    inputs = {
        "prompt_ids": ids[:, :0],
        "prompt_mask": ids[:, :0],
        "completion_ids": ids,
        "completion_mask": part.loss_mask,
        "advantages": part.advantages.sum(1) / part.loss_mask.sum(1).clamp(min=1),
        "old_per_token_logps": PROXIMAL[ids] if weighing else part.old_logprobs,
        "sampling_per_token_logps": part.old_logprobs,
        "ref_per_token_logps": REFERENCE[ids],
        "num_items_in_batch": part.loss_mask.sum(),
    }
    loss = trainer._compute_loss(None, inputs)
    loss.backward()
    metrics = {key: own[0] for key, own in trainer._metrics["train"].items()}
    return metrics | {"loss": loss.item()}, policy.grad


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore")  # TRL's own.
@pytest.mark.parametrize("kl", [(0, True), (0.3, True), (0.3, False)])
@pytest.mark.parametrize("weighing", [None, *WEIGHINGS])
@pytest.mark.parametrize("name", NAMES)
def test_each_loss_and_its_gradient_are_trls(name, weighing, kl):
    batch = batch_of(random_groups(6))
    batch.groups[0].rollouts[0].sequences[0].response_mask[:] = 0
    expected, expected_gradient = trls(name, batch.padded().to_torch(), weighing, *kl)
    same = {"loss": "loss", "entropy": "entropy", "kl": "kl"}
    same["sampling/sampling_logp_difference/mean"] = "sampler_gap"
    if name != "gspo":  # There, TRL counts sequences and not tokens.
        same["clip_ratio/region_mean"] = "clipped_share"

    for whole in batch.padded(), batch.packed():
        metrics, gradient = ours(name, [whole], weighing, kl_weight=kl[0], kl_corrected=kl[1])

        assert_close(gradient, expected_gradient, atol=1e-6, rtol=1e-4)
        for key in same.keys() & expected.keys():
            assert metrics[same[key]] == pytest.approx(expected[key], abs=1e-5), key
        assert 0 < metrics["clipped_share"] < 1


@pytest.mark.parametrize("name", NAMES)
def test_the_papers_formulas_hold_for_several_sequences_and_advantages_by_token(name):
    """TRL has neither these, nor CISPO's lower bound."""

    def by_token(group):
        return [[np.sin(one.response_ids) for one in own.sequences] for own in group.rollouts]

    batch, policy, objectives = batch_of(random_groups(4, most_sequences=3)), table(0), []
    policy.requires_grad_()
    for rollout in (rollout for group in batch.groups for rollout in group.rollouts):
        terms = []
        for one in rollout.sequences:
            kept = one.response_mask == 1
            ids = torch.tensor(one.response_ids[kept]).long()
            new, advantage = policy[ids].exp(), ids.sin()
            ratio = new / torch.tensor(one.logprobs[kept]).exp()
            if name == "gspo":
                ratio = (ratio.prod() ** (1 / len(ids))).detach() * new / new.detach()
            if name == "cispo":
                terms.append(ratio.clamp(0.9, 1.2).detach() * advantage * new.log())
            else:
                terms.append(torch.min(ratio * advantage, ratio.clamp(0.9, 1.2) * advantage))
        objectives.append(torch.cat(terms))
    means = torch.stack([own.mean() for own in objectives])
    expected = -(means if name in ("grpo", "gspo") else torch.cat(objectives)).mean()
    expected.backward()

    metrics, gradient = ours(name, batch.micro_batches(12, advantages=by_token), clip=(0.1, 0.2))

    assert metrics["loss"] == pytest.approx(expected.item(), abs=1e-6)
    assert_close(gradient, policy.grad)


def test_a_step_is_the_same_for_any_micro_batches_and_ranks(cluster):
    buffer = cluster.start({"name": "outside"}, workers=0, max_staleness=3, max_token_staleness=0)
    buffer.put_groups([outside_group()])
    cluster.batch(1, 1)
    buffer.put_groups(random_groups(7, most_sequences=3, steps=(0, 1)))
    whole = cluster.batch(2, 7)
    assert (whole.stats.masked_tokens > 0, whole.stats.sequences_mean > 1) == (True, True)

    for world, budget, packed in (1, 10, False), (2, 25, True), (3, 30, False), (8, 99, True):
        shards = [
            cluster.batch(2, 7, shard=(rank, world), mini_batches=world % 4 or 1)
            for rank in range(world)
        ]
        by_step = zip(*([shard, *shard.mini_batches(3)] for shard in shards), strict=True)
        for step, ranks in zip([whole, *whole.mini_batches(3)], by_step, strict=True):
            parts = [rank.micro_batches(budget, packed=packed) for rank in ranks]
            assert len(set(map(len, parts))) == 1
            assert {rank.trainable_tokens for rank in ranks} == {step.padded().loss_mask.sum()}
            for name, weighing in zip(NAMES, WEIGHINGS[::-1], strict=True):
                flat = [part for own in parts for part in own]
                metrics, gradient = ours(name, flat, weighing, kl_weight=0.3)
                expected, expected_gradient = ours(name, [step.padded()], weighing, kl_weight=0.3)
                assert metrics == pytest.approx(expected, abs=1e-5)
                assert_close(gradient, expected_gradient)


def test_the_ranks_have_equal_work_in_each_mini_batch_if_they_name_the_count(cluster):
    cluster.start({"name": "outside"}, workers=0).put_groups([outside_group()] * 8)

    for rank in 0, 1:
        (shard,) = cluster.client.batches(8, last_step=1, shard=(rank, 2), mini_batches=2)

        assert [len(own.groups) for own in shard.mini_batches(2)] == [2, 2]


def test_mini_batches_hold_each_group_once_and_none_is_empty():
    batch = batch_of(groups := random_groups(5))

    assert [own.groups for own in batch.mini_batches(2)] == [groups[::2], groups[1::2]]
    assert [len(own.groups) for own in batch.mini_batches(9)] == [1] * 5
    with pytest.raises(rolloutd.InvalidRequest, match="at least 1"):
        batch.mini_batches(0)


def test_a_changed_shard_gives_no_loss_until_it_is_told_the_totals(cluster):
    cluster.start({"name": "outside"}, workers=0).put_groups([outside_group()] * 4)
    shard = cluster.batch(1, 4, shard=(0, 2))
    shard.groups[0].rollouts.pop()

    for changed in shard, shard.mini_batches(1)[0]:
        with pytest.raises(rolloutd.InvalidRequest, match="no rank knows the step's totals"):
            ours("dapo", changed.micro_batches(99))
    assert ours("dapo", [replace(shard.padded(), step_tokens=21, step_rollouts=7)])[1].any()
    shard.groups.pop()
    with pytest.raises(rolloutd.InvalidRequest, match="came with 2 groups and now has 1"):
        shard.mini_batches(2)


@pytest.mark.parametrize("name", NAMES)
def test_only_a_nan_on_a_trainable_token_reaches_the_loss(name):
    batch = batch_of(random_groups(2))
    part = batch.packed().to_torch()

    def run(part, on_trainable, elsewhere):
        logprobs = torch.where(part.loss_mask == 1, on_trainable, elsewhere).requires_grad_()
        reference = torch.where(part.loss_mask == 1, -1.0, elsewhere)
        loss = getattr(losses, name)(logprobs, part, reference=reference, kl_weight=0.1)
        loss.value.backward()
        return torch.cat([torch.stack(list(loss.metrics.values())), logprobs.grad.flatten()])

    for elsewhere in torch.nan, torch.inf, -torch.inf:
        assert run(part, -1.0, elsewhere).isfinite().all()
    assert run(part, -200.0, 0.0).isfinite().all()
    assert run(replace(part, old_logprobs=part.old_logprobs - 200), -1.0, 0.0).isfinite().all()
    assert run(part, torch.nan, 0.0)[0].isnan()
    for rollout in (rollout for group in batch.groups for rollout in group.rollouts):
        rollout.sequences[0].response_mask[:] = 0
    assert not run(batch.padded().to_torch(), -1.0, torch.nan).any()


def test_a_call_that_would_train_on_the_wrong_thing_is_refused():
    batch = batch_of(random_groups(1))
    part = batch.padded().to_torch()
    own = part.old_logprobs

    for message, call in {
        "shaped like input_ids": lambda: losses.grpo(own[:, 1:], part),
        "to_torch": lambda: losses.grpo(own, batch.padded()),
        "needs advantages": lambda: losses.grpo(own, batch.padded(advantages=None).to_torch()),
        "corrected twice": lambda: losses.grpo(own, part, weights=own),
        "with reference=": lambda: losses.grpo(own, part, kl_weight=0.1),
        "two distances": lambda: losses.grpo(own, part, clip=0.2),
        "token or sequence": lambda: losses.importance_weights(own, part, per="rollout"),
        "bounds must": lambda: losses.importance_weights(own, part, bounds=(2, 0)),
    }.items():
        with pytest.raises(rolloutd.InvalidRequest, match=message):
            call()
