"""Settings that change on a live run."""

import pytest

import rolloutd
from rolloutd.buffer.rules.shares import apportion, limit_to_supply
from rolloutd.config import Config
from rolloutd.config.steering import ConfigPatch, ProductionPatch, read_patch, steered
from tests.project.test_docs import example
from tests.support.cluster import outside_group, rollouts_of, task

LONG = {"median_tokens": 1000}


def lengths(batch):
    return [[len(rollout.response_ids) for rollout in group.rollouts] for group in batch.groups]


def test_a_limit_is_raised_with_no_engine_restarted_and_no_token_lost(cluster):
    buffer = cluster.start(task(sampling={"max_tokens": 8}), simulator=LONG, max_staleness=None)
    (worker,), simulator = buffer.status().workers, cluster.simulator
    simulator.faults(hold_all_at=5)
    call = cluster.batch_later(1, size=1)
    simulator.until_held(2)

    cluster.api("PATCH", "config", {"tasks": [{"sampling": {"max_tokens": 30}, "group_size": 3}]})
    buffer.pause_produce()
    buffer.save("begun")
    simulator.faults()
    buffer.continue_produce()
    batches = [call.result()]
    cluster.restart_buffer()
    batches.append(cluster.batch(2))

    assert list(map(lengths, batches)) == [[[8, 8]], [[30] * 3] * 2], "a group has one limit"
    for batch in batches:
        cluster.check_tokens(batch)
        assert batch.stats.discarded_tokens == 0
        assert batch.stats.produced_tokens == sum(len(r.response_ids) for r in rollouts_of(batch))
    asked = [request["sampling_params"]["max_new_tokens"] for request in simulator.requests]
    assert asked == [8, 8, 3, 3, *[30] * 6]
    assert [one.instance for one in buffer.status().workers] == [worker.instance]
    assert lengths(cluster.batch(3, size=1, prompts=["Hm?"])) == [[30] * 3]
    with pytest.raises(rolloutd.InvalidRequest, match="group_size is 3"):
        buffer.put_groups([outside_group()])

    buffer.resume("begun", replace=True)
    assert lengths(cluster.batch(1)) == [[8, 8], [30] * 3]


@pytest.mark.parametrize("strategy", ["sync", "continuous"])
def test_a_task_of_weight_0_draws_nothing_until_it_gets_one(cluster, strategy):
    buffer = cluster.start(task(), task("hard", weight=0), strategy=strategy)
    assert cluster.step(1).stats.task_batch_sizes == {"sums": 2, "hard": 0}
    assert buffer.status().tasks["hard"].drawn_prompts == 0
    with pytest.raises(rolloutd.InvalidRequest, match="at least one task must have a weight"):
        buffer.steer("sums", weight=0)
    with pytest.raises(rolloutd.InvalidRequest, match=r"tasks\[0\].group_size: .* greater than 0"):
        buffer.steer("sums", group_size=0)

    exec(example("docs/operating.md", "buffer.steer"), {"buffer": buffer})

    batch = cluster.step(2)
    assert [(g.task_name, len(g.rollouts)) for g in batch.groups] == [("hard", 16)] * 2
    assert buffer.status().tasks["hard"].max_tokens == 4096


@pytest.mark.parametrize("strategy", ["sync", "async", "continuous"])
def test_an_optional_task_gives_what_it_has_and_the_others_fill_the_batch(cluster, strategy):
    extra = {"name": "extra", "optional": True, "production": {"max_staleness": None}}
    buffer = cluster.start(task(), extra, strategy=strategy)

    empty = cluster.step(1, size=4)
    buffer.put_groups([outside_group(task_name="extra") for _ in range(3)])
    batches = [empty, cluster.batch(2, size=4)]
    cluster.update(2)
    batches.append(cluster.batch(3, size=4))

    assert [[b.stats.task_batch_sizes[n] for n in ("sums", "extra")] for b in batches] == [
        [4, 0],
        [2, 2],
        [3, 1],
    ]


def test_a_task_of_weight_0_gets_neither_a_carry_nor_what_others_lack():
    weights = {"a": 0, "b": 1}

    assert apportion(1, weights, {"a": 0.9, "b": -0.9}) == (
        {"a": 0, "b": 1},
        {"a": 0, "b": pytest.approx(-0.9)},
    )
    assert limit_to_supply({"a": 0, "b": 4}, weights, {"b": 1}) == {"a": 0, "b": 1}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"group_size": 2}, "pilot_size 4 exceeds group_size 2"),
        ({"sampling": {"max_tokens": 5}}, "min_tokens 9 exceeds max_tokens 5"),
    ],
)
def test_a_patch_is_refused_for_what_the_file_would_be(change, words):
    own = {"pilot_size": 4, "filter": "mixed_rewards", "sampling": {"min_tokens": 9}}
    config = Config.model_validate({"model": "m", "tasks": [own]})

    with pytest.raises(rolloutd.InvalidRequest, match=words):
        steered(config, ConfigPatch(tasks=[change]).settings(config))


@pytest.mark.parametrize(
    "patch",
    [
        '{"tasks": [{"group_size": X}]}',
        '{"tasks": [{"weight": X}]}',
        '{"tasks": [{"sampling": {"max_tokens": X}}]}',
        *(f'{{"production": {{"{key}": X}}}}' for key in ProductionPatch.model_fields),
    ],
)
def test_a_number_in_a_patch_is_no_flag_and_no_text(patch):
    read_patch(patch.replace("X", "2"))
    for value in "true", '"2"':
        with pytest.raises(rolloutd.InvalidRequest):
            read_patch(patch.replace("X", value))
