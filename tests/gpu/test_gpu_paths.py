"""Each path that differs on a GPU, through the commands that a user runs.

With no GPU, the transformers engine takes the same steps on the CPU, so that they do not rot.
"""

import json
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from rolloutd.inference.engines.gpus import visible_gpus
from tests.support import models
from tests.support.cluster import free_port, questions, write_rows

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(240)]

GPUS = torch.cuda.device_count()
SERVERS = "sglang", "vllm"
JUDGE = "def reward(context):\n    return float(context.rollout.rollout_id % 2)\n"


def case(name, *values, engine="transformers", gpus=1, package=None):
    """It is skipped, with the reason, unless the machine has so many GPUs and these packages."""
    lacking = [own for own in (engine, package) if own and not find_spec(own)]
    runs_on_cpu = not GPUS and engine not in SERVERS and not package
    marks = [
        pytest.mark.skipif(lacking != [], reason=f"{name}: {lacking} is not installed"),
        pytest.mark.skipif(
            gpus > GPUS and not runs_on_cpu, reason=f"{name}: it needs {gpus} GPUs, not {GPUS}"
        ),
    ]
    return pytest.param(engine, *values, id=name, marks=marks)


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    """The engines' attention kernels need heads of 64 values, and 16-bit weights."""
    folder = models.write_model(tmp_path_factory.mktemp("small"))
    shape = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 512}
    config = AutoConfig.from_pretrained(folder, initializer_range=0.02, **shape)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


@pytest.fixture
def rolloutd(tmp_path, small_model):
    def run(*command, **settings):
        (tmp_path / "parity.py").write_text(JUDGE)
        task = {
            "dataset": str(write_rows(tmp_path / "rows.jsonl", questions(40))),
            "judge": "parity:reward",
            "group_size": 4,
            "sampling": {"max_tokens": 16, "temperature": 0.7},
        }
        config = {
            "model": str(small_model),
            "state_dir": "state",
            "buffer": {"grpc_port": free_port(), "http_port": free_port()},
            "history": None,
            "tasks": [task],
        }
        (path := tmp_path / "run.yaml").write_text(yaml.safe_dump(config | settings))
        words = [sys.executable, "-m", "rolloutd", *command, path]
        done = subprocess.run(words, capture_output=True, text=True, timeout=220)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_the_gpus_are_found_without_torch():
    assert len(visible_gpus()) == GPUS


@pytest.mark.parametrize("engine", [case(own, engine=own) for own in ("transformers", *SERVERS)])
def test_the_doctor_passes_each_engine(rolloutd, engine):
    report = json.loads(rolloutd("doctor", "--json", inference={"engine": engine}))

    results = {own["check"]: own["result"] for own in report["checks"]}
    print(results)
    assert {results[name] for name in ("start", "generation", "abort", "reload")} == {"ok"}


@pytest.mark.parametrize(
    ("engine", "strategy", "settings"),
    [
        case("shared GPUs", "async", {"activation_checkpointing": True}),
        case("FSDP2 on two ranks", "sync", {"ranks": 2, "precision": "bfloat16"}, gpus=2),
        case("a broadcast", "continuous", {"ranks": 1, "broadcast": True, "packed": True}, gpus=2),
        case("flash attention", "sync", {"attention": "flash_attention_2"}, package="flash_attn"),
        *(case(f"shared GPUs with {own}", "async", {}, engine=own) for own in SERVERS),
        *(
            case(f"a broadcast to {own}", "continuous", {"broadcast": True}, engine=own, gpus=2)
            for own in SERVERS
        ),
    ],
)
def test_the_engine_samples_with_the_trainers_weights(
    rolloutd, tmp_path, small_model, engine, strategy, settings
):
    """The steps are so large that the workers' check fails an engine that has missed one."""
    train = {"out": "out", "steps": 3, "batch_size": 4, "learning_rate": 1e-3} | settings
    production = {"strategy": strategy, "max_staleness": int(strategy == "continuous")}

    rolloutd("train", inference={"engine": engine}, production=production, train=train)

    steps = list(map(json.loads, (tmp_path / "out/metrics.jsonl").read_text().splitlines()))
    fresh = [one["train/sampler_gap"] for one in steps if not one["batch/staleness_max"]]
    assert [one["step"] for one in steps] == [1, 2, 3]
    assert max(fresh) < 0.02  # The rounding of bfloat16.
    first, last = (
        load_file(p / "model.safetensors") for p in (small_model, tmp_path / "out/final")
    )
    assert not any(torch.equal(first[name].float(), last[name]) for name in first)
