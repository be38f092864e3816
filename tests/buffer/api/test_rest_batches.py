"""A batch for someone who has only curl."""

import contextlib
import http.client
import json

from tests.support.cluster import task
from tests.support.loop import until


def test_a_post_takes_a_batch_and_pages_give_the_clients_tokens(cluster, monkeypatch):
    cluster.start(task(judge="plugins:length"))

    taken = cluster.api("POST", "batches", {"batch_size": 5, "train_step": 1})

    cluster.client._knows_step = True
    batch = cluster.batch(1, size=5)
    assert (taken["replayed"], batch.replayed) == (False, True)
    assert taken["group_ids"] == [group.group_id for group in batch.groups]
    assert taken["stats"]["reward_mean"] == taken["stats"]["response_tokens_mean"]
    assert taken["stats"]["reward_mean"] == batch.stats.reward_mean
    pages = [cluster.api("GET", f"batches/1/groups?limit=3&offset={n}") for n in (0, 3)]
    assert [(page["total"], page["next_offset"]) for page in pages] == [(5, 3), (5, None)]
    for shown, group in zip(pages[0]["groups"] + pages[1]["groups"], batch.groups, strict=True):
        assert (shown["row"], shown["label"]) == (group.row, group.label)
        for own, rollout in zip(shown["rollouts"], group.rollouts, strict=True):
            (sequence,) = own["sequences"]
            assert sequence["prompt_ids"] == group.prompt_ids.tolist()
            assert own["reward"] == rollout.reward
            for name in "response_ids", "logprobs", "response_mask", "response_model_steps":
                assert sequence[name] == getattr(rollout, name).tolist()

    monkeypatch.setattr("rolloutd.buffer.api.rest.batch_routes._PAGE_BYTES", 1)
    assert cluster.api("GET", "batches/1/groups")["next_offset"] == 1
    assert cluster.http("GET", "/v1/batches/2/groups")[0] == 404
    status, refusal = cluster.http("POST", "/v1/batches", {"batch_size": 5, "train_step": 3})
    assert (status, refusal["error"]["type"]) == (409, "Conflict")


def test_a_caller_that_hangs_up_leaves_the_batch_to_the_next(cluster):
    buffer = cluster.start(workers=0)
    connection = http.client.HTTPConnection(cluster.url.removeprefix("http://"))
    with contextlib.closing(connection):
        connection.request("POST", "/v1/batches", json.dumps({"batch_size": 1, "train_step": 1}))
        until(lambda: buffer.status().waiting_s is not None)

    cluster.start_inference(cluster.add_simulator())

    cluster.until_counts(completed=1)
    assert not cluster.batch(1, size=2).replayed
