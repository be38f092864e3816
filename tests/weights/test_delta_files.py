"""What the trainer writes is what a node puts together, or else the node gets nothing."""

import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rolloutd.core.delta_paths import DAMAGED, name_of
from rolloutd.deltas import patches, writer
from rolloutd.deltas.reader import Reader
from rolloutd.deltas.store import Damaged
from rolloutd.inference.engines.base import Refused
from rolloutd.inference.workers.copies import Copies


class Trainer:
    def __init__(self, folder):
        self.writer, self.random = writer.Writer(str(folder)), np.random.default_rng(0)
        self.words = self.random.integers(0, 1 << 16, 50_000, np.uint16)
        self.config, self.sent = b"{}", {}

    def step(self, share=0.02):
        self.words += self.random.random(len(self.words)) < share
        files = {"config.json": self.config, "model.safetensors": self.words.tobytes()}
        path, self.size = self.writer.write(len(self.sent), files.items())
        self.sent[path] = files
        return path


@pytest.fixture
def trainer(tmp_path):
    return Trainer(tmp_path / "store")


@pytest.fixture
def node(tmp_path):
    (folder := tmp_path / "node").mkdir()
    return folder


def files_in(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def built(path, node):
    Reader(path, node, threading.Event()).build()
    return files_in(node / name_of(path))


def is_whole(path):
    return Path(path, "model.safetensors").exists()


@pytest.mark.slow
@settings(deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 255), st.integers(0, 255))))
def test_a_patch_restores_any_bytes(pairs):
    old, new = (bytes(pair[side] for pair in pairs) for side in (0, 1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(patches, "_BLOCK_WORDS", 3)
        patches.apply(content := bytearray(old), patches.make(old, new))
    assert content == new


def test_a_node_fetches_only_the_deltas_that_it_lacks(trainer, node):
    built(first := trainer.step(), node)
    Path(first, "model.safetensors").unlink()
    trainer.step()
    trainer.config = b'{"longer": true}'
    trainer.step()
    last = trainer.step()

    assert built(last, node) == trainer.sent[last]
    assert trainer.size == sum(map(len, files_in(last).values())) < 0.03 * trainer.words.nbytes


@pytest.mark.parametrize("name", ["model.safetensors.patch", "manifest.json"])
def test_no_damage_gives_a_copy_with_other_bytes(trainer, node, name):
    built(first := trainer.step(), node)
    file = Path(path := trainer.step(0.001), name)
    sound, refused = file.read_bytes(), 0
    flipped = [sound[:at] + bytes([sound[at] ^ 4]) + sound[at + 1 :] for at in range(len(sound))]
    for content in b"", sound[:-1], *flipped:
        file.write_bytes(content)
        try:
            assert built(path, node) == trainer.sent[path]
        except Damaged:
            refused += 1
        else:  # A few bits of zstd's frames mean nothing.
            (node / name_of(path)).rename(node.parent / f"harmless-{hash(content)}")
        assert [copy.name for copy in node.iterdir()] == [name_of(first)]
    assert refused > 0.8 * len(sound)
    assert files_in(node / name_of(first)) == trainer.sent[first]


def test_a_manifest_cannot_name_a_file_outside_the_copy(trainer, node):
    manifest = Path(path := trainer.step(), "manifest.json")
    manifest.write_text(manifest.read_text().replace("config.json", "../config.json"))

    with pytest.raises(Damaged, match="not valid"):
        built(path, node)


def test_a_node_replaces_its_own_damaged_copy(trainer, node):
    built(first := trainer.step(), node)
    (node / name_of(first) / "model.safetensors").write_bytes(bytes(trainer.words.nbytes))
    (node / name_of(first) / "config.json").unlink()

    assert built(path := trainer.step(), node) == trainer.sent[path]


def test_a_whole_copy_follows_many_deltas_large_ones_or_a_lost_one(trainer, monkeypatch):
    monkeypatch.setattr(writer, "MOST_DELTAS", 2)
    assert [is_whole(trainer.step()) for _ in range(4)] == [True, False, False, True]

    trainer.words = trainer.random.permutation(trainer.words)
    assert [is_whole(trainer.step()) for _ in range(2)] == [False, True]

    trainer.writer.store.delete(name_of(trainer.step()))
    assert is_whole(trainer.step())


def test_a_whole_copy_follows_a_write_that_broke_off(trainer, node):
    def files():
        yield "model.safetensors", bytes(trainer.words.nbytes)
        raise OSError("the disk is full")

    trainer.step()
    with pytest.raises(OSError, match="full"):
        trainer.writer.write(1, files())

    path = trainer.step()
    assert built(path, node) == trainer.sent[path]
    trainer.writer.prune([path])
    assert trainer.writer.store.updates() == {name_of(path)}


def test_pruning_leaves_what_is_needed_and_what_is_not_ours(trainer, monkeypatch):
    monkeypatch.setattr(writer, "MOST_DELTAS", 2)
    paths = [Path(trainer.step()) for _ in range(8)]
    (notes := paths[0].with_name("step-1")).mkdir()

    trainer.writer.prune([str(paths[1]), "/a/folder"])

    assert set(notes.parent.iterdir()) == {notes, *paths[:2], *paths[6:]}


def test_a_node_keeps_two_copies_in_a_folder_of_its_own(trainer, node, loop):
    copies, other = (Copies(node, 20, list) for _ in range(2))
    folders = [Path(loop.run(copies.fetch(path := trainer.step()))) for _ in range(4)]

    assert set(folders[0].parent.glob("*/")) == set(folders[2:])
    assert Path(loop.run(other.fetch(path))).parent != folders[0].parent

    patch = Path(path := trainer.step(), "model.safetensors.patch")
    patch.rename(node / "aside")
    with pytest.raises(Refused, match=DAMAGED):
        loop.run(copies.fetch(path))
    (node / "aside").rename(patch)
    assert files_in(loop.run(copies.fetch(path))) == trainer.sent[path]
    copies.close()
    other.close()
