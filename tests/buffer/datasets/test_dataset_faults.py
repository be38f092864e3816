"""A dataset that changes or fails under a run stops only its own task, and the call says why."""

import os

import pytest

import rolloutd
from rolloutd.buffer.datasets.maker import PromptMaker
from rolloutd.buffer.datasets.source import PromptSource
from tests.support.cluster import questions, rows_of, task, write_rows

FREE = {"max_staleness": None}


def rename_another_over(path):
    write_rows(path.with_suffix(".new"), questions(3)[::-1]).replace(path)


def append_a_line(path):
    with path.open("a") as file:
        file.write('{"question": "One more"}\n')


def edit_and_keep_the_times(path):
    before = path.stat()
    path.write_text(path.read_text().replace("+", "-"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "action",
    [
        lambda path: os.utime(path, (1, 1)),
        lambda path: path.write_bytes(path.read_bytes()),
        rename_another_over,
    ],
    ids=["touch", "the same content", "rename"],
)
def test_a_run_goes_on_while_its_rows_are_the_same(cluster, action):
    cluster.start(**FREE)
    cluster.batch(1)

    action(cluster.folder / "sums.jsonl")

    assert sorted(group.label for group in cluster.batch(2).groups) == ["3", "4"]


@pytest.mark.parametrize("change", [append_a_line, edit_and_keep_the_times])
def test_a_changed_file_suspends_its_task_until_it_is_put_back(cluster, change):
    buffer = cluster.start(task(), task("other"), **FREE)
    cluster.batch(1)
    content = (path := cluster.folder / "sums.jsonl").read_bytes()

    change(path)

    for _ in range(2):
        with pytest.raises(rolloutd.Stalled, match=f"task sums .* the dataset {path} changed"):
            cluster.batch(2)
    tasks = buffer.status().tasks
    assert (tasks["sums"].suspended, tasks["other"].suspended) == (True, False)
    assert str(path) in tasks["sums"].last_error
    path.write_bytes(content)
    assert rows_of(cluster.batch(2)) == [1, 1]


def test_a_changed_file_is_read_anew_after_a_restart(cluster):
    buffer = cluster.start(strategy="continuous", max_buffered_batches=1, **FREE)
    edit_and_keep_the_times(cluster.folder / "sums.jsonl")
    with pytest.raises(rolloutd.Stalled, match="restart the buffer"):
        cluster.batch(1)

    cluster.restart_buffer()
    buffer.accept_changes()

    assert "- 1" in cluster.batch(1).groups[0].messages[0]["content"]


def test_a_changed_file_fails_only_the_evaluation_that_reads_it(cluster):
    buffer = cluster.start(eval_tasks=[task("held-out", rows=2)])
    append_a_line(cluster.folder / "held-out.jsonl")

    with pytest.raises(rolloutd.Error, match=r"held-out\.jsonl changed"):
        buffer.evaluate()

    assert len(cluster.batch(1).groups) == 2


def test_an_unforeseen_error_of_a_draw_ends_the_call_and_not_the_buffer(cluster, monkeypatch):
    cluster.start()
    with monkeypatch.context() as patch:
        patch.setattr(PromptSource, "draw", lambda *_: 1 / 0)
        with pytest.raises(rolloutd.Stalled, match="cannot draw prompts: ZeroDivisionError"):
            cluster.batch(1)

    assert sorted(rows_of(cluster.batch(1))) == [0, 1]


def test_an_unforeseen_error_of_a_row_fails_only_its_group(cluster, monkeypatch):
    buffer, prompt = cluster.start(), PromptMaker.prompt
    monkeypatch.setattr(
        PromptMaker, "prompt", lambda *args: prompt(*args) if args[2] else args[2]["row 0"]
    )

    assert sorted(rows_of(cluster.batch(1))) == [1, 2]
    assert "sums.jsonl, line 1: TypeError" in buffer.status().tasks["sums"].last_error
