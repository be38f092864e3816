"""What only vLLM does, on the real one. `test_contract` has what all engines do."""

import ipaddress
import urllib.error
import urllib.request

import psutil
import pytest

import rolloutd
from rolloutd.errors import SetupError
from rolloutd.inference.engines.base import MIXED, EngineError, Refused
from tests.inference.engines.test_contract import PROMPT, Driver, start
from tests.inference.engines.test_launching import failure_of
from tests.support import models, updates, wrappers
from tests.support.cluster import task
from tests.support.servers import MASKED

pytestmark = pytest.mark.vllm


def test_a_launched_server_listens_on_loopback_and_its_control_routes_need_the_key(servers):
    url = servers.engine("vllm")._url
    children = psutil.Process().children(recursive=True)
    sockets = [
        one for child in children for one in child.net_connections() if one.status == "LISTEN"
    ]

    assert int(url.rpartition(":")[2]) in {one.laddr.port for one in sockets}
    assert [one for one in sockets if not ipaddress.ip_address(one.laddr.ip).is_loopback] == []
    for route in "collective_rpc", "update_weight_version", "abort_requests", "sleep":
        with pytest.raises(urllib.error.HTTPError, match="401") as refusal:
            urllib.request.urlopen(f"{url}/{route}", b"{}", timeout=20)
        refusal.value.close()


@pytest.mark.parametrize(
    ("has_masks", "settings", "remedy"),
    [
        (False, {"sampling": {"top_p": 0.9}}, "with --logprobs-mode raw_logprobs"),
        (False, {"sampling": {"top_p": 0.9, "temperature": 0.7}}, "Set sampling.keep_mask"),
        (False, {"sampling": MASKED}, "with --return-sampling-mask"),
        (False, {"sampling": {"top_logprobs": 21}}, "with --max-logprobs 21"),
        (False, {"return_routed_experts": True}, "with --enable-return-routed-experts"),
        (True, {}, "without --return-sampling-mask"),
    ],
)
def test_a_server_that_would_not_be_exact_is_refused_with_the_flag_that_it_needs(
    cluster, servers, has_masks, settings, remedy
):
    inference = servers.settings("vllm", lora=has_masks) | {"lora": False}

    assert remedy in failure_of(cluster, task(**settings), **inference)


def test_a_server_without_room_for_adapters_is_refused(cluster, servers):
    with pytest.raises(SetupError, match="with --enable-lora"):
        Driver(cluster, servers.settings("vllm") | {"lora": True})


def test_some_tensors_are_refused_and_what_a_dead_service_left_open_is_ended(cluster, servers):
    engine, model = servers.engine("vllm"), wrappers.changed(cluster.model_dir, 1).eval()
    for route in "/start_weight_update", "/pause":
        cluster.loop.run(engine._post(route, {}))
    buffer = start(cluster, servers.settings("vllm"), task(sampling={"max_tokens": 5}))
    cluster.batch(1)

    with pytest.raises(rolloutd.WeightsRejected, match="nothing was sent: vLLM takes only whole"):
        buffer.update_weights(model_step=1, tensors={"model.norm.weight": model.model.norm.weight})
    buffer.update_weights(model_step=1, model=model)

    updates.assert_serves(cluster, 1, model)


@pytest.mark.parametrize("lora", [False, True])  # vLLM has another way of loading for each.
def test_a_failed_load_is_labelled_as_such_and_the_next_mends_it(cluster, servers, lora):
    engine, call = servers.engine("vllm", lora=lora), cluster.loop.run

    with pytest.raises(EngineError, match="which the server must see") as failure:
        call(engine.load(str(cluster.folder / "absent"), "1.absent"))

    assert not isinstance(failure.value, Refused)
    assert call(engine.probe()).version == MIXED
    call(engine.load(str(cluster.model_dir), "2.whole"))
    expected = models.forward_logprobs(models.load(cluster.model_dir), PROMPT[:1], PROMPT[1:])
    assert call(engine.score(PROMPT)) == pytest.approx(expected, abs=1e-3)
