"""Real trainers, on a tiny model, against the real services."""

import runpy
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch

import rolloutd
from rolloutd.model.files import load_model_files
from rolloutd.training import resume_checkpoint, save_checkpoint
from rolloutd.trl import RolloutFunc
from tests.support import adapters, models, updates, vision
from tests.support.cluster import rows_of, task
from tests.support.loop import until
from tests.support.torchrun import read_log, torchrun

ROOT = Path(__file__).parents[2]


def learner(model_dir):
    model = models.load(model_dir)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=1e-2)}


def learn(model, optimizer):
    model(torch.tensor([[1, 5, 6]])).logits.square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def test_all_three_resume_from_the_newest_complete_set(cluster, model_dir, tmp_path):
    buffer, first, folder = cluster.start(), learner(model_dir), tmp_path / "sets"
    assert resume_checkpoint(folder, buffer=buffer, **first) == 0
    for step in 1, 2, 3, 4:
        cluster.batch(step)
        learn(**first)
        save_checkpoint(folder, step, buffer=buffer, keep=3, **first)
    assert sorted(path.name for path in folder.iterdir()) == ["step-2", "step-3", "step-4"]
    (folder / "step-4" / "complete").unlink()
    shutil.rmtree(tmp_path / ".rolloutd" / "checkpoints" / cluster.run / "step-3")
    second = learner(model_dir)

    assert resume_checkpoint(folder, buffer=buffer, **second) == 2

    assert (buffer.status().weights_paths, rows_of(cluster.batch(3))) == (
        [str(folder / "step-2")],
        [4, 5],
    )
    for _ in range(2):
        learn(**second)
    assert all(map(torch.equal, first["model"].parameters(), second["model"].parameters()))
    shutil.rmtree(tmp_path / ".rolloutd" / "checkpoints")
    with pytest.raises(rolloutd.CheckpointError, match="none of the steps"):
        resume_checkpoint(folder, buffer=buffer, **second)


@pytest.mark.parametrize("lora", [False, True])
def test_a_peft_model_resumes_with_its_adapter_served_apart_or_merged(cluster, model_dir, lora):
    buffer = cluster.start(task(sampling={"max_tokens": 5}), workers=0, inference={"lora": lora})
    cluster.start_inference(engine="transformers")

    def peft_learner(seed, **options):
        model = adapters.adapted(model_dir, seed, **options)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=1e-2)}

    first, second, folder = peft_learner(1), peft_learner(2), cluster.folder / "sets"
    cluster.batch(1)
    learn(**first)
    path = save_checkpoint(folder, 1, buffer=buffer, **first)
    cluster.batch(2)
    learn(**first)
    buffer.update_weights(model_step=2, model=first["model"])

    assert resume_checkpoint(folder, buffer=buffer, **second) == 1

    assert (path / "model.safetensors").exists() != lora
    updates.assert_serves(cluster, 1, second["model"])
    learn(**second)
    assert all(map(torch.equal, first["model"].parameters(), second["model"].parameters()))
    with pytest.raises(rolloutd.CheckpointError, match="this adapter's settings"):
        resume_checkpoint(folder, buffer=buffer, **peft_learner(3, r=8))


@pytest.mark.timeout(240)
@pytest.mark.slow
def test_the_example_is_killed_half_way_and_skips_and_repeats_no_prompt(
    cluster, model_dir, tmp_path
):
    spec = task(rows=24, dataset={"epochs": 1, "shuffle": True}, judge="plugins:first_rollout_wins")
    cluster.start(
        spec,
        eval_tasks=[task("held-out", rows=2, judge="plugins:length")],
        strategy="async",
        simulator={"scores_prompts": False},
    )
    out, options = tmp_path / "out", ("--batch-size", 3, "--save-every", 2, "--steps", 99)
    options += ("--address", cluster.address, "--model", model_dir, "--micro-batch-tokens", 150)
    simulator = cluster.simulator

    with torchrun(out, *options):
        until(lambda: 3 in read_log(out, 0), timeout=100)
        simulator.faults(hold_all_at=1)
    assert max(read_log(out, 0)) < 8
    simulator.faults()
    with torchrun(out, *options) as again:
        assert again.wait(100) == 0

    logs = [read_log(out, rank) for rank in (0, 1)]
    rows = [row for log in logs for entry in log.values() for _, row in entry.get("prompts", [])]
    assert sorted(rows) == list(range(24))
    assert sorted(step for step, entry in logs[0].items() if "held_out_reward" in entry) == [
        0,
        2,
        4,
        6,
        8,
    ]


