"""Saving and resuming."""

import json
import resource
import shutil
import threading

import numpy as np
import pyarrow.parquet as pq
import pytest

import rolloutd
from rolloutd.buffer.checkpoints import copying, tables
from rolloutd.buffer.loop.sweeper import Sweeper
from rolloutd.buffer.store.pieces import Pieces
from rolloutd.v1.buffer_pb2 import ResumeCheckpointRequest
from tests.support.cluster import outside_group, rollouts_of, rows_of, task
from tests.support.loop import until

AHEAD = {"strategy": "continuous", "max_staleness": None, "over_sample_threshold": 0}


@pytest.fixture
def folder(cluster):
    return cluster.folder / ".rolloutd" / "checkpoints" / cluster.run


def mixed_state(cluster, spec=None, **production):
    """Rows 0 and 1 are delivered, 2 and 3 are ready, and 4 to 7 run with 5 tokens stored."""
    spec = spec or task(
        rows=12, dataset={"epochs": 1}, sampling={"min_tokens": 10, "max_tokens": 200}
    )
    buffer = cluster.start(spec, **AHEAD, max_buffered_batches=3, lease_s=1, **production)
    cluster.simulator.faults(hold_all_at=5)
    call = cluster.batch_later(1)
    cluster.simulator.until_held(12)
    cluster.simulator.release(0, 1)
    first = call.result()
    cluster.simulator.release(2, 3)
    cluster.until_counts(completed=2, running=4)
    until(lambda: all("tokens" in r for g in cluster.records().values() for r in g["rollouts"]))
    return buffer, first


def finish(cluster, step):
    cluster.simulator.faults()
    batches = []
    while True:
        try:
            batches.append(cluster.batch(step + len(batches)))
        except rolloutd.DatasetExhausted:
            return batches
        cluster.check_tokens(batches[-1])


def same_rollouts(one, other):
    def described(batch):
        rollouts = rollouts_of(batch)
        return [
            {
                key: np.asarray(value).tolist()
                for key, value in vars(thing).items()
                if key not in ("rollouts", "_sequences")
            }
            for thing in (*batch.groups, *rollouts, *(s for r in rollouts for s in r.sequences))
        ]

    return described(one) == described(other)


def test_a_resume_into_an_empty_redis_delivers_each_prompt_once(cluster, start_redis):
    buffer, first = mixed_state(cluster)

    saved = buffer.save("mid")

    assert buffer.status().counts["running"] == 4, "production goes on"
    assert (saved.train_step, saved.model_step, saved.groups) == (1, 0, 6)
    cluster.services.pop().stop()
    cluster.buffers.pop().stop()
    cluster.settings["redis_url"] = cluster.redis_url = start_redis()
    cluster.start_buffer()
    assert buffer.resume("mid") == saved
    cluster.simulators[0:0] = [cluster.add_simulator()]
    cluster.start_inference(cluster.simulator)
    batches = [first, *finish(cluster, 2)]
    assert sorted(row for batch in batches for row in rows_of(batch)) == list(range(12))
    assert rows_of(batches[1]) == [2, 3]
    continued = [
        r for r in cluster.simulator.requests if r["sampling_params"]["max_new_tokens"] == 195
    ]
    assert (len(continued), len(cluster.simulator.requests)) == (8, 16)


def test_a_resume_rewinds_with_the_same_order_and_never_lowers_the_ids(cluster):
    buffer = cluster.start(task(judge="plugins:length"), max_staleness=None)
    cluster.step(1)
    cluster.ready_groups(2, 6)
    buffer.save("one")
    before = [cluster.step(step) for step in (2, 3, 4, 5)]

    buffer.resume("one", replace=True)

    assert buffer.status().model_step == 1
    assert cluster.simulator.state.engine.weights == cluster.weights[1]
    after = [cluster.step(step) for step in (2, 3, 4, 5)]
    assert all(map(same_rollouts, before[:3], after[:3]))
    assert rows_of(after[3]) == rows_of(before[3])
    assert after[3].groups[0].group_id > before[3].groups[-1].group_id


def test_batches_taken_ahead_of_the_saved_step_replay(cluster):
    spec = task(return_routed_experts=True, judge="plugins:length")
    buffer = cluster.start(spec, simulator={"expert_layers": 2}, max_staleness=None)
    cluster.step(1)
    ahead = cluster.batch(2)
    buffer.save("one", train_step=1)
    buffer.start(fresh=True)

    assert buffer.resume("one").train_step == 1

    again = cluster.batch(2)
    assert (again.replayed, again.stats, same_rollouts(again, ahead)) == (True, ahead.stats, True)
    assert rows_of(cluster.batch(3)) == [4, 5]


@pytest.mark.parametrize(
    ("step", "words"),
    [(9, "ahead of the last batch"), (1, "no longer kept"), (-1, "before the run")],
)
def test_a_step_that_could_not_be_replayed_is_refused(cluster, step, words):
    buffer = cluster.start(max_staleness=None, retain_batches=1)
    for earlier in 1, 2, 3:
        cluster.batch(earlier)

    with pytest.raises(rolloutd.Conflict, match=words):
        buffer.save("x", train_step=step)


