"""The configs in examples/, with the simulator in the model's place."""

import json
from pathlib import Path

import pytest

from rolloutd.config import load_config
from tests.support.cluster import rollouts_of

EXAMPLES = Path(__file__).parents[2] / "examples"


def start(cluster, name, **environ):
    cluster.configure()
    cluster.settings["inference"]["urls"] = [(worker := cluster.add_simulator()).url]
    own = {
        key: cluster.settings[key] for key in ("run", "model", "redis_url", "buffer", "inference")
    }
    variables = {
        f"ROLLOUTD_{key.upper()}": value if isinstance(value, str) else json.dumps(value)
        for key, value in own.items()
    }
    cluster.config = lambda **_: load_config(EXAMPLES / name / "run.yaml", variables | environ)
    cluster.start_buffer()
    cluster.start_inference(worker)
    return cluster.client


def test_the_custom_judge(cluster):
    start(cluster, "custom_judge")
    cluster.simulator.script(["Cold, sir"])

    rewards = {group.label: group.rollouts[0].reward for group in cluster.batch(1, size=8).groups}

    assert (rewards["cold"], rewards["down"]) == (0.95, -0.05)


@pytest.mark.slow
def test_the_tool_agent(cluster):
    start(cluster, "tool_agent")
    calls = [("price", {"item": "lamp"}), ("calculator", {"expression": "13 * 24"})]
    turns = [
        [f"<tool_call>{json.dumps({'name': n, 'arguments': a})}</tool_call>"] for n, a in calls
    ]
    cluster.simulator.script(*turns, ["Answer: 312"])

    batch = cluster.batch(1, size=9)

    assert all(
        "tool: 24\n" in r.response and "tool: 312\n" in r.response for r in rollouts_of(batch)
    )
    assert {group.label for group in batch.groups if group.rollouts[0].reward} == {312}


@pytest.mark.slow
def test_the_two_tasks(cluster):
    buffer = start(cluster, "two_tasks")

    batch = cluster.batch(1, size=8)

    assert [(g.task_name, len(g.rollouts)) for g in batch.groups] == [("sums", 8)] * 6 + [
        ("opposites", 4)
    ] * 2
    assert batch.groups[0].rollouts[0].reward_parts.keys() == {
        "right",
        "unpenalized",
        "length_penalty",
    }
    assert buffer.evaluate("held-out").metrics.rollouts == 16


def test_the_distillation(cluster):
    teacher = cluster.add_simulator(model_path=str(cluster.checkpoint("teacher")))
    start(cluster, "distillation", TEACHER_URL=teacher.url)

    tensors = cluster.batch(1).padded(advantages="reverse_kl")

    assert ((tensors.columns["teacher_logprobs"] < 0) == tensors.loss_mask).all()
    assert tensors.advantages.any()


@pytest.mark.slow
def test_the_shell_agent(cluster):
    start(cluster, "shell_agent")
    cluster.simulator.script(["```sh\nrm *\n```"])

    rewards = {g.metadata["chore"]: g.rollouts[0].reward for g in cluster.batch(1, size=5).groups}

    assert rewards.pop("delete") == 1
    assert set(rewards.values()) == {0}
