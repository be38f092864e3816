"""Images on their way from each source, through the buffer, to each place that shows them."""

import json

import grpc
import pyarrow.parquet as pq
import pytest
import redis

import rolloutd
from rolloutd.core.images import digest_of
from rolloutd.formats.trajectories import open_trajectories
from rolloutd.v1 import buffer_pb2
from rolloutd.v1.buffer_pb2_grpc import BufferServiceStub
from tests.support import endpoint
from tests.support.cluster import task
from tests.support.loop import until
from tests.support.vision import picture, uri, url_part

FIRST, SECOND, THIRD = picture(0), picture(1, (32, 12)), picture(2, (32, 12))
ROWS = [{"question": "What is this?", "image": uri(FIRST)}] * 4
SHOWING = {"name": "multi_turn", "options": {"environment": "tests.support.vision:shows_a_picture"}}


def images_of(group):
    return [[sequence.images for sequence in rollout.sequences] for rollout in group.rollouts]


def copies_in_redis(cluster, image):
    with redis.Redis.from_url(cluster.redis_url) as store:
        keys = store.scan_iter(f"rolloutd:{cluster.run}:pieces:*")
        return sum(value.count(image) for key in keys for value in store.hvals(key))


def test_a_group_of_8_stores_its_image_once_and_sglang_gets_one_placeholder(cluster):
    cluster.start(task(rows=ROWS, group_size=8))

    cluster.check_tokens(batch := cluster.batch(1, size=1))

    assert (images_of(batch.groups[0]), copies_in_redis(cluster, FIRST)) == ([[[FIRST]]] * 8, 1)
    token = cluster.model.vision.token_id
    assert (batch.groups[0].prompt_ids == token).sum() == 20
    for body in cluster.simulator.requests:
        assert (body["input_ids"].count(token), body["image_data"]) == (1, [uri(FIRST)])
        assert body["sampling_params"]["logit_bias"] == {str(token): -1e9}


def test_an_environments_images_reach_judges_checkpoints_exports_and_rest(cluster):
    spec = task(
        rows=ROWS, agent=SHOWING, judge="plugins:sizes_of_images", sampling={"max_tokens": 500}
    )
    buffer = cluster.start(spec)
    cluster.ready_groups(1, 1)
    buffer.save("held")
    buffer.start(fresh=True)
    buffer.resume("held", replace=True)

    cluster.check_tokens(batch := cluster.batch(1, size=1))

    (group,), everything = batch.groups, [FIRST, SECOND, THIRD]
    assert images_of(group) == [[everything]] * 2
    assert group.rollouts[0].reward_parts == {"prompt": len(FIRST), "all": 3}
    assert group.rollouts[0].messages[2]["content"][1]["digest"] == digest_of(SECOND)
    assert batch.micro_batches(10_000)[0].to_torch().images == [everything] * 2
    for name in "a.parquet", "a.jsonl":
        with open_trajectories(cluster.folder / name) as write:
            write([group])
    assert pq.read_table(cluster.folder / "a.parquet")["images"].to_pylist() == [everything] * 2
    line = (cluster.folder / "a.jsonl").read_text().splitlines()[0]
    assert json.loads(line)["images"] == list(map(uri, everything))
    (tokens,) = cluster.api("GET", "batches/1/groups")["groups"]
    digests = tokens["rollouts"][0]["sequences"][0]["image_digests"]
    assert [tokens["images"][digest] for digest in digests] == list(map(uri, everything))


def test_a_rollout_goes_on_at_another_node_with_the_images_that_it_has_seen(cluster):
    cluster.start(task(rows=ROWS, group_size=1, agent=SHOWING, sampling={"max_tokens": 500}))
    cluster.simulator.faults(hold_next_at=[1000, 2])
    call = cluster.batch_later(1, size=1)
    cluster.simulator.until_held(1)
    cluster.services.pop().stop()
    cluster.start_inference(other := cluster.add_simulator())

    cluster.check_tokens(batch := call.result())

    assert (images_of(batch.groups[0]), batch.stats.discarded_tokens) == (
        [[[FIRST, SECOND, THIRD]]],
        0,
    )
    assert [len(body["image_data"]) for body in other.requests] == [2, 3]


def test_a_tool_gives_an_image(cluster):
    agent = {"name": "tool", "options": {"tools": ["tests.support.vision:screenshot"]}}
    cluster.start(task(agent=agent, sampling={"max_tokens": 500}))
    cluster.simulator.script([endpoint.call("screenshot")], ["A cat"])

    (group,) = cluster.batch(1, size=1).groups

    assert (group.images, images_of(group)) == ([], [[[picture(7)]]] * 2)