def test_nothing_that_a_save_needs_is_deleted_while_it_runs(cluster, monkeypatch):
    buffer, _ = mixed_state(cluster, retain_batches=1)
    opened, go_on, open_tables = threading.Event(), threading.Event(), tables.TableWriter

    def slow_disk(folder):
        opened.set()
        assert go_on.wait(20)
        return open_tables(folder)

    monkeypatch.setattr(tables, "TableWriter", slow_disk)
    saving = cluster.threads.submit(buffer.save, "slow")
    assert opened.wait(20)
    delivered = finish(cluster, 2)  # The event loop is free, and all that was saved is deleted.
    go_on.set()

    assert saving.result().groups == 6
    assert len(cluster.stored()) == 2
    buffer.resume("slow", replace=True)
    assert same_rollouts(finish(cluster, 2)[0], delivered[0])


def test_the_files_are_plain_parquet_and_json(cluster, folder):
    buffer, _ = mixed_state(cluster)

    buffer.save("mid")

    groups = pq.read_table(folder / "mid" / "groups.parquet").to_pylist()
    rollouts = pq.read_table(folder / "mid" / "rollouts.parquet").to_pylist()
    assert sorted((g["row"], g["status"]) for g in groups) == [
        *((row, "completed") for row in (2, 3)),
        *((row, "aborted") for row in range(4, 8)),
    ]
    partial = next(rollout for rollout in rollouts if rollout["status"] == "aborted")
    assert (len(partial["response_ids"]), partial["response_mask"]) == (5, [1] * 5)
    assert json.loads((folder / "mid" / "manifest.json").read_text())["format_version"] == 3


def test_files_whose_row_groups_end_at_different_groups_are_read_whole(
    cluster, folder, monkeypatch
):
    monkeypatch.setattr(copying, "_PART_BYTES", 100)
    monkeypatch.setattr(copying, "_part_bytes", lambda _: 100)
    monkeypatch.setattr(tables, "_WHOLE_GROUPS_BYTES", 300)
    buffer = cluster.start({"name": "outside"}, workers=0, max_staleness=None)
    buffer.put_groups(outside_group(rewards=[n, -n, 0.5], prompt_ids=[5] * n) for n in range(1, 10))
    buffer.save("parts")
    saved = cluster.batch(1, size=9)

    buffer.resume("parts", replace=True)
    parts = list(tables.read_whole_groups(folder / "parts"))

    assert same_rollouts(cluster.batch(1, size=9), saved)
    groups, rollouts = (
        pq.read_metadata(folder / "parts" / name).num_row_groups
        for name in (tables.GROUPS_FILE, tables.ROLLOUTS_FILE)
    )
    assert 1 < groups < len(parts) < rollouts
    assert [
        (len(group.prompt_ids) // 4, [rollout.reward for rollout in group.rollouts])
        for part in parts
        for group in part
    ] == [(n, [n, -n, 0.5]) for n in range(1, 10)]


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_only_numbered_names_are_pruned_each_by_its_own_series(cluster, folder):
    cluster.configure()
    cluster.start_buffer(checkpoints={"keep": 2})

    for name in "best", "v1", "best-0.9", "step-1", "step-2", "step-3", "step-2", "step-4", "best":
        cluster.client.save(name)

    assert names_in(folder) == ["best", "best-0.9", "step-2", "step-4", "v1"]
    with pytest.raises(rolloutd.NotFound, match=r"it has v1, best-0\.9, step-2, step-4, best"):
        cluster.client.resume("step-1")


def test_pruning_takes_the_steps_that_the_run_has_gone_back_past_first(cluster, folder):
    buffer = cluster.start()
    for step in range(1, 6):
        cluster.step(step)
        buffer.save(f"step-{step}")
    buffer.resume("step-1", replace=True)
    cluster.restart_buffer()
    cluster.step(2)

    buffer.save("step-02")

    assert names_in(folder) == ["step-02", "step-1", "step-2", "step-4", "step-5"]


def test_a_save_deletes_nothing_that_no_save_wrote(cluster, folder):
    cluster.configure()
    cluster.start_buffer(checkpoints={"keep": 1})
    cluster.client.save("step-1")
    (folder / "step-2").mkdir()
    for name in "step-1", "step-2":
        (folder / name / "model.safetensors").touch()

    with pytest.raises(rolloutd.CheckpointError, match=r"holds model\.safetensors"):
        cluster.client.save("step-2")
    cluster.client.save("step-3")

    assert len(list(folder.glob("*/model.safetensors"))) == 2


def test_added_rows_and_steps_need_replace_though_the_run_holds_no_group(cluster):
    buffer = cluster.start()
    buffer.save("a")
    buffer.add_prompts("sums", [{"question": "Q", "answer": "1"}])
    buffer.start(3, cluster.checkpoint(3))

    with pytest.raises(rolloutd.Conflict, match="holds 3 steps and 1 added rows"):
        buffer.resume("a")


def test_a_crash_while_a_checkpoint_is_replaced_leaves_the_old_one(cluster, folder):
    buffer = cluster.start(workers=0)
    saved = buffer.save("a")
    (folder / "a").rename(folder / ".replaced-a")
    (folder / ".unfinished-x").mkdir()

    assert buffer.resume("a") == saved

    buffer.save("b")
    assert sorted(path.name for path in folder.iterdir()) == ["a", "b"]


@pytest.mark.parametrize("name", ["../up", "/etc", "a/b", "..", ".hidden", "", "a\n", "x" * 101])
def test_a_name_cannot_leave_the_folder(cluster, name):
    buffer = cluster.start(workers=0)

    for call in buffer.save, buffer.resume:
        with pytest.raises(rolloutd.InvalidRequest, match="letters, digits"):
            call(name)


def flip_a_bit(data):
    return data[:100] + bytes([data[100] ^ 1]) + data[101:]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("file", "damage", "words"),
    [
        ("rollouts.parquet", lambda data: data[:-9], "rollouts.parquet has .* bytes, not"),
        ("groups.parquet", flip_a_bit, "groups.parquet does not match its checksum"),
        ("groups.parquet", None, "cannot read groups.parquet"),
        ("manifest.json", lambda data: data[:200], "manifest.json: .*truncated"),
        ("manifest.json", lambda d: d.replace(b'"position": 2', b'"position": 3'), "checksum"),
        ("manifest.json", lambda d: d.replace(b'version": 3', b'version": 4'), "in format 4"),
    ],
)
def test_a_damaged_checkpoint_changes_nothing(cluster, folder, file, damage, words):
    buffer = cluster.start()
    cluster.step(1)
    buffer.save("a")
    cluster.step(2)
    path, before = folder / "a" / file, cluster.stored()
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()

    with pytest.raises(rolloutd.CheckpointError, match=words):
        buffer.resume("a", replace=True)

    assert (cluster.stored(), buffer.status().model_step) == (before, 2)


