"""What users install works: each extra, and each image's packages, in a clean environment."""

import functools
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from transformers import Qwen2_5_VLProcessor

from tests.support import templates, vision
from tests.support.compose import ROOT, build_wheel, dockerfile_stages

pytestmark = pytest.mark.environments

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PINS = dict(
    re.findall(r"^(\w*version)=(.*)", (ROOT / "scripts/install-torch.sh").read_text(), re.M)
)
TORCH, TORCHVISION = f"torch=={PINS['version']}", f"torchvision=={PINS['vision_version']}"
LOCKS = ROOT / "requirements"
OF_THE_TRAINER = {"accelerate"}  # Whoever imports rolloutd.trl has installed TRL.


class Environments:
    def __init__(self, folder):
        self.folder, self.wheel = folder, build_wheel(folder / "dist")
        self.extra = functools.cache(self._extra)
        unwanted = {"PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "VIRTUAL_ENV"}
        self._variables = {"UV_CACHE_DIR": str(folder / "cache")}
        self._variables |= {name: os.environ[name] for name in os.environ.keys() - unwanted}

    def run(self, *words, **variables):
        env = self._variables | variables
        return subprocess.check_output(words, cwd=self.folder, env=env, text=True)

    def create(self, name, *flags):
        self._uv("venv", "--python", sys.executable, *flags, name)
        return self.folder / name / "bin" / "python"

    def install(self, python, *words):
        self._uv("pip", "install", "--python", python, *words)

    def _extra(self, name):
        """With the newest versions that fit. `cpu` has the images' torch, to download it once."""
        python = self.create(f"extra-{name}", "--seed")
        self.install(
            python, f"rolloutd[{name}] @ {self.wheel}", *[TORCH] * (name in ("cpu", "train"))
        )
        return python

    def _uv(self, *words):
        self.run(Path(sys.executable).with_name("uv"), "--quiet", *words)


@pytest.fixture(scope="module")
def environments(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environments")
    yield Environments(folder)
    shutil.rmtree(folder)  # It holds over 10 GB, and pytest would keep three of them.


@pytest.fixture(scope="module")
def probe(environments, model_dir):
    """Gives the packages that some module of rolloutd misses in this Python."""
    text, seeing = environments.folder / "text", environments.folder / "seeing"
    templates.model_with("qwen3").tokenizer.save_pretrained(text)
    (text / "config.json").write_text('{"max_position_embeddings": 32768}')
    with pytest.MonkeyPatch.context() as patch:  # Only the probed Pythons have torchvision.
        parts = classmethod(lambda _: ["image_processor", "tokenizer"])
        patch.setattr(Qwen2_5_VLProcessor, "get_attributes", parts)
        vision.write_qwen(seeing, model_dir)

    def probe(python, *, sees):
        environments.run(python, "-m", "rolloutd", "--help")
        script = Path(__file__).with_name("probe.py")
        printed = environments.run(python, script, text, *[seeing] * sees)
        return set(json.loads(printed.splitlines()[-1])) - OF_THE_TRAINER

    return probe


def test_the_bare_client_gets_a_batch(environments, cluster):
    cluster.start()
    environments.install(python := environments.create("client"), environments.wheel)
    program = (
        "from rolloutd import *\n"
        f"batch = Client('{cluster.address}').produce_batch(batch_size=2, train_step=1)\n"
        "print(len(batch.padded(advantages=None).rewards))"
    )

    assert environments.run(python, "-c", program) == "4\n"


@pytest.mark.parametrize("extra", sorted(PROJECT["optional-dependencies"].keys() - {"vllm"}))
def test_every_built_in_works_from_an_extra(environments, probe, extra):
    missing = probe(environments.extra(extra), sees=extra == "sglang")

    assert missing == ({"torch"} if extra in ("server", "harbor") else set())


def test_the_vllm_extra_resolves(environments):
    """Installing it would fetch a third build of torch, with CUDA."""
    python = environments.create("extra-vllm")

    environments.install(python, "--dry-run", f"rolloutd[vllm] @ {environments.wheel}")


def test_every_built_in_works_from_the_lock_of_the_buffer_and_cpu_images(environments, probe):
    python = environments.create("image-cpu")

    environments.install(python, "--no-deps", "-r", LOCKS / "server.txt", environments.wheel)
    environments.install(python, "-c", LOCKS / "dev.txt", TORCH, TORCHVISION)

    assert "TORCH_VISION=1" in dockerfile_stages()["cpu-packages"]
    assert probe(python, sees=True) == set()


def test_every_built_in_works_from_the_lock_of_the_sglang_image(environments, probe):
    """The Dockerfile's own command runs, with the `sglang` extra in place of SGLang's image."""
    venv, base = environments.folder / "image-sglang", environments.extra("sglang").parent
    command = dockerfile_stages()["gpu-packages"].partition("\nRUN ")[2]
    command = command.replace("/opt/rolloutd", str(venv)).replace("/requirements", str(LOCKS))

    environments.run("sh", "-c", command, PATH=f"{base}:{os.defpath}", PIP_NO_COMPILE="0")
    environments.install(venv / "bin" / "python", "--no-deps", environments.wheel)

    assert probe(venv / "bin" / "python", sees=True) == set()
