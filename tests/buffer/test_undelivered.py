"""A prompt that is never delivered is counted, named in the last error, and can be requeued."""

import json
import re

import pytest

import rolloutd
from rolloutd.core import limits
from tests.support.cluster import outside_group, questions, rows_of, task

FLAKY = {"name": "plugins:fails_on_odd_rows_while_flagged"}


def one_pass(rows, dataset=None, **settings):
    return task(rows=rows, group_size=1, dataset={"epochs": 1} | (dataset or {}), **settings)


def undelivered(cluster):
    """As the status has them. The metrics must agree."""
    counts = cluster.client.status().tasks["sums"].undelivered_prompts
    samples = cluster.metrics().items()
    gauges = {key[1]: n for key, n in samples if key[0] == "rolloutd_undelivered_prompts" and n}
    assert gauges == counts
    return counts


def drain(cluster, size, first_step=1):
    """Gives the rows that were delivered, and the warning at the end."""
    with pytest.warns(UserWarning, match="never delivered") as caught:
        batches = list(cluster.client.batches(size, first_step=first_step))
    return [row for batch in batches for row in rows_of(batch)], str(caught[0].message)


def follow(cluster, message):
    """Does what the message says. Gives the number of groups requeued, and the step to ask for."""
    body, path, step = re.search(
        r"POST (\{.*\}) to /v1/(\S+) .* batch (\d+) again", message
    ).groups()
    return cluster.api("POST", path, json.loads(body))["changed"], int(step)


@pytest.mark.sweep
@pytest.mark.parametrize("strategy", ["continuous", "sync", "async"])
def test_more_failures_than_are_kept_whole_can_all_be_requeued_as_the_message_says(
    cluster, monkeypatch, strategy
):
    monkeypatch.setattr("rolloutd.buffer.rules.rejected.GROUPS_KEPT", 3)
    (cluster.folder / "busy").touch()
    buffer = cluster.start(one_pass(16, judge=FLAKY), strategy=strategy, max_staleness=None)

    rows, message = drain(cluster, 3)

    assert "but 8 prompts were never delivered: 8 failed." in message
    failed = buffer.query({"status": "failed"}).groups
    assert [bool(group.response_tokens) for group in failed].count(True) == 3
    assert all("flagged" in group.error for group in failed)
    buffer.save("ended")
    buffer.resume("ended", replace=True)
    cluster.restart_buffer()
    assert undelivered(cluster) == {"failed": 8}
    with pytest.raises(rolloutd.DatasetExhausted) as raised:
        cluster.batch(4)
    assert (str(raised.value), raised.value.undelivered_prompts) == (message, 8)

    (cluster.folder / "busy").unlink()
    requeued, step = follow(cluster, message)

    rows += [row for batch in buffer.batches(3, first_step=step) for row in rows_of(batch)]
    assert (requeued, sorted(rows), undelivered(cluster)) == (8, list(range(16)), {})


@pytest.mark.slow
def test_each_cause_is_counted_even_when_its_group_is_gone(cluster, monkeypatch):
    monkeypatch.setattr("rolloutd.buffer.rules.rejected.GROUPS_KEPT", 1)
    monkeypatch.setattr("rolloutd.buffer.datasets.source.CHECKED_AT_START", 5)
    (cluster.folder / "busy").touch()
    rows = [*questions(8), {"question": "x" * 99}, {"question": ""}]
    keep = {"name": "plugins:every_nth_row", "options": {"n": 4}}
    spec = one_pass(rows, {"max_prompt_tokens": 50}, judge=FLAKY, filter=keep)
    cluster.start(spec, max_staleness=None)

    delivered, message = drain(cluster, 2)

    counts = {"failed": 4, "filtered": 2, "too_long": 1, "unreadable": 1}
    assert (sorted(delivered), undelivered(cluster)) == ([0, 4], counts)
    assert "8 prompts were never" in message
    assert "To requeue the 5 that" in message
    assert follow(cluster, message) == (5, 2)
    assert undelivered(cluster) == {"filtered": 1, "too_long": 1, "unreadable": 1}
    cluster.api("POST", "groups/delete", {"where": {}, "confirm": True})
    assert undelivered(cluster) == {"deleted": 5, "filtered": 1, "too_long": 1, "unreadable": 1}
    assert "holds none that it could requeue" in drain(cluster, 2, first_step=2)[1]
    cluster.client.start(fresh=True)
    assert undelivered(cluster) == {}


