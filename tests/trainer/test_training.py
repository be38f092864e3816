"""`rolloutd train` on a tiny model, against the real services."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys

import psutil
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoProcessor, AutoTokenizer

import rolloutd
from rolloutd import losses
from rolloutd.model.files import load_model_files
from rolloutd.trainer.checkpoints import Checkpoints
from rolloutd.trainer.learner import Learner
from rolloutd.trainer.loop import train
from rolloutd.trainer.ranks import join_ranks
from tests.support import models, vision
from tests.support.cluster import free_port, task
from tests.support.loop import until
from tests.support.processes import is_alive

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

TRAIN = {"out": "out", "steps": 2, "batch_size": 3, "learning_rate": 1e-3}
COMMAND = sys.executable, "-m", "rolloutd", "train"


def sums(name="sums", **settings):
    defaults = {"judge": "plugins:first_rollout_wins", "sampling": {"max_tokens": 6}}
    return task(name, **defaults | settings)


def start(cluster, *tasks, **settings):
    buffer = cluster.start(*tasks or [sums()], workers=0, **settings)
    cluster.start_inference(engine="transformers")
    cluster.until_ready(1)
    return buffer


def train_here(cluster, **settings):
    config = cluster.config(train=TRAIN | settings)
    with join_ranks(alone=True) as ranks:
        train(config, config.train, cluster.client, ranks)
    return config.train.out


def command(cluster, **settings):
    return [*COMMAND, cluster.write_config(train=TRAIN | settings), "--address", cluster.address]


def train_apart(cluster, **settings):
    subprocess.run(command(cluster, **settings), check=True, timeout=250)
    return cluster.folder / "out"


def train_as_under_torchrun(cluster, **settings):
    """With its variables and a store like its own, which would listen on every interface."""
    listener = socket.create_server(("127.0.0.1", 0))
    store = torch.distributed.TCPStore(
        *listener.getsockname(), is_master=True, master_listen_fd=listener.detach()
    )
    env = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "WORLD_SIZE": "2",
    }
    env |= {"TORCHELASTIC_RUN_ID": "test", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    words = command(cluster, **settings)
    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(subprocess.Popen(words, env=env | {"RANK": r})) for r in "01"]
        for rank in ranks:
            stack.callback(rank.kill)
        assert [rank.wait(250) for rank in ranks] == [0, 0]
    return cluster.folder / "out"


def logged(out, name):
    path = out / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    entries = [json.loads(line) for line in lines if line.endswith("\n")]
    return [(entry["step"], entry[name]) for entry in entries if name in entry]


def weights(folder):
    return torch.cat(
        [t.flatten() for _, t in sorted(load_file(folder / "model.safetensors").items())]
    )


def go_back(out, step):
    for folder in (out / "checkpoints").iterdir():
        if int(folder.name.removeprefix("step-")) > step:
            (folder / "buffer.json").unlink()


def assert_same_update(found, expected, start):
    """Adam blows up the rounding of a gradient near 0, so single weights may differ."""
    assert (found - expected).norm() < 1e-3 * (expected - start).norm()


def test_the_update_is_the_same_on_two_ranks_and_for_any_micro_batch(cluster, model_dir):
    """Each later run resumes the first one's checkpoint of step 1, or of step 2 from two ranks."""
    masked = {"max_tokens": 6, "temperature": 0.6, "top_k": 30, "keep_mask": True}
    start(cluster, sums(sampling=masked), sums("b"))
    recipe = {"mini_batches": 2, "kl_weight": 0.1, "save_every": 1, "max_grad_norm": 0.5}
    out = train_here(cluster, **recipe)
    before, expected = weights(out / "checkpoints/step-1/model"), weights(out / "final")
    norms = dict(logged(out, "train/grad_norm"))
    assert max(gap for _, gap in logged(out, "train/sampler_gap")) < 1e-4
    assert dict(logged(out, "train/kl"))[2] > 0

    for run, settings in (
        (train_here, {"micro_batch_tokens": 1}),
        (train_here, {"share_prefixes": False}),
        (train_here, {"packed": True, "activation_checkpointing": True}),
        (train_apart, {"ranks": 2, "activation_checkpointing": True}),
        (train_apart, {"ranks": 2, "micro_batch_tokens": 1, "activation_checkpointing": True}),
    ):
        go_back(out, 1)
        shutil.rmtree(out / "final")
        run(cluster, **recipe | settings)
        assert_same_update(weights(out / "final"), expected, before)
        assert dict(logged(out, "train/grad_norm")) == pytest.approx(norms, rel=1e-4)

    from_two = weights(out / "final")
    shutil.rmtree(out / "final")
    assert torch.equal(weights(train_here(cluster, **recipe) / "final"), from_two)


