"""Rollouts with several sequences and with columns, from a put to every place that shows them."""

import copy
import dataclasses
import json
import pickle

import grpc
import numpy as np
import pyarrow.parquet as pq
import pytest

import rolloutd
from rolloutd import Group, Ragged, Rollout, Sequence
from rolloutd.cli.held import InCheckpoint
from rolloutd.core.group import read_group, write_group
from rolloutd.inference.rollouts.builder import RolloutBuilder
from rolloutd.v1 import buffer_pb2 as pb
from rolloutd.v1 import rollout_pb2
from rolloutd.v1.buffer_pb2_grpc import BufferServiceStub
from tests.support.cluster import outside_group
from tests.support.loop import until

TOP = [[[1, 2], [3, 4]], [[5, 6], [7, 8]]]


def forked(step=0, role="referee"):
    """One rollout with a tool's reply and then a compacted history, and one plain rollout."""
    first = Sequence(
        response_ids=[10, 11, 12, 13],
        logprobs=[-1, -2, 0, -3],
        response_model_steps=[0, 0, -1, step],
        columns={"value": [0.5, 1.5, 0, 2.5]},
        routed_experts=np.arange(5 * 2).reshape(5, 2, 1),
    )
    second = Sequence(
        prompt_ids=[20, 21, 22],
        response_ids=[23, 24],
        logprobs=[-4, -5],
        model_step=step,
        columns={"value": [3.5, 4.5], "top": np.array(TOP, np.int16)},
        routed_experts=np.full((4, 2, 1), 300),
        cause="compacted",
        role=role,
    )
    turns = [(0, 0, 1), (0, 1, 2), (1, 0, 2), (0, 3, 4)]
    plain = Rollout(
        response_ids=[30],
        logprobs=[-6],
        model_step=step,
        reward=0,
        columns={"flag": [True]},
        routed_experts=np.ones((2, 2, 1), int),
    )
    rollouts = [Rollout(sequences=[first, second], turns=turns, reward=1, tool_seconds=2.5), plain]
    return Group(prompt_ids=[5, 6], rollouts=rollouts)


def described(group):
    def plain(value):
        if isinstance(value, dict):
            return {name: (own.dtype.name, own.tolist()) for name, own in value.items()}
        return value.tolist() if isinstance(value, np.ndarray) else value

    names = [field.name for field in dataclasses.fields(Sequence)]
    return [
        (
            [{name: plain(getattr(one, name)) for name in names} for one in rollout.sequences],
            list(rollout.turns),
            rollout.tool_seconds,
        )
        for rollout in group.rollouts
    ]


@pytest.fixture
def buffer(cluster):
    cluster.configure({"name": "outside"}, max_staleness=None)
    cluster.start_buffer(export={"dir": str(cluster.folder / "out"), "format": "parquet"})
    cluster.until_leading()
    return cluster.client


def test_a_put_comes_back_whole_from_a_batch_a_query_and_a_checkpoint(cluster, buffer):
    expected = described(forked())
    (group_id,) = buffer.put_groups([forked()]).group_ids
    saved = buffer.save("a")

    batch = cluster.batch(1, size=1)

    assert described(batch.groups[0]) == expected
    assert (batch.trainable_tokens, batch.stats.sequences_mean) == (6, 1.5)
    assert described(buffer.get_groups([group_id])[0]) == expected
    assert described(pickle.loads(pickle.dumps(batch)).groups[0]) == expected
    (part,) = InCheckpoint(cluster.folder / saved.path).read({group_id})
    assert described(part[0]) == expected
    buffer.resume("a", replace=True)
    again = cluster.batch(1, size=1)
    assert (described(again.groups[0]), again.trainable_tokens) == (expected, 6)
    buffer.put_groups(again.groups)
    assert described(cluster.batch(2, size=1).groups[0]) == expected