@pytest.mark.parametrize(("epochs", "held"), [(None, 2), (1, 4)])
def test_the_failed_groups_that_are_held_are_bounded(cluster, monkeypatch, epochs, held):
    monkeypatch.setattr("rolloutd.buffer.rules.rejected.GROUPS_KEPT", 2)
    monkeypatch.setattr(limits, "FAILED_GROUPS", 4)
    (cluster.folder / "busy").touch()
    buffer = cluster.start(one_pass(20, {"epochs": epochs}, judge=FLAKY))

    cluster.batch(1, size=7)

    assert (undelivered(cluster), buffer.status().counts["failed"]) == ({"failed": 6}, held)


def test_groups_that_no_dataset_gave_are_not_counted(cluster):
    spec = task(judge=FLAKY, filter="mixed_rewards")
    buffer = cluster.start(spec, eval_tasks=[task("held-out", rows=2, judge=FLAKY)])
    (cluster.folder / "busy").touch()

    assert buffer.put_groups([outside_group(rewards=(1, 1))]).statuses == ["filtered"]
    assert buffer.evaluate().metrics.failed_groups == 1
    with pytest.raises(rolloutd.Stalled, match="prompt 1 failed"):
        buffer.produce_batch(train_step=1, prompts=["A", "B"])

    assert undelivered(cluster) == {}


async def test_the_async_iterator_warns_too(cluster):
    cluster.start(one_pass([*questions(1), {"question": "x" * 99}], {"max_prompt_tokens": 50}))

    async with rolloutd.AsyncClient(cluster.address) as buffer:
        with pytest.warns(UserWarning, match="1 prompt was never delivered: 1 too long"):
            assert [rows_of(batch) async for batch in buffer.batches(2)] == [[0]]


def test_start_draws_the_prompts_of_batches_that_are_no_longer_kept_again(cluster):
    buffer = cluster.start(task(rows=17, group_size=1, dataset={"epochs": 1}), max_staleness=None)
    for step in range(1, 10):
        if step == 4:  # This is no prompt of the dataset.
            buffer.put_groups([outside_group(rewards=[1], model_step=3)])
        if step == 3:
            buffer.add_prompts("sums", questions(1))
        cluster.batch(step)
        cluster.update(step)

    for _ in range(2):
        buffer.start(model_step=2, path=cluster.weights[2])

    assert undelivered(cluster) == {}
    batches = buffer.batches(2, first_step=3)
    assert sorted(row for batch in batches for row in rows_of(batch)) == list(range(4, 18))


def test_start_draws_no_row_again_whose_number_is_now_another_prompts(cluster):
    buffer = cluster.start(retain_batches=1)
    for step in 1, 2:
        cluster.step(step)
    cluster.restart(task(rows=questions(200)[::-1]), retain_batches=1)
    buffer.accept_changes()

    with pytest.warns(UserWarning, match="no longer keeps batch 1, so 2 prompts"):
        buffer.start()

    assert undelivered(cluster) == {"rewound": 2}


def test_start_says_so_if_the_history_is_too_short_to_name_the_prompts(cluster):
    buffer = cluster.start(retain_batches=1, history_steps=2)
    for step in range(1, 5):
        cluster.step(step)

    with pytest.warns(UserWarning, match="1 to 3, so any prompts of 2 steps"):
        buffer.start()
