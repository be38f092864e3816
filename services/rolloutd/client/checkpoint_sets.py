"""The trainer's checkpoints on disk: a folder `step-N` for each, which counts once it is complete.

- The file `complete` says which set is the newest, as neither steps nor file times do once a run
  has gone back or a folder has been copied.
- A complete set is replaced only by a complete set, wherever the trainer is killed.
- That file also lists what the save wrote. Nothing else is ever deleted.
"""

import contextlib
import hashlib
import json
import re
import secrets
import shutil
from collections.abc import Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from rolloutd.core import retention
from rolloutd.errors import CheckpointError
from rolloutd.system.disk import sync, write_whole

OPTIMIZER = "optimizer"
"""A folder in every set. It is made first, so it also marks a set that was left unfinished."""

# In folders of their own, as engines load every .safetensors file that lies beside the weights.
TENSORS, VALUES = f"{OPTIMIZER}/tensors.safetensors", f"{OPTIMIZER}/values.json"
TRAINED = "peft/trained.safetensors"

_COMPLETE, _UNFINISHED, _REPLACED, _STAGING = "complete", ".unfinished", ".replaced-", ".writing"
_WEIGHTS = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_ANY_WEIGHTS = re.compile(r"(adapter_|pytorch_)?model.*\.(safetensors|bin)(\.index\.json)?")
_EDITABLE = "config.json", "generation_config.json"


class Mark(NamedTuple):
    """What `complete` holds. A field that the file lacks has its default."""

    number: int = 0  # It rises with each save or resume in the folder.
    weights_version: str | None = None  # That of the buffer's checkpoint.
    name: str | None = None  # That of the buffer's checkpoint. None means the set's own.
    owner: str = ""  # By which the buffer knows the folder, wherever it is moved.
    root: str = ""  # Where the folder was, which tells a copy from a move.
    files: dict[str, str] | None = None  # The SHA-256 of each file that the save wrote.
    delta_path: str = ""  # The delta update that has the same weights, if the workers had one.


def step_of(path: Path) -> int | None:
    """None unless `path` is named like a set."""
    match = re.fullmatch(r"step-(0|[1-9][0-9]*)", path.name)
    return int(match[1]) if match else None


def is_complete(path: Path) -> bool:
    return (path / _COMPLETE).is_file() and (path / OPTIMIZER).is_dir()


class CheckpointSets:
    """The sets in one folder. Only one process may use it at a time."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def path(self, step: int) -> Path:
        return self.root / f"step-{step}"

    def steps(self) -> list[int]:
        """Of the complete sets, oldest first."""
        self._recover()
        return sorted(self._complete_steps(), key=lambda step: (self.mark(step).number, step))

    def current_branch(self) -> list[int]:
        """Newest first."""
        return retention.current_branch({step: step for step in self.steps()})

    def mark(self, step: int) -> Mark:
        return _read_mark(self.path(step))

    def buffer_name(self, step: int) -> str:
        return self.mark(step).name or self.path(step).name

    def verify(self, step: int) -> None:
        """Refuses a set whose model or optimizer is not the one that was saved."""
        path, files = self.path(step), self.mark(step).files
        if files is None:
            return
        names = [name for name in files if name not in _EDITABLE]
        try:
            found = _checksums(path, names)
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error}") from None
        added = _weights_in(path) - files.keys()
        if changed := added | {name for name in names if found[name] != files[name]}:
            raise CheckpointError(f"{path / min(changed)} has changed since the set was saved")

    def make_newest(self, step: int) -> None:
        if step != self.steps()[-1]:
            self._write_newest(step, self.mark(step))

    @contextmanager
    def writing(self, step: int, in_use: Container[str]) -> Iterator[Path]:
        """Gives an empty folder, for a block that fills it and calls `install` and `complete`.

        Args:
            step: The set's.
            in_use: The folders that the workers read. Such a folder holds this trainer's weights.
        """
        self._recover()
        path = self.path(step)
        if is_complete(path):
            path.rename(self.root / f"{_REPLACED}{path.name}")
        elif _has_weights(path) and not ((path / OPTIMIZER).is_dir() or str(path) in in_use):
            raise CheckpointError(
                f"{path} holds a model that save_checkpoint did not write. Move it, or save to "
                "another folder."
            )
        try:
            (path / OPTIMIZER).mkdir(parents=True, exist_ok=True)
            shutil.rmtree(path / _STAGING, ignore_errors=True)  # A killed trainer leaves it.
            (path / _STAGING / OPTIMIZER).mkdir(parents=True)
            yield path / _STAGING
        finally:
            shutil.rmtree(path / _STAGING, ignore_errors=True)
            self._recover()

    def install(self, step: int, owner: str) -> None:
        """Records what was written, and moves it to the set's folder."""
        path = self.path(step)
        staging = path / _STAGING
        names = [str(file.relative_to(staging)) for file in staging.rglob("*") if file.is_file()]
        mark = Mark(owner=owner, root=str(self.root), files=_checksums(staging, names))
        _write_mark(path / _UNFINISHED, mark)
        for earlier in _weights_in(path).difference(names):  # An engine could mix them with these.
            (path / earlier).unlink()
        for name in names:
            sync(staging / name)
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).replace(path / name)
        for folder in {(path / name).parent for name in names}:
            sync(folder)
        shutil.rmtree(staging)

    def complete(self, step: int, name: str, weights_version: str, delta_path: str = "") -> None:
        """Takes the name, the version and any delta update of the buffer's checkpoint."""
        mark = self.mark(step)._replace(
            name=name, weights_version=weights_version, delta_path=delta_path
        )
        self._write_newest(step, mark)
        (self.path(step) / _UNFINISHED).unlink()

    def owner(self) -> str:
        """A folder that has been moved keeps its owner. A copy gets a new one."""
        for mark in sorted(_marks_in(self.root), key=lambda mark: -mark.number):
            if mark.owner and not self._is_copied(mark):
                return mark.owner
        return secrets.token_hex(4)

    def _is_copied(self, mark: Mark) -> bool:
        origin = Path(mark.root)
        if origin.resolve() == self.root.resolve():
            return False
        return any(other.owner == mark.owner for other in _marks_in(origin))

    def _write_newest(self, step: int, mark: Mark) -> None:
        number = 1 + max((self.mark(own).number for own in self._complete_steps()), default=0)
        _write_mark(self.path(step) / _COMPLETE, mark._replace(number=number))
        sync(self.root)

    def prune(self, keep: int, in_use: Container[str]) -> None:
        for step in retention.surplus({step: step for step in self.steps()}, keep):
            if not (str(path := self.path(step)) in in_use or path.is_symlink()):
                _remove_written(path)

    def _complete_steps(self) -> list[int]:
        named = (step_of(path) for path in self.root.glob("step-*") if is_complete(path))
        return [step for step in named if step is not None]

    def _recover(self) -> None:
        """Finishes or undoes the replacement of a set."""
        for old in self.root.glob(f"{_REPLACED}step-*"):
            path = self.root / old.name.removeprefix(_REPLACED)
            if is_complete(path):
                _give_way(old, path)
            else:
                _give_way(path, old)
                old.rename(path)


