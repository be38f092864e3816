"""Builds a sandbox's namespaces, and enters them.

The keeper first lays out, in a mount namespace of its own, all that bubblewrap will show:

    STAGE/disk/NAME   a writable folder. All lie on one tmpfs, whose size is the disk's limit.
    STAGE/image       an image, with its changes in STAGE/disk/upper
    STAGE/lower       that image as it was built
    STAGE/kept        what `tools.remember` has copied
    STAGE/from/N      a file or folder of the node's, where the sandbox's user can reach it
    STAGE/files/N     a file that the plan holds

bubblewrap then runs a shell that only says that it is there, and the keeper takes its namespaces.
"""

import marshal
import os
import select
import signal
import socket
import stat
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import TypedDict

from . import linux, wire

STAGE = "/tmp"

_INODES_A_MB = 256
_KINDS = ("net", "ipc", "uts", "mnt", "pid", "user")  # In the order in which they are entered.


class Plan(TypedDict):
    command: list[str]  # bubblewrap and its flags.
    owner: tuple[int, int]  # The sandbox's user and group, as the node knows them.
    layers: dict[str, str]  # By the name of each folder on the disk: its path inside.
    workdir: str
    path: str  # The sandbox's PATH.
    image: str | None
    sources: list[str]
    files: list[bytes]
    disk_mb: int
    memory_mb: int
    processes: int


class Namespaces:
    def __init__(self, plan: Plan) -> None:
        """From now on, /proc is the sandbox's. Raises OSError."""
        self.plan = plan
        linux.unshare(linux.NEW_MOUNTS)
        _lay_out(plan)
        linux.adopt_orphans()
        (tether, self.tether), (self.pulse, pulse) = os.pipe(), os.pipe()
        ours, theirs = socket.socketpair()
        # Whoever makes a pid namespace can start processes only in it, so a child does that.
        wire.fork(partial(_build, plan, theirs, tether, pulse))
        for descriptor in tether, pulse, theirs.detach():
            os.close(descriptor)
        with ours, ours.makefile("rb") as stream:
            held = socket.recv_fds(ours, 1, len(_KINDS))[1]
            number, cause = marshal.loads(stream.read())
        if number:
            raise OSError(number, cause)
        self._held = dict(zip(_KINDS, held, strict=True))

    @property
    def is_alive(self) -> bool:
        """Init closes its pipe before Linux kills the others, so a command never dies first."""
        return not select.select([self.pulse], [], [], 0)[0]

    def enter(self, *kinds: str) -> None:
        """With `user`, it also takes the sandbox's rights. `pid` applies only to children."""
        if "mnt" in kinds:
            sys.meta_path.clear()  # An import would run the sandbox's files.
        for kind in (kind for kind in _KINDS if kind in kinds):
            if kind == "user":
                user, group = self.plan["owner"]
                os.setresgid(group, group, group)
                os.setresuid(user, user, user)
            linux.enter(self._held[kind])
        linux.forbid_tracing()


def _build(plan: Plan, keeper: socket.socket, tether: int, pulse: int) -> None:
    mounted, said = os.pipe()

    def be_init() -> None:
        linux.set_name(b"sandbox-init")
        linux.forbid_tracing()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Linux then reaps the orphans.
        try:
            linux.mount("proc", "/proc", "hidepid=2")
        except OSError as error:
            os.write(said, str(error.strerror).encode())
            return
        os.dup2(tether, 0)
        os.dup2(pulse, 1)
        os.closerange(2, os.sysconf("SC_OPEN_MAX"))
        os.read(0, 1)

    try:
        linux.unshare(linux.NEW_PIDS)
        wire.fork(be_init)
        os.close(said)
        if refusal := os.read(mounted, 1000):
            raise OSError(refusal.decode())
        held = _run_bubblewrap(plan)
        linux.enter(held[_KINDS.index("net")])
        Path("/proc/sys/net/ipv4/ip_unprivileged_port_start").write_text("0")  # As in Docker.
    except OSError as error:
        return wire.refuse(keeper, error)
    return wire.reply(keeper, None, held)


def disk_limits(size_mb: int) -> str:
    return f"size={size_mb}m,nr_inodes={size_mb * _INODES_A_MB}"


def _lay_out(plan: Plan) -> None:
    user, group = plan["owner"]
    os.umask(0o022)
    # The stage covers a folder that they may lie in.
    sources = [os.open(path, os.O_PATH) for path in plan["sources"]]
    image = os.open(plan["image"], os.O_PATH) if plan["image"] else None
    linux.mount("tmpfs", STAGE, "mode=755")
    os.chdir(STAGE)
    for name in "disk", "image", "lower", "kept", "from", "files":
        Path(name).mkdir()
    os.chown("kept", user, group)
    linux.mount("tmpfs", "disk", f"mode=755,{disk_limits(plan['disk_mb'])}")
    for name in *plan["layers"], "work":  # An overlay needs the last for itself.
        Path("disk", name).mkdir()
        os.chown(f"disk/{name}", user, group)
    if image is not None:
        linux.bind(f"/proc/self/fd/{image}", "lower")
        layers = "lowerdir=lower,upperdir=disk/upper,workdir=disk/work"
        linux.mount("overlay", "image", f"{layers},userxattr")
        os.close(image)
    for number, source in enumerate(sources):
        place = Path(f"from/{number}")
        place.mkdir() if stat.S_ISDIR(os.fstat(source).st_mode) else place.touch()
        linux.bind(f"/proc/self/fd/{source}", str(place))
        os.close(source)
    for number, text in enumerate(plan["files"]):
        (place := Path(f"files/{number}")).write_bytes(text)
        place.chmod(0o755)


def _run_bubblewrap(plan: Plan) -> list[int]:
    (user, group), pipe = plan["owner"], subprocess.PIPE
    command = [*plan["command"], "/bin/sh", "-c", "echo $$; read _"]
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, env={}, user=user, group=group
    ) as bubblewrap:
        assert bubblewrap.stdout is not None
        if not (said := bubblewrap.stdout.readline().strip()).isdigit():
            raise OSError(said.decode(errors="replace") or "bubblewrap gave no reason")
        return [os.open(f"/proc/{int(said)}/ns/{kind}", os.O_RDONLY) for kind in _KINDS]
