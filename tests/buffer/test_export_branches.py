"""After a start or a resume, the exports' top level holds one branch, and no file is lost."""

import itertools
import json
from pathlib import Path

import pytest

import rolloutd
from tests.support.cluster import task
from tests.support.loop import until


@pytest.fixture
def exporting(cluster):
    def start(spec=None, **export):
        cluster.configure(spec or task())
        cluster.settings["export"] = {"dir": "out", "format": "jsonl"} | export
        cluster.start_buffer()
        cluster.start_inference(cluster.add_simulator())
        return cluster.folder / "out" / cluster.run

    return start


def ids_in(files):
    return [{json.loads(line)["group_id"] for line in f.read_text().splitlines()} for f in files]


def top_level(folder):
    return ids_in(sorted(folder.glob("step-*")))


def steps(cluster, *numbers):
    return [{group.group_id for group in cluster.step(step).groups} for step in numbers]


def test_a_rewind_moves_the_later_steps_aside_and_a_resume_brings_them_back(cluster, exporting):
    folder, buffer = exporting(), cluster.client
    first = steps(cluster, 1, 2, 3)
    buffer.save("first")

    buffer.start(1, cluster.weights[1])
    assert top_level(folder) == first[:1]
    second = steps(cluster, 2)
    buffer.start(fresh=True)
    assert top_level(folder) == []
    third = steps(cluster, 1)
    buffer.resume("first", replace=True)
    assert top_level(folder) == first
    first += steps(cluster, 4)

    until(lambda: top_level(folder) == first)
    assert sorted(ids_in(folder.rglob("*.jsonl")), key=min) == sorted(
        first + second + third, key=min
    )


@pytest.mark.slow
def test_a_run_on_another_redis_overwrites_no_file_of_its_name(cluster, exporting, start_redis):
    folder = exporting()
    steps(cluster, 1, 2)
    until((folder / "step-000002.jsonl").exists)
    earlier = {path.read_text() for path in folder.glob("step-*")}
    cluster.buffers.pop().stop()
    cluster.redis_url = cluster.settings["redis_url"] = start_redis()
    cluster.start_buffer()

    batch = cluster.batch(1, size=3)

    until(lambda: top_level(folder) == [{group.group_id for group in batch.groups}], timeout=5)
    assert earlier < {path.read_text() for path in folder.rglob("*.jsonl")}


def test_rejected_groups_leave_with_the_steps_that_rejected_them(cluster, exporting):
    picky = task(filter={"name": "plugins:every_nth_row", "options": {"n": 2}})
    folder = exporting(picky, include=["filtered"])

    def rows(pattern):
        lines = (line for file in folder.glob(pattern) for line in file.read_text().splitlines())
        return sorted({json.loads(line)["row"] for line in lines})

    steps(cluster, 1, 2)
    cluster.client.start(1, cluster.weights[1])

    assert (rows("rejected/*.jsonl"), rows("_branches/*/rejected/*.jsonl")) == ([1], [3, 5])


@pytest.mark.parametrize("rewind", ["start", "resume"])
def test_a_rewind_is_refused_while_it_would_lose_a_batch_that_has_no_file(
    cluster, exporting, rewind
):
    folder, buffer = exporting(), cluster.client
    buffer.save("empty")
    (obstacle := folder / ".step-000001.jsonl.unfinished").mkdir(parents=True)
    taken = steps(cluster, 1)
    go_back = buffer.start if rewind == "start" else lambda: buffer.resume("empty", replace=True)

    with pytest.raises(rolloutd.Conflict, match="cannot be written"):
        go_back()
    obstacle.rmdir()
    go_back()

    assert (top_level(folder), ids_in(folder.rglob("*.jsonl"))) == ([], taken)


def test_a_kill_at_any_rename_leaves_one_branch_on_top_and_loses_no_file(tmp_path, monkeypatch):
    from rolloutd.buffer.operations.export_folder import ExportFolder
    from rolloutd.buffer.state.branches import branched

    def dying(rename):
        def call(*arguments):
            if next(renames) == survived:
                raise KeyboardInterrupt
            return rename(*arguments)

        return call

    def on_top():
        return [path.read_text() for path in sorted(root.glob("step-*"))]

    old, new = ["old 1", "old 2", "old 3", "old 4"], ["old 1", "new 2", "new 3"]
    for survived in range(6):
        (root := tmp_path / str(survived)).mkdir()
        for step, text in enumerate(old, 1):  # As a release with no branches wrote them.
            (root / f"step-{step:06}.jsonl").write_text(text)
        (folder := ExportFolder(root, "jsonl")).follow(branched((), 2))
        for step, text in enumerate(new[1:], 2):
            folder.batch_path(step).write_text(text)
        resumed, renames = branched((), 5), itertools.count()

        with monkeypatch.context() as patch:
            patch.setattr(Path, "rename", dying(Path.rename))
            patch.setattr(Path, "replace", dying(Path.replace))
            with pytest.raises(KeyboardInterrupt):
                folder.follow(resumed)

        assert on_top() in (old[: len(on_top())], new[: len(on_top())])
        ExportFolder(root, "jsonl").follow(resumed)
        assert on_top() == old
        assert sorted(path.read_text() for path in root.rglob("*.jsonl")) == sorted(old + new[1:])