def test_a_killed_run_ends_with_the_weights_of_an_unbroken_one(cluster):
    """The command starts the services itself, and the kill takes them too."""
    cluster.configure(sums(), inference={"engine": "transformers"})
    recipe = TRAIN | {"steps": 6, "save_every": 2, "schedule": "cosine"}
    out, own = cluster.folder / "killed", {"run": "own", "redis_url": None}
    path = cluster.write_config(train=recipe | {"out": str(out)}, **own)
    with subprocess.Popen([*COMMAND, path], stdout=subprocess.PIPE) as process:
        try:
            assert any(line.startswith(b"   3 ") for line in process.stdout)
            children = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.kill()
    until(lambda: not any(map(is_alive, children)), timeout=60)
    assert not (out / "final").exists()

    subprocess.run([*COMMAND, path], check=True, timeout=250)

    start(cluster)
    assert torch.equal(weights(out / "final"), weights(train_here(cluster, **recipe) / "final"))
    assert [step for step, _ in logged(out, "train/loss")] == [1, 2, 3, 4, 5, 6]
    assert sorted(path.name for path in (out / "checkpoints").iterdir()) == ["step-4", "step-6"]
    assert AutoTokenizer.from_pretrained(out / "final").chat_template == models.TEMPLATE


def test_a_save_that_breaks_off_leaves_the_one_before_in_force(cluster, monkeypatch):
    buffer = start(cluster)
    with monkeypatch.context() as patch:
        complete = Checkpoints._complete
        patch.setattr(
            Checkpoints, "_complete", lambda own, step: step / 0 if step else complete(own, 0)
        )
        with pytest.raises(ZeroDivisionError):
            train_here(cluster)
    expected = weights(cluster.folder / "out/checkpoints/step-2/model")

    assert torch.equal(weights(train_here(cluster) / "final"), expected)

    with pytest.raises(rolloutd.CheckpointError, match=r"another train\.lora"):
        train_here(cluster, lora={})
    with pytest.raises(rolloutd.Conflict, match="has been trained further"):
        train_here(cluster, steps=1)
    other = shutil.copytree(cluster.model_dir, cluster.folder / "moved" / cluster.model_dir.name)
    with monkeypatch.context() as patch:
        patch.setitem(cluster.settings, "model", str(other))
        assert torch.equal(weights(train_here(cluster) / "final"), expected)
        models.write_changed_weights(cluster.model_dir, other, seed=1)
        with pytest.raises(rolloutd.CheckpointError, match="from another model"):
            train_here(cluster)
    with pytest.raises(rolloutd.Conflict, match="has been trained to step 2"):
        train_here(cluster, out="elsewhere")
    assert buffer.status().model_step == 2


def test_a_loss_that_is_not_finite_sends_no_weights(cluster, monkeypatch):
    buffer, dapo = start(cluster), losses.dapo
    out, version = train_here(cluster, steps=1), None

    def spoiled(logprobs, part, **options):
        nonlocal version
        version = buffer.status().weights_version
        return dapo(logprobs * torch.nan, part, **options)

    monkeypatch.setattr(losses, "dapo", spoiled)
    with pytest.raises(rolloutd.Error, match="step 2 has a loss of nan"):
        train_here(cluster, save_every=1)

    assert (buffer.status().model_step, buffer.status().weights_version) == (1, version)
    assert not (out / "checkpoints/step-2").exists()


@pytest.mark.parametrize(
    ("apart", "settings"),
    [(True, {"loss": "gspo"}), (False, {"loss": "cispo", "precision": "bfloat16"})],
)
def test_lora_trains_and_resumes_and_the_final_model_is_whole(cluster, model_dir, apart, settings):
    start(cluster, inference={"lora": apart})
    settings = settings | {"lora": {"rank": 4, "modules": ["q_proj", "v_proj"]}, "kl_weight": 0.1}
    out = train_here(cluster, **settings)
    expected = weights(out / "final")
    go_back(out, 0)

    train_here(cluster, **settings)

    first, last = (load_file(path / "model.safetensors") for path in (model_dir, out / "final"))
    changed = {name.split(".")[-2] for name in first if not torch.equal(first[name], last[name])}
    assert changed == {"q_proj", "v_proj"}
    with pytest.raises(rolloutd.CheckpointError, match=r"another train\.lora"):
        train_here(cluster, **settings | {"lora": settings["lora"] | {"alpha": 4}})
    assert torch.equal(weights(out / "final"), expected)


