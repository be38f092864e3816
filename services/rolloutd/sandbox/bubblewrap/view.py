"""What a sandbox sees of the node: the plan for its keeper, with bubblewrap's flags."""

import functools
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from rolloutd.sandbox.base import FRESH_FOLDERS, SandboxError, Spec
from rolloutd.sandbox.bubblewrap.images import Image
from rolloutd.sandbox.bubblewrap.keeper.namespaces import STAGE, Plan

WORKDIR = "/app"

_HOME = "/home/agent"
_USER = 1000  # Under `image: host`. Some agents and browsers refuse to run as root.
_NOBODY = 65534
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_SYSTEM = ("usr", "bin", "sbin", "lib", "lib32", "lib64")
# The rest of /etc may hold credentials.
_OF_ETC = (
    *("alternatives", "ld.so.cache", "localtime", "os-release", "protocols", "services", "fonts"),
    *("ssl/certs", "ssl/openssl.cnf", "pki/ca-trust", "pki/tls/certs", "crypto-policies"),
    *("java*", "mime.types", "python3*", "perl", "R"),
)
_HOSTS = {"/etc/hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n"}
_HOSTS_ETC = {
    "/etc/passwd": f"root:x:0:0::/:/bin/sh\nagent:x:{_USER}:{_USER}::{_HOME}:/bin/bash\n",
    "/etc/group": f"root:x:0:\nagent:x:{_USER}:\n",
    "/etc/gitconfig": "[safe]\ndirectory = *\n",  # What `read` shows may be another user's.
}


def owner() -> tuple[int, int]:
    """Root hands over to nobody, since Linux does not limit root's processes."""
    return (os.getuid(), os.getgid()) if os.getuid() else (_NOBODY, _NOBODY)


def workdir_of(spec: Spec, image: Image | None) -> str:
    return spec.workdir or (image and image.workdir) or WORKDIR


def variables(spec: Spec, image: Image | None) -> dict[str, str]:
    if image:
        return {"PATH": _PATH, "HOME": "/root", **image.env, **spec.env}
    path = f"{Path(sys.executable).parent}:{_PATH}"
    return {"PATH": path, "HOME": _HOME, "USER": "agent", "LANG": "C.UTF-8", **spec.env}


def _writable_folders(spec: Spec, image: Image | None) -> dict[str, str]:
    """By their names on the sandbox's disk. One that holds another comes before it."""
    own = [] if image else ["/tmp", "/var/tmp", _HOME, WORKDIR, workdir_of(spec, image)]
    paths = sorted({*own, "/dev/shm", "/logs", *FRESH_FOLDERS} - {"/"})
    return {str(number): path for number, path in enumerate(paths)}


def plan_for(spec: Spec, image: Image | None, bwrap: Path) -> Plan:
    """It looks at the node's files, so call it in a thread. Raises SandboxError."""
    view, writable = _View(), _writable_folders(spec, image)
    user = str(0 if image else _USER)
    flags = ["--unshare-user", "--disable-userns", "--uid", user, "--gid", user]
    flags += ["--unshare-net", "--unshare-ipc", "--unshare-uts", "--hostname", "sandbox"]
    flags += ["--bind", f"{STAGE}/image", "/"] if image else _system_flags()
    flags += ["--proc", "/proc", "--dev", "/dev"]
    for name, folder in writable.items():
        flags += ["--bind", f"{STAGE}/disk/{name}", folder]
    system = [] if image else _system_paths()
    shown = _outermost([*([] if image else _python_paths()), *_checked(spec.read)], system)
    files = {Path(k): v.encode() for k, v in (_HOSTS | ({} if image else _HOSTS_ETC)).items()}
    for path, text in spec.files.items():  # Nothing can be mounted on a link that shows.
        is_shown_link = path.is_symlink() and any(map(path.is_relative_to, [*shown, *system]))
        files[path.resolve() if is_shown_link else path] = text
    files = {
        path: text
        for path, text in files.items()
        if (path.exists() or not any(map(path.is_relative_to, [*shown, *system])))
        and not any(map(path.is_relative_to, spec.hidden))
    }
    anchors = set(_anchors([*shown, *files], map(Path, writable.values()))) - {*shown, *files}
    flags += [word for anchor in sorted(anchors) for word in ("--tmpfs", str(anchor))]
    for path in shown:
        flags += ["--dir", str(path.parent), "--ro-bind", view.source(path), str(path)]
    for path, text in files.items():
        flags += ["--dir", str(path.parent), "--ro-bind", view.file(text), str(path)]
    for path in _outermost(_places_of(spec.hidden, [*system, *shown]), []):
        if path.is_dir():
            flags += ["--tmpfs", str(path), "--remount-ro", str(path)]
        else:
            flags += ["--ro-bind", view.file(b""), str(path)]
    if image:
        flags += ["--dir", workdir_of(spec, image), "--dir", "/tmp"]
    for path in [*sorted(anchors), Path("/dev"), *([] if image else [Path("/")])]:
        flags += ["--remount-ro", str(path)]
    # A bubblewrap from conda-forge finds its libraries beside its folder.
    program = f"{view.source(bwrap.parents[1])}/{bwrap.parent.name}/{bwrap.name}"
    return Plan(
        command=[program, *flags],
        owner=owner(),
        layers=writable | ({"upper": "/"} if image else {}),
        workdir=workdir_of(spec, image),
        path=variables(spec, image)["PATH"],
        image=str(image.root) if image else None,
        sources=view.sources,
        files=view.files,
        disk_mb=spec.disk_mb,
        memory_mb=spec.memory_mb,
        processes=spec.processes,
    )


