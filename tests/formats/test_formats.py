"""What any release stored opens whole, and the run goes on from it."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.formats import agent_run, history_run, killed_migration, pieces_run
from tests.formats.run import configure, contents
from tests.support.cluster import outside_group
from tests.support.stored_format import CURRENT_FORMAT

FORMATS = sorted(Path(__file__).parent.glob("[0-9]*"))
each_format = pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)


def holds(found, stored):
    """Later releases may add fields."""
    if isinstance(stored, dict):
        return all(holds(found[key], stored[key]) for key in stored)
    if isinstance(stored, list):
        return len(found) == len(stored) and all(map(holds, found, stored))
    return found == stored


def check_it_goes_on(cluster, stored):
    cluster.start_inference(cluster.add_simulator(expert_layers=2))
    cluster.update(3)

    later = [group for step in range(4, 9) for group in cluster.batch(step).groups]

    owed = [("experts", row) for row in range(3, 8)] + [("plain", row) for row in (3, 5, 6, 7)]
    assert sorted((g.task_name, g.row) for g in later if g.task_name != "outside") == owed
    (partial,) = (group for group in stored["groups"] if group["status"] == "aborted")
    (continued,) = (group for group in later if group.group_id == partial["group_id"])
    for before, after in zip(partial["rollouts"], continued.rollouts, strict=True):
        assert after.response_ids[:6].tolist() == before["response_ids"]
        assert after.response_model_steps[:7].tolist() == [0, 0, 0, 1, 1, 1, 3]


def test_the_current_formats_are_recorded():
    assert int(FORMATS[-1].name) == CURRENT_FORMAT


@each_format
def test_a_redis_dump_opens(cluster, start_redis, folder):
    stored = json.loads((folder / "contents.json").read_text())
    shutil.copy(folder / "dump.rdb", cluster.folder)
    cluster.redis_url = start_redis("--dir", str(cluster.folder))
    configure(cluster)

    cluster.start_buffer()

    cluster.until_counts(running=0)
    with pytest.warns(UserWarning, match="is a replay"):
        assert holds(contents(cluster), stored)
    assert cluster.client.put_groups(
        [outside_group(task_name="outside")], request_id="put"
    ).replayed
    check_it_goes_on(cluster, stored)


@pytest.mark.parametrize("folder", FORMATS[:-1], ids=lambda folder: folder.name)
def test_a_migration_that_was_killed_half_way_is_finished(cluster, start_redis, folder):
    stored = json.loads((folder / "contents.json").read_text())
    shutil.copy(folder / "dump.rdb", cluster.folder)
    cluster.redis_url = start_redis("--dir", str(cluster.folder))
    configure(cluster)
    command = [sys.executable, killed_migration.__file__, "buffer", cluster.write_config()]
    assert subprocess.run(command, timeout=100, check=False).returncode == -signal.SIGKILL
    assert {"key" in group for group in cluster.records().values()} == {True, False}

    cluster.start_buffer()

    cluster.until_counts(running=0)
    assert all("key" in group for group in cluster.records().values())
    with pytest.warns(UserWarning, match="is a replay"):
        assert holds(contents(cluster), stored)
    check_it_goes_on(cluster, stored)


@each_format
def test_a_checkpoint_opens(cluster, start_redis, folder):
    stored = json.loads((folder / "contents.json").read_text())
    cluster.redis_url = start_redis()
    configure(cluster)
    shutil.copytree(folder / "checkpoint", cluster.config().checkpoint_folder / "old")
    cluster.start_buffer()

    assert cluster.client.resume("old").train_step == 1

    trained = {summary["group_id"] for summary in stored["summaries"] if summary["train_step"] == 1}
    for part in "summaries", "groups":
        stored[part] = [group for group in stored[part] if group["group_id"] not in trained]
    assert holds(contents(cluster), stored)
    check_it_goes_on(cluster, stored)


def check_the_agents_go_on(cluster, stored):
    cluster.start_inference(agent_run.add_simulator(cluster))
    cluster.update(1)

    (continued,) = cluster.batch(2, size=1).groups

    whole, partial = stored["groups"]
    assert continued.group_id == partial["group_id"]
    for before, after in zip(partial["rollouts"], continued.rollouts, strict=True):
        kept = len(before["response_ids"])
        assert after.response_ids.tolist() == whole["rollouts"][0]["response_ids"]
        assert after.response_mask.tolist() == whole["rollouts"][0]["response_mask"]
        assert after.response_model_steps[:kept].tolist() == before["response_model_steps"]
        assert set(after.response_model_steps[kept:]) == {1}
    assert agent_run.calls(cluster) == [], "no stored call is made again"


@each_format
def test_a_dump_with_turns_and_an_evaluation_opens(cluster, start_redis, folder):
    stored = json.loads((folder / "agents" / "contents.json").read_text())
    shutil.copy(folder / "agents" / "dump.rdb", cluster.folder)
    cluster.redis_url = start_redis("--dir", str(cluster.folder))
    agent_run.configure(cluster)

    cluster.start_buffer()

    assert holds(agent_run.contents(cluster), stored["groups"])
    assert holds(agent_run.evaluation(cluster), stored["evaluation"]), "it needs no worker"
    check_the_agents_go_on(cluster, stored)


@each_format
def test_a_checkpoint_with_turns_opens(cluster, start_redis, folder):
    stored = json.loads((folder / "agents" / "contents.json").read_text())
    cluster.redis_url = start_redis()
    agent_run.configure(cluster)
    shutil.copytree(folder / "agents" / "checkpoint", cluster.config().checkpoint_folder / "old")
    cluster.start_buffer()

    cluster.client.resume("old")

    assert holds(agent_run.contents(cluster), stored["groups"][1:]), "the first was trained on"
    check_the_agents_go_on(cluster, stored)


@each_format
def test_a_dump_with_rollouts_in_pieces_opens(cluster, start_redis, folder):
    stored = json.loads((folder / "pieces" / "contents.json").read_text())
    shutil.copy(folder / "pieces" / "dump.rdb", cluster.folder)
    cluster.redis_url = start_redis("--dir", str(cluster.folder))
    pieces_run.configure(cluster)

    cluster.start_buffer()

    cluster.until_counts(aborted=1)
    assert holds(pieces_run.contents(cluster), stored)
    (recorded_model,) = cluster.client.status().weights_paths
    cluster.start_inference(cluster.add_simulator(model_path=recorded_model))
    (group,) = cluster.batch(1, size=1).groups
    for before, after in zip(stored, group.rollouts, strict=True):
        assert after.response_ids[: len(before["logprobs"])].tolist() == before["response_ids"]
        assert len(after.response_ids) == pieces_run.TOKENS


@pytest.mark.parametrize("folder", FORMATS[1:], ids=lambda folder: folder.name)
@pytest.mark.parametrize("source", ["dump", "checkpoint"])
def test_sequences_and_history_open(cluster, start_redis, folder, source):
    stored = json.loads((folder / "history" / "contents.json").read_text())
    if source == "dump":
        shutil.copy(folder / "history" / "dump.rdb", cluster.folder)
    cluster.redis_url = start_redis("--dir", str(cluster.folder))
    history_run.configure(cluster)
    shutil.copytree(folder / "history" / "checkpoint", cluster.config().checkpoint_folder / "old")

    cluster.start_buffer()
    if source == "checkpoint":
        cluster.client.resume("old")

    assert stored["evaluations"]
    stored.pop("spare_steps", None)  # It tuned the scheduler, and was none of the user's data.
    assert holds(history_run.contents(cluster), stored)
