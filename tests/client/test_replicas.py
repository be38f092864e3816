"""Several buffers, of which one leads. gRPC's `ipv4:` target stands in for a DNS name."""

from collections import Counter

import grpc
import numpy as np
import psutil
import pytest
import redis

import rolloutd
from rolloutd.buffer import replica
from rolloutd.buffer.api.grpc.servicers import BufferServicer
from rolloutd.buffer.loop import sweeper
from rolloutd.core.group import write_group
from rolloutd.inference import buffer_stream
from rolloutd.system.channels import Target, hosts_behind
from rolloutd.v1 import buffer_pb2 as pb
from rolloutd.v1.buffer_pb2_grpc import BufferServiceStub
from rolloutd.v1.rollout_pb2 import Group
from tests.support.audit import unnamed
from tests.support.cluster import outside_group, rollouts_of, rows_of
from tests.support.loop import until


def add_standbys(cluster, count):
    """Gives the addresses of all buffers, with the leader's last."""
    standbys = [cluster.start_buffer(buffer={"grpc_port": 0}) for _ in range(count)]
    return [*(standby.grpc_address for standby in standbys), cluster.address]


def one_name(addresses):
    return f"ipv4:{','.join(addresses)}"


def test_a_client_and_a_node_find_each_leader_behind_one_name(cluster, monkeypatch):
    cluster.start(workers=0)
    name = one_name(add_standbys(cluster, 2))
    monkeypatch.setattr(buffer_stream, "split_addresses", lambda text: [text])
    cluster.start_inference(cluster.add_simulator(), address=name)

    with rolloutd.Client([name], connect_timeout=20, reconnect_timeout=20) as buffer:
        assert rows_of(buffer.produce_batch(batch_size=2, train_step=1)) == [0, 1]
        cluster.buffers.pop(0).stop()
        assert buffer.produce_batch(batch_size=2, train_step=1).replayed


def test_the_search_for_a_leader_leaves_no_connection_open(cluster):
    cluster.start(workers=0)
    standby, _ = add_standbys(cluster, 1)

    def connections():
        remotes = [one.raddr for one in psutil.Process().net_connections() if one.raddr]
        return sum(f"{remote.ip}:{remote.port}" == standby for remote in remotes)

    with rolloutd.Client(standby, connect_timeout=1) as buffer:
        with pytest.raises(rolloutd.Unavailable, match="standing by"):
            buffer.status()
        until(lambda: connections() == 0)


def test_a_spread_channel_reaches_every_buffer_behind_a_name(cluster):
    cluster.start(workers=0)
    name, codes = one_name(add_standbys(cluster, 1)), []

    with Target([name], None, False).open(name, spread=True) as channel:
        ask = BufferServiceStub(channel).GetStatus.future
        until(
            lambda: (
                codes.append(ask(pb.GetStatusRequest(), timeout=20).code().name)
                or set(codes[-2:]) == {"OK", "UNAVAILABLE"}
            )
        )


@pytest.mark.parametrize(
    ("address", "count"),
    [("localhost:1", 1), ("dns:///127.0.0.1:1", 1), ("[::1]:1", 1), ("unix:/a", 0), ("[:1", 0)],
)
def test_one_buffer_does_not_pass_for_several(address, count):
    assert len(hosts_behind(address)) == count


@pytest.fixture
def served(monkeypatch):
    """Counts the calls, by method and by whether the buffer leads. A part has one group."""
    counts = Counter()
    monkeypatch.setattr(replica, "_PART_GROUPS", 1)

    def count(name, serve):
        def counted(self, request):
            is_staged = getattr(request, "staged", False)
            counts["staged" if is_staged else name, self._leadership.leading] += 1
            return serve(self, request)

        monkeypatch.setattr(BufferServicer, name, counted)

    for name in "ReadBatch", "StageGroups", "PutGroups":
        count(name, getattr(BufferServicer, name))
    return counts


@pytest.fixture
def pair(cluster, served):
    """A client of a leader and a standby, which take only puts."""
    cluster.start({"name": "ext"}, workers=0)
    with rolloutd.Client(add_standbys(cluster, 1)[::-1], progress=False) as client:
        yield client


def long_groups(count):
    """Each takes a request of its own."""
    for row in range(count):
        ids = np.full(270_000, 7 + row)
        rollout = rolloutd.Rollout(response_ids=ids, logprobs=-ids, model_step=0)
        yield outside_group(rollouts=[rollout], row=row)


def contents(batch):
    return [b"".join(write_group(group)) for group in batch.groups]


def assert_whole(batch, count):
    assert [(g.group_id, g.row) for g in batch.groups] == [(n + 1, n) for n in range(count)]
    found = [(r.rollout_id, len(r.response_ids), r.response_ids[-1]) for r in rollouts_of(batch)]
    assert found == [(n + 1, 270_000, 7 + n) for n in range(count)]