def test_images_train_on_two_ranks_of_which_one_may_have_none(cluster, model_dir):
    cluster.model_dir = vision.write_smolvlm(cluster.folder / "vlm", model_dir)
    cluster.model = load_model_files(str(cluster.model_dir))
    content = [vision.url_part(vision.picture(0)), {"type": "text", "text": "What?"}]
    rows = [{"prompt": [{"role": "user", "content": own}]} for own in (content, "a", "b")]
    start(cluster, sums(rows=rows))

    out = train_as_under_torchrun(cluster, broadcast=True)

    assert max(gap for _, gap in logged(out, "train/sampler_gap")) < 1e-5
    first, last = (load_file(p / "model.safetensors") for p in (cluster.model_dir, out / "final"))
    changed = {name for name in first if not torch.equal(first[name], last[name])}
    assert changed == {name for name in first if "text_model" in name or "lm_head" in name}
    assert AutoProcessor.from_pretrained(out / "final").image_token == "<image>"


def test_distillation_runs_while_the_trainer_takes_turns_with_the_engines(cluster, model_dir):
    teacher = cluster.add_simulator()
    cluster.configure(
        sums(judge="none", teacher={"urls": [teacher.url]}), inference={"memory_saver": True}
    )
    cluster.start_buffer()
    worker = cluster.add_simulator(
        scores_prompts=False, enable_memory_saver=True, model_path=str(model_dir)
    )
    cluster.start_inference(worker)
    learn, released = Learner.learn, []

    def watched(*arguments):
        released.append(len(worker.state.released))
        return learn(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Learner, "learn", watched)
        train_here(cluster, advantages="reverse_kl", steps=1)
        out = train_here(cluster, advantages="reverse_kl")

    assert (len(released), all(released), cluster.client.status().released) == (2, True, [])
    assert not torch.equal(weights(out / "final"), weights(model_dir))


def test_a_step_on_messages_alone_makes_them_likelier(cluster, model_dir):
    buffer = start(cluster, {"name": "shown"})
    messages = [{"role": "user", "content": "Hm?"}, {"role": "assistant", "content": "Yes."}]
    buffer.put_groups([rolloutd.Group(rollouts=[rolloutd.Rollout(messages=messages)])])

    out = train_here(cluster, steps=1, batch_size=1)

    ids = torch.tensor(
        [AutoTokenizer.from_pretrained(model_dir).apply_chat_template(messages, return_dict=False)]
    )
    before, after = (
        AutoModelForCausalLM.from_pretrained(folder)(ids, labels=ids).loss.item()
        for folder in (model_dir, out / "final")
    )
    assert after < before


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The loggers' own.
def test_the_last_step_is_evaluated_when_the_data_ends_and_every_logger_has_it(
    cluster, monkeypatch, tmp_path
):
    import wandb
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    folders = {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CONFIG", "CACHE", "DATA")}
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_CONSOLE": "off"}
    local = {"WANDB_BASE_URL": f"http://127.0.0.1:{free_port()}", "WANDB_API_KEY": "0" * 40}
    quiet = {
        "WANDB_X_DISABLE_STATS": "true",
        "WANDB_X_DISABLE_META": "true",
        "WANDB_X_DISABLE_MACHINE_INFO": "true",
    }
    for name, value in (folders | offline | local | quiet).items():
        monkeypatch.setenv(name, value)
    held_out = sums("held-out", rows=2, every_model_steps=2)
    start(cluster, sums(rows=9, dataset={"epochs": 1}), eval_tasks=[held_out])

    try:
        out = train_here(cluster, steps=99, log=["tensorboard", "wandb"])
    finally:
        wandb.teardown()

    name = "eval/held-out/reward_mean"
    assert logged(out, name) == [(0, 0.5), (2, 0.5), (3, 0.5)]
    events = EventAccumulator(str(out / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars(name)] == [0, 2, 3]
    assert name.encode() in next(out.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    assert (out / "checkpoints/step-3/buffer.json").exists()
