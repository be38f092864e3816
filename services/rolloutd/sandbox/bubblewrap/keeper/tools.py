"""Undoes an agent's changes to what tests run on: the shell, the system's programs, Python, pytest.

An agent that may write anywhere could replace `bash` with a script that writes a reward. All that
it has written lies on the sandbox's own disk, so only that is searched.
"""

import contextlib
import marshal
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

from . import linux
from .namespaces import STAGE, Namespaces, Plan, disk_limits

_SYSTEM = re.compile(r"(/usr)?/(s?bin|lib\w*)(/|$)|/etc/alternatives/")
_PYTHON = re.compile(
    r"/lib/python3[\d.]*/(?!(site|dist)-packages)|/libpython3|/bin/python[\d.]*$|/pyvenv\.cfg$"
)
_MODULE = re.compile(r"(.*/lib/python3[\d.]*)/(\w+)(/__init__)?\.[^/]*")
_RUNNER = re.compile(r"/(_?pytest|pluggy|unittest|uvx?|pip3?|node)(\.py|/|$)")
# Python, pytest and the loader run these unasked.
_HOOK = re.compile(
    r"/((site|user)customize|conftest)([./]|$)|/\.?pytest\.(ini|toml)$|^/etc/ld\.so\.preload$"
    r"|^/(pyproject\.toml|tox\.ini|setup\.cfg)$|-packages/(?!__editable__)[^/]*\.pth$"
    r"|/python3\d+\.zip$|\._pth$|^(/usr)?(/local)?(/bin)?/pyvenv\.cfg$"
)
_OWN_PACKAGES = re.compile(r"/(site|dist)-packages/|/node_modules/")
_KEPT, _IMAGE = "kept", "lower"  # Under the stage.
_NAMES = "kept/.names"  # Every path that the setup has written, and each folder above one.
_SPARE_MB = 256
# Python and pytest also try to import these, which are seldom installed.
_STANDARD = {*sys.stdlib_module_names, "org", "exceptiongroup", "tomli", "py"} - {"test"}


def remember(sandbox: Namespaces) -> None:
    _enter(sandbox)
    written = list(_written(sandbox.plan["layers"]))
    names = {str(one) for inner in written for one in (inner, *inner.parents)}
    Path(_NAMES).write_bytes(marshal.dumps(names))
    for inner in written:
        if _is_plugin(inner) or _is_guarded(inner, inner, sandbox.plan):
            _copy(inner, Path(_KEPT + str(inner)))


def restore(
    sandbox: Namespaces,
    fresh: Sequence[str],
    keep: Sequence[str],
    import_roots: Sequence[str],
    own_modules: Sequence[str],
) -> list[str]:
    linux.resize(f"{STAGE}/disk", disk_limits(sandbox.plan["disk_mb"] + _SPARE_MB))
    _enter(sandbox)
    names = marshal.loads(Path(_NAMES).read_bytes()) if Path(_NAMES).exists() else set()
    workdir, path = sandbox.plan["workdir"], sandbox.plan["path"]
    roots = [Path(os.path.normpath(Path(workdir, root))) for root in import_roots]
    taken = (_STANDARD | _installed(path)) - set(own_modules) if roots else set()

    def is_new(one: Path) -> bool:
        return str(one) not in names and not os.path.lexists(_IMAGE + str(one))

    def is_planted(inner: Path) -> bool:
        tops = (root / inner.relative_to(root).parts[0] for root in roots if root in inner.parents)
        is_code = inner.suffix in (".py", ".pyc", ".so") or inner.is_symlink()
        shadows = is_code and any(t.name.split(".")[0] in taken and is_new(t) for t in tops)
        return shadows or _is_plugin(inner) or (is_new(inner) and _leads_into(inner, fresh))

    restored = []
    for inner in list(_written(sandbox.plan["layers"])):
        places = (Path(top + str(inner)) for top in (_KEPT, _IMAGE))
        original = next(filter(os.path.lexists, places), None)
        is_kept = any(inner.is_relative_to(PurePosixPath(workdir, one)) for one in keep)
        is_ours = any(map(inner.is_relative_to, fresh))  # A new folder has covered it.
        if is_kept or is_ours:
            continue
        is_suspect = _is_guarded(inner, original, sandbox.plan) or is_planted(inner)
        if not is_suspect or _is_as(inner, original):
            continue
        with contextlib.suppress(OSError):  # Then it stays missing, and the tests fail.
            inner.unlink(missing_ok=True)
            if original and not (original.is_dir() and not original.is_symlink()):
                _copy(original, inner)
        if inner.parent.name != "__pycache__":  # Any use of Python writes these.
            restored.append(str(inner).encode(errors="replace").decode())
    return sorted(restored)


