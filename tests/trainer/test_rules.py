"""The trainer's settings, and the choices that follow from them."""

from pathlib import Path

import pytest
import torch
import transformers
import yaml

from rolloutd.config import load_config
from rolloutd.config.fingerprint import fingerprint, node_settings
from rolloutd.config.train import Train
from rolloutd.errors import SetupError
from rolloutd.trainer.launch import place
from rolloutd.trainer.learner import learning_rate
from rolloutd.trainer.policy import keeps_sequences_apart
from tests.support import models

LEAST = {"out": "out", "steps": 6, "batch_size": 4}
EXAMPLES = Path(__file__).parents[2] / "examples"


def load(folder, **settings):
    (folder / "run.yaml").write_text(
        yaml.safe_dump({"model": "m", "tasks": [{"dataset": "a.jsonl"}]} | settings)
    )
    return load_config(folder / "run.yaml", {})


def test_a_train_section_changes_no_fingerprint(tmp_path, model):
    plain, trained = load(tmp_path), load(tmp_path, train=LEAST | {"lora": {}})

    assert fingerprint(plain, model) == fingerprint(trained, model)
    assert node_settings(plain, model) == node_settings(trained, model)
    assert trained.train.out == tmp_path / "out"


def test_short_forms_of_clip_and_lora():
    settings = Train(**LEAST, clip=0.2, lora=True)

    assert (settings.clip, settings.lora.rank) == ((0.2, 0.2), 16)


@pytest.mark.parametrize(
    ("train", "other", "cause"),
    [
        ({"mini_batches": 5}, {}, "exceeds batch_size"),
        ({"loss": "gspo", "correction": None}, {}, "gspo needs a correction"),
        ({"lr": 1e-6}, {}, "did you mean 'learning_rate'"),
        ({"clip": [0.8, 1.28]}, {}, r"write \[0.2, 0.28\]"),
        ({"advantages": "reverse_kl"}, {}, "needs a teacher"),
        ({}, {"inference": {"lora": True}}, "needs train.lora"),
        ({}, {"checkpoints": {"keep": 1}}, "2 or more"),
        ({}, {"tasks": [{"dataset": "a.jsonl", "judge": "none"}]}, "needs a judge"),
        ({}, {"tasks": [{"dataset": "a.jsonl", "group_size": 1}]}, "group_size above 1"),
    ],
)
def test_settings_that_cannot_train_are_refused(tmp_path, train, other, cause):
    with pytest.raises(SetupError, match=cause):
        load(tmp_path, train=LEAST | train, **other)


@pytest.mark.parametrize(
    ("gpus", "ranks", "strategy", "with_engines", "expected"),
    [
        ("0123", None, "sync", True, ("0123", "0123", True)),
        ("0123", 4, "async", True, ("0123", "0123", True)),
        ("0123", 1, "async", True, ("0", "123", False)),
        ("0123", None, "continuous", True, ("01", "23", False)),
        ("0123", None, "continuous", False, ("0123", "", False)),
        ("", 2, "sync", True, ("", "", False)),
    ],
)
def test_gpus_are_shared_or_divided_by_the_strategy(gpus, ranks, strategy, with_engines, expected):
    found = place(list(gpus), ranks, strategy, with_engines=with_engines)

    assert ("".join(found.trainer), "".join(found.engines), found.is_shared) == expected


@pytest.mark.parametrize(("ranks", "cause"), [(None, "of their own"), (2, "only 1 GPUs")])
def test_too_few_gpus_are_refused(ranks, cause):
    with pytest.raises(SetupError, match=cause):
        place(["0"], ranks, "continuous", with_engines=True)


@pytest.mark.parametrize(
    ("schedule", "after"),
    [("constant", [1] * 4), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.854, 0.5, 0.146])],
)
def test_the_rate_warms_up_and_no_step_is_wasted_on_a_rate_of_zero(schedule, after):
    settings = Train(**LEAST, learning_rate=1, warmup_steps=2, schedule=schedule)

    rates = [learning_rate(settings, step) for step in range(1, 7)]

    assert rates == pytest.approx([0.5, 1, *after], abs=1e-3)


def test_a_model_with_a_convolution_is_not_packed(model_dir):
    class Leaky(transformers.LlamaForCausalLM):
        def forward(self, input_ids, **inputs):
            states = self.model.embed_tokens(input_ids)
            return super().forward(inputs_embeds=states + 0.1 * states.roll(1, 1), **inputs)

    cpu = torch.device("cpu")

    assert keeps_sequences_apart(models.load(model_dir), cpu)
    assert not keeps_sequences_apart(Leaky.from_pretrained(model_dir), cpu)


@pytest.mark.parametrize(
    "name", ["recipes/math", "recipes/code", "recipes/shell", "images/run", "distillation/run"]
)
def test_each_recipe_loads_with_no_warning(name):
    config = load_config(EXAMPLES / f"{name}.yaml", {})

    assert (config.train is None, config.warnings()) == (False, [])
