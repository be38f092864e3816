"""A real run keeps every finished rollout once, and no batch ever waits for that."""

import contextlib
import signal
from collections import Counter

import psutil
import pytest
import redis

from rolloutd.buffer.rules import history
from rolloutd.buffer.state.ledger import Ledger
from rolloutd.buffer.state.records import GroupRecord, RolloutRecord, RunRecord, Weights
from rolloutd.buffer.state.status import Status
from rolloutd.config import Config
from rolloutd.history.store import Store
from rolloutd.v1.worker_pb2 import Report
from tests.support.cluster import outside_group, rollouts_of, task
from tests.support.history import rows_in, settled, writing_processes
from tests.support.loop import until
from tests.support.s3 import s3_server

OWN = """
import pathlib

async def act(context):
    await context.generate()
    if context.group.row == 0 and not (flag := pathlib.Path(__file__).with_name("tried")).exists():
        flag.touch()
        raise ValueError("unlucky")

def score(context):
    return 1 / (context.group.row - 1)

def keep(context):
    return context.group.row != 2
"""


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr("rolloutd.buffer.operations.historian.PAUSE_S", 0.05)


def start(cluster, *tasks, history=None, **production):
    cluster.configure(*tasks or [{"name": "outside"}], **{"max_staleness": None} | production)
    cluster.settings["history"] = history or {}
    cluster.start_buffer()
    if tasks:
        cluster.start_inference(cluster.add_simulator())


def put_step(cluster, step):
    cluster.client.put_groups([outside_group()])
    return cluster.batch(step, size=1)


def steps_in(found):
    return [row["train_step"] for row in found][::2]


def test_every_end_of_a_rollout_is_kept_with_the_steps_figures(cluster):
    (cluster.folder / "own.py").write_text(OWN)
    own = task(agent="own:act", judge="own:score", filter="own:keep")
    start(cluster, own, eval_tasks=[task("held_out", rows=1, judge="plugins:constant")])

    with pytest.warns(UserWarning, match="replace one that failed"):
        batch = cluster.batch(1)
    cluster.client.evaluate()

    found, notes = settled(cluster)
    ends = Counter((row["outcome"], row["row"]) for row in found)
    assert ends.pop(("replaced", 1)) >= 2
    expected = [
        ("delivered", 0),
        ("delivered", 3),
        ("failed", 1),
        ("filtered", 2),
        ("evaluated", 0),
    ]
    assert ends == dict.fromkeys(expected, 2) | {("replaced", 0): 1}
    delivered = {row["rollout_id"]: row for row in found if row["outcome"] == "delivered"}
    for rollout in rollouts_of(batch):
        row = delivered[rollout.rollout_id]
        assert (row["train_step"], row["group_status"]) == (1, "completed")
        assert (row["answer"], row["reward"]) == (rollout.answer, rollout.reward)
        assert row["logprobs"] == rollout.logprobs.tolist()
    (tried,) = [row for row in found if (row["outcome"], row["row"]) == ("replaced", 0)]
    assert "unlucky" in tried["error"]
    assert tried["response"]
    assert tried["session_id"] != delivered[tried["rollout_id"]]["session_id"]
    assert [step.stats["reward_mean"] for step in notes.steps] == [batch.stats.reward_mean]
    assert [one.result["metrics"]["accuracy"] for one in notes.evaluations] == [1]
    until(lambda: not cluster.unnamed())


@pytest.mark.slow
def test_rewinds_open_branches_and_overwrite_nothing(cluster):
    start(cluster, task())
    cluster.step(1)
    cluster.client.save("one")
    cluster.step(2)
    cluster.client.start(model_step=1, path=cluster.weights[1])
    cluster.step(2)
    cluster.client.resume("one", replace=True)
    cluster.step(2)
    cluster.client.start(fresh=True)
    cluster.step(1)

    found, notes = settled(cluster)

    first, rewound, resumed, fresh = notes.branches.values()
    assert [one.parent for one in notes.branches.values()] == [None, *[first.branch] * 2, None]
    steps = [(first, 1), (first, 2), (rewound, 2), (resumed, 2), (fresh, 1)]
    steps = [(one.branch, step) for one, step in steps]
    assert Counter((row["branch"], row["train_step"]) for row in found) == dict.fromkeys(steps, 4)
    assert [(one.branch, one.train_step) for one in notes.steps] == steps


