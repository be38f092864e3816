"""Groups from outside producers."""

import grpc
import numpy as np
import pytest

import rolloutd
from rolloutd.core.group import write_group
from rolloutd.v1 import buffer_pb2, buffer_pb2_grpc, rollout_pb2
from tests.support.cluster import outside_group, rollouts_of, rows_of, task

ONLY_OUTSIDE = {"name": "ext"}


def rollout(**fields):
    return rolloutd.Rollout(
        **{"response_ids": [7, 8], "logprobs": [-1, -2], "model_step": 0} | fields
    )


def test_put_groups_are_delivered_whole_with_no_inference_service(cluster):
    buffer = cluster.start(ONLY_OUTSIDE, workers=0)
    buffer.start(fresh=True)
    call = cluster.batch_later(1)
    tool_use = rollout(
        model_step=None, response_model_steps=[0, -1], logprobs=[-1, 0], rollout_id=77
    )

    put = buffer.put_groups(
        [outside_group(label="x"), outside_group(group_id=5, rollouts=[tool_use])]
    )

    batch = call.result()
    assert (put.group_ids, put.statuses) == ([g.group_id for g in batch.groups], ["completed"] * 2)
    first, second = batch.groups
    assert (first.task_name, first.label, first.prompt_ids.tolist()) == ("ext", "x", [5, 6])
    assert (first.rollouts[1].reward, first.rollouts[1].logprobs.tolist()) == (1, [-1, -2, -3])
    assert second.metadata == {"foreign_ids": {"group_id": "5"}}
    assert second.rollouts[0].metadata == {"foreign_ids": {"rollout_id": "77"}}
    assert (second.rollouts[0].response_mask.tolist(), second.rollouts[0].reward) == ([1, 0], None)
    assert len({r.session_id for r in rollouts_of(batch)} - {0}) == 3
    assert (batch.stats.group_gen_p50_s, batch.stats.produced_tokens) == (None, 8)


def test_they_mix_with_a_datasets_own(cluster):
    buffer = cluster.start(task())
    buffer.put_groups([outside_group(task_name="sums", row=99)])

    assert rows_of(cluster.batch(1, size=3)) == [99, 0, 1]
    with pytest.raises(rolloutd.InvalidRequest, match="3 rollouts, but the task's group_size is 2"):
        buffer.put_groups([outside_group([1, 2, 3])])


def test_they_are_filtered_and_bounded_by_staleness(cluster):
    buffer = cluster.start(ONLY_OUTSIDE | {"filter": "mixed_rewards"}, workers=0)
    buffer.put_groups([outside_group(), outside_group()])
    cluster.batch(1, size=1)
    buffer.continue_produce(model_step=1)

    put = buffer.put_groups(
        [outside_group([1, 1], 1), outside_group(), outside_group(model_step=1)]
    )

    assert put.statuses == ["filtered", "dropped", "completed"]
    assert [group.group_id for group in cluster.batch(2, size=1).groups] == put.group_ids[2:]
    assert buffer.status().counts["dropped"] == 2
    with pytest.raises(rolloutd.Conflict, match="model step 9"):
        buffer.put_groups([outside_group(model_step=9)])


def test_a_repeat_with_the_same_request_id_adds_nothing_even_after_a_restart(cluster):
    buffer = cluster.start(ONLY_OUTSIDE, workers=0)
    long = rollout(response_ids=np.full(200_000, 7), logprobs=np.zeros(200_000))
    groups = [outside_group(rollouts=[long])] * 5  # They take several requests.
    first = buffer.put_groups(groups, request_id="once")
    cluster.restart_buffer()

    again = buffer.put_groups(groups, request_id="once")

    assert (first.replayed, again.replayed, again.group_ids) == (False, True, first.group_ids)
    assert buffer.status().counts["completed"] == 5