def test_a_full_disk_fails_the_save_and_keeps_the_older_checkpoint(cluster, folder):
    long = {"median_tokens": 10**6, "speedup": 10_000}
    buffer = cluster.start(task(sampling={"max_tokens": 20_000}), simulator=long)
    older = buffer.save("a")
    cluster.batch(1, size=8)
    unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)

    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, unlimited[1]))
    try:
        with pytest.raises(rolloutd.CheckpointError, match=r"cannot write.*File too large"):
            buffer.save("a", train_step=0)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)

    assert [path.name for path in folder.iterdir()] == ["a"]
    assert buffer.resume("a", replace=True) == older


def test_a_run_that_holds_anything_needs_replace_and_a_retry_rewinds_only_once(cluster):
    buffer = cluster.start(max_staleness=None)
    cluster.ready_groups(1, 2)
    buffer.save("a")
    with pytest.raises(rolloutd.Conflict, match=r"holds 2 groups.*replace=True"):
        buffer.resume("a")
    buffer.put_groups([outside_group()])  # Its receipt has a request id too.
    request = ResumeCheckpointRequest(name="a", request_id="same", replace=True)

    buffer._connection.call("ResumeCheckpoint", request, 20)
    assert rows_of(cluster.batch(1)) == [0, 1]
    buffer._connection.call("ResumeCheckpoint", request, 20)

    assert buffer.status().train_step == 1


def test_weights_that_have_moved_change_nothing_until_their_path_is_given(cluster):
    buffer = cluster.start()
    cluster.step(1)
    buffer.save("a")
    cluster.step(2)
    before = cluster.stored()
    cluster.weights[1] = str(shutil.move(cluster.weights[1], cluster.folder / "moved"))

    with pytest.raises(rolloutd.WeightsRejected):
        buffer.resume("a", replace=True)
    assert cluster.stored() == before

    buffer.resume("a", replace=True, weights_path=cluster.weights[1])
    assert rows_of(cluster.step(2)) == [2, 3]


def test_a_crash_in_the_middle_of_a_resume_leaves_the_old_state(cluster, monkeypatch):
    buffer = cluster.start(max_staleness=None)
    cluster.ready_groups(1, 2)
    buffer.save("a")
    cluster.step(1)
    until(lambda: not cluster.unnamed())
    before, write = cluster.stored(), Pieces.write

    async def write_and_lose_the_run(self, pieces, **options):
        await write(self, pieces, **options)
        if any(name != "prompt" for named in pieces.values() for name in named):
            await self._database.records.delete(f"rolloutd:{{{cluster.run}}}:owner")
            raise rolloutd.Error("crashed")

    with monkeypatch.context() as patch:
        patch.setattr(Pieces, "write", write_and_lose_the_run)
        patch.setattr(Sweeper, "_discard", lambda *_: None)  # It is as good as dead.
        with pytest.raises(rolloutd.Error, match="crashed"):
            buffer.resume("a", replace=True)
        assert sum(map(len, cluster.unnamed().values())) == 6
    cluster.restart_buffer()

    assert buffer.status().train_step == 1
    assert cluster.stored() == before
    until(lambda: not cluster.unnamed())
