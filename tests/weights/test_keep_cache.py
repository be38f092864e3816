"""Under `keep_cache`, a running rollout goes on from its own cache, and a new one never does."""

import pytest

import rolloutd
from tests.support.cluster import outside_group, rollouts_of, task
from tests.support.loop import until

SPEC = task(rows=[{"question": "The same", "answer": "1"}] * 50, sampling={"min_tokens": 20})
KEEP = {"strategy": "continuous", "keep_cache": True, "max_staleness": 4}
KEEP |= {"max_buffered_batches": 2, "over_sample_threshold": 0}


def hold_everything(cluster, **faults):
    """Takes two batches that were put, which leaves four groups running, at 5 tokens each."""
    for simulator in cluster.simulators:
        simulator.faults(**faults or {"hold_all_at": 5})
    cluster.client.put_groups([outside_group() for _ in range(4)])
    cluster.batch(1), cluster.batch(2)
    return until_held(cluster)


def until_held(cluster, before=None):
    """By seed: each rollout's server and request, once all of them are newer than `before`."""
    old = [request for _, request in (before or {}).values()]

    def held():
        return {
            request.seed: (simulator, request)
            for simulator in cluster.simulators
            for request in list(simulator.state.engine.held)
            if request not in old
        }

    until(lambda: len(held()) == 8)
    return held()


@pytest.mark.parametrize("keeps", [True, False])
def test_a_rollout_goes_on_from_its_own_cache_on_its_own_node_and_worker(cluster, keeps):
    cluster.start(SPEC, workers=0, **KEEP | {"keep_cache": keeps})
    for load_s in 0, 6:
        pair = [cluster.add_simulator(load_s=load_s + extra) for extra in (0, 3)]
        cluster.start_inference(*pair, max_concurrency=4)
    cluster.until_ready(4)
    before = hold_everything(cluster)

    for step in 1, 2:
        cluster.update(step)
        after = until_held(cluster, before)
        for seed, (simulator, request) in after.items():
            was_on, was = before[seed]
            assert (request.cached_tokens == was.length - 1) == keeps
            assert simulator is was_on or not keeps
        before = after

    for simulator in cluster.simulators:
        simulator.faults()
    cluster.check_tokens(batch := cluster.batch(3))
    for rollout in rollouts_of(batch):
        steps = rollout.response_model_steps
        assert steps[:11].tolist() == [0] * 5 + [1] * 5 + [2] or not keeps


def test_a_new_rollout_shares_no_salt_with_later_weights_after_a_rewind(cluster):
    buffer = cluster.start(SPEC, **KEEP)
    buffer.save("empty")
    first = hold_everything(cluster)
    cluster.update(1)
    until_held(cluster, first)

    buffer.resume("empty", replace=True)
    second = hold_everything(cluster)

    salts = [{request.cache_salt for _, request in held.values()} for held in (first, second)]
    assert [len(own) for own in salts] == [1, 1]
    assert salts[0] != salts[1]


def test_a_rollout_with_no_tokens_yet_takes_the_new_salt(cluster):
    cluster.start(SPEC, **KEEP)
    before = hold_everything(cluster, hold_next_at=[0, 0, 0, 5], hold_all_at=0)
    [(begun, old_salt)] = [(seed, r.cache_salt) for seed, (_, r) in before.items() if r.ids]

    cluster.update(1)

    after = until_held(cluster, before)
    assert [seed for seed, (_, r) in after.items() if r.cache_salt == old_salt] == [begun]


def test_a_load_that_breaks_empties_the_cache(cluster):
    cluster.start(SPEC, **KEEP)
    before = hold_everything(cluster)
    cluster.simulator.faults(hold_all_at=5, fail_updates=1)

    with pytest.raises(rolloutd.WeightsRejected):
        cluster.update(1)

    for seed, (_, request) in until_held(cluster, before).items():
        assert request.cached_tokens < before[seed][1].length - 1


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"strategy": "async"}, "needs strategy: continuous"),
        ({"inference": {"lora": True}}, r"cannot work with inference\.lora"),
    ],
)
def test_it_is_refused_where_it_cannot_work(cluster, settings, reason):
    cluster.configure(SPEC, **KEEP | settings)

    with pytest.raises(rolloutd.Error, match=reason):
        cluster.config()