class _View:
    """Each method gives the path at which the keeper will lay its argument out."""

    def __init__(self) -> None:
        self.sources: list[str] = []
        self.files: list[bytes] = []

    def source(self, path: Path) -> str:
        self.sources.append(str(path))
        return f"{STAGE}/from/{len(self.sources) - 1}"

    def file(self, text: bytes) -> str:
        self.files.append(text)
        return f"{STAGE}/files/{len(self.files) - 1}"


@functools.cache
def _system_paths() -> list[Path]:
    of_etc = (path for pattern in _OF_ETC for path in Path("/etc").glob(pattern))
    return [path for path in (*(Path("/", name) for name in _SYSTEM), *of_etc) if path.exists()]


@functools.cache
def _system_flags() -> list[str]:
    flags = []
    for path in _system_paths():
        is_link = path.is_symlink() and path.resolve().is_relative_to("/usr")
        flags += ["--dir", str(path.parent)]
        flags += ["--symlink", str(path.resolve())] if is_link else ["--ro-bind", str(path)]
        flags.append(str(path))
    return flags


@functools.cache
def _python_paths() -> list[Path]:
    """The service's Python, with its packages and their commands."""
    links = [Path(sys.executable)]
    while links[-1].is_symlink():
        links.append(Path(os.path.normpath(links[-1].parent / links[-1].readlink())))
    prefixes = {Path(sys.prefix), Path(sys.base_prefix), Path(sys.base_prefix).resolve()}
    parts = ("bin", "lib", "lib64", "include", "pyvenv.cfg")
    paths = [*(prefix / part for prefix in prefixes for part in parts), *links]
    return [path for path in paths if path.exists()]


def _checked(paths: Iterable[Path]) -> Iterator[Path]:
    for path in (Path(os.path.normpath(path)) for path in paths):
        if not path.exists():
            raise SandboxError(f"read: there is no {path}")
        if path.is_relative_to("/proc") or str(path) in ("/", "/dev", "/run", "/tmp", WORKDIR):
            raise SandboxError(f"read: the sandbox has a {path} of its own; list what is in it")
        if not os.getuid() and not path.stat().st_mode & 0o004:
            raise SandboxError(
                f"read: a sandbox that root starts runs as nobody, who may not read {path}. "
                "Open it with chmod -R o+rX"
            )
        yield path


def _outermost(paths: Iterable[Path], covered: list[Path]) -> list[Path]:
    kept: list[Path] = []
    for path in sorted(set(paths)):
        if not any(map(path.is_relative_to, [*covered, *kept[-1:]])):
            kept.append(path)
    return kept


def _anchors(shown: list[Path], writable: Iterable[Path]) -> Iterator[Path]:
    """A command could rename the folder above a shown path, and put its own files in that place.

    A mount point cannot be renamed, so the first step below a writable folder becomes one.
    """
    for folder in writable:
        for path in shown:
            if path.is_relative_to(folder) and path != folder:
                yield folder / path.relative_to(folder).parts[0]


def _places_of(hidden: Iterable[Path], shown: list[Path]) -> Iterator[Path]:
    """Where hidden paths would show, also if a link leads to either."""
    real = {path: path.resolve() for path in shown if not _is_system_link(path)}
    for secret in (path.resolve() for path in hidden if path.exists()):
        for path, target in real.items():
            if secret.is_relative_to(target):
                yield path / secret.relative_to(target)


def _is_system_link(path: Path) -> bool:
    return path in _system_paths() and path.is_symlink()
