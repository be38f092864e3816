"""Rollouts that are put as messages alone."""

import io
import json

import numpy as np
import pytest
import torch

import rolloutd
from rolloutd import losses
from rolloutd.buffer.puts.transcripts import Transcriber
from rolloutd.chat.template import tool_call
from rolloutd.config.task import Dataset
from rolloutd.core.group import read_group, write_group
from rolloutd.formats.trajectories import write_jsonl
from rolloutd.v1 import rollout_pb2
from tests.project.test_docs import example
from tests.support import templates


def said(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]


def with_tokens(model, *conversations, **fields):
    rollouts = [rolloutd.Rollout(messages=one, **fields) for one in conversations]
    group = rollout_pb2.Group.FromString(b"".join(write_group(rolloutd.Group(rollouts=rollouts))))
    Transcriber(model, Dataset()).add_tokens(group)
    return read_group(group)


def test_they_are_imitated_with_no_logprobs_and_never_go_stale(cluster):
    buffer = cluster.start({"name": "outside"}, workers=0)
    exec(example("docs/datasets.md", "messages="), {"buffer": buffer, "rolloutd": rolloutd})
    judged = [
        {"messages": said("Hm?", "A", "So?", text), "reward": n} for n, text in enumerate("BC")
    ]
    cluster.api("POST", "groups", {"groups": [{"rollouts": judged}]})
    mixed = [rolloutd.Rollout(messages=said("Hm?", "A"), reward=r) for r in (5, 2, None)]
    with pytest.raises(rolloutd.InvalidRequest, match="must have a reward, or none"):
        buffer.put_groups([rolloutd.Group(rollouts=mixed)])
    buffer.start(model_step=0)
    buffer.save("put")
    buffer.resume("put", replace=True)

    batch = cluster.batch(1)

    part = batch.padded(advantages="dr_grpo").to_torch()
    trained = part.loss_mask == 1
    assert torch.equal(part.old_logprobs.isnan(), trained)
    assert (part.model_steps == -1).all()
    assert [
        row[own].unique().item() for row, own in zip(part.advantages, trained, strict=True)
    ] == [*(1, -0.5, 0.5)]
    assert [len(r.turns) for g in batch.groups for r in g.rollouts] == [1, 2, 2]
    assert (batch.groups[1].rollouts[1].answer, batch.stats.masked_tokens) == ("C", 0)
    for loss in losses.dapo, losses.cispo:
        logprobs = torch.full(trained.shape, -2.0, requires_grad=True)
        weights = losses.importance_weights(logprobs, part)
        for options in {}, {"proximal": logprobs, "weights": weights}:
            value, metrics = loss(logprobs, part, **options)
            (gradient,) = torch.autograd.grad(value, logprobs)
            assert torch.allclose(gradient, -part.advantages / trained.sum())
            assert metrics["sampler_gap"] == 0

    write_jsonl(lines := io.BytesIO(), batch.groups[:1])
    assert set(json.loads(lines.getvalue())["logprobs"]) == {None}
    (shown,) = cluster.api("GET", "batches/1/groups")["groups"][0]["rollouts"][0]["sequences"]
    assert set(shown["logprobs"]) == {None}
    buffer.continue_produce(model_step=1)
    assert buffer.put_groups(batch.groups).statuses == ["completed"] * 2


def test_the_tokens_are_those_of_the_template_and_only_the_turns_are_trained_on():
    model = templates.model_with("qwen3")
    call = {"role": "assistant", "content": "", "tool_calls": [tool_call("a", "add", '{"a": 1}')]}
    reply = {"role": "tool", "content": "2<|im_end|>"}
    last = {"role": "assistant", "content": "Two.", "reasoning_content": "So."}

    group = with_tokens(model, [*said("Sum?"), call, reply, last, *said("Thanks")])

    (rollout,) = group.rollouts
    text = lambda ids: model.decode(ids.tolist(), special_tokens=True)  # noqa: E731
    first, second = (rollout.response_ids[turn.start : turn.end] for turn in rollout.turns)
    assert text(group.prompt_ids) == "<|im_start|>user\nSum?<|im_end|>\n<|im_start|>assistant\n"
    assert text(first).endswith('{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>')
    assert text(second) == "<think>\nSo.\n</think>\n\nTwo.<|im_end|>"
    assert "2< |im_end|>" in text(rollout.response_ids[rollout.response_mask == 0])
    cut = with_tokens(model, said("Sum?", "Tw"), finish_reason="length").rollouts[0]
    assert not np.isin(cut.response_ids, list(model.eos_ids)).any()


@pytest.mark.parametrize(
    ("conversations", "words"),
    [
        ([said("Hm?")], "rollout 0: none of its messages is the assistant's"),
        ([said("Hm?", "A")[1:]], "no message comes before"),
        ([said("Hm?", "A"), said("So?", "A")], "rollout 1: .* are not the group's"),
        ([said("Hm?", "A") + said("", "B")[1:]], "follow each other"),
        ([[{"content": "Hm?"}]], "with a role"),
        ([[{"role": "asistant", "content": "A"}, *said("Hm?", "B")]], "did you mean 'assistant'"),
        ([said("Hm?", "A", "So?", " ")], "an assistant's message is empty"),
    ],
)
def test_messages_that_are_no_rollout_are_refused(model, conversations, words):
    with pytest.raises(ValueError, match=words):
        with_tokens(model, *conversations)
