"""`save_checkpoint` and `resume_checkpoint` lose neither the run nor a checkpoint."""

import shutil

import pytest
import torch
from msgspec import structs

import rolloutd
from rolloutd import training
from rolloutd.buffer.checkpoints.manifest import read_manifest, write_manifest
from rolloutd.training import resume_checkpoint, save_checkpoint
from tests.support import adapters, models, updates
from tests.support.cluster import questions, rows_of, task


class Trainer:
    def __init__(self, cluster, model=None):
        self.cluster, self.folder = cluster, cluster.folder / "sets"
        self.model = models.load(cluster.model_dir) if model is None else model
        optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-2)
        self.state = {"buffer": cluster.client, "model": self.model, "optimizer": optimizer}

    def train(self, *steps, **options):
        for step in steps:
            self.cluster.batch(step)
            sum(p.square().sum() for p in self.model.parameters()).backward()
            self.state["optimizer"].step()
            self.state["optimizer"].zero_grad()
            self.save(step, **options)
        return self

    def save(self, step, **options):
        return save_checkpoint(self.folder, step, **self.state, **options)

    def resume(self, folder=None, **options):
        return resume_checkpoint(folder or self.folder, **self.state, **options)

    def equals(self, other):
        return all(map(torch.equal, self.model.parameters(), other.model.parameters()))

    @property
    def sets(self):
        return sorted(path.name for path in self.folder.iterdir())


def start_keeping_one(cluster):
    cluster.configure()
    cluster.start_buffer(checkpoints={"keep": 1})
    cluster.until_leading()
    cluster.start_inference(cluster.add_simulator())
    cluster.until_ready(1)
    return cluster.client


def halves(cluster):
    return sorted(path.name for path in cluster.config().checkpoint_folder.iterdir())


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def elsewhere(cluster, name):
    other = Trainer(cluster)
    other.folder = cluster.folder / name
    return other


def change(model):
    with torch.no_grad():
        for own in model.parameters():
            own.add_(0.05 * torch.randn_like(own))


def as_of_0_2_0(trainer):
    for marker in trainer.folder.glob("*/complete"):
        marker.write_text("")
    for half in trainer.cluster.config().checkpoint_folder.iterdir():
        write_manifest(half, structs.replace(read_manifest(half), owner=""))


@pytest.fixture
def trainer(cluster):
    cluster.start()
    return Trainer(cluster)


def test_a_folder_with_no_checkpoint_never_empties_the_run(cluster, trainer):
    buffer, wrong = cluster.client, cluster.folder / "elsewhere"
    buffer.add_prompts("sums", questions(1))
    assert trainer.resume(wrong) == 0
    assert buffer.status().tasks["sums"].rows == 201
    trainer.train(1)

    with pytest.raises(rolloutd.Conflict, match=r"trained to step 1.*start\(fresh=True\)"):
        trainer.resume(wrong)
    with pytest.raises(rolloutd.NotFound, match=r"step 7; it has the steps \[1\]"):
        trainer.resume(trainer.folder / "step-7")

    assert (buffer.status().train_step, buffer.status().tasks["sums"].rows) == (1, 201)
    buffer.start(fresh=True)
    assert trainer.resume(wrong) == 0


def test_a_step_is_resumed_by_its_folder_or_its_number_and_a_restart_stays_there(cluster, trainer):
    trainer.train(1, 2, 3, keep=3)

    assert Trainer(cluster).resume(trainer.folder / "step-2") == 2
    assert Trainer(cluster).resume() == cluster.client.status().train_step == 2
    assert (last := Trainer(cluster)).resume(step=3) == 3
    assert last.equals(trainer)


def test_a_restart_resumes_the_new_branch_and_pruning_takes_the_abandoned_one(cluster, trainer):
    trainer.train(1, 2, 3, 4, 5, keep=5)
    cluster.client.resume("step-1", replace=True)
    trainer.train(2, 3)

    assert (restarted := Trainer(cluster)).resume() == 3

    assert (restarted.equals(trainer), trainer.sets) == (True, ["step-2", "step-3"])


def test_a_resume_falls_back_only_along_the_current_branch(cluster, trainer):
    trainer.train(1, 2, 3, keep=5)
    cluster.client.resume("step-1", replace=True)
    trainer.train(2, keep=5)
    shutil.rmtree(cluster.config().checkpoint_folder / "step-2")

    assert Trainer(cluster).resume() == 1


