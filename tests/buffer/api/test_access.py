"""Tokens, TLS and limits, over gRPC."""

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import rolloutd
from rolloutd.config.secrets import HIDDEN, without_secrets
from rolloutd.core import limits
from rolloutd.errors import SetupError
from tests.support.cluster import free_port, rows_of
from tests.support.loop import until


@pytest.fixture
def guarded(cluster):
    cluster.configure()
    cluster.settings |= {"token": "writer", "read_token": "reader"}
    cluster.start_buffer()
    return cluster


def test_an_address_beyond_loopback_needs_a_token(cluster):
    cluster.configure()

    with pytest.raises(SetupError, match=r"needs a token.*allow_anonymous"):
        cluster.start_buffer(buffer={"host": "0.0.0.0"})  # Refused before anything listens.


@pytest.mark.parametrize(("token", "words"), [(None, "needs its token"), ("writer2", "is wrong")])
def test_a_call_without_the_token_is_refused(guarded, token, words):
    with rolloutd.Client(guarded.address, token) as client:
        for call in client.status, lambda: client.produce_batch(batch_size=1, train_step=1):
            with pytest.raises(rolloutd.Unauthenticated, match=words):
                call()


def test_the_read_token_only_reads(guarded):
    with rolloutd.Client(guarded.address, "reader") as client:
        assert client.status().train_step == 0
        with pytest.raises(rolloutd.PermissionDenied):
            client.start(fresh=True)


def test_the_token_can_come_from_the_environment(guarded, monkeypatch):
    guarded.start_inference(guarded.add_simulator())
    monkeypatch.setenv("ROLLOUTD_TOKEN", "writer")

    with rolloutd.Client(guarded.address) as client:
        assert rows_of(client.produce_batch(batch_size=2, train_step=1)) == [0, 1]


def test_an_inference_service_needs_the_token_too(guarded):
    guarded.settings |= {"token": "reader", "read_token": None}
    service = guarded.start_inference(guarded.add_simulator())
    until(service.task.done)

    with pytest.raises(SetupError, match="may only read"):
        guarded.services.pop().stop()


def test_health_checks_need_no_token(guarded):
    with grpc.insecure_channel(guarded.address) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        until(lambda: (reply := check(health_pb2.HealthCheckRequest())).status == reply.SERVING)


def test_tls_covers_trainers_and_inference_services(cluster, certificates):
    cluster.configure()
    cluster.settings["tls"] = certificates
    cluster.start_buffer()
    cluster.start_inference(cluster.add_simulator())

    with rolloutd.Client(cluster.address, tls=certificates["ca"]) as client:
        assert rows_of(client.produce_batch(batch_size=2, train_step=1)) == [0, 1]
    for tls in False, True:
        with (
            rolloutd.Client(cluster.address, tls=tls, connect_timeout=0.2) as client,
            pytest.raises(rolloutd.Unavailable),
        ):
            client.status()


def test_a_key_that_does_not_fit_its_certificate_is_named(cluster, certificates):
    cluster.configure()

    with pytest.raises(SetupError, match=r"cannot use tls\.cert"):
        cluster.start_buffer(tls=certificates | {"cert": certificates["ca"]})


def test_a_client_and_a_service_with_several_addresses_follow_the_leader(cluster):
    cluster.start(workers=0, lease_s=2).status()
    standby = cluster.start_buffer(buffer={"grpc_port": free_port()})
    addresses = f"{standby.grpc_address},{cluster.address}"
    cluster.start_inference(cluster.add_simulator(), address=addresses)
    cluster.simulator.faults(hold_all_at=2)

    with rolloutd.Client(addresses) as client:
        call = cluster.threads.submit(client.produce_batch, batch_size=2, train_step=1)
        cluster.simulator.until_held(4)
        cluster.buffers.pop(0).stop()
        cluster.simulator.faults()

        assert rows_of(call.result()) == [0, 1]
    assert len(cluster.simulator.requests) == 4


def test_a_request_past_a_limit_is_refused_at_once(cluster):
    buffer = cluster.start(workers=0, retain_batches=100)

    with pytest.raises(rolloutd.LimitExceeded, match="over the limit of 32768"):
        cluster.batch(1, size=limits.BATCH_SIZE + 1)
    with pytest.raises(
        rolloutd.LimitExceeded, match="Lower max_buffered_batches or retain_batches"
    ):
        cluster.batch(1, size=limits.BATCH_SIZE)
    with pytest.raises(rolloutd.LimitExceeded, match="the limit is 67108864"):
        buffer.save("x" * limits.REQUEST_BYTES)


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (
            {"api_key": "s", "max_tokens": 5, "label_key": "a"},
            {"api_key": HIDDEN, "max_tokens": 5, "label_key": "a"},
        ),
        ({"headers": {"X-Thing": "s"}, "token": None}, {"headers": HIDDEN, "token": None}),
        (["--api-key", "s", "--tp", "2"], ["--api-key", HIDDEN, "--tp", "2"]),
        (
            ["env", "HF_TOKEN=s", "--admin-api-key=s"],
            ["env", f"HF_TOKEN={HIDDEN}", f"--admin-api-key={HIDDEN}"],
        ),
        ("https://me:s@host/score?key=s", f"https://{HIDDEN}@host/score?{HIDDEN}"),
    ],
)
def test_secrets_are_hidden_wherever_a_config_can_hold_them(value, shown):
    assert without_secrets(value) == shown