def test_a_producer_is_held_back_at_the_cap_until_a_batch_is_taken(cluster):
    buffer = cluster.start(ONLY_OUTSIDE, workers=0, max_staleness=None, max_buffered_batches=2)
    buffer.put_groups([outside_group()] * 3)
    cluster.batch(1, size=1)

    with pytest.raises(rolloutd.BufferFull, match="task ext has no room"):
        buffer.put_groups([outside_group()], timeout=1)
    waiting = cluster.threads.submit(buffer.put_groups, [outside_group()])
    cluster.batch(2, size=1)

    assert waiting.result().statuses == ["completed"]


def test_a_batch_says_that_it_waits_for_producers(cluster):
    cluster.start(ONLY_OUTSIDE, workers=0)

    with pytest.raises(rolloutd.Timeout, match="2 more groups from outside producers"):
        cluster.batch(1, timeout=0.7)


def test_a_malformed_group_is_named_and_its_request_adds_nothing(cluster):
    buffer = cluster.start(ONLY_OUTSIDE, workers=0)
    cases = {
        "there is no task 'exr'; did you mean 'ext'": {"task_name": "exr"},
        "it has 0 rollouts": {"rollouts": []},
        "prompt_ids must hold 1 to": {"prompt_ids": []},
        "token id -4 is outside": {"prompt_ids": [-4]},
        "rollout 0: token id 9999 is outside": {"rollouts": [rollout(response_ids=[7, 9999])]},
        "logprobs has 1 entries, but response_ids has 2": {"rollouts": [rollout(logprobs=[0])]},
        "logprobs must be finite": {"rollouts": [rollout(logprobs=[0, np.nan])]},
        "not above 0": {"rollouts": [rollout(logprobs=[0.5, 0.5])]},
        "a reward must be a finite": {"rollouts": [rollout(reward=np.inf)]},
        "only 0 and 1": {"rollouts": [rollout(response_mask=[1, 2])]},
        "must have mask 0": {"rollouts": [rollout(model_step=-1, response_mask=[1, 1])]},
        "must have logprob 0": {
            "rollouts": [rollout(model_step=None, response_model_steps=[0, -1])]
        },
        r"shaped \[3, layers": {"rollouts": [rollout(routed_experts=np.ones((2, 1, 1), int))]},
    }

    for words, fields in cases.items():
        with pytest.raises(rolloutd.InvalidRequest, match=f"group 1: .*{words}"):
            buffer.put_groups([outside_group(), outside_group(**fields)])

    assert cluster.stored() == {}


@pytest.mark.parametrize("ids", [[1.5], [2**32 + 7], [[1]], "7"])
def test_ids_that_a_cast_would_change_are_refused(ids):
    with pytest.raises(rolloutd.InvalidRequest, match="32-bit integers"):
        rollout(response_ids=ids)


def test_json_takes_xtuners_names_old_and_new_and_ids_of_any_size(cluster):
    cluster.start(ONLY_OUTSIDE, workers=0).status()
    shared = {"prompt_ids": [5], "response_ids": [7], "logprobs": [-1], "response_model_steps": [0]}
    old = shared | {"uid": 2**127, "message_uid": 1, "session_uid": 2**100, "reward": {"score": 1}}
    new = shared | {"rollout_id": 1, "group_id": 1, "session_id": None, "extra_fields": {}}

    put = cluster.api("POST", "groups", {"groups": [[old, old], [new]], "request_id": "a"})

    assert put == {"group_ids": [1, 2], "statuses": ["completed"] * 2, "replayed": False}
    rollouts = rollouts_of(cluster.batch(1))
    assert [(r.rollout_id, r.reward) for r in rollouts] == [(1, 1), (2, 1), (3, None)]
    assert rollouts[0].metadata["foreign_ids"] == {
        "rollout_id": str(2**127),
        "session_id": str(2**100),
        "group_id": "1",
    }


def test_they_survive_a_checkpoint_and_are_never_generated(cluster):
    buffer = cluster.start(ONLY_OUTSIDE)
    buffer.put_groups([outside_group(), outside_group()])
    buffer.save("a")
    buffer.resume("a", replace=True)

    assert cluster.batch(1, size=1).stats.group_gen_count is None

    assert (buffer.status().counts["dropped"], cluster.simulator.requests) == (1, [])


