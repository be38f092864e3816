"""Which rows are drawn, and that a run draws the same ones again."""

import re
from collections import Counter, defaultdict
from pathlib import Path

import pytest

import rolloutd
from rolloutd.buffer.datasets.source import Known
from rolloutd.buffer.state.prompt_table import PromptTable
from rolloutd.buffer.state.records import Cursor
from rolloutd.buffer.state.row_history import Outcome
from tests.buffer.datasets.reading import open_source
from tests.buffer.prompts.tasks import FREE, judged_task, rows_solved
from tests.support.cluster import questions, rows_of, task, write_rows
from tests.support.loop import until

DOCS = Path(__file__).parents[3] / "docs" / "prompts.md"
OWN = {"name": "rewards:unsolved_and_late", "options": {"from_step": 4}}


def follow(buffer, seen):
    """Adds the run's groups to `seen`, by id."""
    seen |= {group.group_id: group for group in buffer.query(limit=None).groups}


@pytest.mark.slow
def test_difficulty_stops_the_waste_and_finds_a_prompt_that_has_turned_hard(cluster):
    rows = rows_solved(*(1 if n % 10 < 7 else 0.5 for n in range(200)))
    rows[3]["until"] = 1
    dataset = {"sampler": "difficulty", "shuffle": True, "epochs": 5}
    buffer = cluster.start(judged_task(rows, group_size=8, dataset=dataset), **FREE)
    seen = {}

    with pytest.warns(UserWarning, match="never delivered"):  # noqa: PT031
        for _ in buffer.batches(20):
            follow(buffer, seen)
    follow(buffer, seen)

    by_epoch = [Counter(g.status for g in seen.values() if g.epoch == n) for n in range(5)]
    shares = [round(100 * own["filtered"] / own.total()) for own in by_epoch]
    assert (shares[0], max(shares[1:]) < 25) == (70, True), shares
    documented = re.search(r"Filtered under `difficulty`(.*)", DOCS.read_text())[1]
    assert shares == list(map(int, re.findall(r"\d+", documented)))
    assert buffer.status().tasks["sums"].drawn_prompts == len(seen)
    turned = sorted(group.epoch for group in seen.values() if group.row == 3)
    assert len(turned) > 2
    assert turned[1:] == list(range(turned[1], 5)), "once it is found, each epoch draws it"


def test_difficulty_revisits_every_row_within_its_promise(tmp_path, model):
    path = write_rows(tmp_path / "a.jsonl", questions(60))
    sampler = {"name": "difficulty", "options": {"revisit_epochs": 4}}
    source, table = open_source(path, model, judge="math", sampler=sampler), PromptTable()
    table.fold([Outcome(row, row, 1, 64, 9.0, row % 2, row % 2) for row in range(60)])
    cursor, epochs = Cursor(), defaultdict(list)

    while cursor.epoch < 12:
        prompts, cursor = source.draw(cursor, 32, Known(table.pages))
        for prompt in prompts:
            epochs[prompt.row].append(prompt.epoch)

    assert len(epochs) == 60
    assert all(own[:3] == list(range(own[0], 12, 4)) for own in epochs.values())


