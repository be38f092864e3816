"""A run's checkpoints on disk. Each is a folder that appears whole or not at all. This blocks."""

import logging
import re
import shutil
import tempfile
from pathlib import Path

from rolloutd.buffer.checkpoints.manifest import Manifest, read_manifest
from rolloutd.config.section import NAME_PATTERN
from rolloutd.errors import CheckpointError, InvalidRequest, NotFound
from rolloutd.system.disk import sync

log = logging.getLogger(__name__)

# No checkpoint's name starts with a dot.
_UNFINISHED = ".unfinished-"
_REPLACED = ".replaced-"


def check_name(name: str) -> None:
    if not re.fullmatch(NAME_PATTERN, name):
        raise InvalidRequest(
            "a checkpoint's name has 1 to 100 letters, digits, '_', '.' and '-', and starts with "
            f"a letter or digit; {name!r:.120} does not"
        )


class CheckpointFolder:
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
            final.rename(self.root / f"{_REPLACED}{name}")
        unfinished.rename(final)
        sync(self.root)
        self._recover()
        others = [path for path, _ in self.listing() if path != final]
        for path in others[: max(0, len(others) + 1 - self._keep)]:
            self._remove(path)
        return final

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
