"""The trainer's handle on a run."""

import os
import secrets
from collections.abc import Iterable, Sequence
from typing import Self

from rolloutd.client.checkpoints import CheckpointCalls
from rolloutd.client.connection import Connection
from rolloutd.client.controls import ControlCalls
from rolloutd.client.producing import ProducingCalls
from rolloutd.client.prompts import PromptCalls
from rolloutd.client.puts import put_groups
from rolloutd.client.queries import QueryCalls
from rolloutd.client.requests import build
from rolloutd.client.steering import SteeringCalls
from rolloutd.client.weights.updates import Updates
from rolloutd.core.group import Group
from rolloutd.core.results import PutResult, from_wire
from rolloutd.system.channels import Target, split_addresses
from rolloutd.v1 import buffer_pb2 as pb


class Client(ProducingCalls, ControlCalls, CheckpointCalls, SteeringCalls, PromptCalls, QueryCalls):
    """A connection to the buffer. Threads may share one; each process makes its own.

    Every method takes a `timeout` in seconds and raises `Timeout` past it, or `Unavailable` if the
    buffer could not be reached. With none, the buffer still ends a call that makes no progress.
    All errors derive from `rolloutd.Error`.

    Args:
        address: The buffer's gRPC address, as `host:port`. With standbys, all of their addresses,
            in a list or with commas between.
        token: The run's token. None means the variable `ROLLOUTD_TOKEN`, if that is set.
        tls: True to trust the system's certificates, or the path of a PEM file with those to trust.
        connect_timeout: Seconds for which a call retries if the buffer has never answered.
        reconnect_timeout: Seconds for which a call retries if it has, as through a restart.
        progress: Show a progress bar while a batch is made, if standard error is a terminal.
    """

    def __init__(
        self,
        address: str | Sequence[str] = "127.0.0.1:50051",
        token: str | None = None,
        *,
        tls: bool | str | os.PathLike[str] = False,
        connect_timeout: float = 60.0,
        reconnect_timeout: float = 600.0,
        progress: bool = True,
    ) -> None:
        token = os.environ.get("ROLLOUTD_TOKEN") if token is None else token
        target = Target(split_addresses(address), token, tls)
        self._connection = Connection(target, connect_timeout, reconnect_timeout)
        self._progress = progress
        self._knows_step = False
        self._updates = Updates(self._connection)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the connection. The run goes on."""
        self._connection.close()
        self._updates.close()

    def put_groups(
        self,
        groups: Iterable[Group],
        *,
        request_id: str | None = None,
        timeout: float | None = None,
    ) -> PutResult:
        """Adds groups that were made elsewhere. It waits while their task is at its cap.

        They pass the task's filter and staleness bound, and get new ids. They travel in requests
        of about 2 MiB, each added whole or not at all, and in order. So after an error, earlier
        groups may be in.

        Args:
            groups: See `Group` and `Rollout` for what each needs.
            request_id: Makes a repeat of this call, with the same groups, add none of them twice.
                The client's own retries are safe without it.
            timeout: Seconds, for each request.

        Raises:
            InvalidRequest: A group is malformed. The message names it.
            BufferFull: There was no room within `timeout`, or within `stall_timeout_s`.
        """
        build(pb.PutGroupsRequest, request_id=request_id)
        request_id = request_id or secrets.token_hex(8)
        result: PutResult = from_wire(put_groups(self._connection, groups, request_id, timeout))
        return result
