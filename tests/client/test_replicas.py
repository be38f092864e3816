"""Several buffers, of which one leads. gRPC's `ipv4:` target stands in for a DNS name."""

import psutil
import pytest

import rolloutd
from rolloutd.inference import buffer_stream
from rolloutd.system.channels import Target
from rolloutd.v1.buffer_pb2 import GetStatusRequest
from rolloutd.v1.buffer_pb2_grpc import BufferServiceStub
from tests.support.cluster import rows_of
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
                codes.append(ask(GetStatusRequest(), timeout=20).code().name)
                or set(codes[-2:]) == {"OK", "UNAVAILABLE"}
            )
        )
