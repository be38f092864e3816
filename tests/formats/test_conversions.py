"""What the recorded runs do not hold, written as the earlier releases wrote it."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from redis import Redis

from rolloutd.buffer.checkpoints import manifest
from rolloutd.buffer.old_formats import digests, journals
from rolloutd.buffer.state.ledger import Ledger
from rolloutd.buffer.state.records import RunRecord, TaskRecord, Weights
from rolloutd.buffer.store.keys import Keys
from rolloutd.config import Config
from rolloutd.config.fingerprint import OF_FILE, of_evaluation
from rolloutd.core.payloads import read_stored
from rolloutd.v1 import rollout_pb2 as pb
from tests.formats import agent_run
from tests.formats.run import configure

FIRST = Path(__file__).parent / "1"
TURN, FAILED = {"turn": 3, "finish": "stop"}, {"call": 1, "error": "no"}
BARE = {"call": 0, "result": "Again."}
WRAPPED = {"call": 0, "result": {"reply": "Again.", "metadata": {}}}
REPLIES = [TURN, {"reply": 5}, BARE, {"reply": 8}]
ONE_REPLY = [TURN, {"reply": 8}, BARE]


@pytest.mark.parametrize(
    ("agent", "old", "new"),
    [
        ("multi_turn#1", [TURN, BARE, FAILED], [TURN, WRAPPED, FAILED]),
        ("own:agent", [TURN, BARE], [TURN, BARE]),
        ("own:agent", REPLIES, ONE_REPLY),
        ("tool", [{"reply": 2}, TURN, {"reply": 5}], [{"reply": 2}, TURN, {"reply": 5}]),
    ],
)
def test_a_journal_is_converted_once_for_the_agent_that_wrote_it(agent, old, new):
    config = Config(model="m", tasks=[{"name": "t"}])
    run = RunRecord(Weights.new("r", 0, ""), tasks={"t": TaskRecord(fingerprint={"agent": agent})})
    rollout = pb.Rollout(journal=map(json.dumps, old))

    changes = [journals.convert(run, config, "t", rollout) for _ in range(2)]

    assert list(map(json.loads, rollout.journal)) == new
    assert changes == [old != new, False]


def stored_journals(cluster):
    keys = Keys(cluster.run)
    with Redis.from_url(cluster.redis_url) as redis:
        found = [
            redis.hget(keys.pieces + group["key"], rollout["payload"])
            for group in cluster.records().values()
            if group["status"] == "aborted"
            for rollout in group["rollouts"]
        ]
    return [list(map(json.loads, read_stored([data], 0).journal)) for data in found]


def test_journals_in_redis_are_converted_as_the_run_is_opened(cluster, start_redis):
    shutil.copy(FIRST / "agents" / "dump.rdb", cluster.folder)
    cluster.redis_url = start_redis("--dir", str(cluster.folder))
    agent_run.configure(cluster)
    (group,) = (group for group in cluster.records().values() if group["status"] == "aborted")
    with Redis.from_url(cluster.redis_url) as redis:
        key = f"{Keys(cluster.run).prefix}payload:{group['group_id']}"
        for own in group["rollouts"]:
            rollout = pb.Rollout.FromString(redis.hget(key, own["payload"]))
            rollout.journal[:] = map(json.dumps, REPLIES)
            redis.hset(key, own["payload"], rollout.SerializeToString())

    cluster.start_buffer()

    cluster.until_counts(aborted=1)
    assert stored_journals(cluster) == [ONE_REPLY] * 2


def test_journals_in_a_checkpoint_are_converted_as_it_is_resumed(cluster, start_redis):
    cluster.redis_url = start_redis()
    agent_run.configure(cluster)
    folder = cluster.config().checkpoint_folder / "old"
    shutil.copytree(FIRST / "agents" / "checkpoint", folder)
    table = pq.read_table(path := folder / "rollouts.parquet")
    column = pa.array([list(map(json.dumps, REPLIES))] * len(table))
    pq.write_table(table.drop_columns("journal").append_column("journal", column), path)
    saved = manifest.read_manifest(folder)
    saved.files[path.name] = manifest.measure(path)
    manifest.write_manifest(folder, saved)
    cluster.start_buffer()

    cluster.client.resume("old")

    assert stored_journals(cluster) == [ONE_REPLY] * 2


def test_old_batches_learn_their_drawn_prompts_and_outlast_an_old_checkpoint(cluster, start_redis):
    shutil.copy(FIRST / "dump.rdb", cluster.folder)
    cluster.redis_url = start_redis("--dir", str(cluster.folder))
    configure(cluster)
    shutil.copytree(FIRST / "checkpoint", cluster.config().checkpoint_folder / "old")

    def drawn():
        with Redis.from_url(cluster.redis_url) as redis:
            batches = map(json.loads, redis.hvals(Keys(cluster.run).history))
        return {batch["train_step"]: sum(batch["drawn"].values()) for batch in batches}

    cluster.start_buffer()
    cluster.client.pause_produce()
    assert drawn() == {1: 2, 2: 2, 3: 2}

    cluster.client.resume("old", replace=True)
    assert drawn() == {1: 2, 2: 2, 3: 2}


def test_an_evaluation_that_counted_no_files_is_still_the_last_one():
    task = {"name": "e", "dataset": {"path": "-"}}
    config = Config(model="m", tasks=[{"name": "t"}], eval_tasks=[task])
    parts = {"judge": "own:judge", f"judge{OF_FILE}own.py": "1"}
    old = of_evaluation(config.eval_tasks[0], {"judge": "own:judge"}) + " version"
    run = RunRecord(Weights.new("r", 0, ""), evaluated=old, evaluated_before={"e": old})
    ledger = Ledger(config, run)
    ledger.fingerprints = {"e": parts}

    digests.rename(run, ledger)

    new = of_evaluation(config.eval_tasks[0], parts) + " version"
    assert new != old
    assert (run.evaluated, run.evaluated_before) == (new, {"e": new})
