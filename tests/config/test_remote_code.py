"""A model's own Python files run only if the config trusts them."""

import json
import shutil
import subprocess
import sys

import pytest

import rolloutd
from rolloutd.errors import SetupError
from rolloutd.model.files import load_model_files
from tests.inference.engines.test_launching import SIMULATE, servers
from tests.support import models
from tests.support.cluster import task
from tests.support.loop import until

TOKENIZER = """
from transformers import PreTrainedTokenizer


class OwnTokenizer(PreTrainedTokenizer):
    vocab_size = 259

    def get_vocab(self):
        return {"<pad>": 0, "<s>": 1, "</s>": 2} | {chr(n): n + 3 for n in range(256)}

    def _tokenize(self, text):
        return list(text)

    def _convert_token_to_id(self, token):
        return self.get_vocab().get(token, 0)

    def _convert_id_to_token(self, index):
        return chr(index - 3)

    def convert_tokens_to_string(self, tokens):
        return "".join(tokens)
"""

MODEL = """
from transformers import LlamaConfig, LlamaForCausalLM


class OwnConfig(LlamaConfig):
    model_type = "own"


class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def folder(cluster, model_dir, tmp_path, monkeypatch):
    """The run's model. transformers copies code that it runs into the folder `modules`."""
    (modules := tmp_path / "modules").mkdir()
    monkeypatch.setenv("HF_MODULES_CACHE", str(modules))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(modules))
    monkeypatch.syspath_prepend(modules)
    cluster.model_dir = shutil.copytree(model_dir, tmp_path / "own")
    cluster.weights[0] = str(cluster.model_dir)
    return cluster.model_dir


@pytest.fixture
def with_own_tokenizer(folder):
    (folder / "tokenizer.json").unlink()
    (folder / "tokenization.py").write_text(TOKENIZER)
    auto_map = {"AutoTokenizer": ["tokenization.OwnTokenizer", None]}
    edit(folder / "tokenizer_config.json", tokenizer_class="OwnTokenizer", auto_map=auto_map)


def has_run(tmp_path):
    return any((tmp_path / "modules").rglob("[tm]o*.py"))


@pytest.mark.usefixtures("with_own_tokenizer")
@pytest.mark.slow
def test_a_tokenizer_with_code_of_its_own_needs_the_setting(cluster, folder, tmp_path):
    with pytest.raises(SetupError, match="set trust_remote_code: true"):
        load_model_files(str(folder))
    assert not has_run(tmp_path)
    cluster.configure(task(rows=2, agent={"name": "tool", "options": {"tools": ["calculator"]}}))
    config = cluster.write_config(trust_remote_code=True)

    shown = subprocess.check_output([sys.executable, "-m", "rolloutd", "check", config], text=True)

    assert ("user: What is 0 + 1?" in shown, has_run(tmp_path)) == (True, True)


@pytest.mark.usefixtures("with_own_tokenizer")
@pytest.mark.slow
def test_a_launched_server_is_told_to_trust_it_too(cluster, folder):
    cluster.model = load_model_files(str(folder), trust_remote_code=True)
    cluster.start(task(sampling={"max_tokens": 5}), workers=0)
    cluster.settings["trust_remote_code"] = True

    cluster.start_inference(engine="sglang", sglang_command=SIMULATE)
    cluster.until_ready(1, timeout=90)

    assert "--trust-remote-code" in servers()[0].cmdline()
    group = cluster.batch(1, size=1).groups[0]
    assert group.prompt_ids.tolist()[:3] == [models.BOS, ord("u") + 3, ord("s") + 3]


@pytest.mark.parametrize("trusted", [False, True])
def test_the_transformers_engine_runs_only_the_trusted_models_code(
    cluster, folder, tmp_path, trusted
):
    (folder / "modeling.py").write_text(MODEL)
    auto_map = {"AutoConfig": "modeling.OwnConfig", "AutoModelForCausalLM": "modeling.OwnModel"}
    edit(folder / "config.json", model_type="own", auto_map=auto_map)
    cluster.model = load_model_files(str(folder), trusted)
    buffer = cluster.start(task(sampling={"max_tokens": 5}), workers=0)
    cluster.start_inference(engine="transformers")

    if not trusted:
        until(lambda: any("set trust_remote_code" in str(w.error) for w in buffer.status().workers))
        assert not has_run(tmp_path)
        return
    cluster.batch(1, size=1)
    update = shutil.copytree(folder, tmp_path / "update")
    (update / "modeling.py").write_text("raise RuntimeError('the update has run its code')")
    assert isinstance(buffer.update_weights(model_step=1, path=update), rolloutd.WeightsResult)
    assert cluster.batch(2, size=1).groups[0].rollouts[0].response_model_steps[0] == 1