def test_tensors_have_a_row_for_each_sequence(cluster, buffer):
    buffer.put_groups([forked(role="")])
    batch = cluster.batch(1, size=1)
    one, other = (rollout.rollout_id for rollout in batch.groups[0].rollouts)

    padded, packed = batch.padded(advantages="dr_grpo"), batch.packed().to_torch()

    assert padded.input_ids.tolist() == [
        [5, 6, 10, 11, 12, 13],
        [20, 21, 22, 23, 24, 0],
        [5, 6, 30, 0, 0, 0],
    ]
    assert padded.turn_ids.tolist() == [
        [-1, -1, 0, 1, -1, 3],
        [-1, -1, -1, 2, 2, -1],
        [-1, -1, 0, -1, -1, -1],
    ]
    assert padded.advantages.tolist() == [
        [0, 0, 0.5, 0.5, 0, 0.5],
        [0, 0, 0, 0.5, 0.5, 0],
        [0, 0, -0.5, 0, 0, 0],
    ]
    assert (padded.rollout_ids.tolist(), padded.rewards.tolist()) == ([one, one, other], [1, 1, 0])
    assert padded.columns["value"].tolist() == [
        [0, 0, 0.5, 1.5, 0, 2.5],
        [0, 0, 0, 3.5, 4.5, 0],
        [0] * 6,
    ]
    assert padded.columns["top"][1, 3:5].tolist() == TOP
    assert padded.routed_experts[1, :, 0, 0].tolist() == [300, 300, 300, 300, 0, 0]
    assert packed.cu_seqlens.tolist() == [0, 6, 11, 14]
    assert packed.columns["flag"][0].nonzero().tolist() == [[13]]


def test_shards_give_equally_many_parts_with_every_sequence_once(cluster, buffer):
    buffer.put_groups([forked(), outside_group()])

    shards = [cluster.batch(1, shard=(rank, 2)) for rank in range(2)]

    parts = [shard.micro_batches(6, packed=True) for shard in shards]
    assert [len(own) for own in parts] == [3, 3]
    assert sum(part.loss_mask.sum() for own in parts for part in own) == 12
    assert all(part.columns.keys() == {"value", "top", "flag"} for part in parts[0])


def test_rest_takes_and_shows_them(cluster, buffer):
    sent = [
        {"response_ids": [7, 8], "logprobs": [-1, -2], "columns": {"mine": [[1, 2], [3, 4]]}},
        {"prompt_ids": [9], "response_ids": [7], "logprobs": [-3], "cause": "a sub-agent"},
    ]
    rollout = {"sequences": [own | {"model_step": 0} for own in sent], "reward": 1}
    cluster.api("POST", "groups", {"groups": [{"prompt_ids": [5], "rollouts": [rollout]}]})

    shown = cluster.api("GET", "groups/1/rollouts/1/sequences")
    (view,) = cluster.api("GET", "groups/1")["rollouts"]

    assert all(own.items() <= found.items() for own, found in zip(sent, shown, strict=True))
    assert shown[0]["prompt_ids"] == [5]
    assert [own["prompt"] is None for own in view["sequences"]] == [True, False]
    assert [(s["sequence"], s["tokens"]) for s in view["segments"]] == [(0, 2), (1, 1)]
    status, reply = cluster.http("GET", "/v1/groups/1/rollouts/1")
    assert (status, "/sequences" in json.dumps(reply)) == (409, True)


def test_an_export_has_them(cluster, buffer):
    buffer.put_groups([forked()])
    cluster.batch(1, size=1)
    path = cluster.folder / "out" / cluster.run / "step-000001.parquet"
    until(path.exists)

    one, other = pq.read_table(path).to_pylist()

    assert (one["response_ids"], other["sequences"]) == (None, None)
    assert [own["prompt_ids"] for own in one["sequences"]] == [[5, 6], [20, 21, 22]]
    assert [own["logprobs"] for own in one["sequences"]] == [[-1, -2, 0, -3], [-4, -5]]
    assert json.loads(one["sequences"][1]["columns_json"]) == {"value": [3.5, 4.5], "top": TOP}
    assert one["turns"][2] == {"sequence": 1, "start": 0, "end": 2}
    assert json.loads(other["columns_json"]) == {"flag": [True]}


def test_stale_tokens_are_masked_in_every_sequence(cluster):
    cluster.configure({"name": "outside"}, max_staleness=None, max_token_staleness=0)
    cluster.start_buffer()
    cluster.client.put_groups([outside_group()])
    cluster.batch(1, size=1)
    cluster.client.put_groups([forked(step=1)])

    batch = cluster.batch(2, size=1)

    masks = [one.response_mask.tolist() for one in batch.groups[0].rollouts[0].sequences]
    assert (masks, batch.trainable_tokens) == ([[0, 0, 0, 1], [1, 1]], 4)


