"""What only SGLang does, on the real one. `test_contract` has what all engines do."""

import contextlib

import pytest

from rolloutd.inference.engines.sglang.engine import SGLang
from rolloutd.model.files import load_model_files
from tests.inference.engines.test_contract import start
from tests.support import models, updates, wrappers
from tests.support.cluster import Cluster, task
from tests.support.servers import launching

pytestmark = pytest.mark.sglang


def test_logprobs_are_from_before_top_p_and_an_update_may_have_only_some_tensors(cluster, servers):
    sampling = {"max_tokens": 8, "top_p": 0.5, "top_k": 20}
    start(cluster, servers.settings("sglang"), task(sampling=sampling))
    cluster.batch(1)

    updates.send_a_part(cluster)


def test_every_form_of_a_mixture_of_experts_arrives_whole_or_is_refused(loop, tmp_path, redis_url):
    path = models.write_experts(tmp_path / "model")
    cluster = Cluster(loop, tmp_path, redis_url, path, load_model_files(str(path)))
    with contextlib.closing(cluster):
        start(cluster, launching("sglang"), task(sampling={"max_tokens": 5}))

        updates.send_wrapped_models(cluster, wrappers.ddp, wrappers.compiled, wrappers.lora)
        updates.send_sharded_models(cluster, "broadcast", "folder", "lora broadcast")
        updates.send_what_would_not_load(cluster)


def test_a_server_that_misses_one_small_step_is_caught(cluster, monkeypatch, caplog):
    start(cluster, launching("sglang", "--dtype", "bfloat16"), task(sampling={"max_tokens": 2}))
    post = SGLang._post

    def mislead(engine, route, body, *rest):
        """SGLang skips tensors of layers that it does not have, and reports success."""
        if "names" in body:
            body = body | {"names": [f"model.layers.999.{name}" for name in body["names"]]}
        if "model_path" in body:
            body = body | {"model_path": str(cluster.model_dir)}
        return post(engine, route, body, *rest)

    updates.send_small_steps(
        cluster, monkeypatch, lambda patch: patch.setattr(SGLang, "_post", mislead)
    )

    assert "logprobs alone" not in caplog.text, "the server gave checksums"
