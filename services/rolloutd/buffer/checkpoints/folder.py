"""A run's checkpoints on disk. Each is a folder that appears whole or not at all. This blocks.

The buffer's half of a trainer's checkpoint is named `step-N`, or `OWNER-step-N` for each further
folder that the run saves to.
"""

import logging
import re
import shutil
import tempfile
from collections.abc import Collection
from pathlib import Path

from rolloutd.buffer.checkpoints.manifest import FILE_NAME, Manifest, read_manifest
from rolloutd.buffer.checkpoints.prompt_files import ADDED_FILE, PROMPTS_FILE
from rolloutd.buffer.checkpoints.tables import GROUPS_FILE, ROLLOUTS_FILE
from rolloutd.config.section import NAME_PATTERN
from rolloutd.core import retention
from rolloutd.errors import CheckpointError, Conflict, InvalidRequest, NotFound
from rolloutd.system.disk import sync

log = logging.getLogger(__name__)

# No checkpoint's name starts with a dot.
_UNFINISHED = ".unfinished-"
_REPLACED = ".replaced-"
_FILES = {FILE_NAME, GROUPS_FILE, ROLLOUTS_FILE, PROMPTS_FILE, ADDED_FILE}
_NUMBERED = re.compile(r"(|.*[^0-9.])[0-9]+")  # Such as step-300, but not best or best-0.93.


def check_name(name: str) -> None:
    if not re.fullmatch(NAME_PATTERN, name):
        raise InvalidRequest(
            "a checkpoint's name has 1 to 100 letters, digits, '_', '.' and '-', and starts with "
            f"a letter or digit; {name!r:.120} does not"
        )


def check_owner(owner: str, name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9]{0,32}", owner):
        raise InvalidRequest(f"an owner has up to 32 letters and digits; {owner!r:.120} does not")
    if owner:
        check_name(f"{owner}-{name}")


class CheckpointFolder:
    """It deletes only what a save wrote: to replace it, or to prune its numbered series.

    A checkpoint with an owner is half of a trainer's, and only that owner's saves remove it.
    """

    def __init__(self, root: Path, keep: int) -> None:
        self.root = root
        self._keep = keep

    def find(self, name: str) -> Path:
        self._recover()
        if not (self.root / name).is_dir():
            names = ", ".join(path.name for path, _ in self.listing()) or "none"
            raise NotFound(f"there is no checkpoint '{name}' in {self.root}; it has {names}")
        return self.root / name

    def listing(self) -> list[tuple[Path, Manifest]]:
        """Oldest first. A folder that is no readable checkpoint is left out, and never deleted."""
        found = []
        for path in self.root.glob("[!.]*/"):
            try:
                found.append((path, read_manifest(path)))
            except CheckpointError as error:
                log.warning("%s", error)
        return sorted(found, key=lambda entry: (entry[1].number, entry[1].created_at))

    def next_number(self) -> int:
        return 1 + max((manifest.number for _, manifest in self.listing()), default=0)

    def place(
        self, name: str, owner: str, needed: Collection[str], moment: tuple[int, str]
    ) -> tuple[str, str]:
        """The name and the owner under which a save harms no checkpoint of another owner.

        `moment` is the train step and the weights' version of what is saved.
        """
        self._recover()
        found = {path.name: manifest for path, manifest in self.listing()}
        if not owner:
            old = found.get(name)
            if old and old.owner and (old.train_step, old.run.weights.version) != moment:
                raise Conflict(f"'{name}' is half of a set of save_checkpoint. Use another name.")
            return name, old.owner if old else ""
        apart = f"{owner}-{name}"
        series = {other for other in found if _series(other) == _series(name)}
        # Release 0.2.0 recorded no owners.
        own = {n for n, m in found.items() if m.owner == owner or (not m.owner and n in needed)}
        has_moved = any(_series(other) == _series(apart) for other in own)
        is_taken = name in series - own or (series and series.isdisjoint(own))
        return apart if has_moved or is_taken else name, owner

    def begin(self) -> Path:
        self.root.mkdir(parents=True, exist_ok=True)
        self._recover()
        for leftover in self.root.glob(f"{_UNFINISHED}*"):
            shutil.rmtree(leftover)
        folder = Path(tempfile.mkdtemp(prefix=_UNFINISHED, dir=self.root))
        folder.chmod(self.root.stat().st_mode)  # mkdtemp would hide it from other users.
        return folder

    def publish(self, unfinished: Path, name: str) -> Path:
        for path in (*unfinished.iterdir(), unfinished):
            sync(path)
        final = self.root / name
        if final.exists():
            if foreign := _foreign(final):
                raise CheckpointError(
                    f"{final} holds {foreign}, which no save wrote. Move it, or use another name."
                )
            final.rename(self.root / f"{_REPLACED}{name}")
        unfinished.rename(final)
        sync(self.root)
        self._recover()
        return final

    def prune(self, newest: str, owner: str, needed: Collection[str]) -> None:
        if (series := _series(newest)) is None:
            return
        steps = {
            path: own.train_step
            for path, own in self.listing()
            if (_series(path.name), own.owner) == (series, owner)
        }
        for path in retention.surplus(steps, self._keep):
            if path.name in needed:
                continue
            if foreign := _foreign(path):
                log.warning("not pruning %s: it holds %s, which no save wrote", path, foreign)
            else:
                self._remove(path)

    def _recover(self) -> None:
        """Finishes or undoes the replacement of a checkpoint, which takes two renames."""
        for old in self.root.glob(f"{_REPLACED}*"):
            final = self.root / old.name.removeprefix(_REPLACED)
            if final.exists():
                self._remove(old)
            else:
                old.rename(final)

    def _remove(self, path: Path) -> None:
        shutil.rmtree(path.rename(self.root / f"{_UNFINISHED}{path.name}"))


def _series(name: str) -> str | None:
    """What comes before the number of a numbered name."""
    return match[1] if (match := _NUMBERED.fullmatch(name)) else None


def _foreign(path: Path) -> str:
    """Names something at `path` that is no part of a checkpoint, or nothing."""
    if path.is_symlink() or not path.is_dir():
        return "a link or a file"
    return min({entry.name for entry in path.iterdir()} - _FILES, default="")