@pytest.mark.parametrize("api", ["chat/completions", "messages", "responses"])
def test_an_agent_shows_images_at_the_endpoint(cluster, api):
    def asking(image):
        data = {"type": "base64", "media_type": "image/png", "data": uri(image).partition(",")[2]}
        part = {
            "chat/completions": url_part(image),
            "messages": {"type": "image", "source": data},
            "responses": {"type": "input_image", "image_url": uri(image)},
        }
        text = {"type": "input_text" if api == "responses" else "text", "text": endpoint.say("Yes")}
        return {"role": "user", "content": [part[api], text]}

    def ask(*messages):
        key = "input" if api == "responses" else "messages"
        return agent.http(api, {key: messages, "max_tokens": 50})

    agent, yes = endpoint.start(cluster), {"role": "assistant", "content": "Yes"}
    statuses = [
        ask(asking(SECOND))[0],
        ask(asking(SECOND), yes, asking(FIRST))[0],
        ask(asking(SECOND), yes, asking(THIRD))[0],  # A branch.
        ask(asking(THIRD), yes, asking(FIRST))[0],  # The same tokens, of another picture.
        ask(asking(FIRST[:-40]))[0],
    ]
    rollout = endpoint.finish(cluster, agent)

    assert statuses == [200, 200, 200, 200, 400]
    expected = [[SECOND, FIRST], [SECOND, THIRD], [THIRD, FIRST]]
    assert [sequence.images for sequence in rollout.sequences] == expected
    assert endpoint.causes(rollout) == ["", "branch", "edited_history"]
    assert [copies_in_redis(cluster, image) for image in (FIRST, SECOND, THIRD)] == [1, 1, 1]


def test_a_program_gets_its_rows_images_in_openais_form(cluster):
    body = """
        row = json.loads(Path(os.environ["ROLLOUT_INPUT"]).read_text())
        chat(row["messages"][0]["content"])
    """
    cluster.start(task(rows=ROWS, agent=endpoint.program(cluster.folder, body)))

    (group,) = cluster.batch(1, size=1).groups

    assert (images_of(group), copies_in_redis(cluster, FIRST)) == ([[[FIRST]]] * 2, 1)
    assert len(group.rollouts[0].response_ids)


def test_groups_from_outside_bring_images_that_fit_their_tokens(cluster):
    buffer, vision = cluster.start({"name": "outside"}, workers=0), cluster.model.vision

    def ids(image):
        return vision.expand([5, vision.token_id, 6], [image])

    def rollout(**fields):
        tokens = {"response_ids": [7], "logprobs": [-1], "model_step": 0}
        return rolloutd.Rollout(sequences=[rolloutd.Sequence(**tokens | fields)], reward=1)

    reply = {"response_ids": ids(FIRST), "logprobs": [-1] * len(ids(FIRST))}
    rollouts = [rollout(), rollout(prompt_ids=ids(THIRD), images=[THIRD])]
    rollouts.append(rollout(**reply, images=[SECOND, FIRST]))
    buffer.put_groups([rolloutd.Group(prompt_ids=ids(SECOND), images=[SECOND], rollouts=rollouts)])
    plain = {"response_ids": [7], "logprobs": [-1], "model_step": 0}
    group = {"prompt_ids": ids(FIRST), "images": [uri(FIRST)], "rollouts": [plain]}
    cluster.api("POST", "groups", {"groups": [group]})

    first, second = cluster.batch(1).groups

    assert images_of(first) == [[[SECOND]], [[THIRD]], [[SECOND, FIRST]]]
    assert images_of(second) == [[[FIRST]]]
    for prompt_ids, image, cause in (
        (ids(FIRST), SECOND, "are not the model's processor's"),
        ([5, vision.token_id], FIRST, "are not the model's processor's"),
        ([5], FIRST, "stand for 0 of its 1 images"),
        (ids(FIRST), b"no picture", "damaged"),
        (ids(FIRST), "a.png", "list of bytes"),
    ):
        with pytest.raises(rolloutd.InvalidRequest, match=cause):
            buffer.put_groups(
                [rolloutd.Group(prompt_ids=prompt_ids, images=[image], rollouts=[rollout()])]
            )


def test_a_call_may_give_an_image_but_no_path_on_the_buffers_machine(cluster):
    buffer = cluster.start(task(rows=ROWS))
    (path := cluster.folder / "a.png").write_bytes(FIRST)

    with pytest.raises(rolloutd.InvalidRequest, match="no data URI"):
        buffer.add_prompts("sums", [{"question": "Q", "image": str(path)}])
    batch = buffer.produce_batch(train_step=1, prompts=[{"question": "Q", "image": uri(SECOND)}])

    assert batch.groups[0].images == [SECOND]


def test_a_stock_client_gets_a_batch_with_its_images(cluster):
    cluster.start(task(rows=ROWS))
    request = buffer_pb2.ProduceBatchRequest(batch_size=1, train_step=1)

    with grpc.insecure_channel(cluster.address) as channel:
        messages = list(BufferServiceStub(channel).ProduceBatch(request, timeout=20))

    (group,) = [group for message in messages for group in message.groups.groups]
    assert [image.data for image in group.images] == [FIRST]


def test_an_engine_that_makes_other_tokens_of_an_image_gives_no_rollout(cluster):
    buffer = cluster.start(task(rows=ROWS))
    cluster.simulator.state.model.with_images = lambda ids, _uris: ids

    cluster.batch_later(1, size=1)

    assert "the engine made" in until(lambda: buffer.status().tasks["sums"].last_error)
