"""`update_weights(delta=True)`, against the transformers engine and the trainer's own tensors."""

import contextlib
import copy
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import rolloutd
from rolloutd.core.delta_paths import name_of
from rolloutd.deltas.reader import Reader
from rolloutd.deltas.store import Store
from rolloutd.deltas.writer import Writer
from rolloutd.inference.service import run_inference
from rolloutd.training import resume_checkpoint, save_checkpoint
from tests.support import models, updates, wrappers
from tests.support.cluster import task
from tests.support.loop import until
from tests.support.s3 import s3_server

# A node whose fetch stands still, with files half written, once the file `hang` exists.
HANGING_NODE = """
import pathlib, threading
from rolloutd.cli import main
from rolloutd.deltas.store import Store

def read(self, update, name, read=Store.read):
    if name.startswith("model-00003") and pathlib.Path("hang").exists():
        pathlib.Path("hanging").touch()
        threading.Event().wait()
    return read(self, update, name)

Store.read = read
main()
"""


class Trainer:
    def __init__(self, cluster, place=None):
        self.cluster, self.place = cluster, place or cluster.folder / "sent"
        self.model, self.step = wrappers.changed(cluster.model_dir, 1).eval(), 0

    def train(self):
        self.step += 1
        self.cluster.batch(self.step)
        for parameter in self.model.parameters():
            parameter.data += 0.02 * (torch.rand_like(parameter) < 0.01)

    def send(self, client=None):
        return (client or self.cluster.client).update_weights(
            model_step=self.step, model=self.model, path=self.place, delta=True
        )

    def update(self):
        self.train()
        return self.send()

    @property
    def path(self):
        return self.cluster.client.status().weights_paths[0]

    @property
    def size(self):
        return sum(parameter.nbytes for parameter in self.model.parameters())

    def assert_is_served(self):
        updates.assert_serves(self.cluster, self.step, self.model)

    def assert_is_copied_to(self, state_dir):
        (own,) = state_dir.glob(f"deltas/*/{name_of(self.path)}")
        held = {n: t for file in own.glob("*.safetensors") for n, t in load_file(file).items()}
        assert bytes_of(held) == bytes_of(self.model.state_dict())


def bytes_of(tensors):
    return {name: tensor.numpy().tobytes() for name, tensor in tensors.items()}


def start_node(cluster, name):
    config = cluster.config(inference={"engine": "transformers"}, state_dir=name)
    cluster.services.append(
        cluster.loop.start(run_inference(config, cluster.model, cluster.address))
    )


@pytest.fixture
def trainer(cluster):
    cluster.start(task(sampling={"max_tokens": 5}), workers=0, max_staleness=None)
    start_node(cluster, "first")
    return Trainer(cluster)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_every_copy_is_exact_after_50_deltas_a_kill_and_a_late_join(trainer, monkeypatch):
    monkeypatch.setattr("rolloutd.client.weights.deltas.FILE_BYTES", 100_000)
    cluster, folder = trainer.cluster, trainer.cluster.folder
    config = cluster.write_config(inference={"engine": "transformers"}, state_dir="killed")
    command = [sys.executable, "-c", HANGING_NODE, "inference", config.rename(folder / "own.yaml")]
    with contextlib.ExitStack() as stack:

        def launch():
            node = stack.enter_context(subprocess.Popen(command, cwd=folder))
            stack.callback(node.kill)
            return node

        node = launch()
        cluster.until_ready(2, 200)
        assert trainer.update().bytes_sent > trainer.size
        for delta in range(1, 51):
            trainer.train()
            if delta == 20:
                (folder / "hang").touch()
            sending = cluster.threads.submit(trainer.send)
            if delta == 20:
                until(lambda: (folder / "hanging").exists())
                until(lambda: list(folder.glob("killed/deltas/*/unfinished/model-*")))
                node.kill()
                (folder / "hang").unlink()
            assert sending.result().bytes_sent < 0.05 * trainer.size
            if delta == 25:
                launch()
                cluster.until_ready(2, 200)
            if delta == 40:
                start_node(cluster, "late")
                cluster.until_ready(3, 200)

        assert len(sending.result().confirmed_workers) == 3
        for name in "first", "killed", "late":
            trainer.assert_is_copied_to(folder / name)
            assert len(list(folder.glob(f"{name}/deltas/*/*/"))) == 2
        trainer.assert_is_served()


