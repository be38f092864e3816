"""`rollout.answer` and `rollout.messages`, wherever a rollout comes from or goes."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import rolloutd
from rolloutd.buffer.checkpoints import manifest
from rolloutd.formats.trajectories import open_trajectories
from tests.formats import agent_run
from tests.support.cluster import task
from tests.support.loop import until
from tests.support.models import EOS

CALL = '<tool_call>{"name": "add", "arguments": {"a": 3, "b": 4}}</tool_call>'
THOUGHT = "Perhaps \\boxed{6}. No, I should use the tool for this. \U0001f914"
ADD = {"name": "add", "arguments": {"a": 3, "b": 4}}
ASKED = {"role": "user", "content": "What is 0 + 1?"}
CALLED = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call00001", "type": "function", "function": ADD}],
}
SEES = """
def judge(context):
    return {"reward": 0, "answer": context.rollout.answer, "roles": " ".join(
        message["role"] for message in context.rollout.messages)}
"""


def with_tools(**settings):
    return task(
        group_size=1,
        agent={"name": "tool", "options": {"tools": ["plugins:add"]}},
        **{"sampling": {"max_tokens": 1000}} | settings,
    )


def first(cluster):
    return cluster.batch(1, size=1).groups[0].rollouts[0]


def test_the_conversation_reaches_a_judge_a_batch_a_checkpoint_rest_and_files(cluster, tmp_path):
    (tmp_path / "sees.py").write_text(SEES)
    buffer = cluster.start(with_tools(judge="sees:judge"))
    answer = "It comes to seven, as the tool says."
    cluster.simulator.script([f"<think>{THOUGHT}</think>{CALL}"], [f"<think>Ah</think>\n{answer}"])
    expected = [
        ASKED,
        CALLED | {"reasoning_content": THOUGHT},
        {"role": "tool", "name": "add", "tool_call_id": "call00001", "content": "7"},
        {"role": "assistant", "content": answer, "reasoning_content": "Ah"},
    ]
    cluster.ready_groups(1, 1)
    buffer.save("a")
    buffer.resume("a", replace=True)

    (group,) = cluster.batch(1, size=1).groups

    (rollout,) = group.rollouts
    assert (rollout.answer, rollout.messages) == (answer, expected)
    assert rollout.metadata["judge"] == {"answer": answer, "roles": "user assistant tool assistant"}
    (shown,) = cluster.api("GET", f"groups/{group.group_id}")["rollouts"]
    assert (shown["answer"], shown["messages"]) == (answer, expected)
    for name in "out.jsonl", "out.parquet":
        with open_trajectories(tmp_path / name) as write:
            write([group])
    line = json.loads((tmp_path / "out.jsonl").read_text())
    (row,) = pq.read_table(tmp_path / "out.parquet").to_pylist()
    for written in line, row:
        assert (written["answer"], json.loads(written["conversation_json"])) == (answer, expected)


@pytest.mark.parametrize(
    ("prompt_end", "written", "answer"),
    [
        ("", "    return 4\n", "    return 4\n"),
        ("", "<think>Maybe \\boxed{6}. No.</think>\n\nAnswer: 9", "Answer: 9"),
        ("", "<think>The die has 6 sides," + " and" * 50, ""),
        ("", "Maybe 6.</think>9", "9"),
        ("<think>\n", "The die has 6 sides," + " and" * 50, ""),
        ("<think>\n", "Maybe 6.</think>9", "9"),
        ("<think>\n\n</think>\n\n", "9", "9"),
    ],
)
def test_the_answer_has_no_reasoning(cluster, prompt_end, written, answer):
    prompt = cluster.model.tokenizer.encode(f"user: Use <think> tags.\nassistant:{prompt_end}")
    cluster.start(task(rows=[{"prompt_ids": prompt}] * 4))
    cluster.simulator.script([prompt_end + written])

    assert first(cluster).answer == answer


def test_a_reply_that_no_turn_follows_is_no_message(cluster):
    cluster.start(with_tools(sampling={"max_tokens": 80}))
    cluster.simulator.script([CALL])

    rollout = first(cluster)

    assert (rollout.finish_reason, rollout.answer, rollout.messages) == (
        "length",
        "",
        [ASKED, CALLED],
    )


def test_a_turn_that_goes_on_after_a_stop_string_is_one_message(cluster, tmp_path):
    (tmp_path / "twice.py").write_text(
        "async def agent(context):\n    await context.generate()\n    await context.generate()\n"
    )
    cluster.start(task(agent="twice:agent", sampling={"stop": ["Wait"], "max_tokens": 30}))
    cluster.simulator.script(["<think>Wait, is it 6? Or is it something else?"])

    rollout = first(cluster)

    assert (len(rollout.response_ids), len(rollout.messages), rollout.answer) == (30, 2, "")


def outside(model, *pieces, prompt="Go", **fields):
    """Its pieces are by the model and by others in turn. Only the mask tells them apart."""
    ids, mask = [], []
    for place, piece in enumerate(pieces):
        own = model.tokenizer.encode(piece, add_special_tokens=False)
        ids, mask = ids + own, mask + [1 - place % 2] * len(own)
    rollout = rolloutd.Rollout(
        response_ids=ids,
        logprobs=[0] * len(ids),
        response_mask=mask,
        model_step=0,
        response="".join(pieces),
        reward=1,
        **fields,
    )
    prompt_ids = model.tokenizer.encode(prompt)
    return rolloutd.Group(prompt_ids=prompt_ids, messages=[ASKED], rollouts=[rollout])


def test_a_group_that_was_put_has_its_own_messages_or_those_in_its_tokens(cluster, model):
    buffer = cluster.start({"name": "outside"}, workers=0, sync_weights_interval=2, max_staleness=1)
    given = [ASKED, CALLED, {"role": "tool", "content": "7"}, {"role": "assistant", "content": "8"}]
    groups = [
        outside(model, "anything", messages=given),
        outside(model, "<think>6</think> 9"),
        outside(model, CALL, "\ntool: 42\n", "I give up"),
        outside(model, "I give up", "\nuser: It was 42"),
        outside(model, "It has 6 sides", prompt="Go <think>", finish_reason="length"),
    ]

    buffer.put_groups(groups)

    rollouts = [group.rollouts[0] for group in cluster.batch(1, size=5).groups]
    assert [rollout.answer for rollout in rollouts] == ["8", "9", "I give up", "I give up", ""]
    assert rollouts[0].messages == given
    assert rollouts[2].messages[:3] == [ASKED, CALLED, {"role": "user", "content": "\ntool: 42\n"}]
    buffer.put_groups([replace(groups[0], rollouts=[replace(rollouts[0], reward=0)])])
    assert cluster.batch(2, size=1).groups[0].rollouts[0].messages == given


def test_messages_go_in_through_rest_and_must_be_objects(cluster):
    cluster.start({"name": "outside"}, workers=0)
    rollout = {"response_ids": [EOS], "logprobs": [0], "model_step": 0}
    said = [{"role": "assistant", "content": [{"type": "text", "text": "9"}]}]

    def put(messages):
        group = {"prompt_ids": [5], "rollouts": [rollout | {"messages": messages}]}
        return cluster.http("POST", "/v1/groups", {"groups": [group]})[0]

    assert (put(["9"]), put(said)) == (400, 200)
    assert first(cluster).answer == "9"
    with pytest.raises(rolloutd.InvalidRequest, match="messages must be a list of dicts"):
        rolloutd.Rollout(**rollout, messages="9")


def test_a_rollout_that_the_release_began_has_all_its_messages(cluster, start_redis):
    cluster.redis_url = start_redis()
    agent_run.configure(cluster)
    stored = Path(agent_run.__file__).parent / "1" / "agents" / "checkpoint"
    shutil.copytree(stored, cluster.config().checkpoint_folder / "old")
    cluster.start_buffer()
    cluster.client.resume("old")
    cluster.start_inference(agent_run.add_simulator(cluster))
    cluster.update(1)

    for rollout in cluster.batch(2, size=1).groups[0].rollouts:
        assert rollout.response_model_steps[0] == 0
        assert rollout.answer == agent_run.TURNS[1][0]
        assert (rollout.messages[1], rollout.messages[2]["content"]) == (CALLED, "7")


def test_a_rollout_stored_with_no_messages_gets_them_before_it_is_judged(cluster, tmp_path):
    """As the release stored one whose judge was still at work."""
    (tmp_path / "busy").touch()
    buffer = cluster.start(with_tools(judge="plugins:busy_while_flagged"), over_sample_threshold=0)
    cluster.simulator.script([CALL], ["I cannot tell."])
    cluster.simulator.faults(hold_all_at=0)
    cluster.leave_request(1, 1)
    cluster.simulator.faults()
    until((tmp_path / "judging").exists)
    buffer.pause_produce()
    folder = Path(buffer.save("a").path)
    table = pq.read_table(folder / "rollouts.parquet")
    assert table["finish_reason"].to_pylist() == ["stop"]
    pq.write_table(table.drop_columns("messages_json"), folder / "rollouts.parquet")
    saved = manifest.read_manifest(folder)
    saved.files["rollouts.parquet"] = manifest.measure(folder / "rollouts.parquet")
    manifest.write_manifest(folder, saved)
    (tmp_path / "busy").unlink()

    buffer.resume("a", replace=True)
    buffer.continue_produce()

    rollout = first(cluster)
    assert (rollout.answer, rollout.messages[1]) == ("I cannot tell.", CALLED)