def test_a_resume_remembers_the_puts_before_its_checkpoint_and_forgets_those_after(cluster):
    buffer = cluster.start(ONLY_OUTSIDE, workers=0)
    buffer.put_groups([outside_group(row=1)], request_id="before")
    buffer.save("a")
    buffer.put_groups([outside_group(row=2)], request_id="after")
    buffer.resume("a", replace=True)
    cluster.restart_buffer()

    before = buffer.put_groups([outside_group(row=1)], request_id="before")
    after = buffer.put_groups([outside_group(row=2)], request_id="after")

    assert (before.replayed, after.replayed) == (True, False)
    assert (rows_of(cluster.batch(1)), buffer.status().counts["completed"]) == ([1, 2], 0)


def test_a_start_that_goes_back_keeps_those_whose_weights_the_trainer_still_has(cluster):
    buffer = cluster.start(ONLY_OUTSIDE, workers=0, max_staleness=5)
    for step in 0, 1:
        buffer.put_groups([outside_group(model_step=step, row=step)], request_id=f"step {step}")
        cluster.batch(step + 1, size=1)
        buffer.continue_produce(model_step=step + 1)

    buffer.start(model_step=0)

    assert (rows_of(cluster.batch(1, size=1)), buffer.status().counts["completed"]) == ([0], 0)
    puts = [
        buffer.put_groups([outside_group(model_step=s)], request_id=f"step {s}") for s in (0, 1)
    ]
    assert [put.replayed for put in puts] == [True, False]


def test_json_fields_never_hold_nan(cluster):
    buffer = cluster.start(ONLY_OUTSIDE, workers=0)
    buffer.put_groups([outside_group(metadata={"NaN": [np.nan, -np.inf, "NaN"]})])
    raw = rollout_pb2.Group.FromString(b"".join(write_group(outside_group())))
    raw.label_json = "NaN"

    with grpc.insecure_channel(cluster.address) as channel:
        put = buffer_pb2_grpc.BufferServiceStub(channel).PutGroups
        refused = put.future(buffer_pb2.PutGroupsRequest(groups=[raw])).exception()

    assert "label must be a JSON value" in refused.details()
    assert cluster.batch(1, size=1).groups[0].metadata == {"NaN": [None, None, "NaN"]}


def test_every_route_shows_the_mask_that_was_delivered(cluster):
    buffer = cluster.start(ONLY_OUTSIDE, workers=0, max_staleness=5, max_token_staleness=0)
    buffer.put_groups([outside_group()])
    cluster.batch(1, size=1)
    mixed = rollout(model_step=None, response_model_steps=[0, 1])
    buffer.put_groups([outside_group(rollouts=[mixed])])

    (group,) = cluster.batch(2, size=1).groups

    (again,) = buffer.get_groups([group.group_id])
    shown = cluster.api("GET", f"groups/{group.group_id}/rollouts/{group.rollouts[0].rollout_id}")
    masks = [own.rollouts[0].response_mask.tolist() for own in (group, again)]
    assert [*masks, shown["response_mask"]] == [[0, 1]] * 3


def test_a_task_has_its_own_stall_timeout(cluster):
    cluster.start(ONLY_OUTSIDE | {"production": {"stall_timeout_s": 0.3}}, workers=0)

    with pytest.raises(rolloutd.Stalled, match=r"no progress for 0\.3 s"):
        cluster.batch(1)


def test_a_rollout_whose_trainable_tokens_are_all_too_stale_is_not_delivered(cluster):
    buffer = cluster.start(ONLY_OUTSIDE, workers=0, max_staleness=5, max_token_staleness=0)
    buffer.put_groups([outside_group()])
    cluster.batch(1, size=1)
    mixed = {"model_step": None, "response_model_steps": [0, 1]}

    put = buffer.put_groups(
        outside_group(rollouts=[rollout(**mixed, response_mask=mask)]) for mask in ([1, 0], [0, 1])
    )

    assert put.statuses == ["dropped", "completed"]