def test_the_old_weights_generate_while_a_node_fetches(trainer, monkeypatch):
    trainer.update()
    old, (asked, may_read) = models.load(trainer.path), (threading.Event() for _ in range(2))

    def slow_read(*arguments, read=Store.read):
        asked.set()
        assert may_read.wait(60)
        return read(*arguments)

    trainer.train()
    monkeypatch.setattr(Store, "read", slow_read)
    sending = trainer.cluster.threads.submit(trainer.send)
    try:
        assert asked.wait(20)
        groups = trainer.cluster.batch(3).groups
    finally:
        may_read.set()

    assert models.worst_logprob_error(groups, {1: old}) < 1e-3
    assert sending.result().check_gap < 1e-3


@pytest.mark.parametrize("spoil", [Path.unlink, lambda file: file.write_bytes(b"junk" * 9)])
def test_a_damaged_or_missing_delta_never_serves(trainer, monkeypatch, spoil):
    trainer.update()
    old = models.load(trainer.path)

    def write(*arguments, write=Writer.write, **options):
        path, size = write(*arguments, **options)
        spoil(Path(path, "model.safetensors.patch"))
        return path, size

    with monkeypatch.context() as patch:
        patch.setattr(Writer, "write", write)
        with pytest.raises(rolloutd.WeightsRejected, match=r"old weights stay.*damaged or missing"):
            trainer.update()

    updates.assert_serves(trainer.cluster, 1, old)
    assert trainer.send().bytes_sent > trainer.size
    trainer.assert_is_served()
    assert list(Path(trainer.path).parent.iterdir()) == [Path(trainer.path)]


def test_a_node_that_is_still_catching_up_holds_back_no_update(trainer, monkeypatch):
    cluster, may_build = trainer.cluster, threading.Event()
    trainer.update()

    def build(self, build=Reader.build):
        assert "late" not in self._folder.parts or may_build.wait(60)
        build(self)

    monkeypatch.setattr(Reader, "build", build)
    start_node(cluster, "late")
    try:
        until(lambda: "loading" in [worker.state for worker in cluster.client.status().workers])
        trainer.train()
        sending = cluster.threads.submit(trainer.send)
        until(lambda: cluster.client.status().model_step == 2)
        trainer.assert_is_served()
    finally:
        may_build.set()

    sending.result()
    cluster.until_ready(2)
    trainer.assert_is_copied_to(cluster.folder / "late")


def test_a_late_node_that_finds_damage_serves_nothing_and_gets_a_whole_copy(trainer):
    cluster = trainer.cluster
    trainer.update()
    trainer.update()
    Path(trainer.path, "model.safetensors.patch").unlink()

    start_node(cluster, "late")
    until(lambda: any("damaged" in str(w.error) for w in cluster.client.status().workers))
    cluster.until_ready(1)

    assert len(trainer.update().confirmed_workers) == 2
    trainer.assert_is_copied_to(cluster.folder / "late")


@pytest.mark.slow
def test_a_new_trainer_begins_whole_and_leaves_what_a_checkpoint_needs(trainer):
    cluster, buffer = trainer.cluster, trainer.cluster.client
    trainer.update()
    trainer.update()
    saved, twin = buffer.save("kept").weights_path, copy.deepcopy(trainer.model)
    trainer.update()
    unsaved = trainer.path

    with rolloutd.Client(cluster.address) as restarted:
        assert trainer.send(restarted).bytes_sent > trainer.size
    assert not Path(unsaved).exists()

    buffer.resume("kept", replace=True)
    updates.assert_serves(cluster, 2, twin)
    with pytest.raises(rolloutd.WeightsRejected, match="damaged or missing"):
        buffer.start(3, unsaved)
    buffer.start(2, saved)
    updates.assert_serves(cluster, 2, twin)


