"""With `export.include`, filtered and failed groups are written to files too."""

import json

import pytest

import rolloutd
from tests.support.cluster import task
from tests.support.loop import until

PICKY = {
    "judge": {"name": "plugins:fails_while_flagged"},
    "filter": {"name": "plugins:every_nth_row", "options": {"n": 5}},
}


@pytest.fixture
def exporting(cluster, monkeypatch):
    monkeypatch.setattr("rolloutd.buffer.rules.rejected.GROUPS_KEPT", 1)
    (cluster.folder / "busy").touch()

    def start(*include, **production):
        cluster.configure(task(**PICKY), max_staleness=None, **production)
        cluster.settings["export"] = {"dir": "out", "format": "jsonl", "include": list(include)}
        cluster.start_buffer()
        cluster.start_inference(cluster.add_simulator())
        return cluster.folder / "out" / cluster.run / "rejected"

    return start


def exported(folder):
    files = sorted(folder.glob("[!.]*.jsonl"))
    lines = [json.loads(line) for path in files for line in path.read_text().splitlines()]
    return sorted((line["row"], line["group_status"]) for line in lines)[::2]


@pytest.mark.slow
def test_every_rejected_group_is_written_once_though_the_disk_fails_for_a_while(cluster, exporting):
    folder = exporting("filtered", "failed")
    folder.parent.mkdir(parents=True, exist_ok=True)
    folder.touch()  # No file can be written in it.
    cluster.batch(1, size=3)
    cluster.restart_buffer()
    assert cluster.client.status().counts["filtered"] == 7

    folder.unlink()

    cluster.until_counts(filtered=1)
    assert exported(folder) == [(1, "failed"), *((n, "filtered") for n in (2, 3, 4, 6, 7, 8, 9))]


def test_a_run_that_fills_no_batch_still_writes_them_and_only_those_asked_for(cluster, exporting):
    folder = exporting("failed", max_rejected_streak=3)
    cluster.batch(1, size=1)

    with pytest.raises(rolloutd.Stalled):
        cluster.batch(2, size=1)

    assert until(lambda: exported(folder)) == [(1, "failed")]