def _read_mark(path: Path) -> Mark:
    """That of an unfinished set, too."""
    file = path / (_COMPLETE if (path / _COMPLETE).exists() else _UNFINISHED)
    try:
        return Mark(**json.loads(file.read_text() or "{}"))
    except FileNotFoundError:
        return Mark(files={})
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"{file} is damaged: {error}") from None


def _write_mark(file: Path, mark: Mark) -> None:
    write_whole(file, json.dumps(mark._asdict()).encode())


def _marks_in(root: Path) -> list[Mark]:
    return [_read_mark(path) for path in root.glob("step-*") if (path / OPTIMIZER).is_dir()]


def _checksums(folder: Path, names: list[str]) -> dict[str, str]:
    def checksum(name: str) -> str:
        with (folder / name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor() as pool:
        return dict(zip(names, pool.map(checksum, names), strict=True))


def _has_weights(folder: Path) -> bool:
    return any(_ANY_WEIGHTS.fullmatch(file.name) for file in folder.glob("*"))


def _weights_in(folder: Path) -> set[str]:
    return {file.name for file in folder.glob("*") if _WEIGHTS.fullmatch(file.name)}


def _written(path: Path) -> set[str]:
    if (files := _read_mark(path).files) is not None:
        return set(files)
    # A set with no list holds either an adapter or a model, under their usual names.
    weights = _weights_in(path)
    of_adapter = {"adapter_config.json", "adapter_model.safetensors"}
    of_model = weights - of_adapter
    own = {*of_model, *_EDITABLE} if of_model else of_adapter
    return own | {TENSORS, VALUES, TRAINED}


def _remove_written(path: Path) -> None:
    """The folder stays if it holds anything else."""
    names = _written(path)
    if (path / _COMPLETE).exists():
        (path / _COMPLETE).replace(path / _UNFINISHED)
    shutil.rmtree(path / _STAGING, ignore_errors=True)
    for file in list(path.rglob("*")):  # So that no list can name a file outside the folder.
        if str(file.relative_to(path)) in names:
            file.unlink()
    (path / _UNFINISHED).unlink(missing_ok=True)
    for folder in (path / OPTIMIZER, (path / TRAINED).parent, path):
        with contextlib.suppress(OSError):
            folder.rmdir()


def _give_way(loser: Path, winner: Path) -> None:
    """Removes one of a step's two sets. What the trainer put in it goes to the other."""
    if loser.is_symlink():
        loser.unlink()
        return
    _remove_written(loser)
    if loser.exists():
        _move_into(loser, winner)
        shutil.rmtree(loser)


def _move_into(source: Path, target: Path) -> None:
    for entry in list(source.iterdir()):
        if not (target / entry.name).exists():
            shutil.move(entry, target / entry.name)
        elif entry.is_dir() and not entry.is_symlink():
            _move_into(entry, target / entry.name)
