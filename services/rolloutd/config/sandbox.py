"""A task's sandbox: what is in it, what it can reach, and its limits."""

import re
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, PositiveInt, field_validator, model_validator

from rolloutd.config.section import ConfigPath, Seconds, Section
from rolloutd.config.services import Port

HOST_IMAGE = "host"


class SandboxSettings(Section):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    provider: Literal["bubblewrap", "harbor"] = "bubblewrap"
    """[Harbor](harbor.md) gives Docker, Kubernetes and hosted sandboxes."""
    options: dict[str, Any] = Field(default_factory=dict)
    """The provider's options."""
    image: str = Field(HOST_IMAGE, min_length=1)
    """`host`, or the name of an [image](harbor.md#images-under-bubblewrap), whose files can be
    changed, and commands run as its root."""
    setup: tuple[str, ...] = ()
    """A command that prepares the sandbox. An argument may name a column that is not private, as
    `{repo}` does."""
    setup_timeout_s: Seconds = 600
    """Past it, the setup fails."""
    env: dict[str, str] = Field(default_factory=dict)
    """Variables for every command."""
    read: tuple[ConfigPath, ...] = ()
    """The node's files that [show inside](sandboxes.md#what-is-inside), read-only, at the same
    paths."""
    network: bool | tuple[str, ...] = False
    """`true`, or hosts such as `"*.example.org"`, to reach through [a
    proxy](sandboxes.md#what-is-inside)."""
    ports: tuple[Port, ...] = ()
    """TCP ports of the node's loopback that appear inside."""
    timeout_s: Seconds = 60
    """Past it, a command is killed. Waiting for a free core does not count."""
    memory_mb: int = Field(2048, ge=16)
    """For all processes together, checked five times a second. Past it, the largest is killed."""
    disk_mb: PositiveInt = 1024
    """Past it, writes fail, though tests get 256 MB more. Files lie in memory, beside
    `memory_mb`."""
    processes: PositiveInt = 512
    """The most processes and threads that may run."""
    output_kb: int = Field(256, gt=0, le=4096)
    """Past it, a command's output loses its middle."""

    @field_validator("network")
    @classmethod
    def _only_hosts(cls, network: bool | tuple[str, ...]) -> bool | tuple[str, ...]:
        for host in () if isinstance(network, bool) else network:
            if not re.fullmatch(r"(\*\.)?[\w.-]+|\[?[\da-fA-F]*(:[\da-fA-F.]*){2,}\]?", host):
                raise ValueError(
                    f"'{host}' must be a host or *.domain, with no scheme, port or path"
                )
        return network

    @model_validator(mode="after")
    def _provider_takes_them(self) -> Self:
        if self.provider == "bubblewrap" and self.options:
            raise ValueError("the provider bubblewrap takes no options")
        if self.provider == "harbor" and (self.read or self.ports):
            raise ValueError("the provider harbor cannot give the node's files or ports")
        return self
