"""What the buffer remembers of each row, and rows that are added or retired."""

import pytest
import redis

import rolloutd
from rolloutd.buffer.checkpoints.prompt_files import read_prompts, write_prompts
from rolloutd.buffer.state.prompt_table import PromptTable
from rolloutd.buffer.state.row_history import Outcome, RowHistory
from tests.buffer.prompts.tasks import FREE, judged_task, rows_solved
from tests.support.cluster import outside_group, questions, rows_of, task


def places(batch):
    return sorted((group.epoch, group.row) for group in batch.groups)


def test_delivered_filtered_and_failed_groups_all_count(cluster):
    rows = rows_solved(1, 0, 0.5, 0.5, 0.5, 0.5)
    rows[2]["fails"] = True
    buffer = cluster.start(judged_task(rows, group_size=8), **FREE)
    (group,) = cluster.batch(1, size=1).groups
    buffer.put_groups([outside_group(rewards=[0, 1] * 4, row=5)])
    cluster.batch(2, size=1)

    page = buffer.prompts("sums")

    easy, hard, failing, mixed, unseen, not_put = page.prompts
    assert (page.total, easy.pass_rate, hard.pass_rate, hard.last_step) == (6, 1, 0, 1)
    assert (failing.rollouts, failing.failed_groups, failing.pass_rate) == (8, 1, None)
    share = sum(rollout.reward for rollout in group.rollouts) / 8
    assert (mixed.pass_rate, mixed.reward_mean, mixed.recent_pass_rates) == (share, share, [share])
    assert (mixed.text, mixed.response_tokens_mean) == ("What is 3 + 1?", 3)
    assert (unseen.rollouts, unseen.last_step, not_put.rollouts) == (0, None, 0)
    orders = {"pass_rate": [1, 3, 0, 2], "-pass_rate": [0, 3, 1, 2], "-row": [5, 4, 3, 2]}
    for order, expected in orders.items():
        assert [p.row for p in buffer.prompts(order=order, limit=4).prompts] == expected
    over_http = cluster.api("GET", "prompts?order=-pass_rate&offset=1&limit=1")
    assert over_http == {"total": 6, "prompts": [vars(mixed)]}
    with pytest.raises(rolloutd.InvalidRequest, match="the choices are row, rollouts"):
        buffer.prompts(order="hardest")
    with pytest.raises(rolloutd.LimitExceeded):
        buffer.prompts(limit=1001)

    found = buffer.query({"row": {"$lte": 3}, "epoch": 0}, order="-reward_mean").groups
    assert [summary.row for summary in found] == [0, 3, 1, 2]
    status = buffer.status().tasks["sums"]
    assert (status.rows, status.drawn_prompts, status.delivered_groups) == (6, 4, 2)
    buffer.start(0)
    assert buffer.status().tasks["sums"].delivered_groups == 0
    assert buffer.prompts().prompts == page.prompts


def test_a_length_penalty_does_not_hide_a_pass(cluster):
    parts = {"right": {"judge": "plugins:constant"}}
    penalty = {"parts": parts, "length_penalty": {"to_tokens": 1000}}
    buffer = cluster.start(task(judge={"name": "weighted", "options": penalty}))
    cluster.batch(1, size=1)

    (prompt,) = buffer.prompts(limit=1).prompts

    assert (prompt.reward_mean < 1, prompt.pass_rate) == (True, 1)


def test_rejections_with_no_batch_are_shown_and_outlast_a_restart_and_a_resume(cluster):
    buffer = cluster.start(judged_task(rows_solved(1, 1, 1)), max_rejected_streak=2)
    with pytest.raises(rolloutd.Stalled):
        cluster.batch(1, size=1)
    before = buffer.prompts().prompts
    assert [prompt.pass_rate for prompt in before] == [1, 1, None]

    cluster.restart_buffer()
    buffer.save("stalled")
    buffer.start(fresh=True)
    assert [prompt.rollouts for prompt in buffer.prompts().prompts] == [0, 0, 0]
    with redis.Redis.from_url(cluster.redis_url) as client:
        assert not client.keys(f"*{cluster.run}*prompts*")
    buffer.resume("stalled")
    cluster.restart_buffer()

    assert buffer.prompts().prompts == before


def test_the_means_fade_by_half_for_each_group():
    history = RowHistory()
    for step, rate in enumerate([1.0] * 300 + [0.0, 0.25], start=1):
        history = history.after(Outcome(step, 0, step, 4, 10.0, rate, rate))

    assert history.pass_rate == pytest.approx(0.25 / 2 + 0 / 4 + 1 / 4)
    assert history.recent_pass_rates == [1] * 6 + [0, 0.25]
    assert (history.rollouts, history.last_step) == (1208, 302)


