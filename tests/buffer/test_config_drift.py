"""A restart with another config never mixes old and new groups in silence."""

import json
import shutil

import grpc
import pytest

import rolloutd
from rolloutd.config.fingerprint import fingerprint
from rolloutd.errors import SetupError
from rolloutd.model.files import load_model_files
from rolloutd.v1 import worker_pb2
from rolloutd.v1.worker_pb2_grpc import WorkerServiceStub
from tests.support.cluster import questions, rollouts_of, rows_of, task
from tests.support.loop import until

FREE = {"max_staleness": None}


def constant(value):
    return {"name": "plugins:constant", "options": {"value": value}}


@pytest.fixture
def buffer(cluster):
    """Rows 0 and 1 are delivered, and 2 and 3 are ready."""
    cluster.start(task(judge=constant(1)), **FREE)
    cluster.batch(1)
    cluster.ready_groups(2, 2)
    cluster.simulator.state.journal.clear()
    return cluster.client


def refused(cluster, words):
    with pytest.raises(rolloutd.Conflict, match=words):
        cluster.batch(2)
    assert "the config has changed" in cluster.client.status().waiting_for
    assert cluster.batch(1).replayed
    assert cluster.simulator.requests == []


def test_after_a_new_judge_held_groups_are_judged_again_and_not_generated(cluster, buffer):
    cluster.restart(task(judge=constant(2)), **FREE)
    refused(cluster, r"the judge of task sums.*accept_changes\(\)")

    buffer.accept_changes()

    batch = cluster.batch(2)
    assert (rows_of(batch), {r.reward for r in rollouts_of(batch)}) == ([2, 3], {2})
    assert cluster.simulator.requests == []


def test_after_a_new_group_size_held_prompts_are_generated_again(cluster, buffer):
    cluster.restart(task(judge=constant(1), group_size=3), **FREE)
    refused(cluster, r"group_size of task sums \(2, now 3\)")

    buffer.accept_changes()

    batch = cluster.batch(2)
    assert [(group.row, len(group.rollouts)) for group in batch.groups] == [(2, 3), (3, 3)]
    assert len({rollout.session_id for rollout in rollouts_of(batch)}) == 6


@pytest.mark.parametrize(("rows", "next_rows"), [(200, [4, 5]), (50, [0, 1])])
def test_a_new_dataset_keeps_its_position_only_if_the_order_is_the_same(
    cluster, buffer, rows, next_rows
):
    cluster.restart(task(rows=questions(rows)[::-1], judge=constant(1)), **FREE)
    refused(cluster, "the dataset of task sums")

    buffer.accept_changes()

    assert [rows_of(cluster.batch(step)) for step in (2, 3)] == [[2, 3], next_rows]


def test_after_a_new_tokenizer_only_a_fresh_start_helps(cluster, buffer, model_dir):
    buffer.save("old")
    folder = shutil.copytree(model_dir, cluster.folder / "other")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    cluster.model = load_model_files(str(folder))
    cluster.restart(task(judge=constant(1)), **FREE)
    refused(cluster, r"the tokenizer of task sums.*Put it back, or call start\(fresh=True\)")

    for call in buffer.accept_changes, lambda: buffer.resume("old", replace=True):
        with pytest.raises(rolloutd.Conflict, match="another tokenizer"):
            call()

    buffer.start(fresh=True)
    assert rows_of(cluster.batch(1)) == [0, 1]


def test_a_judges_code_counts_but_its_comments_do_not(cluster, buffer):
    plugins = cluster.folder / "plugins.py"
    plugins.write_text(plugins.read_text() + "\n# A remark.\n")
    cluster.restart(task(judge=constant(1)), **FREE)
    assert buffer.status().waiting_for == "the trainer to ask for it"

    plugins.write_text(plugins.read_text().replace('get("value", 1.0)', 'get("value") * 2'))
    cluster.restart(task(judge=constant(1)), **FREE)
    refused(cluster, "the judge of task sums")


def test_harmless_changes_are_accepted(cluster, buffer):
    moved = shutil.copy(cluster.folder / "sums.jsonl", cluster.folder / "moved.jsonl")
    same = task(
        judge=constant(1), weight=3, sampling={"max_tokens": 50}, dataset={"path": str(moved)}
    )

    cluster.restart(same, task("new"), strategy="async", **FREE)

    assert cluster.batch(2, size=4).stats.task_batch_sizes == {"sums": 3, "new": 1}


def test_an_option_counts_unless_it_is_a_credential(cluster):
    def of(**options):
        cluster.configure(task(judge={"name": "plugins:constant", "options": options}))
        return fingerprint(cluster.config(), cluster.model)

    assert of(answer_key="a", api_key="1") == of(answer_key="a", api_key="2") != of(answer_key="b")


def test_a_new_judge_is_accepted_when_no_group_waits(cluster, buffer):
    cluster.batch(2)

    cluster.restart(task(judge=constant(2)), **FREE)

    assert {rollout.reward for rollout in rollouts_of(cluster.batch(3))} == {2}


def test_an_inference_service_with_another_judge_is_refused(cluster, buffer):
    cluster.configure(task(judge="plugins:length"))
    service = cluster.start_inference(cluster.add_simulator())
    until(service.task.done)

    with pytest.raises(SetupError, match="sums/judge is plugins:length"):
        cluster.services.pop().stop()


def test_an_inference_service_of_the_first_release_is_refused(cluster):
    cluster.start(workers=0)
    hello = worker_pb2.WorkRequest(hello=worker_pb2.Hello(run=cluster.run, service_id="old"))

    with grpc.insecure_channel(cluster.address) as channel:
        stream = WorkerServiceStub(channel).Work(iter([hello]), timeout=20)
        with pytest.raises(grpc.RpcError, match="Run one release on both sides"):
            next(stream)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"sampling": {"top_p": 0.9}}, "sums/top_p is 0.9 here and 1.0 there"),
        ({"sampling": {"max_tokens": 7}}, "sums/max_tokens is 7 here and 100 there"),
        ({"sampling": {"stop": ["."]}}, "sums/stop is "),
        ({"dataset": {"chat_template_kwargs": {"enable_thinking": False}}}, "sums/chat template"),
    ],
)
def test_an_inference_service_that_would_sample_otherwise_is_refused(cluster, settings, words):
    cluster.start()
    cluster.configure(task(**settings))
    until(cluster.start_inference(cluster.add_simulator()).task.done)

    with pytest.raises(SetupError, match=words):
        cluster.services.pop().stop()
    assert len(cluster.batch(1).groups) == 2


def test_a_run_that_has_not_begun_follows_the_configs_model(cluster, model_dir):
    cluster.start(workers=0).pause_produce()
    cluster.model_dir = shutil.copytree(model_dir, cluster.folder / "other")

    cluster.configure()
    cluster.restart_buffer()

    assert cluster.client.status().weights_paths == [str(cluster.model_dir)]