def test_the_example_logs_rollouts_with_a_prompt_of_their_own_and_tool_replies(cluster):
    arrays = {"logprobs": [0] * 3, "response_mask": [1, 0, 1], "response_model_steps": [0, -1, 0]}
    sequence = rolloutd.Sequence(prompt_ids=[7, 8], response_ids=[1, 2, 3], **arrays)
    rollout = rolloutd.Rollout(sequences=[sequence], reward=0)
    buffer = cluster.start({"name": "outside"})
    buffer.put_groups([rolloutd.Group(prompt_ids=[5], rollouts=[rollout])])
    example = runpy.run_path(str(ROOT / "examples/grpo/train.py"))

    entry = example["describe"](buffer.produce_batch(batch_size=1, train_step=1))

    assert (entry["rollouts"], entry["continued"]) == (1, 0)


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore")  # TRL's own.
@pytest.mark.parametrize("lora", [None, "merged", "apart"])
def test_trls_trainer_takes_two_steps_on_the_workers_tokens(cluster, model_dir, tmp_path, lora):
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    spec = {"judge": "none", "sampling": {"max_tokens": 6}}
    buffer = cluster.start(spec, workers=0, inference={"lora": lora == "apart"})
    cluster.start_inference(engine="transformers")
    adapter, errors = RolloutFunc(buffer), []

    def checked(prompts, trainer):
        output = adapter(prompts, trainer)
        assert prompts[0] == prompts[1] != prompts[2]
        assert len({tuple(ids) for ids in output["completion_ids"]}) == len(prompts) == 4
        for prompt, ids, logprobs in zip(
            *map(output.get, ("prompt_ids", "completion_ids", "logprobs")), strict=True
        ):
            errors.append(abs(models.forward_logprobs(trainer.model, prompt, ids) - logprobs).max())
        return output

    settings = {
        "per_device_train_batch_size": 4,
        "num_generations": 2,
        "max_steps": 2,
        "learning_rate": 1e-2,
    }
    plain = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
    trainer = GRPOTrainer(
        model=str(model_dir),
        reward_funcs=lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids],
        args=GRPOConfig(
            output_dir=str(tmp_path / "trl"), gradient_checkpointing=False, **settings, **plain
        ),
        train_dataset=Dataset.from_list(
            [{"prompt": [{"role": "user", "content": c}]} for c in "abcd"]
        ),
        rollout_func=checked,
        peft_config=LoraConfig(target_modules=["q_proj", "v_proj"]) if lora else None,
    )

    trainer.train()

    assert (len(errors), max(errors) < 1e-3) == (8, True), (
        "each batch came from the current weights"
    )
    assert buffer.status().weights_paths == [str(tmp_path / "trl" / "rolloutd" / "step-1")]
    [folder] = map(Path, buffer.status().weights_paths)
    assert (folder / "model.safetensors").exists() == (lora != "apart")
    served, first = (
        models.load(path)(torch.tensor([[1, 5]])).logits for path in (folder, model_dir)
    )
    assert not torch.equal(served, first)


@pytest.fixture
def thinking(cluster, model_dir):
    """The run's template writes its argument `mode`, and the model never stops by itself."""
    cluster.model = load_model_files(str(model_dir))
    cluster.model.tokenizer.chat_template = "{{ mode }} {{ tone }} " + models.TEMPLATE

    def start(**settings):
        dataset = {"chat_template_kwargs": {"mode": "slow", "tone": "dry"}}
        return cluster.start(
            {"judge": "none", "dataset": dataset} | settings,
            simulator={"scores_prompts": False, "median_tokens": 5000, "speedup": 1000},
        )

    return start


PROMPT = [{"role": "user", "content": "a"}]


def grpo_trainer(cluster, adapter, **settings):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    plain = {"use_cpu": True, "bf16": False, "report_to": "none"}
    return GRPOTrainer(
        model=str(cluster.model_dir),
        reward_funcs=lambda completions, **_: [0.0] * len(completions),
        args=GRPOConfig(str(cluster.folder / "trl"), **plain | settings),
        train_dataset=Dataset.from_list([{"prompt": PROMPT}]),
        rollout_func=adapter,
    )