@pytest.mark.parametrize("sampler", ["shuffle", "difficulty", OWN], ids=["shuffle", "hard", "own"])
@pytest.mark.slow
def test_a_run_that_is_restarted_and_resumed_draws_the_same_prompts(cluster, sampler):
    rows = rows_solved(*[1, 0.5, 0, 0.5, 0.8] * 2)
    buffer = cluster.start(judged_task(rows, dataset={"sampler": sampler, "shuffle": True}), **FREE)

    def train(steps, seen):
        for step in steps:
            if step in (2, 5):
                buffer.add_prompts("sums", rows_solved(0.5, 1, first=100 * step))
            if step == 6:
                buffer.retire_prompts("sums", [1, 10])
            cluster.batch(step, size=4)
            follow(buffer, seen)

    def draws(seen):
        return [(group.epoch, group.row, group.reward_mean) for _, group in sorted(seen.items())]

    train(range(1, 9), straight := {})
    history = buffer.prompts().prompts
    buffer.start(fresh=True)

    train([1, 2], broken := {})
    cluster.simulator.faults(hold_all_at=0)
    cluster.leave_request(3, 4)
    cluster.restart_buffer()  # In the middle of a batch.
    cluster.simulator.faults()
    train([3], broken)
    buffer.save("three")
    train([4, 5, 6], {})
    cluster.restart_buffer()
    buffer.resume("three", replace=True)
    train([4, 5], broken)
    cluster.restart_buffer()
    train([6, 7, 8], broken)

    assert draws(broken) == draws(straight)
    assert buffer.prompts().prompts == history
    drawn = [(epoch, row) for epoch, row, _ in draws(straight)]
    assert len(set(drawn)) == len(drawn)
    assert {row for _, row in drawn} >= {10, 11, 12, 13}
    second_epoch = {row for epoch, row in drawn if epoch == 1}
    assert (second_epoch >= set(range(10))) == (sampler == "shuffle")


def test_a_slow_draw_holds_up_neither_the_loop_nor_another_task(cluster):
    slow = task("slow", dataset={"sampler": "rewards:held_while_flagged"})
    buffer = cluster.start(slow, task("quick"), **FREE)
    (cluster.folder / "busy").touch()
    try:
        call = cluster.batch_later(1, size=4)
        until((cluster.folder / "sampling").exists)

        cluster.until_counts(completed=2)
        buffer.pause_produce(timeout=10)
        buffer.continue_produce(timeout=10)
        until(lambda: buffer.status().waiting_for == "task slow to draw prompts")
    finally:
        (cluster.folder / "busy").unlink()

    assert sorted(rows_of(call.result())) == [0, 0, 1, 1]


@pytest.mark.slow
def test_a_sampler_that_fails_suspends_its_task_and_loses_no_row(cluster):
    cluster.start(task(dataset={"sampler": "rewards:misbehaves_while_flagged"}), **FREE)
    causes = {
        "raises": "raised ZeroDivisionError.*for row 0",
        "none": "gave None for row 0",
        "zero": "none of 20001 rows in a row was drawn",
    }

    for fault, cause in causes.items():
        (cluster.folder / "busy").write_text(fault)
        with pytest.raises(rolloutd.Stalled, match=cause):
            cluster.batch(1)
    (cluster.folder / "busy").unlink()

    assert sorted((group.epoch, group.row) for group in cluster.batch(1).groups) == [(0, 0), (0, 1)]


@pytest.mark.parametrize(
    ("sampler", "cause"),
    [
        ("dificulty", "did you mean 'difficulty'"),
        ("difficulty", "the task has no judge"),
        ({"name": "shuffle", "options": {"seed": 1}}, "unknown key 'seed'"),
        ("os:getcwd", "it gets one argument"),
        ("asyncio:sleep", "must not be async"),
    ],
)
def test_a_sampler_that_cannot_work_is_refused_at_the_start(tmp_path, model, sampler, cause):
    with pytest.raises(rolloutd.SetupError, match=cause):
        open_source(write_rows(tmp_path / "a.jsonl", questions(2)), model, sampler=sampler)


def test_the_examples_of_the_docs_run(cluster):
    listing, curriculum, adding = re.findall(r"```python\n(.*?)```", DOCS.read_text(), re.DOTALL)
    (cluster.folder / "curriculum.py").write_text(curriculum)
    rows = [row | {"level": 2 - n % 2} for n, row in enumerate(questions(6))]
    buffer = cluster.start(task(rows=rows, dataset={"sampler": "curriculum:by_level"}))

    assert sorted(rows_of(cluster.batch(1))) == [1, 3]
    exec(listing + adding, {"buffer": buffer})
    assert buffer.prompts(order="-retired", limit=1).prompts[0].row == 6
