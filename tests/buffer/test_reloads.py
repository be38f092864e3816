"""One call reloads the datasets, judges and filters on every node, or on none."""

import shutil

import pytest

import rolloutd
from rolloutd.config import load_config
from rolloutd.inference.service import run_inference
from tests.support.cluster import free_port, rollouts_of, task, write_rows
from tests.support.loop import until

JUDGE = "from worth import VALUE\n\ndef score(context): return VALUE\n"
ROWS = "from words import WORD\n\ndef row(context): return {'prompt': f'{WORD} {context.row}'}\n"


def rewards(batch):
    return {rollout.reward for rollout in rollouts_of(batch)}


def start(cluster, spec, **settings):
    (cluster.folder / "rewards.py").write_text(JUDGE)
    (cluster.folder / "worth.py").write_text("VALUE = 1")
    return cluster.start(spec | {"judge": "rewards:score"}, max_staleness=None, **settings)


def test_held_and_running_groups_get_the_new_judge_and_keep_their_tokens(cluster):
    buffer = start(cluster, task())
    cluster.ready_groups(1, 1)
    cluster.simulator.faults(hold_all_at=3)
    call = cluster.batch_later(1, size=2)
    cluster.simulator.until_held(2)
    (worker,) = buffer.status().workers
    (cluster.folder / "worth.py").write_text("VALUE = 2")
    rows = write_rows(cluster.folder / "new.jsonl", [{"prompt": "New?"}])
    rows.replace(cluster.folder / "sums.jsonl")

    changed = buffer.reload()

    assert [words.removesuffix(" of task sums") for words in changed] == [
        "the dataset",
        "the dataset order",
        "the judge's file worth.py",
    ]
    cluster.simulator.faults()
    cluster.check_tokens(batch := call.result())
    assert (rewards(batch), batch.stats.discarded_tokens) == ({2}, 0)
    assert batch.stats.produced_tokens == sum(len(r.response_ids) for r in rollouts_of(batch))
    assert cluster.batch(2, size=1).groups[0].messages[0]["content"] == "New?"
    assert [one.instance for one in buffer.status().workers] == [worker.instance]
    assert cluster.api("POST", "config/reload") == {"changed": []}


@pytest.mark.slow
def test_a_reload_that_fails_anywhere_leaves_the_run_as_it_was(cluster, tmp_path_factory):
    buffer = start(cluster, task())
    cluster.write_config(inference={"urls": [cluster.add_simulator().url]})
    node = shutil.copytree(cluster.folder, tmp_path_factory.mktemp("node") / "files")
    service = run_inference(load_config(node / "run.yaml", {}), cluster.model, cluster.address)
    cluster.services.append(cluster.loop.start(service))
    cluster.until_ready(2)
    (cluster.folder / "worth.py").write_text("VALUE = 2")
    config = (cluster.folder / "run.yaml").read_text()

    for path, text, words in [
        (node / "worth.py", "VALUE = 1", "not the buffer.s: sums/judge's file worth.py"),
        (node / "worth.py", "VALUE = 1 / 0", "inference service .*ZeroDivisionError"),
        (cluster.folder / "run.yaml", config.replace("size: 2", "size: 3"), "the group_size of"),
        (cluster.folder / "run.yaml", config.replace("sums.jsonl", "no.jsonl"), "No such file"),
    ]:
        path.write_text(text)
        with pytest.raises(rolloutd.SetupError, match=f"nothing was reloaded: .*{words}"):
            buffer.reload()
    assert rewards(cluster.batch(1, size=8)) == {1}

    (cluster.folder / "run.yaml").write_text(config)
    (node / "worth.py").write_text("VALUE = 2")
    buffer.reload()
    assert rewards(cluster.batch(2, size=8)) == {2}


@pytest.mark.slow
def test_a_standby_and_a_node_that_missed_a_reload_catch_up(cluster):
    (cluster.folder / "rows.py").write_text(ROWS)
    (cluster.folder / "words.py").write_text("WORD = 'Old'")
    spec = {"name": "sums", "dataset": {"generator": "rows:row"}, "group_size": 1}
    buffer = start(cluster, spec, workers=0)
    standby = f"127.0.0.1:{(port := free_port())}"
    cluster.start_buffer(buffer={"grpc_port": port})
    cluster.start_inference(cluster.add_simulator(), address=standby)
    until(lambda: cluster.simulator.state.journal)
    (cluster.folder / "worth.py").write_text("VALUE = 2")
    (cluster.folder / "words.py").write_text("WORD = 'New'")
    assert len(buffer.reload()) == 2

    cluster.buffers.pop(0).stop()

    with rolloutd.Client(standby) as other:
        batch = other.produce_batch(train_step=1, batch_size=1)
    assert (batch.groups[0].messages[0]["content"], rewards(batch)) == ("New 0", {2})


@pytest.mark.slow
def test_a_judge_or_filter_that_raises_is_refused_and_a_mended_one_gets_the_failed_groups(cluster):
    def reload(score, keep="return True"):
        source = f"import rolloutd\ndef score(context): {score}\ndef keep(context): {keep}\n"
        (cluster.folder / "rewards.py").write_text(source)
        return buffer.reload()

    (cluster.folder / "rewards.py").write_text("score = keep = lambda context: True")
    spec = task(
        rows=5,
        dataset={"epochs": 1, "shuffle": False},
        judge="rewards:score",
        filter="rewards:keep",
    )
    buffer = cluster.start(spec, max_staleness=None)

    with pytest.raises(rolloutd.SetupError, match=r"nothing was .* judge .* attribute 'rolout'"):
        reload("return context.rolout.answer")
    with pytest.raises(rolloutd.SetupError, match=r"nothing was .* filter .* KeyError: 'b'"):
        reload("return {'reward': 1, 'a': 1}", "return context.group.rollouts[0].reward_parts['b']")
    assert rewards(cluster.batch(1, size=1)) == {1}
    assert reload("raise rolloutd.Unavailable('busy')")
    assert reload("return 1 / (context.group.row < 3)")  # Only the first three rows are tried.
    assert {group.row for group in cluster.batch(2, size=5).groups} == {1, 2}

    reload("return 2")

    batch = cluster.batch(3, size=2)
    assert (rewards(batch), {group.row for group in batch.groups}) == ({2}, {3, 4})
