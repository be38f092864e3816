"""Runs buildah, on the user's own store of images, so that a base image is pulled only once.

Its `vfs` storage driver, which older versions choose for a user other than root, is several times
slower than `overlay`.
"""

import asyncio
import hashlib
import json
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rolloutd.sandbox.base import SandboxError, SandboxUnavailable
from rolloutd.system.child import Child, end_of_log

_CALL_S = 300  # For all but the build.
_LOG_BYTES = 2000
_FULL_BYTES = 64 << 20
_REGISTRIES = "CONTAINERS_REGISTRIES_CONF"

_NAME = re.compile(r"[\w][\w./:@+-]*")
_OF_A_COMMAND = re.compile(r'": (while running runtime: )?exit status \d+$')
_OF_A_PULL = re.compile(r"creating build container|initializing source|copying system image")
_NO_SUCH_IMAGE = re.compile(
    r"manifest unknown|name unknown|not found|no image found|access to the resource is denied"
    r"|unauthorized|invalid reference format|must be lowercase|no such file"
)
_OF_THE_NODE = re.compile(r"mounting new container|/etc/subuid|no space left on device")
_NODE_REMEDY = (
    "buildah needs free disk, and either root with CAP_SYS_ADMIN or a user with ranges in "
    "/etc/subuid and /etc/subgid."
)


def check_installed(source: str | Path) -> None:
    if not shutil.which("buildah"):
        raise SandboxUnavailable(
            f"the image {source} needs buildah, which is not on PATH. Install it, as with "
            "apt install buildah, or set sandbox.image: host."
        )


async def build(
    source: str | Path, scratch: Path, timeout_s: float, locks: Sequence[int]
) -> dict[str, Any]:
    """Puts the files in `scratch/image/root`, and gives the image's OCI config. Call `forget` next.

    `locks` are descriptors that stay open until buildah has ended, even if this process is killed.
    """
    context = source if isinstance(source, Path) else _context_for(source, scratch)
    (root := scratch / "image" / "root").mkdir(parents=True)
    _marker(scratch).touch()
    command = ["buildah", "--default-mounts-file", str(_marker(scratch)), "build"]
    command += ["--isolation", "chroot", "--cap-drop", "CAP_SYS_CHROOT,CAP_MKNOD"]
    command += ["--format", "docker"]  # The other format ignores SHELL.
    command += ["--file", str(context.absolute() / "Dockerfile"), "--tag", _tag(scratch)]
    command += ["--output", f"type=local,dest={root}", str(context.absolute())]
    env = {"TMPDIR": str(scratch), _REGISTRIES: str(_registries(scratch))}
    child = await Child.start(command, log=scratch / "log", grace_s=1, env=env, keep_fds=locks)
    try:
        await asyncio.wait_for(child.wait(), timeout_s)
    except TimeoutError:
        late = f"the image {source} was not built within {timeout_s:g} s"
        raise SandboxError(f"{late}:\n{end_of_log(scratch / 'log', _LOG_BYTES)}") from None
    finally:
        await child.stop()
    if child.exit_code:
        raise _failure(source, scratch, child.exit_code)
    described = json.loads(await _buildah("inspect", "--type", "image", _tag(scratch)))
    return dict(described["OCIv1"].get("config", {}))


async def forget(scratch: Path) -> None:
    """Takes from buildah's store what a build has put there, however it ended, but its bases."""
    if not _marker(scratch).exists():
        return
    for container in (await _buildah("containers", "--quiet")).split():
        described = await _buildah("inspect", container, unless="not known|no such file")
        if described and json.loads(described)["DefaultMountsFilePath"] == str(_marker(scratch)):
            await _buildah("rm", container)
    await _buildah("rmi", _tag(scratch), unless="not known")


def _failure(source: str | Path, scratch: Path, exit_code: int) -> Exception:
    """Tells the image's own fault from an outage by buildah's last error."""
    log_end = end_of_log(scratch / "log", _LOG_BYTES)
    # A command may print anything, and buildah ends with that command's status.
    of_a_command = _OF_A_COMMAND.search(log_end)
    error = "" if of_a_command else log_end.rpartition("Error: ")[2].lower()
    is_full = shutil.disk_usage(scratch).free < _FULL_BYTES
    if is_full or _OF_THE_NODE.search(error):
        return SandboxUnavailable(f"this node cannot build {source}. {_NODE_REMEDY}\n{log_end}")
    if exit_code > 128 and not of_a_command:
        return SandboxUnavailable(f"the build of {source} was killed by signal {exit_code - 128}")
    if _OF_A_PULL.search(error) and not _NO_SUCH_IMAGE.search(error):
        return SandboxUnavailable(
            f"cannot pull what the image {source} starts from. Check this node's way to the "
            f"registry, or load the image with buildah pull.\n{log_end}"
        )
    return SandboxError(f"the image {source} does not build:\n{log_end}")


def _context_for(name: str, scratch: Path) -> Path:
    if not _NAME.fullmatch(name):
        raise SandboxError(f"{name!r:.200} is not the name of an image")
    (context := scratch / "context").mkdir()
    (context / "Dockerfile").write_text(f"FROM {name}\n")
    return context


def _marker(scratch: Path) -> Path:
    """An empty list of mounts keeps the node's subscription keys out of the build.

    buildah also records this path in each container, which is how `forget` knows ours.
    """
    return scratch / "mounts.conf"


def _tag(scratch: Path) -> str:
    return f"localhost/rolloutd-build:{hashlib.sha256(os.fsencode(scratch)).hexdigest()[:24]}"


def _registries(scratch: Path) -> Path:
    """The node's own settings. Unless they differ, a name with no host is Docker Hub's."""
    usual = [top / "containers/registries.conf" for top in (Path.home() / ".config", Path("/etc"))]
    places = [Path(given)] if (given := os.environ.get(_REGISTRIES)) else usual
    text = next((path.read_text() for path in places if path.exists()), "")
    if not re.search(r"(?m)^\s*(unqualified-search-registries|\[registries\.)", text):
        text = f'unqualified-search-registries = ["docker.io"]\n{text}'
    (path := scratch / "registries.conf").write_text(text)
    return path


async def _buildah(*words: str, unless: str | None = None) -> str:
    """An error that matches `unless` gives no text."""
    try:
        done = await asyncio.to_thread(
            subprocess.run, ["buildah", *words], capture_output=True, text=True, timeout=_CALL_S
        )
    except subprocess.TimeoutExpired:
        raise SandboxUnavailable(f"buildah {words[0]} took over {_CALL_S} s") from None
    if done.returncode and not (unless and re.search(unless, done.stderr)):
        said = done.stderr.strip()[-_LOG_BYTES:]
        raise SandboxUnavailable(f"buildah does not work here. {_NODE_REMEDY}\n{said}")
    return "" if done.returncode else done.stdout