def test_a_put_of_several_requests_keeps_its_order_and_its_repeat_adds_nothing(cluster):
    buffer = cluster.start(ONLY_OUTSIDE, workers=0)
    long = rollout(response_ids=np.full(100_000, 7), logprobs=np.full(100_000, -1))
    groups = [outside_group(rollouts=[long], row=row) for row in range(9)]

    puts = [buffer.put_groups(groups, request_id="nine") for _ in range(2)]

    assert [(put.group_ids, put.replayed) for put in puts] == [
        (list(range(1, 10)), replayed) for replayed in (False, True)
    ]
    assert rows_of(cluster.batch(1, size=9)) == list(range(9))


def test_a_request_waits_for_the_one_that_it_names_and_is_refused_without_it(cluster):
    buffer = cluster.start(ONLY_OUTSIDE, workers=0)
    buffer.status()

    def request(row, **ids):
        group = rollout_pb2.Group.FromString(b"".join(write_group(outside_group(row=row))))
        return buffer_pb2.PutGroupsRequest(groups=[group], **ids)

    with grpc.insecure_channel(cluster.address) as channel:
        put = buffer_pb2_grpc.BufferServiceStub(channel).PutGroups
        refused = put.future(request(9, after_request_id="never")).exception()
        second = put.future(request(2, after_request_id="first"))
        buffer.status()
        put(request(1, request_id="first"))
        second.result()

    assert refused.code() == grpc.StatusCode.UNAVAILABLE
    assert (rows_of(cluster.batch(1)), buffer.status().counts["completed"]) == ([1, 2], 0)


def long_groups(count):
    """Each takes a request of its own."""
    long = rollout(response_ids=np.full(270_000, 7), logprobs=np.full(270_000, -1))
    return [outside_group(rollouts=[long], row=row) for row in range(count)]


def test_a_long_put_stops_at_its_malformed_group_and_says_how_many_are_in(cluster):
    buffer = cluster.start(ONLY_OUTSIDE, workers=0)
    groups = long_groups(5)
    groups[2].prompt_ids = np.array([-4])

    with pytest.raises(rolloutd.InvalidRequest, match=r"2 groups are in\. Of the rest: group 0"):
        buffer.put_groups(groups)

    buffer.put_groups([outside_group(row=9)])
    assert (rows_of(cluster.batch(1, size=3)), buffer.status().counts["completed"]) == (
        [0, 1, 9],
        0,
    )


def test_a_long_put_keeps_its_order_through_a_restart_and_a_wait_for_room(cluster):
    buffer = cluster.start(ONLY_OUTSIDE, workers=0, max_staleness=None, max_buffered_batches=2)
    buffer.put_groups([outside_group()])
    cluster.batch(1, size=1)
    putting = cluster.threads.submit(buffer.put_groups, long_groups(6))
    cluster.until_counts(completed=2)

    cluster.restart_buffer()

    assert [rows_of(cluster.batch(step, size=1))[0] for step in range(2, 8)] == list(range(6))
    assert putting.result().group_ids == list(range(2, 8))


def test_a_producer_may_reuse_its_arrays_for_each_group(cluster):
    buffer = cluster.start(ONLY_OUTSIDE, workers=0)
    group = outside_group(rollouts=[rollout()])

    def groups():
        for token in 7, 8:
            group.rollouts[0].response_ids[:] = token
            yield group

    buffer.put_groups(groups())

    assert [r.response_ids.tolist() for r in rollouts_of(cluster.batch(1))] == [[7, 7], [8, 8]]


def test_model_step_is_the_one_step_of_the_sampled_tokens():
    def of(*steps):
        return rollout(model_step=None, response_model_steps=steps).model_step

    assert (rollout(model_step=3).model_step, of(3, -1), of(3, 4)) == (3, 3, None)
    with pytest.raises(rolloutd.InvalidRequest, match="disagree"):
        rollout(model_step=3, response_model_steps=[3, 4])
