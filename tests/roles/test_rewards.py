"""Rewards and advantages by role, as plain functions."""

import functools
from pathlib import Path

import numpy as np
import pytest
import torch

import rolloutd
from rolloutd import advantages, losses
from rolloutd.client.batch import HeldGroups
from rolloutd.config.fingerprint import fingerprint
from rolloutd.config.run import Config
from rolloutd.config.task import Judge
from rolloutd.core.group import write_group
from rolloutd.plugins import mixed_rewards
from rolloutd.plugins.judges.registry import build_judge
from rolloutd.plugins.judges.results import BadResult
from rolloutd.v1 import rollout_pb2 as pb
from tests.losses.batches import batch_of
from tests.plugins.test_judges import named


def played(lengths, x=None, **fields):
    """`lengths` has a role and a length for each sequence. What x wins, o loses."""
    sequences = [
        rolloutd.Sequence(response_ids=[7] * n, logprobs=[-1] * n, model_step=0, role=role)
        for role, n in lengths
    ]
    by_role = {} if x is None else {"x": x, "o": -x}
    return rolloutd.Rollout(sequences=sequences, **{"reward": 0, "role_rewards": by_role} | fields)


def group(*rollouts):
    return rolloutd.Group(prompt_ids=[5], rollouts=list(rollouts))


def kept(own):
    return mixed_rewards.keep(rolloutd.FilterContext(group=own, options={}))


SHORT = [("x", 1), ("o", 1)]


@pytest.mark.parametrize(
    ("name", "x", "o"),
    [
        ("dr_grpo", (1.5, -0.5), (-1.5, 0.5)),  # The means are -1/2 and 1/2.
        ("grpo", (1.5, -0.5), (-1.5, 0.5)),  # Each sample std is 1.
        ("rloo", (2, -2 / 3), (-2, 2 / 3)),
        ("opo", (1, -1), (-1.5, 0.5)),  # Half of x's tokens are in the game that it won.
        ("pass_at_k", (1, -1 / 3), (0, 0)),  # Any two games hold one that o won.
    ],
)
def test_a_zero_sum_game_has_these_advantages(name, x, o):
    """`x` and `o` have that role's advantage where x won, and where it lost."""
    game = group(played([("x", 2), ("o", 1), ("x", 1)], 1), *(played(SHORT, -1) for _ in range(3)))
    drawn = group(played(SHORT, 0), played(SHORT, 0))
    function = getattr(advantages, name)
    if name == "pass_at_k":
        name = function = functools.partial(function, k=2)
    sent = [pb.Group.FromString(b"".join(write_group(one))) for one in (game, drawn)]

    for groups, estimate in (HeldGroups(sent), name), ([game, drawn], function):
        tensors = batch_of(groups).padded(advantages=estimate)

        expected = [x[0], o[0], x[0], *[x[1], o[1]] * 3, 0, 0, 0, 0]
        assert tensors.advantages[:, 1] == pytest.approx(expected, abs=1e-5)
        assert "".join(tensors.roles) == "xox" + "xo" * 5
        assert tensors.rewards.tolist() == [1, -1, 1, *[-1, 1] * 3, 0, 0, 0, 0]
    assert (kept(game), kept(drawn)) == (True, False)
    assert not kept(group(played(SHORT, 1), played(SHORT, 1))), "x always wins"


def test_a_shared_reward_is_compared_among_the_rollouts_in_which_a_role_spoke():
    own = group(played([("x", 1)]), played(SHORT, reward=1), played(SHORT, reward=2))

    assert batch_of([own]).padded(advantages="dr_grpo").advantages[:, 1].tolist() == [
        *(-1, 0, -0.5, 1, 0.5)
    ]


def test_breaking_a_game_off_is_never_better_than_losing_it():
    lost, broken_off = played(SHORT, -1), played(SHORT)

    tensors = batch_of([group(lost, broken_off)]).padded(advantages="dr_grpo")

    assert tensors.rewards.tolist() == [-1, 1, -1, 0]
    assert tensors.advantages[:, 1].tolist() == [0, 0.5, 0, -0.5]


def test_a_talkative_role_does_not_drown_the_other_in_the_loss():
    batch = batch_of([group(*(played([("x", 9), ("o", 1)], x) for x in (1, -1)))])
    by_role = {}

    for part in batch.micro_batches(10, advantages="dr_grpo"):
        own = part.to_torch()
        logprobs = own.old_logprobs.clone().requires_grad_()
        losses.grpo(logprobs, own).value.backward()
        for role, gradient in zip(own.roles, logprobs.grad, strict=True):
            by_role[role] = by_role.get(role, 0) + torch.abs(gradient).sum().item()

    assert by_role == pytest.approx({"x": 1, "o": 1})


async def judged(judge, *rollouts):
    return await build_judge(Judge.model_validate(judge), Path()).score(group(*rollouts))


def result(lengths=SHORT, **metadata):
    return played(lengths, metadata=metadata)


async def test_a_result_must_reward_every_role_that_spoke():
    given = {"x": 2, "o": True, "referee": 9}

    scores = await judged("agent", result(role_rewards=given), result(role_rewards=given, reward=7))

    assert [(s.reward, s.role_rewards) for s in scores] == [(n, {"x": 2, "o": 1}) for n in (3, 7)]
    for rollout, words in (
        (result(role_rewards={"x": 1, "0": 1}), "the role 'o' took a turn, and has no reward"),
        (result(role_rewards={"x": 1, "o": "1"}), "does not map roles to numbers"),
        (result(role_rewards={"x": 1, "o": np.nan}), "not a finite number"),
        (result([("", 1)], role_rewards=given), "a sequence has no role"),
    ):
        with pytest.raises(BadResult, match=words):
            await judged("agent", rollout)


async def test_in_a_sum_a_role_pays_for_its_own_length_and_the_filter_overlooks_that():
    always = named("regex", pattern="^")
    parts = {"game": {"judge": "agent", "weight": 2}, "form": {"judge": always}}
    judge = named("weighted", parts=parts, length_penalty={"to_tokens": 8})
    won = {"role_rewards": {"x": 1, "o": -1}}
    rollouts = [result([("x", 4), ("o", n)], **won) for n in (2, 6)]

    *scores, cut_off = await judged(judge, *rollouts, played(SHORT, finish_reason="length"))

    assert [s.role_rewards for s in scores] == [{"x": 2.5, "o": -1.25}, {"x": 2.5, "o": -1.75}]
    assert cut_off.role_rewards == {}
    for rollout, score in zip(rollouts, scores, strict=True):
        rollout.reward_parts, rollout.role_rewards = score.parts, score.role_rewards
    assert not kept(group(*rollouts))


def test_a_frozen_roles_model_is_part_of_the_agent_but_its_server_and_key_are_not(model):
    def agent(**changes):
        roles = {"x": "policy", "referee": {"url": "http://a/v1", "model": "m"} | changes}
        config = Config.model_validate({"model": "m", "tasks": [{"roles": roles}]})
        return fingerprint(config, model)["default"]["agent"]

    assert agent() == agent(url="http://b/v1", api_key="k", timeout_s=1)
    assert len({agent(), agent(model="n"), agent(request={"temperature": 0}), "single_turn"}) == 4