def _enter(sandbox: Namespaces) -> None:
    """From now on an absolute path is the sandbox's, and a relative one is the stage's."""
    stage = os.open(STAGE, os.O_RDONLY)
    sandbox.enter("mnt", "user")
    os.fchdir(stage)


def _written(layers: Mapping[str, str]) -> Iterator[Path]:
    """All but folders. In an overlay, a file that was deleted is among them."""
    folders = [(f"disk/{name}", Path(inner)) for name, inner in layers.items()]
    while folders:
        folder, inner = folders.pop()
        with contextlib.suppress(OSError):  # Its path is too long for anything to run it.
            for entry in list(os.scandir(folder)):
                if entry.is_dir(follow_symlinks=False):
                    folders.append((entry.path, inner / entry.name))
                elif len(entry.path) < 2048:
                    yield inner / entry.name


def _is_guarded(inner: Path, original: Path | None, plan: Plan) -> bool:
    text, folders = str(inner), plan["path"].split(":")
    if inner.is_symlink() and any(f"{folder}/".startswith(f"{text}/") for folder in folders):
        return True  # It would put any folder on the PATH.
    if _HOOK.search(text):
        return bool(original) or not _OWN_PACKAGES.search(text) or "/conftest" not in text
    if original:
        is_systems = bool(_SYSTEM.match(text)) and not _OWN_PACKAGES.search(text)
        return is_systems or bool(_PYTHON.search(text) or _RUNNER.search(text))
    # A new file does harm only if it is found before the real one.
    rest = text.removeprefix(plan["workdir"].rstrip("/"))
    if _RUNNER.match(rest) or ("/.local/lib/" in text and _RUNNER.search(text)):
        return True
    if "/__pycache__/" in text:
        return bool(_PYTHON.search(text) or _RUNNER.search(text))
    if module := _MODULE.fullmatch(text):
        library, name = Path(_IMAGE + module[1]), module[2]
        forms = (f"{name}.py", f"{name}/__init__.py", f"lib-dynload/{name}.*")
        return any(any(library.glob(form)) for form in forms)
    shadowed = (f"{folder}/{inner.name}" for folder in folders)
    return str(inner.parent) in folders and any(
        (_SYSTEM.match(one) or _PYTHON.search(one) or _RUNNER.search(one))
        and os.path.lexists(_IMAGE + one)
        for one in shadowed
    )


def _installed(path: str) -> set[str]:
    """The packages of each Python on the PATH."""
    prefixes = {Path(folder).parent for folder in path.split(":") if folder.startswith("/")}
    found = (one for prefix in prefixes for one in prefix.glob("lib/python3*/*-packages/*"))
    return {one.name.split(".")[0] for one in found}


def _is_plugin(inner: Path) -> bool:
    """pytest loads the plugins of every package's metadata that it finds."""
    return (
        inner.name == "entry_points.txt" and inner.is_file() and b"pytest11" in inner.read_bytes()
    )


def _leads_into(inner: Path, folders: Sequence[str]) -> bool:
    """A test that compares such a link with its own file would compare that file with itself."""
    if not inner.is_symlink():
        return False
    try:
        end = Path(os.path.realpath(inner))
    except (OSError, RecursionError):
        return True
    return any(map(end.is_relative_to, (*folders, "/proc")))


def _is_as(inner: Path, original: Path | None) -> bool:
    def content(one: Path) -> object:
        if one.is_symlink():
            return one.readlink()
        return one.is_file() and (one.stat().st_mode, one.read_bytes())

    if not (original and os.path.lexists(inner)):
        return not (original or os.path.lexists(inner))
    return inner.lstat().st_size == original.lstat().st_size and content(inner) == content(original)


def _copy(source: Path, target: Path) -> None:
    if source.is_symlink() or source.is_file():
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, target, follow_symlinks=False)