@pytest.mark.slow
def test_a_set_is_saved_and_resumed_by_deltas_or_from_its_folder_if_they_are_lost(trainer):
    buffer, sets = trainer.cluster.client, trainer.cluster.folder / "sets"
    parts = {"model": trainer.model, "optimizer": torch.optim.SGD(trainer.model.parameters())}
    trainer.update()
    trainer.train()
    save_checkpoint(sets, 2, buffer=buffer, **parts)
    saved = trainer.path
    trainer.update()

    trainer.step = resume_checkpoint(sets, buffer=buffer, **parts)
    assert trainer.path == saved
    trainer.assert_is_served()

    shutil.rmtree(trainer.place)
    shutil.rmtree(trainer.cluster.folder / "first" / "deltas")
    resume_checkpoint(sets, buffer=buffer, **parts)
    assert trainer.path == str(sets / "step-2")


def test_a_delta_passes_the_same_checks_as_any_update(trainer):
    trainer.update()
    trainer.train()
    hook = trainer.model.lm_head.register_forward_hook(lambda _, __, logits: 3 * logits)
    with pytest.raises(rolloutd.WeightsRejected, match="trainer's model by"):
        trainer.send()
    hook.remove()
    trainer.cluster.until_ready(1)

    trainer.model.register_buffer("unknown", torch.full([2], torch.nan))
    with pytest.raises(rolloutd.InvalidRequest, match="not numbers"):
        trainer.send()
    trainer.model.unknown.zero_()
    with pytest.raises(rolloutd.WeightsRejected, match=r"old weights stay.*has no unknown"):
        trainer.send()

    del trainer.model.unknown
    with wrappers.process_group(trainer.cluster.folder):
        trainer.model, twin = wrappers.ddp(trainer.model)
        trainer.send()
    updates.assert_serves(trainer.cluster, 2, twin)


@pytest.mark.deploy
def test_deltas_travel_through_s3(trainer, tmp_path, monkeypatch):
    with s3_server(tmp_path, monkeypatch):
        trainer.place = "s3://runs/weights/"
        trainer.update()
        assert trainer.update().bytes_sent < 0.05 * trainer.size
        start_node(trainer.cluster, "late")
        trainer.cluster.until_ready(2)
        for name in "first", "late":
            trainer.assert_is_copied_to(tmp_path / name)

        monkeypatch.setattr("rolloutd.deltas.writer.MOST_DELTAS", 1)
        trainer.update()
        trainer.assert_is_served()
        store = Store(f"s3://runs/weights/{trainer.cluster.run}")
        assert store.updates() == {name_of(trainer.path)}

        trainer.place = "s3://no-such-bucket/weights"
        with (
            pytest.warns(match="same path"),
            pytest.raises(rolloutd.InvalidRequest, match="cannot write"),
        ):
            trainer.send()


@pytest.mark.parametrize("is_elsewhere", [False, True])
def test_an_attached_server_takes_deltas_only_on_its_services_machine(
    cluster, monkeypatch, is_elsewhere
):
    monkeypatch.setattr(
        "rolloutd.inference.engines.remote.is_this_machine", lambda _: not is_elsewhere
    )
    cluster.start(inference={"weights_check": {"tolerance": None}})
    refused = pytest.raises(rolloutd.WeightsRejected, match="cannot see the service's copy")

    with refused if is_elsewhere else contextlib.nullcontext():
        Trainer(cluster).update()

    assert cluster.simulator.state.engine.weights.endswith(".delta") != is_elsewhere


def test_what_cannot_be_a_delta_is_refused(cluster):
    buffer, model = (
        cluster.start(workers=0, inference={"lora": True}),
        models.load(cluster.model_dir),
    )
    for message, arguments in [
        ("both a model and a path", {"model": model, "delta": True}),
        ("both a model and a path", {"path": cluster.folder, "delta": True}),
        ("with delta=True", {"model": model, "path": "s3://runs/weights"}),
        ("a string s3://", {"model": model, "path": Path("s3://runs/weights"), "delta": True}),
        ("a string s3://", {"model": model, "path": "gs://runs/weights", "delta": True}),
        ("only the adapter", {"model": model, "path": cluster.folder, "delta": True}),
    ]:
        with pytest.raises(rolloutd.InvalidRequest, match=message):
            buffer.update_weights(model_step=0, **arguments)