def test_a_stock_client_gets_the_sequences_of_a_rollout(cluster, buffer):
    buffer.put_groups([forked()])

    with grpc.insecure_channel(cluster.address) as channel:
        stub = BufferServiceStub(channel)
        for call, request in (
            (stub.ProduceBatch, pb.ProduceBatchRequest(batch_size=1, train_step=1)),
            (stub.QueryGroups, pb.QueryGroupsRequest(whole=True)),
        ):
            (group,) = [one for message in call(request, 20) for one in message.groups.groups]
            assert described(read_group(group)) == described(forked())


def test_one_sequence_after_the_groups_prompt_is_a_plain_rollout(cluster, buffer):
    arrays = {"response_ids": [7], "logprobs": [-1], "model_step": 0, "columns": {"a": [1]}}
    sequences = [Sequence(**arrays), Sequence(prompt_ids=[5, 6], **arrays)]
    buffer.put_groups([outside_group(rollouts=[Rollout(sequences=[one]) for one in sequences])])

    for rollout in cluster.batch(1, size=1).groups[0].rollouts:
        assert (rollout.response_ids.tolist(), rollout.columns["a"].tolist()) == ([7], [1])


def test_the_token_fields_point_to_sequences():
    rollout = forked().rollouts[0]

    for name in "response_ids", "logprobs", "response_mask", "routed_experts", "columns":
        with pytest.raises(rolloutd.InvalidRequest, match=r"2 sequences.*rollout\.sequences"):
            getattr(rollout, name)


def test_a_plain_rollout_and_its_sequence_are_one():
    rollout = outside_group().rollouts[0]

    rollout.sequences[0].response_mask = np.array([1, 0, 1])
    shorter = dataclasses.replace(
        rollout, response_ids=[7], logprobs=[-1], response_mask=[1], response_model_steps=[0]
    )

    assert rollout.sequences[0].prompt_ids.tolist() == [5, 6]
    assert (rollout.response_mask.tolist(), rollout.turns) == ([1, 0, 1], [(0, 0, 1), (0, 2, 3)])
    assert (shorter.sequences[0].response_ids.tolist(), shorter.turns) == ([7], [(0, 0, 1)])


def test_a_copy_of_a_plain_rollout_keeps_its_role_and_changes_alone():
    (rollout,) = with_roles_and_lists().rollouts[:1]

    copied, replaced = copy.copy(rollout), dataclasses.replace(rollout, reward=5)
    copied.response_mask = replaced.response_mask = np.array([0, 0, 1])

    assert rollout.response_mask.tolist() == [1, 1, 1]
    assert [own.sequences[0].role for own in (copied, replaced)] == ["solver"] * 2


KEPT = [[7, 3, 90], [], [9]]


def with_roles_and_lists():
    """One plain rollout, and one of two sequences of which the first lacks the column."""
    arrays = {"response_ids": [7, 8, 9], "logprobs": [-1, -1, -1], "model_step": 0}
    columns = {"kept": Ragged(np.int32([7, 3, 90, 9]), [3, 0, 1])}
    solver = Sequence(**arrays, role="solver", columns=columns)
    proposer = Sequence(**arrays, role="proposer", prompt_ids=[4])
    rollouts = [Rollout(sequences=own, reward=1) for own in ([solver], [proposer, solver])]
    return Group(prompt_ids=[5, 6], rollouts=rollouts)


def test_roles_and_ragged_columns_reach_checkpoints_tensors_and_exports(cluster, buffer):
    buffer.put_groups([with_roles_and_lists()])
    buffer.save("a")
    buffer.resume("a", replace=True)

    batch = cluster.batch(1, size=1)

    assert batch.packed().columns["kept"].tolist() == [[], [], *KEPT, *[[]] * 6, *KEPT]
    kept = batch.padded().to_torch().columns["kept"]
    assert kept.lengths.tolist() == [[0, 0, 3, 0, 1], [0] * 5, [0, 0, 3, 0, 1]]
    assert kept.values.tolist() == [7, 3, 90, 9] * 2
    parts = [part.columns["kept"].values.tolist() for part in batch.micro_batches(5)]
    assert sorted(parts) == [[], [7, 3, 90, 9], [7, 3, 90, 9]]
    assert described(batch.groups[0]) == described(with_roles_and_lists())
    until((path := cluster.folder / "out" / cluster.run / "step-000001.parquet").exists)
    plain, several = pq.read_table(path).to_pylist()
    assert (plain["role"], json.loads(plain["columns_json"])) == ("solver", {"kept": KEPT})
    assert [own["role"] for own in several["sequences"]] == ["proposer", "solver"]