@pytest.mark.filterwarnings("ignore")  # TRL's own.
@pytest.mark.parametrize(("length", "settings"), [(4, {"max_completion_length": 4}), (600, {})])
def test_trls_template_arguments_apply_and_its_length_is_the_tasks(
    cluster, thinking, length, settings
):
    adapter = RolloutFunc(thinking(sampling={"max_tokens": length}))
    trainer = grpo_trainer(cluster, adapter, chat_template_kwargs={"mode": "fast"}, **settings)

    output = adapter([PROMPT], trainer)

    assert cluster.model.decode(output["prompt_ids"][0]).startswith("fast dry user: a")
    assert {len(output[key][0]) for key in ("completion_ids", "logprobs", "env_mask")} == {length}
    assert trainer.max_completion_length == length


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore")  # TRL's own.
@pytest.mark.parametrize(
    ("sampling", "settings", "remedy"),
    [
        ({"temperature": 0.7}, {}, "temperature=0.7 in place of 1.0"),
        ({}, {"temperature": 0.7}, "temperature=1.0 in place of 0.7"),
        ({}, {"max_completion_length": 4}, "max_completion_length=9 in place of 4"),
        ({}, {"max_completion_length": 20}, "max_completion_length=9 in place of 20"),
        ({}, {"top_p": 0.9}, "top_p=1.0 in place of 0.9"),
        ({"top_k": 5, "keep_mask": True}, {}, "Remove sampling.keep_mask"),
    ],
)
def test_trls_first_call_is_refused_if_the_task_samples_otherwise(
    cluster, thinking, sampling, settings, remedy
):
    adapter = RolloutFunc(thinking(sampling={"max_tokens": 9} | sampling))

    with pytest.raises(rolloutd.InvalidRequest, match=remedy):
        adapter([PROMPT], grpo_trainer(cluster, adapter, **settings))


@pytest.mark.filterwarnings("ignore")  # TRL's own.
def test_trl_never_empties_a_run_and_goes_on_with_it_only_from_a_checkpoint(cluster, thinking):
    buffer = thinking(sampling={"max_tokens": 3})
    trainer = grpo_trainer(cluster, first := RolloutFunc(buffer))
    for _ in range(2):
        first([PROMPT], trainer)

    with pytest.raises(rolloutd.Conflict, match=r"trained to step 1.*start\(fresh=True\)"):
        RolloutFunc(buffer)([PROMPT], trainer)
    trainer.state.global_step = 1
    RolloutFunc(buffer)([PROMPT], trainer)

    assert [batch["train_step"] for batch in cluster.api("GET", "batches")["batches"]] == [1, 2, 3]


@pytest.mark.filterwarnings("ignore")  # TRL's own.
def test_trl_leaves_alone_a_run_that_draws_from_a_dataset(cluster):
    adapter = RolloutFunc(cluster.start(simulator={"scores_prompts": False}))
    cluster.batch(1)

    with pytest.raises(rolloutd.Conflict, match="TRL did not ask for"):
        adapter([PROMPT], grpo_trainer(cluster, adapter))


@pytest.mark.filterwarnings("ignore")  # TRL's own.
def test_trl_takes_text_prompts_for_a_model_that_has_a_processor(cluster, model_dir):
    cluster.model_dir = vision.write_smolvlm(cluster.folder / "vlm", model_dir)
    cluster.model = load_model_files(str(cluster.model_dir))
    spec = {"judge": "none", "sampling": {"max_tokens": 3}}
    adapter = RolloutFunc(cluster.start(spec, simulator={"scores_prompts": False}))
    trainer = grpo_trainer(cluster, adapter)

    output = adapter(["a b", PROMPT], trainer)

    assert output["prompt_ids"][0] == trainer.processing_class(text=["a b"])["input_ids"][0]


def test_template_arguments_are_part_of_a_call_and_never_differ_from_an_agents(thinking):
    buffer = thinking(agent="plugins:swallows_everything", sampling={"max_tokens": 3})
    ask = partial(buffer.produce_batch, train_step=1, prompts=["a"])

    with pytest.raises(rolloutd.InvalidRequest, match=r"Set dataset\.chat_template_kwargs"):
        ask(chat_template_kwargs={"mode": "fast"})
    with pytest.raises(rolloutd.InvalidRequest, match="must be a JSON object"):
        ask(chat_template_kwargs=["fast"])
    assert len(ask(chat_template_kwargs={"mode": "slow"}).groups) == 1
    with pytest.raises(rolloutd.Conflict, match="other prompts"):
        ask(chat_template_kwargs={"tone": "dry"})
