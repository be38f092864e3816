"""What a provider of sandboxes must do.

Nothing that runs inside a sandbox may make a method raise `SandboxLost`, or a model could escape a
bad reward by breaking its sandbox.
"""

import socket
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from rolloutd.config.sandbox import HOST_IMAGE
from rolloutd.errors import Unavailable

FILE_BYTES = 16 << 20
"""The largest file that `read` and `write` take."""

FRESH_FOLDERS = ("/tests", "/solution", "/logs/verifier", "/run/rollout")
"""The folders that `Instance.replace` takes."""


class SandboxUnavailable(Unavailable):
    """The provider cannot start a sandbox now. This is an outage, and no fault of the row's."""


class SandboxLost(Unavailable):
    """The sandbox was ended from outside."""


class SandboxError(Exception):
    """This row's sandbox cannot be made, as when its image does not build or its setup fails."""


@dataclass(frozen=True, kw_only=True)
class Spec:
    """One sandbox, as a provider is asked for it.

    Attributes:
        image: `host`, an image's name, or a folder that holds a Dockerfile.
        workdir: If unset, the image's, or else `/app`.
        read: The node's files and folders that show at their own paths, read-only.
        files: More read-only files, by their paths inside. They may be run.
        hidden: What must not show, even if it lies under a path that does.
        network: Whether it may reach other hosts, or which. A provider that `can_listen` gives no
            network, and leaves this to its caller.
        harbor_task: The task's folder, if the row is a Harbor task.
    """

    image: str | Path = HOST_IMAGE
    workdir: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    read: Sequence[Path] = ()
    files: Mapping[Path, bytes] = field(default_factory=dict)
    hidden: Sequence[Path] = ()
    network: bool | tuple[str, ...] = False
    memory_mb: int = 2048
    disk_mb: int = 1024
    processes: int = 512
    build_timeout_s: float = 1800
    harbor_task: Path | None = None


@dataclass(frozen=True, kw_only=True)
class Command:
    """One command, as a provider is asked to run it.

    Attributes:
        words: The program is looked up on the sandbox's `PATH`. If it cannot be run, the exit
            code is 126 or 127.
        timeout_s: Time in which the sandbox only waits for a free core does not count, where the
            provider can tell. None is no limit, for a caller that cancels the command itself.
        output_bytes: What is kept of each stream: its start and its end.
        stream: One end of a socket pair, which takes the place of stdin and stdout. Only an
            instance that `can_listen` takes it. The caller closes it once the command has ended.
    """

    words: Sequence[str]
    stdin: bytes = b""
    cwd: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    timeout_s: float | None
    output_bytes: int = 256 << 10
    stream: socket.socket | None = None


class Output(NamedTuple):
    exit_code: int  # 128 + N after signal N.
    stdout: bytes
    stderr: bytes
    timed_out: bool = False
    out_of_memory: bool = False  # A process was killed for `memory_mb` while the command ran.
    seconds: float = 0  # As its time limit counts them. 0 if the provider cannot tell.


class File(NamedTuple):
    data: bytes
    is_executable: bool = False


class Tools(NamedTuple):
    """What `Instance.restore_tools` is to know of the tests. Paths may be relative."""

    keep: Sequence[str] = ()  # What lies under these paths stays as it is.
    import_roots: Sequence[str] = ()  # The tests' runner imports from these folders first.
    own_modules: Sequence[str] = ()  # The task asks for these, whatever they may shadow.


class Instance(ABC):
    """A running sandbox. Its methods may overlap, and each may raise `SandboxLost`."""

    workdir: str
    can_listen = False  # It lies on this node, and has `listen` and `folder`.

    @abstractmethod
    async def run(self, command: Command) -> Output:
        """Returns when the command's own process ends. Cancelling it kills its process group."""

    @abstractmethod
    async def read(self, path: str) -> bytes:
        """Raises OSError, also if it is no regular file, or is over `FILE_BYTES`."""

    @abstractmethod
    async def write(self, path: str, data: bytes) -> None:
        """Makes the folders above the file too. Raises OSError."""

    @abstractmethod
    async def replace(self, folder: str, files: Mapping[str, File]) -> None:
        """Makes one of `FRESH_FOLDERS` writable, and gives it these files alone, by relative path.

        It works whatever the sandbox's commands have done to that path, or to the disk.
        """

    @abstractmethod
    async def end_processes(self) -> None:
        """Returns once nothing runs that any command has started."""

    @abstractmethod
    async def stop(self) -> None:
        """Removes the sandbox, also a lost one. It never raises, and may be repeated."""

    async def remember_tools(self) -> None:  # noqa: B027 - not every provider can tell changes
        """`restore_tools` is to restore the files as they are now, and not the image's."""

    async def restore_tools(self, tools: Tools) -> list[str]:
        """Undoes changes to what tests run on, such as the shell, and gives the paths.

        It also removes links into `FRESH_FOLDERS`, and leaves the tests some room on the disk. No
        process may be running.
        """
        return []

    async def listen(self, port: int) -> socket.socket:
        """A listening socket on the sandbox's own loopback. Raises OSError."""
        raise NotImplementedError

    def folder(self, path: str) -> AbstractAsyncContextManager[Path]:
        """A path by which this process reaches a folder inside. Raises OSError.

        A link under it resolves on the node, so follow none.
        """
        raise NotImplementedError


class Provider(ABC):
    async def open(self) -> None:  # noqa: B027 - not every provider has anything to do
        """Removes what a killed service has left. Raises SetupError, with the remedy."""

    async def close(self) -> None:  # noqa: B027
        """Waits for the sandboxes that are still being removed."""

    @abstractmethod
    async def start(self, spec: Spec) -> Instance:
        """Raises `SandboxUnavailable` or `SandboxError`. If cancelled, it leaves nothing behind."""