def test_sets_with_empty_markers_resume_by_step_and_come_before_new_ones(cluster, trainer):
    trainer.train(1, 2, 3, keep=3)
    as_of_0_2_0(trainer)

    assert (trainer.resume(), trainer.resume(step=1)) == (3, 1)
    assert (trainer.train(2).resume(), trainer.sets) == (2, ["step-1", "step-2"])


@pytest.mark.parametrize("killed", [False, True])
def test_a_save_that_fails_leaves_the_set_that_it_would_replace(
    cluster, trainer, monkeypatch, killed
):
    def fail(*_):
        shutil.copytree(trainer.folder, cluster.folder / "as-killed")
        raise OSError("the disk is full")

    trainer.train(1)
    (trainer.folder / "step-1" / "tokenizer.json").write_text("mine")
    with monkeypatch.context() as patch:
        patch.setattr(training, "_save_optimizer", fail)
        with pytest.raises(OSError, match="is full"):
            Trainer(cluster).save(1)
    restarted = Trainer(cluster)
    restarted.folder = cluster.folder / "as-killed" if killed else trainer.folder

    assert (restarted.resume(), restarted.equals(trainer)) == (1, True)
    assert (restarted.save(1) / "tokenizer.json").read_text() == "mine"
    assert restarted.sets == ["step-1"]


def test_a_save_overwrites_no_other_model_and_no_set_of_a_past_step(cluster, trainer):
    trainer.train(1, 2)
    (theirs := trainer.folder / "step-3" / "model.safetensors").parent.mkdir()
    theirs.write_text("theirs")

    with pytest.raises(rolloutd.Conflict):
        trainer.save(1)
    with pytest.raises(rolloutd.CheckpointError, match="did not write"):
        trainer.train(3)

    assert (theirs.read_text(), trainer.resume(step=1)) == ("theirs", 1)


def compile_layers(model):
    layers = model.model.layers
    layers[0] = torch.compile(layers[0])
    return model


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # torch's own.
@pytest.mark.parametrize("wrap", [torch.compile, compile_layers], ids=["whole", "layers"])
def test_a_compiled_model_resumes_and_so_does_a_plain_one_from_its_set(cluster, trainer, wrap):
    first = Trainer(cluster, wrap(models.load(cluster.model_dir))).train(1)

    for restarted in Trainer(cluster, wrap(models.load(cluster.model_dir))), trainer:
        assert (restarted.resume(), restarted.equals(first)) == (1, True)


def test_a_set_that_does_not_fit_the_trainer_leaves_the_run_alone(cluster, trainer):
    trainer.train(1)
    rows = rows_of(cluster.batch(2))
    cluster.update(2)
    trainer.state["optimizer"] = torch.optim.AdamW([next(trainer.model.parameters())])

    for unfit in Trainer(cluster, adapters.adapted(cluster.model_dir, 1)), trainer:
        with pytest.raises(rolloutd.CheckpointError):
            unfit.resume()

    assert (cluster.client.status().model_step, rows_of(cluster.batch(2))) == (2, rows)


def test_a_resume_that_the_buffer_refuses_leaves_the_model_alone(cluster, trainer):
    trainer.train(1)
    shutil.rmtree(cluster.config().checkpoint_folder)

    with pytest.raises(rolloutd.CheckpointError, match="none of the steps"):
        (restarted := Trainer(cluster)).resume()

    assert restarted.equals(Trainer(cluster))


@pytest.mark.parametrize("old", [False, True], ids=["new", "0.2.0"])
def test_a_second_experiment_leaves_the_first_resumable(cluster, old):
    buffer = start_keeping_one(cluster)
    first = Trainer(cluster).train(1, 2)
    if old:
        as_of_0_2_0(first)
    buffer.start(fresh=True)
    second = elsewhere(cluster, "second").train(1, 2, 3, 4)

    assert (restarted := Trainer(cluster)).resume() == 2
    assert (restarted.equals(first), restarted.resume(step=1)) == (True, 1)
    assert (second.resume(), second.resume(step=3)) == (4, 3)


def test_a_branch_in_another_folder_leaves_the_step_of_the_first(cluster, trainer):
    trainer.train(1, 2)
    (branch := elsewhere(cluster, "branch")).resume(trainer.folder, step=1)
    branch.train(2)

    assert trainer.resume(step=2) == branch.resume(step=2) == 2