def test_a_node_keeps_roles_and_ragged_columns_as_a_rollout_grows():
    group = rollout_pb2.Group.FromString(b"".join(write_group(with_roles_and_lists())))

    for stored, roles in zip(group.rollouts, (["solver"], ["proposer", "solver"]), strict=True):
        builder = RolloutBuilder(stored, [5, 6])
        builder.sequences[-1].add_unsampled([1])
        builder.sequences[-1].add_sampled([2], [-1], 0, {"kept": Ragged([2, 4], [2])})
        builder.write(written := rollout_pb2.Rollout())

        sequences = read_group(rollout_pb2.Group(rollouts=[written])).rollouts[0].sequences
        assert [one.role for one in sequences] == roles
        assert sequences[-1].columns["kept"].tolist() == [*KEPT, [], [2, 4]]


@pytest.mark.parametrize("advantages", ["grpo", "dr_grpo", "rloo", "opo"])
def test_tensors_need_no_rollout_objects_and_are_the_same_with_them(
    cluster, monkeypatch, advantages
):
    buffer = cluster.start({"name": "outside"}, workers=0)
    buffer.put_groups([forked(), outside_group([0, 1, 0.25])])

    with monkeypatch.context() as patch:
        patch.delattr("rolloutd.core.group._read_rollout")
        batch = pickle.loads(pickle.dumps(cluster.batch(1, size=2)))
        before = batch.padded(advantages=advantages), batch.trainable_tokens
    again = dataclasses.replace(batch, short=True)
    after = again.padded(advantages=getattr(rolloutd.advantages, advantages))

    assert again.groups is batch.groups
    np.testing.assert_equal((vars(before[0]), before[1]), (vars(after), again.trainable_tokens))


def test_bad_sequences_and_columns_are_refused_by_name(buffer):
    def sequence(**fields):
        return Sequence(**{"response_ids": [7, 8], "logprobs": [-1, -1], "model_step": 0} | fields)

    for fields, cause in (
        ({"sequences": [sequence(), sequence(logprobs=[-1])]}, "sequence 1: logprobs has 1"),
        ({"sequences": [sequence(prompt_ids=[10**6])]}, "sequence 0: .*1000000"),
        ({"sequences": [sequence(prompt_ids=[])]}, "prompt_ids are empty"),
        ({"sequences": [sequence(columns={"a": [1]})]}, "column 'a' has 1 entries"),
        ({"sequences": [sequence(columns={"": [1, 2]})]}, "a name of its own"),
        ({"sequences": [sequence(columns={str(n): [1, 2] for n in range(33)})]}, "limit of 32"),
        ({"sequences": [sequence(columns={"a": Ragged([1], [1])})]}, "column 'a' has 1 entries"),
        ({"sequences": [sequence(columns={"a": Ragged([1], [1, 1])})]}, "lengths add up to 2"),
        ({"sequences": [sequence(columns={"a": Ragged([1], [2, -1])})]}, "0 to 4096 numbers"),
        ({"sequences": [sequence(columns={"a": Ragged([1] * 4097, [4097, 0])})]}, "0 to 4096"),
        ({"sequences": [sequence()] * 1025}, "limit of 1024"),
        ({"sequences": [sequence()], "turns": [(0, 1, 3)]}, "turn 0 must lie inside"),
        ({"sequences": [sequence()], "turns": [(0, 0, 2), (0, 1, 2)]}, "turn 1 must lie inside"),
        ({"sequences": [sequence(), sequence(model_step=1)]}, "cannot exist yet"),
    ):
        with pytest.raises(rolloutd.Error, match=cause):
            buffer.put_groups([outside_group(rollouts=[Rollout(**fields)])])
    with pytest.raises(rolloutd.InvalidRequest, match="column 'a' must be an array"):
        sequence(columns={"a": ["x", "y"]})
    with pytest.raises(rolloutd.InvalidRequest, match="takes no logprobs"):
        Rollout(sequences=[sequence()], logprobs=[-1])
    assert not buffer.query().total
