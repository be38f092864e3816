"""How vLLM is launched, which runs it is refused for, and replies that only a GPU would give."""

import base64
import io
import json
import re
from pathlib import Path

import numpy as np
import pytest

import rolloutd
from rolloutd.cli.check import check_all
from rolloutd.config.task import Sampling
from rolloutd.errors import SetupError
from rolloutd.inference.engines.base import EngineError, Request
from rolloutd.inference.engines.selection import select_engines
from rolloutd.inference.engines.vllm import settings, wire
from tests.support.cluster import task

NUCLEUS, KEPT = {"top_p": 0.9}, {"top_p": 0.9, "keep_mask": True}


def launch(cluster, *samplings, evaluation=None, **inference):
    """Engines that have not been started."""
    tasks = [task(f"t{n}", rows=1, sampling=one) for n, one in enumerate(samplings)]
    evaluations = [task("held", rows=1, sampling=evaluation)] * (evaluation is not None)
    inference = {"engine": "vllm", "vllm_command": ["serve"]} | inference
    cluster.configure(*tasks, eval_tasks=evaluations, inference=inference)
    engines = select_engines(cluster.config(), cluster.model)
    for engine in engines:
        engine._let_ports_go()
    return engines


@pytest.mark.parametrize(
    ("samplings", "evaluation", "flags"),
    [
        ([{"temperature": 0.7, "min_tokens": 3}, {"top_k": 1}], None, "processed_logprobs"),
        ([{}], NUCLEUS | {"temperature": 0.6}, "processed_logprobs"),
        ([NUCLEUS, {"temperature": 0}], None, "raw_logprobs"),
        ([KEPT], {"temperature": 0}, "processed_logprobs.* --return-sampling-mask"),
        ([{"top_logprobs": 40}], None, "processed_logprobs.* --max-logprobs 40"),
    ],
)
def test_a_server_is_launched_in_the_mode_that_is_exact(cluster, samplings, evaluation, flags):
    [engine] = launch(cluster, *samplings, evaluation=evaluation)

    assert re.search(f"--logprobs-mode {flags}", " ".join(engine._command))


@pytest.mark.parametrize(
    ("samplings", "evaluation", "fault"),
    [
        ([NUCLEUS | {"temperature": 0.7}], None, "t0: .* Set sampling.keep_mask"),
        ([{"min_tokens": 2}, {"top_k": 5}], None, "t1: .* Set sampling.keep_mask"),
        ([NUCLEUS | {"presence_penalty": 1}], None, "t0: .* Set sampling.keep_mask"),
        ([KEPT, {}], None, "t1: .* every task or for none"),
        ([KEPT], {}, "held: .* needs a top_k"),
        ([KEPT | {"top_logprobs": 2}], None, "t0: .* no top_logprobs"),
        ([{"temperature": 0.005}], None, "t0: .* from 0.01 to 2"),
        ([{}], {"temperature": 2.5}, "held: .* from 0.01 to 2"),
    ],
)
def test_what_no_mode_gives_exactly_is_refused(cluster, samplings, evaluation, fault):
    with pytest.raises(SetupError, match=fault):
        launch(cluster, *samplings, evaluation=evaluation)
    with pytest.raises(SetupError, match=fault):
        check_all(cluster.config(inference={"engine": "vllm"}), 0, None, None)


def test_raw_logprobs_do_not_suit_a_model_whose_placeholders_are_banned(cluster):
    cluster.configure(task(sampling=NUCLEUS))

    assert settings.Needs(cluster.config(), banned_ids=[7]).exact_modes == []


def test_each_server_gets_the_gpus_of_its_flags_and_tells_nobody(cluster, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7")
    inference = {"engine": "auto", "vllm_args": ["--data_parallel_size=2"], "memory_saver": True}

    first, second = launch(cluster, tensor_parallel_size=2, **inference)

    assert [one._env["CUDA_VISIBLE_DEVICES"] for one in (first, second)] == ["0,1,2,3", "4,5,6,7"]
    assert {"--enable-sleep-mode", "--data_parallel_size=2"} <= set(first._command)
    assert first._env["VLLM_NO_USAGE_STATS"] == first._env["DO_NOT_TRACK"] == "1"
    assert first._env["VLLM_API_KEY"] not in " ".join(first._command)


@pytest.mark.parametrize(
    "flags", [["--host", "0.0.0.0"], ["--port=1"], ["--nnodes", 2], ["--api_key", "k"], ["-tp", 0]]
)
def test_flags_that_cannot_work_are_refused(cluster, flags):
    with pytest.raises(SetupError, match=r"inference\.vllm_args"):
        launch(cluster, vllm_args=flags)


def reply(logprobs, **fields):
    content = [{"token_id": 7, "logprob": logprob} for logprob in logprobs]
    choice = {"finish_reason": "abort", "token_ids": [7, 7], "logprobs": {"content": content}}
    return json.dumps({"choices": [choice | fields]}).encode()


def test_routed_experts_are_read_from_an_array_file_with_a_row_for_each_token_due():
    experts = np.arange(3 * 2 * 4, dtype=np.uint8).reshape(3, 2, 4)
    np.save(file := io.BytesIO(), experts)
    body = reply([-1, -2], routed_experts=base64.b64encode(file.getvalue()).decode())

    def decode(first_row):
        return wire.decode_reply(body, Request([5] * 4, 4, Sampling(), 9, experts_from=first_row))

    assert (decode(2).experts.dtype, decode(2).experts.tolist()) == (np.int32, list(range(24)))
    with pytest.raises(EngineError, match="not 5 rows"):
        decode(0)


@pytest.mark.parametrize("logprobs", [[-1], [-1, -9999.0]])
def test_a_token_without_a_true_logprob_is_never_passed_on(logprobs):
    with pytest.raises(EngineError, match="do not match its tokens, or are not finite"):
        wire.decode_reply(reply(logprobs), Request([5], 1, Sampling(), 9))


@pytest.mark.parametrize(
    ("name", "others"),
    [("vllm", ()), ("sglang", ("simulator/", "cli/simulate.py"))],  # The simulator plays SGLang.
)
def test_nothing_outside_an_engines_package_names_it(name, others):
    """But for the choice of engines, and the config's keys."""
    source = Path(rolloutd.__file__).parent
    own = (f"inference/engines/{name}/", "inference/engines/selection.py", "config/services.py")
    naming = [path for path in source.rglob("*.py*") if path.suffix in (".py", ".pyi")]
    naming = [p.relative_to(source).as_posix() for p in naming if name in p.read_text().lower()]

    assert [path for path in naming if not path.startswith(own + others)] == []
