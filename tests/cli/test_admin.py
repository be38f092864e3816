"""The commands that look at a run, called in this process."""

import json
import logging

import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import rolloutd
from rolloutd.cli import logs
from rolloutd.cli.commands import app
from tests.support.cluster import questions, rollouts_of, task
from tests.support.loop import until


@pytest.fixture
def run(cluster):
    def run(*words, live=True):
        address = ["--address", cluster.address] if live else []
        return CliRunner().invoke(app, [*map(str, words), *address], catch_exceptions=False).stdout

    return run


def test_status_and_groups_show_errors_as_plain_text(cluster, run):
    judge = {"name": "plugins:raises", "options": {"text": "[red]\x1b[2J[/oops]"}}
    cluster.start(task(judge=judge), max_rejected_streak=1)
    with pytest.raises(rolloutd.Stalled):
        cluster.batch(1, size=1)

    status, groups = run("status"), run("groups", "--where", '{"status": "failed"}')

    assert "Batch 1 waits for a new call" in status
    assert "[red] [2J[/oops]" in " ".join(status.split())
    assert "1 of 1 groups" in groups
    assert "\x1b" not in status + groups
    assert json.loads(run("status", "--json"))["counts"]["failed"] == 1


def test_status_counts_the_prompts_of_a_dataset_that_has_ended(cluster, run):
    cluster.start(task(rows=4, dataset={"epochs": 1}))
    cluster.batch(1, size=4)
    with pytest.raises(rolloutd.DatasetExhausted):
        cluster.batch(2, size=4)

    assert "Task sums: dataset ended, 4 prompts drawn, 4 groups delivered" in run("status")


def test_save_inspect_and_resume(cluster, run):
    cluster.start(task(judge="plugins:length"))
    cluster.ready_groups(1, 4)
    where = ("--where", '{"group_id": {"$between": [2, 3]}}', "--json")

    saved = json.loads(run("save", "a", "--json"))

    inspected = json.loads(run("inspect", saved["path"], *where, live=False))
    assert (inspected["total"], inspected) == (2, json.loads(run("groups", *where)))
    with pytest.raises(rolloutd.Conflict):
        run("resume", "a")
    assert run("resume", "a", "--replace").endswith("train_step 0, model_step 0, 4 groups\n")
    with pytest.raises(rolloutd.NotFound, match="is no checkpoint"):
        run("inspect", cluster.folder, live=False)


def test_export_gives_the_same_rows_from_a_run_and_a_checkpoint_in_both_formats(
    cluster, run, tmp_path
):
    buffer = cluster.start(task(judge="plugins:length"))
    rollouts = rollouts_of(cluster.batch(1, size=70))
    saved = buffer.save("a", train_step=0)

    assert "wrote 70 groups" in run("export", "--out", tmp_path / "live.jsonl")
    run("export", "--out", tmp_path / "saved.parquet", "--checkpoint", saved.path)

    lines = [json.loads(line) for line in (tmp_path / "live.jsonl").read_text().splitlines()]
    rows = sorted(
        pq.read_table(tmp_path / "saved.parquet").to_pylist(), key=lambda row: row["rollout_id"]
    )
    assert [line["logprobs"] for line in lines] == [r.logprobs.tolist() for r in rollouts]
    for row in rows:
        row["reward_parts"] = dict(row["reward_parts"])
        row["role_rewards"] = dict(row["role_rewards"])
        for key in "messages", "label", "group_metadata", "metadata", "columns":
            row[key] = json.loads(row.pop(f"{key}_json"))
    assert rows == lines
    assert {(r["train_step"], r["group_status"], r["status"]) for r in rows} == {
        (1, "archived", "completed")
    }
    with pytest.raises(rolloutd.InvalidRequest, match=r"\.jsonl or \.parquet"):
        run("export", "--out", tmp_path / "out.csv")


def test_every_delivered_batch_is_written_even_if_the_disk_fails_for_a_while(cluster, tmp_path):
    cluster.configure(retain_batches=1)
    cluster.start_buffer(export={"dir": "out"})
    (obstacle := tmp_path / "out" / cluster.run / ".step-000001.parquet.unfinished").mkdir(
        parents=True
    )
    cluster.start_inference(cluster.add_simulator())
    first = cluster.step(1)

    with pytest.raises(rolloutd.Timeout, match=r"batch 1 to be written to export\.dir"):
        cluster.batch(2, timeout=1)
    obstacle.rmdir()
    cluster.step(2)

    folder = tmp_path / "out" / cluster.run
    until((folder / "step-000002.parquet").exists)
    written = pq.read_table(folder / "step-000001.parquet")["response"].to_pylist()
    assert written == [rollout.response for rollout in rollouts_of(first)]


def test_export_refuses_steps_that_the_buffer_does_not_hold(cluster, run, tmp_path):
    buffer, out = cluster.start(retain_batches=1), tmp_path / "out.jsonl"
    for step in 1, 2:
        cluster.step(step)
    saved = ("--checkpoint", buffer.save("a").path)

    for steps in 1, 3, {"$between": [1, 2]}:
        with pytest.raises(rolloutd.NotFound, match="holds only the batches 2 to 2"):
            run("export", "--out", out, "--where", json.dumps({"train_step": steps}))
    with pytest.raises(rolloutd.NotFound, match="step 2, but the checkpoint holds no batch"):
        run("export", "--out", out, "--where", '{"train_step": 2}', *saved)

    assert not out.exists()
    held = {'{"train_step": 2}': 2, '{"train_step": {"$ne": null}}': 2, '{"train_step": null}': 0}
    for where, count in held.items():
        assert f"wrote {count} groups" in run("export", "--out", out, "--where", where, "--replace")


def test_export_overwrites_no_file_unasked(cluster, run, tmp_path):
    cluster.start(workers=0)

    with pytest.raises(rolloutd.InvalidRequest, match="add --replace"):
        run("export", "--out", tmp_path / "sums.jsonl")

    assert (tmp_path / "sums.jsonl").read_text().count("\n") == 200


def test_a_json_log_line_holds_a_batchs_statistics(cluster, caplog):
    caplog.set_level(logging.INFO, "rolloutd")
    cluster.start()
    batch = cluster.batch(1)

    entries = [json.loads(logs._Json().format(record)) for record in caplog.records]

    (entry,) = [entry for entry in entries if entry.get("train_step") == 1]
    assert (entry["level"], entry["stats"]["produced_tokens"]) == (
        "info",
        batch.stats.produced_tokens,
    )


def test_check_shows_prompts_as_the_model_sees_them_and_finds_a_late_bad_row(
    cluster, run, monkeypatch
):
    monkeypatch.setattr("rolloutd.buffer.datasets.source.CHECKED_AT_START", 1)
    cluster.configure(task(rows=[*questions(3), {"text": "?"}], dataset={"system_prompt": "Sir"}))

    shown = run("check", cluster.write_config(), "--rows", 3, live=False)

    assert "task sums: 4 rows (3 checked), 0 too long" in shown
    assert "label '1'\n  | <s>system: Sir\n  | user: What is 0 + 1?\n  | assistant:\n" in shown
    with pytest.raises(rolloutd.Error, match="line 4: no prompt"):
        run("check", cluster.write_config(), live=False)