def test_a_checkpoints_files_give_back_every_table(tmp_path):
    tables = {name: PromptTable() for name in ("a", "b")}
    for row in 0, 15, 16, 65_535, 65_536, 1_999_999:
        tables["a"].fold([Outcome(1, row, 7, 8, 12.5, -3.0, 0.0), Outcome(2, row, 8, 8)])
    tables["b"].retire(3, retired=True)
    tables["b"].add("first", ['{"a": 1}', '{"a": 2}'])
    tables["b"].add("second", ['{"a": 1}'])
    tables["b"].note(Outcome(9, 3, 2, 8))

    write_prompts(tmp_path, tables)
    read = read_prompts(tmp_path, {"b": tables["b"].outcomes})

    assert {n: dict(t.stored()) for n, t in read.items()} == {
        n: dict(t.stored()) for n, t in tables.items()
    }


def test_added_rows_come_next_and_then_once_in_each_epoch(cluster):
    buffer = cluster.start(task(rows=4, dataset={"epochs": 2}), **FREE)
    new = questions(7)[4:]
    assert places(cluster.batch(1)) == [(0, 0), (0, 1)]

    assert buffer.add_prompts("sums", new[:2]) == rolloutd.AddedPrompts(rows=[4, 5], replayed=False)
    cluster.restart_buffer()
    assert cluster.api("POST", "prompts", {"rows": new[:2]}) == {"rows": [4, 5], "replayed": True}

    batch = cluster.batch(2, size=3)
    assert sorted((g.row, g.label) for g in batch.groups) == [(2, "3"), (4, "5"), (5, "6")]
    assert cluster.api("POST", "prompts/retire", {"rows": [1, 4, 4]}) == {"changed": 2}
    buffer.retire_prompts("sums", [1], retired=False)
    assert places(cluster.batch(3, size=9)) == [(0, 3), *((1, row) for row in (0, 1, 2, 3, 5))]
    with pytest.raises(rolloutd.DatasetExhausted) as ended:
        cluster.batch(4)
    assert ended.value.undelivered_prompts == 0
    buffer.add_prompts("sums", new[2:])
    assert places(cluster.batch(4)) == [(1, 6)]


def test_a_call_with_a_bad_row_adds_nothing(cluster, monkeypatch):
    sums = task(rows=2, judge="math", dataset={"max_prompt_tokens": 99, "overlong": "refuse"})
    buffer = cluster.start(sums, {"name": "outside"}, workers=0)
    (good,) = questions(1)
    faults = {
        "needs a label": {"question": "Why?"},
        "exceed the limit of 99": good | {"question": "Why? " * 99},
        "is an object with columns": "Why?",
        "not JSON": {"question": object()},
    }

    for cause, row in faults.items():
        with pytest.raises(rolloutd.InvalidRequest, match=f"row 1.*{cause}"):
            buffer.add_prompts("sums", [good, row])
    with pytest.raises(rolloutd.NotFound, match="did you mean 'sums'"):
        buffer.add_prompts("sum", [good])
    with pytest.raises(rolloutd.InvalidRequest, match="has no dataset"):
        buffer.add_prompts("outside", [good])
    with pytest.raises(rolloutd.InvalidRequest, match="has rows 0 to 1, and no row 2"):
        buffer.retire_prompts("sums", [0, 2])
    assert [prompt.retired for prompt in buffer.prompts("sums").prompts] == [False, False]

    assert [buffer.add_prompts("sums", [good], request_id=i).rows for i in "aab"] == [[2], [2], [3]]
    with pytest.raises(rolloutd.Conflict, match="has added other rows"):
        buffer.add_prompts("sums", [good, good], request_id="a")
    monkeypatch.setattr("rolloutd.core.limits.ADDED_ROWS", 2)
    with pytest.raises(rolloutd.LimitExceeded, match="takes 2 added rows"):
        buffer.add_prompts("sums", [good])


def test_accepting_other_files_forgets_the_history_and_keeps_the_added_rows(cluster):
    buffer = cluster.start(task(rows=3), **FREE)
    buffer.add_prompts("sums", [{"question": "Added"}])
    cluster.batch(1)
    cluster.ready_groups(2, 2)

    cluster.restart(task(rows=questions(5)[::-1]), **FREE)
    with pytest.raises(rolloutd.Conflict, match="the config has changed"):
        buffer.retire_prompts("sums", [0])
    buffer.accept_changes()
    cluster.batch(2)  # Its groups were drawn from the old file.

    prompts = buffer.prompts().prompts
    assert ([p.rollouts for p in prompts], prompts[5].text) == ([0] * 6, "Added")
    assert sorted(rows_of(cluster.batch(3))) == [0, 1]
