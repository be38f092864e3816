"""Images other than `host`: each is built once, and shared by its sandboxes through an overlay.

The processes of one user share the cache, whose folder holds:

    KEY/           An image: `root` and `config.json`. It appears whole, by a rename.
    KEY.lock       Held by whoever works on `KEY.partial`, and by its buildah.
    KEY.partial/   A build. If its lock is free, its builder was killed.
    KEY.failed     Why the last build failed, for those that waited for it.
    slot-N.lock    One for each build that may run at once.
    files/         Hard links to the files that images have in common.

A node runs one build for each eight cores, and at least two.
"""

import asyncio
import fcntl
import hashlib
import json
import logging
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from rolloutd.core.trees import tree_digest
from rolloutd.sandbox.base import SandboxError, SandboxUnavailable
from rolloutd.sandbox.bubblewrap import images_buildah as buildah
from rolloutd.sandbox.bubblewrap.images_flatten import drop_unshared, flatten
from rolloutd.sandbox.harbor_task_needs import is_root
from rolloutd.system.aio import finish_in_thread
from rolloutd.system.conda import cache_folder
from rolloutd.system.cores import usable_cores
from rolloutd.system.removal import remove

log = logging.getLogger(__name__)

_LAYOUT = 1  # Raise it when the same source would give other files.
_QUEUE_S = 3600  # The longest wait for other builds, on top of a build's own time.
_POLL_S = 0.2


@dataclass(frozen=True)
class Image:
    root: Path  # Every file under it belongs to `owner`, and never changes.
    env: Mapping[str, str]
    workdir: str | None
    user: str = ""  # The image's USER. A sandbox has root alone.


async def image_for(
    source: str | Path, owner: tuple[int, int], timeout_s: float, *, as_written: bool = False
) -> Image:
    """Takes `Spec.image`. Raises `SandboxError` or `SandboxUnavailable`.

    Args:
        timeout_s: Of the build, without the wait for other builds.
        as_written: Does as Docker would, or refuses: with no WORKDIR, commands start at `/`, and
            a USER other than root is an error.
    """
    try:
        home = cache_folder() / "images" / await asyncio.to_thread(_key, source, owner)
        if not home.exists():
            await _build_once(source, owner, home, timeout_s)
        image = _load(home)
    except OSError as error:
        raise SandboxUnavailable(
            f"cannot keep the image {source}: {error}. XDG_CACHE_HOME names another folder."
        ) from None
    if as_written and not is_root(image.user):
        raise SandboxError(
            f"the image {source} needs the user {image.user} (USER), and bubblewrap has root alone"
        )
    return replace(image, workdir=image.workdir or "/") if as_written else image


async def remove_leftovers() -> None:
    """Removes what killed builds have left. What cannot be removed holds up no other image."""
    for partial in (cache_folder() / "images").glob("*.partial"):
        try:
            with partial.with_suffix(".lock").open("a") as lock:
                if _takes(lock):
                    await _discard(partial)
                    await asyncio.to_thread(drop_unshared, partial.with_name("files"))
        except (OSError, SandboxUnavailable) as error:
            log.warning("cannot remove the unfinished image %s: %s", partial, error)


def _key(source: str | Path, owner: tuple[int, int]) -> str:
    content = source
    if isinstance(source, Path):
        try:
            (source / "Dockerfile").stat()
            content = tree_digest(source, [source])
        except OSError as error:
            raise SandboxError(f"cannot read {error.filename}: {error.strerror}") from None
    return hashlib.sha256(ascii((_LAYOUT, content, owner)).encode()).hexdigest()[:24]


async def _build_once(
    source: str | Path, owner: tuple[int, int], home: Path, timeout_s: float
) -> None:
    # An image may hold a task's answers, and its files belong to a user that others may run as.
    home.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    failed = home.with_suffix(".failed")
    earlier = _failure(failed)
    async with _one_of([home.with_suffix(".lock")], _QUEUE_S + timeout_s) as lock:
        if await asyncio.to_thread(home.exists):
            return
        if (failure := _failure(failed)) and failure != earlier:
            _, is_outage, text = failure
            raise (SandboxUnavailable if is_outage else SandboxError)(text)
        slots = [home.with_name(f"slot-{n}.lock") for n in range(max(2, usable_cores() // 8))]
        try:
            async with _one_of(slots, _QUEUE_S) as slot:
                await _build(source, owner, home, timeout_s, [lock.fileno(), slot.fileno()])
        except (SandboxError, SandboxUnavailable) as error:
            is_outage = isinstance(error, SandboxUnavailable)
            failed.write_text(json.dumps([time.time(), is_outage, str(error)]))
            raise
        failed.unlink(missing_ok=True)


async def _build(
    source: str | Path, owner: tuple[int, int], home: Path, timeout_s: float, locks: Sequence[int]
) -> None:
    buildah.check_installed(source)
    await remove_leftovers()
    partial, started = home.with_suffix(".partial"), time.monotonic()
    await _discard(partial)
    partial.mkdir()
    log.info("building the image %s", source)
    try:
        config = await buildah.build(source, partial, timeout_s, locks)
        if await asyncio.to_thread(_key, source, owner) != home.name:
            raise SandboxError(f"{source} changed while its image was being built")
        (partial / "image" / "config.json").write_text(json.dumps(config))
        await finish_in_thread(flatten, partial / "image" / "root", owner, home.with_name("files"))
        (partial / "image").rename(home)
    finally:
        await _discard(partial)
    log.info("built the image %s in %.0f s, as %s", source, time.monotonic() - started, home)
    if entrypoint := config.get("Entrypoint"):
        log.warning("bubblewrap does not run %s, the ENTRYPOINT of %s", entrypoint, source)


async def _discard(partial: Path) -> None:
    if await asyncio.to_thread(partial.exists):
        await buildah.forget(partial)
        await finish_in_thread(remove, partial)


def _load(home: Path) -> Image:
    config = json.loads((home / "config.json").read_bytes())
    env = dict(text.partition("=")[::2] for text in config.get("Env") or [])
    # Root's tar would fail to give files to owners that a sandbox does not have.
    env = {"TAR_OPTIONS": "--no-same-owner"} | env
    return Image(home / "root", env, config.get("WorkingDir") or None, config.get("User") or "")


def _failure(path: Path) -> tuple[float, bool, str] | None:
    with suppress(FileNotFoundError, ValueError):  # Without the lock, it may be half written.
        when, is_outage, text = json.loads(path.read_bytes())
        return when, is_outage, text
    return None


@asynccontextmanager
async def _one_of(locks: Sequence[Path], timeout_s: float) -> AsyncIterator[IO[str]]:
    """It polls, as a thread that waited in `flock` could not be cancelled."""
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        for path in locks:
            with path.open("a") as lock:
                if _takes(lock):
                    yield lock
                    return
        await asyncio.sleep(_POLL_S)
    raise SandboxUnavailable(f"other builds have held {locks[0]} for {timeout_s:.0f} s")


def _takes(lock: IO[str]) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
