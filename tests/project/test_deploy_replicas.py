"""Several buffers behind one DNS name and the proxy, as under Compose and Kubernetes."""

import contextlib
import os
import shutil
import socket
import socketserver
import struct
import subprocess
import threading

import grpc
import pytest

import rolloutd
from rolloutd.v1.buffer_pb2 import ProduceBatchRequest
from rolloutd.v1.buffer_pb2_grpc import BufferServiceStub
from tests.support.cluster import free_port, rows_of
from tests.support.compose import ROOT, resolve
from tests.support.loop import until

pytestmark = pytest.mark.deploy

REPLICAS = ("-f", "docker-compose.yml", "-f", "deploy/compose.replicas.yml")


def test_the_proxy_takes_over_the_ports_so_that_the_buffer_can_be_scaled():
    before, after = resolve(GRPC_PORT="7"), resolve(*REPLICAS, GRPC_PORT="7")

    buffer, proxy = after["buffer"], after["leader"]
    assert (buffer.get("ports"), proxy["ports"]) == (None, before["buffer"]["ports"])
    assert buffer["deploy"]["replicas"] == 2
    assert "/healthz" in buffer["healthcheck"]["test"][-1]
    assert buffer["healthcheck"]["start_period"] == before["buffer"]["healthcheck"]["start_period"]
    assert buffer["volumes"] == before["buffer"]["volumes"], "any may have to read a checkpoint"
    assert [mount["source"] for mount in proxy["volumes"]] == [
        str(ROOT / "deploy" / "kubernetes" / "haproxy.cfg")
    ]


@contextlib.contextmanager
def name_server(hosts):
    """Answers every question for IPv4 addresses with what `hosts` holds by then."""

    class Answer(socketserver.BaseRequestHandler):
        def handle(self):
            query, link = self.request
            question = query[12 : query.index(0, 12) + 5]
            found = list(hosts) if question[-4:-2] == b"\0\1" else []
            head = query[:2] + struct.pack("!5H", 0x8180, 1, len(found), 0, 0)
            record = struct.pack("!3HIH", 0xC00C, 1, 1, 1, 4)
            records = b"".join(record + socket.inet_aton(host) for host in found)
            link.sendto(head + question + records, self.client_address)

    with socketserver.UDPServer(("127.0.0.1", 0), Answer) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


@contextlib.contextmanager
def haproxy(folder, dns, grpc_port, http_port):
    service = resolve(*REPLICAS)["leader"]
    text = (ROOT / "deploy" / "kubernetes" / "haproxy.cfg").read_text()
    text = text.replace("parse-resolv-conf", f"nameserver own {dns}")
    text = text.replace("bind :", "bind 127.0.0.1:")
    text = text.replace(":50051", f":{grpc_port}").replace("8000\n", f"{http_port}\n")
    (folder / "leader.cfg").write_text(text.replace("port 8000", f"port {http_port}"))
    command = [word.replace("/etc", str(folder)) for word in service["command"]]
    with subprocess.Popen(command, env=os.environ | service["environment"]) as process:
        try:
            yield
        finally:
            process.terminate()


@pytest.mark.skipif(not shutil.which("haproxy"), reason="haproxy is not installed")
def test_every_kind_of_caller_follows_the_lead_to_a_buffer_that_was_added(cluster, tmp_path):
    hosts, http_port = [], free_port()

    def add_buffer():
        hosts.append(f"127.0.0.{len(hosts) + 2}")
        cluster.start_buffer(buffer={"host": hosts[-1], "http_port": http_port})

    def answers_curl():
        cluster.url = f"http://127.0.0.1:{http_port}"
        with contextlib.suppress(ConnectionError):
            return all(cluster.http("GET", "/v1/status")[0] == 200 for _ in range(10))

    def gives_a_batch(stock, step):
        with contextlib.suppress(grpc.RpcError):
            request = ProduceBatchRequest(batch_size=2, train_step=step)
            return list(BufferServiceStub(stock).ProduceBatch(request, timeout=20))

    cluster.configure()
    add_buffer()
    cluster.until_leading()
    with (
        name_server(hosts) as dns,
        haproxy(tmp_path, dns, cluster.port, http_port),
        grpc.insecure_channel(cluster.address) as stock,
        rolloutd.Client(name := f"dns://{dns}/buffer.test:{cluster.port}") as ours,
    ):
        cluster.start_inference(cluster.add_simulator(), address=name)
        until(lambda: gives_a_batch(stock, 1))
        add_buffer()
        add_buffer()
        until(answers_curl)

        cluster.buffers.pop(0).stop()

        until(answers_curl)
        ours.update_weights(model_step=1, path=cluster.model_dir)
        assert rows_of(ours.produce_batch(batch_size=2, train_step=2)) == [2, 3]
        until(lambda: gives_a_batch(stock, 2))