@pytest.mark.slow
def test_a_failing_disk_costs_the_oldest_rollouts_loudly_and_no_batch(cluster, monkeypatch, caplog):
    monkeypatch.setattr(history, "MOST_GROUPS", 3)
    (cluster.folder / "disk").touch()  # No folder can be made in it.
    start(cluster, history={"dir": "disk"}, retain_batches=1)
    put_step(cluster, 1)
    assert str(cluster.folder / "disk") in until(lambda: cluster.client.status().history_error)
    with pytest.warns(UserWarning, match="incomplete: cannot write the history"):
        assert cluster.client.search("x").incomplete

    for step in range(2, 6):
        put_step(cluster, step)
    until(lambda: cluster.client.status().history_lost_rollouts == 4)
    metrics = cluster.metrics()
    assert metrics["rolloutd_history_failing",] == 1
    assert metrics["rolloutd_history_lost_rollouts_total",] == 4
    assert "the history has lost" in caplog.text
    (cluster.folder / "disk").unlink()

    found, notes = settled(cluster)
    assert len(set(steps_in(found))) == 3
    assert sum(loss.rollouts for loss in notes.losses) == 4
    assert [step.train_step for step in notes.steps] == [1, 2, 3, 4, 5]
    assert cluster.client.status().history_error is None
    with pytest.warns(UserWarning, match="incomplete: 4 rollouts were lost"):
        cluster.client.search("x")
    until(lambda: not cluster.unnamed())


@pytest.mark.slow
def test_kills_and_changes_of_leader_leave_each_rollout_once(cluster):
    start(cluster, retain_batches=1)
    for step in range(1, 13):
        put_step(cluster, step)
        if step % 4 == 1:
            settled(cluster)
        elif step % 4 == 2:
            for process in writing_processes():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.SIGKILL)
        elif step % 4 == 3:
            cluster.restart_buffer()  # It writes its backlog, and leaves that in Redis as well.

    found, notes = settled(cluster)
    assert steps_in(found) == [step.train_step for step in notes.steps] == list(range(1, 13))
    assert not notes.losses


@pytest.mark.slow
def test_helpers_share_a_large_job_and_may_be_killed(cluster, monkeypatch):
    monkeypatch.setattr("rolloutd.buffer.operations.historian.PART_BYTES", 200)
    start(cluster, history={"writers": 2}, retain_batches=1)
    delivered = []

    def step(number):
        cluster.client.put_groups([outside_group() for _ in range(12)])
        delivered.extend(r.rollout_id for r in rollouts_of(cluster.batch(number, size=12)))

    step(1)
    settled(cluster)
    helpers = writing_processes("helpers")
    assert len(helpers) == 2
    helpers[0].suspend()
    helpers[1].suspend()
    step(2)
    for helper in helpers:
        helper.kill()
    step(3)

    found, notes = settled(cluster)
    assert [row["rollout_id"] for row in found] == delivered
    assert ([one.train_step for one in notes.steps], notes.losses) == ([1, 2, 3], [])
    cluster.buffers.pop().stop()
    assert not writing_processes("helpers")


@pytest.mark.filterwarnings("ignore:.*replace one that failed")
def test_a_replaced_try_that_redis_lost_before_it_was_reported_is_written_again(
    cluster, monkeypatch
):
    monkeypatch.setattr("rolloutd.buffer.loop.nodes._REPORTS_PER_S", 0)
    (cluster.folder / "own.py").write_text(OWN)
    start(cluster, task(agent="own:act", group_size=1, sampling={"min_tokens": 9}), lease_s=1)
    cluster.simulator.faults(hold_next_at=[10**6, 5])
    waiting = cluster.batch_later(1, size=1)
    cluster.simulator.until_held(1)
    group = cluster.records()[1]
    key, token = f"rolloutd:{cluster.run}:pieces:{group['key']}", group["lease"]["token"]
    with redis.Redis.from_url(cluster.redis_url) as client:
        (tried,) = until(lambda: Report.FromString(client.hget(key, token) or b"").replaced)
        assert client.hdel(key, tried.stored.name)
    cluster.client.pause_produce()
    cluster.client.continue_produce()
    waiting.result()

    found, notes = settled(cluster)

    assert notes.losses == []
    assert [(row["outcome"], bool(row["response"])) for row in found] == [
        ("replaced", True),
        ("delivered", True),
    ]


