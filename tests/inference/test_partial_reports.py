"""Tokens reach Redis while a long rollout is still being generated."""

import numpy as np
import pytest
import redis

from rolloutd.inference.engines.base import EngineError
from rolloutd.inference.engines.sglang import wire
from tests.support.cluster import rollouts_of, task
from tests.support.loop import until

LONG = task(sampling={"max_tokens": 1500})


def stored(cluster, field):
    return [r.get(field, 0) for group in cluster.records().values() for r in group["rollouts"]]


@pytest.mark.parametrize("incremental", [True, False])
def test_another_node_continues_from_the_tokens_that_a_cut_off_node_had_stored(
    cluster, proxy, incremental
):
    endless = {"median_tokens": 10**6, "incremental_streaming_output": incremental}
    cluster.start(LONG, workers=0, lease_s=1)
    cluster.start_inference(cluster.add_simulator(speedup=1, **endless), address=proxy.address)
    call = cluster.batch_later(1, size=1)
    until(lambda: min(stored(cluster, "pieces"), default=0) > 0)

    proxy.refusing = True
    cluster.loop.call(proxy.cut)
    cluster.until_counts(aborted=1)
    kept = stored(cluster, "tokens")
    cluster.start_inference(other := cluster.add_simulator(**endless))
    batch = call.result()

    prompt_length = len(batch.groups[0].prompt_ids)
    assert min(kept) > 128
    assert sorted(len(r["input_ids"]) - prompt_length for r in other.requests) == sorted(kept)
    assert (batch.stats.produced_tokens, batch.groups[0].attempts) == (3000, 0)
    cluster.check_tokens(batch)
    cluster.client.start(fresh=True)
    for broken, whole in zip(rollouts_of(batch), rollouts_of(cluster.batch(1, 1)), strict=True):
        assert np.array_equal(broken.response_ids, whole.response_ids)


def test_a_worker_that_dies_costs_only_its_last_chunk(cluster):
    cluster.start(LONG, simulator={"median_tokens": 10**6}, lease_s=1)
    cluster.simulator.faults(hold_all_at=700)
    call = cluster.batch_later(1, size=1)
    until(lambda: stored(cluster, "tokens") == [700, 700])

    cluster.simulator.stop()
    successor = cluster.add_simulator(port=cluster.simulator.port, median_tokens=10**6)

    cluster.check_tokens(call.result())
    assert successor.state.engine.generated_tokens == 2 * 800


def test_reports_of_a_long_rollout_grow_only_with_its_length(cluster, start_redis):
    cluster.redis_url = start_redis()
    spec = task(group_size=1, sampling={"max_tokens": 30_000})
    settings = {"median_tokens": 10**6, "speedup": 1, "step_s": 1e-4, "step_s_per_request": 0}
    settings |= {"step_s_per_context_token": 0, "incremental_streaming_output": True}
    cluster.start(spec, simulator=settings, lease_s=0.5)
    call = cluster.batch_later(1, size=1)

    until(lambda: max(stored(cluster, "pieces"), default=0) >= 5)
    (rollout,) = rollouts_of(call.result())

    with redis.Redis.from_url(cluster.redis_url) as client:
        written = client.info("stats")["total_net_input_bytes"]
    whole = 8 * len(rollout.response_ids) + len(rollout.response)
    assert written < 3 * whole + 300_000  # Once in pieces and twice in full, besides the records.


def test_an_abort_that_repeats_its_logprobs_adds_no_token():
    """An incremental stream does this for a request that was retracted."""
    event = (
        b'{"output_ids": [7], "meta_info": {"finish_reason": {"type": "abort"},'
        b'"completion_tokens": 2, "output_token_logprobs": [[-1, 6, null], [-2, 7, null]]}}'
    )

    assert wire.decode_reply(event, taken=2).ids == []


def test_an_event_that_skips_tokens_is_an_error():
    event = (
        b'{"output_ids": [7], "meta_info":'
        b'{"completion_tokens": 5, "output_token_logprobs": [[-2, 7, null]]}}'
    )

    with pytest.raises(EngineError, match="do not match"):
        wire.decode_reply(event, taken=2)
