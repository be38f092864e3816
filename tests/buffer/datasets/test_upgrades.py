"""A newer reader never changes the prompts of a run in silence, and stops no run without cause."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import rolloutd
from rolloutd.buffer.datasets import maker
from rolloutd.buffer.datasets.revisions import Revision
from rolloutd.buffer.state.records import READER_VERSION, Cursor
from rolloutd.model.files import load_model_files
from tests.buffer.datasets.layouts import tool
from tests.buffer.datasets.reading import groups_of, open_source, reading_of, save
from tests.buffer.datasets.runs import CHOICES, configure
from tests.support.cluster import rows_of, task

HERE = Path(__file__).parent
RECORDED = [
    pytest.param(int(path.parent.name), file, id=f"{path.parent.name}-{file['name']}")
    for path in sorted(HERE.glob("[0-9]*/rows.jsonl"))
    for file in map(json.loads, path.read_text().splitlines())
]


def test_the_readers_version_is_that_of_its_last_revision():
    assert max(revision.version for revision in Revision) == READER_VERSION


@pytest.mark.parametrize(("version", "file"), RECORDED)
def test_a_run_stops_exactly_if_its_rows_read_differently(model, tmp_path, version, file):
    source = open_source(save(tmp_path / file["name"], file["rows"]), model, **file["settings"])
    today = [reading_of(g, model) | {"metadata": g.metadata} for g in groups_of(source)]

    prompts, cursor = source.draw(Cursor(epoch=1, reader_version=version), 10)

    assert bool(cursor.stopped_by) == (today != file["read"]) == (not prompts)
    for new, old in zip(today, file["read"], strict=True):
        assert new["metadata"].items() >= old["metadata"].items()


def test_a_run_stops_if_its_prompts_gain_the_tools_that_the_template_dropped(model_dir, tmp_path):
    files = load_model_files(str(model_dir))
    files.tokenizer.chat_template = "{{ messages[0].tools }}" + files.tokenizer.chat_template
    rows = [{"prompt": "Q", "tools": [tool("clock")]}]
    source = open_source(save(tmp_path / "a.jsonl", rows), files)

    assert "clock" in reading_of(groups_of(source)[0], files)["text"]
    assert "lists the tools" in source.draw(Cursor(epoch=1), 1)[1].stopped_by


@pytest.fixture(params=["redis", "checkpoint"])
def stored(request, cluster, start_redis):
    """Opens a run that the first release stored."""

    def stored(name):
        if request.param == "redis":
            shutil.copy(HERE / "1" / "dump.rdb", cluster.folder)
        cluster.redis_url = start_redis("--dir", str(cluster.folder))
        configure(cluster, name)
        shutil.copytree(HERE / "1" / "checkpoints", cluster.config().checkpoint_folder)
        cluster.start_buffer()
        if request.param == "checkpoint":
            cluster.client.resume(name)
        cluster.start_inference(cluster.add_simulator())
        cluster.update(1)
        return cluster.client

    return stored


@pytest.mark.parametrize(
    ("name", "question", "label"), [("plain", "What is 2 + 1?", "3"), ("keys", "Which is 2?", 2)]
)
def test_a_stored_run_whose_rows_read_the_same_goes_on(cluster, stored, name, question, label):
    stored(name)

    batch = cluster.batch(2)

    assert rows_of(batch) == [2, 3]
    assert (batch.groups[0].messages[0]["content"], batch.groups[0].label) == (question, label)


def test_a_stored_run_whose_rows_read_differently_waits_for_a_decision(cluster, stored):
    buffer = stored("choices")
    words = r"reads rows differently .*sums\.jsonl, line 1: the choices .* accept_changes\(\)"

    for _ in range(2):
        with pytest.raises(rolloutd.Conflict, match=words):
            cluster.batch(2)
        cluster.restart_buffer()
    assert "reads rows differently" in buffer.status().waiting_for
    assert cluster.simulator.requests == []

    buffer.accept_changes()
    cluster.restart_buffer()

    assert [(group.row, group.label) for group in cluster.batch(2).groups] == [(2, "C"), (3, "C")]


def test_a_row_beyond_those_checked_at_the_start_stops_a_run_before_it_is_drawn(
    model, tmp_path, monkeypatch
):
    monkeypatch.setattr("rolloutd.buffer.datasets.source.CHECKED_AT_START", 1)
    source = open_source(save(tmp_path / "a.jsonl", [{"prompt": "Q"}] * 2 + CHOICES), model)

    prompts, cursor = source.draw(Cursor(position=1), 1)
    assert (len(prompts), cursor) == (1, Cursor(position=2))

    prompts, cursor = source.draw(cursor, 1)
    assert (prompts, cursor.position) == ([], 2)
    assert "a.jsonl, line 3: the choices" in cursor.stopped_by


def test_accepting_another_change_does_not_accept_the_new_reading(cluster, stored):
    buffer = stored("choices")
    cluster.restart(task(rows=CHOICES, dataset={"system_prompt": "Sir"}), max_staleness=None)

    buffer.accept_changes()

    with pytest.raises(rolloutd.Conflict, match="reads rows differently"):
        cluster.batch(2)
    buffer.start(fresh=True)
    assert [group.label for group in cluster.batch(1).groups] == ["C", "C"]


def test_any_later_change_of_the_reader_stops_a_run(cluster, monkeypatch):
    buffer, today = cluster.start(task(rows=CHOICES), max_staleness=None), maker.read_row
    cluster.batch(1)
    cluster.restart_buffer()
    assert rows_of(cluster.batch(2)) == [2, 3]

    monkeypatch.setattr(maker, "read_row", lambda *row: replace(today(*row), label="better"))
    cluster.restart_buffer()

    with pytest.raises(rolloutd.Conflict, match=r"reads rows differently .* task sums"):
        cluster.batch(3)
    buffer.accept_changes()
    assert [group.label for group in cluster.batch(3).groups] == ["better", "better"]


@pytest.mark.parametrize(
    "setting",
    [
        {"prompt_template": "{question}"},
        {"choices_key": "choices"},
        {"choice_label": "number"},
        {"continue_final_message": True},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_each_setting_of_the_reader_is_part_of_the_datasets_fingerprint(model, tmp_path, setting):
    path = save(tmp_path / "a.jsonl", CHOICES)

    before, after = open_source(path, model), open_source(path, model, **setting)

    assert before.fingerprint()["dataset"] != after.fingerprint()["dataset"]
