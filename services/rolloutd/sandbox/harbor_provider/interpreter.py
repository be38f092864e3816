"""Finds a Python that has Harbor, or makes one."""

import asyncio
import contextlib
import importlib.metadata
import logging
import shutil
import sys
from pathlib import Path

from filelock import AsyncFileLock

from rolloutd.errors import SetupError
from rolloutd.sandbox.harbor_provider.blame import summary
from rolloutd.sandbox.harbor_provider.options import Options
from rolloutd.system import conda
from rolloutd.system.child import Child

log = logging.getLogger(__name__)

SERIES = "0.26"
_INSTALL_TIMEOUT_S = 900
_REMEDY = f"Install Harbor {SERIES} under Python 3.12, and name that in sandbox.options.python"
_EXTRAS = {"ack": "gke", "cua-cloud": "cua"}  # Any other has the name of its environment.


async def python_with_harbor(options: Options) -> str:
    """The one in the options, or this one, or else one in the cache. Raises SetupError."""
    if options.python:
        return _named(options.python)
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        if importlib.metadata.version("harbor").startswith(f"{SERIES}."):
            return sys.executable
    lock = AsyncFileLock(conda.cache_folder() / "harbor.lock")  # Services may share one cache.
    try:
        async with asyncio.timeout(_INSTALL_TIMEOUT_S), lock:
            return await _installed(options.environment)
    except OSError as error:
        cause = summary(error) or "it took too long"
        raise SetupError(f"cannot install Harbor ({cause}). {_REMEDY}.") from None


def _named(python: str) -> str:
    if not (found := shutil.which(Path(python).expanduser())):
        raise SetupError(f"sandbox.options.python: cannot run {python}")
    return str(Path(found).absolute())


async def _installed(environment: str) -> str:
    """Each environment gets packages of its own, since the providers' SDKs may conflict."""
    venv = conda.cache_folder() / f"harbor-{SERIES}-{environment}"
    python = venv / "bin" / "python"
    mark = venv / "installed"
    if not (mark.exists() and python.exists()):  # The link breaks if the cache is moved.
        base = await conda.fetched("Python-3.12", "python 3.12.*", _REMEDY)
        requirement = f"harbor[{_EXTRAS.get(environment, environment)}]=={SERIES}.*"
        log.info("installing %s into %s", requirement, venv)
        await _run(base / "bin" / "python", "-I", "-m", "venv", "--clear", venv)
        # pip passes over an extra that does not exist, as Docker's does not.
        flags = "--quiet", "--no-input", "--no-compile", "--disable-pip-version-check"
        await _run(python, "-I", "-m", "pip", "install", *flags, requirement)
        mark.touch()
    return str(python)


async def _run(*words: str | Path) -> None:
    log_file = conda.cache_folder() / "harbor-install.log"
    child = await Child.start(list(map(str, words)), log=log_file, grace_s=0)
    try:
        await child.wait()
    finally:
        await child.stop()
    if child.exit_code:
        raise OSError(f"it {child.describe_exit()}")
