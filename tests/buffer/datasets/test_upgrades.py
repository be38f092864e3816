"""A change to the reader stops the runs that it affects, and no others."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import rolloutd
from rolloutd.buffer.datasets import maker
from tests.buffer.datasets.reading import open_source, save
from tests.buffer.datasets.runs import CHOICES, configure
from tests.support.cluster import rows_of, task

HERE = Path(__file__).parent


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


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "question", "label"),
    [
        ("plain", "What is 2 + 1?", "3"),
        ("keys", "Which is 2?", 2),
        ("choices", "Which is 2?\n\nA. x\nB. y\nC. z", "C"),
    ],
)
def test_a_run_of_the_first_release_goes_on_from_its_position(
    cluster, stored, name, question, label
):
    stored(name)

    batch = cluster.batch(2)

    assert rows_of(batch) == [2, 3]
    assert (batch.groups[0].messages[0]["content"], batch.groups[0].label) == (question, label)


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