@pytest.mark.slow
def test_a_stuck_writer_holds_up_no_batch_and_a_stop_writes_what_is_left(cluster):
    start(cluster, retain_batches=1)
    put_step(cluster, 1)
    settled(cluster)
    (writer,) = writing_processes()
    writer.suspend()
    for step in 2, 3, 4:
        put_step(cluster, step)

    cluster.buffers.pop().stop()

    assert steps_in(rows_in(cluster.config().history_location)) == [1, 2, 3, 4]
    assert not writing_processes()


@pytest.mark.slow
def test_a_group_that_cannot_be_read_is_lost_alone(cluster):
    start(cluster)
    cluster.client.put_groups([outside_group(), outside_group()])
    with redis.Redis.from_url(cluster.redis_url) as client:
        record = cluster.records()[1]
        client.hset(f"rolloutd:{cluster.run}:pieces:{record['key']}", record["prompt"], b"\xff")
    cluster.client.start(fresh=True)

    found, notes = settled(cluster)

    assert {(row["group_id"], row["outcome"], row["origin"]) for row in found} == {
        (2, "discarded", "put")
    }
    assert [loss.rollouts for loss in notes.losses] == [2]
    assert cluster.client.status().history_lost_rollouts == 2


def test_turning_it_off_frees_what_waited_for_it(cluster):
    (cluster.folder / "disk").touch()
    start(cluster, history={"dir": "disk"}, retain_batches=1)
    put_step(cluster, 1)
    put_step(cluster, 2)
    cluster.settings["history"] = None

    cluster.restart_buffer()

    with redis.Redis.from_url(cluster.redis_url) as client:
        until(lambda: len(client.keys(f"rolloutd:{cluster.run}:pieces:*")) == 1)
    assert not writing_processes()


def test_a_full_redis_or_too_many_bytes_cost_only_what_the_run_no_longer_holds(monkeypatch):
    ledger = Ledger(Config(model="m", tasks=[{"name": "t"}]), RunRecord(Weights.new("r", 0, "")))
    for number in 1, 2, 3:
        rollouts = (RolloutRecord(number, 1, payload="p", size=100),)
        ledger.put(GroupRecord(number, "t", Status.FILTERED, "q", 0, rollouts, key=str(number)))
    ledger.delete(2)
    ledger.delete(3)
    now = max(entry.ended.at for entry in ledger.backlog.entries.values() if entry.ended)

    def lost(at):
        return [entry.ended.group.group_id for entry in history.past_bound(ledger, at, ())]

    assert lost(now + 60) == []
    monkeypatch.setattr(history, "MOST_BYTES", 150)
    ledger.redis_full = True
    assert lost(now) == [2]
    assert lost(now + 60) == [2, 3]


@pytest.mark.deploy
def test_it_is_kept_in_s3_within_its_bound_through_a_restart_and_an_outage(cluster, monkeypatch):
    with s3_server(cluster.folder, monkeypatch) as server:
        start(cluster, task(group_size=16), history={"dir": "s3://runs/team", "max_gb": 200e-6})
        for step in range(1, 9):
            cluster.batch(step, size=16)
            settled(cluster)
        cluster.restart_buffer()
        server.send_signal(signal.SIGSTOP)
        cluster.batch(9)
        server.send_signal(signal.SIGCONT)

        found, notes = settled(cluster)

        assert [step.train_step for step in notes.steps] == list(range(1, 10))
        assert len({row["rollout_id"] for row in found}) == len(found)
        assert sum(row["weight"] for row in found) == pytest.approx(8 * 256 + 32)
        assert found[0]["response_ids"] is None
        assert sum(file.size for file in Store(f"s3://runs/team/{cluster.run}").files()) < 200_000
        cluster.buffers.pop().stop()