def test_a_standby_carries_the_tokens_of_puts_and_batches(cluster, pair, served):
    assert pair.put_groups(long_groups(6), request_id="six").group_ids == [1, 2, 3, 4, 5, 6]
    batch = pair.produce_batch(batch_size=6, train_step=1)
    assert served == {
        ("PutGroups", True): 3,  # They were on their way before the first ticket came.
        ("StageGroups", False): 3,
        ("staged", True): 3,
        ("ReadBatch", False): 6,
    }

    assert_whole(batch, 6)
    assert not batch.replayed
    assert pair.put_groups(long_groups(6), request_id="six").replayed
    assert unnamed(cluster.redis_url, cluster.run) == {}
    with pytest.warns(UserWarning, match="replay"):
        assert contents(cluster.batch(1, size=6)) == contents(batch)


def test_shards_of_generated_groups_are_the_same_from_every_buffer_behind_a_name(cluster, served):
    cluster.start()
    with rolloutd.Client([one_name(add_standbys(cluster, 1))]) as spreading:
        for shard in [(0, 2), (1, 2)] * 2:
            spread = spreading.produce_batch(batch_size=6, train_step=1, shard=shard)
            assert contents(spread) == contents(cluster.batch(1, size=6, shard=shard))

    assert served.keys() == {("ReadBatch", False), ("ReadBatch", True)}


def test_the_leader_steps_in_for_a_standby_that_dies(cluster, pair, served):
    def groups():
        for group in long_groups(7):
            yield group
            if group.row == 4:
                cluster.buffers.pop().stop()

    pair.put_groups(groups())

    assert_whole(pair.produce_batch(batch_size=7, train_step=1), 7)
    assert served["ReadBatch", True] == 7


def test_a_malformed_group_is_named_by_a_standby_too(pair):
    groups = list(long_groups(6))
    groups[4].prompt_ids = np.array([-4])

    with pytest.raises(rolloutd.InvalidRequest, match=r"4 groups are in\. Of the rest: group 0"):
        pair.put_groups(groups)


def test_a_standby_with_other_rules_lets_no_group_past_the_leaders(cluster, served):
    cluster.start({"name": "ext"}, workers=0)
    unlike = {"name": "ext", "dataset": {"chat_template_kwargs": {"thinking": True}}}
    other = cluster.start_buffer(buffer={"grpc_port": 0}, tasks=[unlike])

    with rolloutd.Client([cluster.address, other.grpc_address]) as client:
        assert client.put_groups(long_groups(4)).group_ids == [1, 2, 3, 4]

    assert (served["staged", True], served["PutGroups", True]) == (1, 4)


def test_a_damaged_batch_is_still_called_so(cluster, pair):
    pair.put_groups([outside_group(), outside_group()])
    pair.produce_batch(batch_size=2, train_step=1)
    with redis.Redis.from_url(cluster.redis_url) as server:
        server.delete(server.keys(f"rolloutd:{cluster.run}:pieces:*")[0])

    with pytest.raises(rolloutd.Conflict, match="batch 1 is damaged"):
        pair.produce_batch(batch_size=2, train_step=1)
    pair.start(fresh=True)


def test_staged_tokens_are_either_adopted_or_collected(cluster, monkeypatch):
    sweepers, collect = [], sweeper.Sweeper.collect
    monkeypatch.setattr(sweeper.Sweeper, "collect", lambda s: sweepers.append(s) or collect(s))
    cluster.start({"name": "ext"}, workers=0)
    groups = [Group.FromString(b"".join(write_group(outside_group())))]

    with grpc.insecure_channel(cluster.address) as channel:
        stub = BufferServiceStub(channel)

        def stage(name):
            ticket = stub.PutGroups(pb.PutGroupsRequest()).ticket
            request = pb.StageGroupsRequest(request_id=name, groups=groups, ticket=ticket)
            return pb.PutGroupsRequest(staged=stub.StageGroups(request).staged)

        adopted, late = stage("adopted"), stage("late")
        assert stub.PutGroups(adopted).group_ids == [1]
        assert len(unnamed(cluster.redis_url, cluster.run)) == 1

        cluster.loop.start(collect(sweepers[0]))

        until(lambda: unnamed(cluster.redis_url, cluster.run) == {})
        assert "no longer kept" in stub.PutGroups.future(late).exception().details()
        assert stub.PutGroups(adopted).replayed
        altered = pb.PutGroupsRequest(staged=stage("altered").staged[:-1])
        assert "not staged" in stub.PutGroups.future(altered).exception().details()
    assert len(cluster.batch(1, size=1).groups) == 1
