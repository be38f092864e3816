"""Scores that are computed once for shared prefixes, against those of padded rows."""

import numpy as np
import pytest
import torch
import transformers
from torch.testing import assert_close

import rolloutd
from rolloutd import losses
from rolloutd.losses.prefix_tree import PrefixTree
from tests.losses.batches import batch_of
from tests.losses.test_scoring import gradients, tiny, with_checkpointing, with_lora


def groups_of(*prompts):
    """Some responses are the same, and some begin others."""
    responses = [7, 8, 9], [7, 8, 9], [7, 8], [7, 20, 9, 9], [30]
    rollouts = [
        {"response_ids": ids, "logprobs": [-1] * len(ids), "reward": 0, "model_step": 0}
        for ids in responses
    ]
    return [
        rolloutd.Group(prompt_ids=ids, rollouts=[rolloutd.Rollout(**own) for own in rollouts])
        for ids in prompts
    ]


def test_each_token_sees_exactly_its_own_sequence_and_no_prefix_stands_twice():
    draw = np.random.default_rng(0)
    for _ in range(100):
        ids = torch.tensor(draw.integers(0, 3, (draw.integers(1, 9), 5)))
        lengths = draw.integers(1, 6, len(ids)).tolist()
        tree = PrefixTree.of(ids, torch.arange(5) < torch.tensor(lengths)[:, None])
        sees, prefixes = tree.model_inputs()["attention_mask"][0, 0], set()
        for row, length in enumerate(lengths):
            for place, node in enumerate(tree.nodes[row, :length]):
                prefixes.add(prefix := tuple(ids[row, : place + 1].tolist()))
                assert tuple(tree.ids[sees[node]].tolist()) == prefix
                assert tree.positions[node] == place
        assert len(tree.ids) == len(prefixes)


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|embedding layers)")
@pytest.mark.parametrize(
    "make",
    [
        tiny,
        with_lora,
        with_checkpointing,
        lambda: tiny("Qwen3"),
        lambda: tiny("Qwen3Moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8),
    ],
)
def test_scores_and_their_gradient_are_those_of_padded_rows(make):
    model, shapes, found = make(), [], []
    part = batch_of(groups_of([*range(40, 50)], [*range(40, 47), 3])).padded().to_torch()
    assert losses.can_share_prefixes(model)
    model.get_input_embeddings().register_forward_hook(lambda _, i, __: shapes.append(i[0].shape))

    for shares in False, True:
        scores = losses.score(model, part, temperature=0.7, share_prefixes=shares)
        found.append((*scores, gradients(model, scores.logprobs.sin().mean())))

    assert shapes == [(10, 14), (1, 11 + 2 * 7)]
    assert_close(*found, atol=1e-4, rtol=1e-4)


def test_long_answers_to_a_short_prompt_stay_padded():
    def saves_work(prompt, answer):
        ids = torch.arange(8)[:, None].repeat(1, prompt + answer)
        ids[:, :prompt] = 9
        return PrefixTree.of(ids, torch.ones_like(ids)).saves_work(hidden_size=2_560)

    assert saves_work(prompt=900, answer=100)
    assert not saves_work(prompt=100, answer=900)


def with_convolution():
    """It says that it has only attention, so only the trial can tell."""
    model = tiny()
    model.model.norm.register_forward_hook(lambda _, __, states: states + states.roll(1, 1))
    return model


def without_positions():
    model = tiny()
    model.register_forward_pre_hook(
        lambda _, args, given: (args, given | {"position_ids": None}), with_kwargs=True
    )
    return model


@pytest.mark.parametrize(
    "make",
    [
        lambda: tiny("Mistral", sliding_window=512),
        lambda: tiny("Gemma2"),
        lambda: tiny(attn_implementation="eager"),
        lambda: tiny("Lfm2", layer_types=["conv"]),
        lambda: transformers.BloomForCausalLM(transformers.BloomConfig(vocab_size=99, n_layer=1)),
        with_convolution,
        without_positions,
    ],
)
def test_a_model_that_would_give_other_scores_is_found_out(make):
    assert not losses.can_share_prefixes(make())


def test_score_refuses_to_share_under_a_sliding_window():
    part = batch_of(groups_of([5, 6])).padded().to_torch()

    with pytest.raises(rolloutd.InvalidRequest, match="can_share_prefixes"):
        losses.score(tiny("Mistral", sliding_window=2), part, temperature=1, share_prefixes=True)