def test_a_moved_folder_keeps_its_series_and_a_copy_gets_its_own(cluster):
    start_keeping_one(cluster)
    trainer = Trainer(cluster).train(1, 2, keep=1)
    trainer.folder = trainer.folder.rename(cluster.folder / "moved")
    assert trainer.resume() == 2
    trainer.train(3, 4, keep=1)
    assert halves(cluster) == ["step-3", "step-4"]

    shutil.copytree(trainer.folder, (copy := elsewhere(cluster, "copy")).folder)
    assert copy.resume() == 4
    copy.train(5, 6, 7, keep=1)

    assert (trainer.resume(), copy.resume()) == (4, 7)


def test_plain_saves_neither_prune_nor_replace_the_buffers_half(cluster):
    buffer = start_keeping_one(cluster)
    trainer = Trainer(cluster).train(1, 2, 3, keep=3)
    buffer.save("step-3")
    buffer.save("step-8")
    buffer.save("step-9")

    with pytest.raises(rolloutd.Conflict, match="half of a set"):
        buffer.save("step-1")

    assert halves(cluster) == ["step-1", "step-2", "step-3", "step-9"]
    assert [trainer.resume(step=step) for step in (1, 2, 3)] == [1, 2, 3]


@pytest.mark.parametrize("old", [False, True], ids=["new", "0.2.0"])
def test_pruning_and_replacing_delete_only_what_a_save_wrote(cluster, trainer, old):
    def put(*names):
        for name in names:
            (trainer.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (trainer.folder / name).write_text("mine")
        return list(names)

    mine = put("step-2/evals/r.json")
    trainer.train(1, 2)
    mine += put("step-1/scheduler.pt", "step-2/model_ema.bin", "step-2/optimizer/scaler.pt")
    if old:
        as_of_0_2_0(trainer)
    trainer.save(2)
    trainer.train(3, keep=1)

    assert [name for name in files_in(trainer.folder) if "step-3" not in name] == sorted(mine)
    assert (trainer.resume(), halves(cluster)) == (3, ["step-1", "step-2", "step-3"])


@pytest.mark.sweep
@pytest.mark.parametrize("earlier", ["folder", "own folder", "broadcast", "save"])
def test_the_workers_get_a_model_that_changed_after_its_steps_update(cluster, earlier):
    buffer = cluster.start(task(sampling={"max_tokens": 5}), workers=0)
    cluster.start_inference(engine="transformers")
    trainer = Trainer(cluster)
    cluster.batch(1)
    if earlier == "save":
        trainer.save(1)
    else:
        paths = {"folder": cluster.folder / "update", "own folder": trainer.folder / "step-1"}
        buffer.update_weights(model_step=1, model=trainer.model, path=paths.get(earlier))
    change(trainer.model)

    trainer.save(1)

    updates.assert_serves(cluster, 1, trainer.model)


def test_the_workers_do_not_load_the_same_weights_again(cluster, trainer):
    cluster.batch(1)
    trainer.model.save_pretrained(path := cluster.folder / "update")
    sent = cluster.client.update_weights(model_step=1, path=path)

    trainer.save(1)

    assert cluster.client.status().weights_version == sent.weights_version


def test_a_model_with_a_nan_is_refused_before_anything_changes(cluster, trainer):
    trainer.train(1)
    before = files_in(trainer.folder)
    next(trainer.model.parameters()).data[0, 0] = torch.nan
    cluster.batch(2)

    for step in 1, 2:
        with pytest.raises(rolloutd.InvalidRequest, match="NaN"):
            trainer.save(step, keep=1)

    assert (files_in(trainer.folder), trainer.resume()) == (before, 1)


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer/tensors.safetensors"])
def test_a_set_with_a_file_of_another_step_is_refused(cluster, trainer, name):
    trainer.train(1, 2)
    shutil.copy(trainer.folder / "step-2" / name, trainer.folder / "step-1" / name)

    with pytest.raises(rolloutd.CheckpointError, match=f"{name} has changed"):
        trainer.resume(step=1)

    assert cluster.client.status().model_step == 2


def test_wrong_arguments_are_named(trainer):
    for keep in None, "2", 1.5, 0:
        with pytest.raises(rolloutd.InvalidRequest, match="keep must be"):
            trainer.save(0, keep=keep)
    with pytest.raises(rolloutd.InvalidRequest, match="step must be"):
        trainer.save("0")
    with pytest.raises(rolloutd.InvalidRequest, match="step must be"):
        trainer.resume(step="0")
    with pytest.raises(rolloutd.InvalidRequest, match="folder must be"):
        trainer.resume(7)
