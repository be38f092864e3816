"""The client's calls that change a live run's config."""

from collections.abc import Mapping
from typing import Any

from rolloutd.client.connection import Connection
from rolloutd.client.prompts import as_json


class SteeringCalls:
    """A part of `Client`."""

    _connection: Connection

    def steer(
        self,
        task_name: str | None = None,
        *,
        max_tokens: int | None = None,
        group_size: int | None = None,
        weight: float | None = None,
        production: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Changes settings of the live run: all of these, or none. None leaves one as it is.

        A change holds through restarts, until the same key is edited in the config file. A group
        that has begun keeps its size and its `max_tokens`.

        Args:
            task_name: None will do if the run has only one task.
            max_tokens: The task's `sampling.max_tokens`.
            group_size: Rollouts for each prompt.
            weight: The task's share of a batch. It may be 0.
            production: Any of `over_sample_threshold`, `max_staleness`, `max_token_staleness` and
                `max_buffered_batches`. With no `task_name`, they are the run's.
            timeout: Seconds.

        Raises:
            InvalidRequest: The config file would be refused with such a value.
        """
        sampling = None if max_tokens is None else {"max_tokens": max_tokens}
        given = {
            "name": task_name,
            "sampling": sampling,
            "group_size": group_size,
            "weight": weight,
        }
        task: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
        patch: dict[str, Any] = {"tasks": [task] if task else []}
        if production is not None:
            (task if task_name else patch)["production"] = production
        self._connection.ask("Steer", timeout, patch_json=as_json(patch, "a setting"))

    def reload(self, *, timeout: float | None = None) -> list[str]:
        """Reads each task's dataset, judge and filter again, on every node. No engine restarts.

        Held groups are treated as by `accept_changes`.

        Returns:
            What has changed, such as "the judge of task sums".

        Raises:
            SetupError: Some node cannot use its files, or they differ from the buffer's, or the
                change needs a restart. The message says which. The run goes on as it was.
        """
        return list(self._connection.ask("Reload", timeout).changed)

    def accept_changes(self, *, timeout: float | None = None) -> None:
        """Keeps what the run holds, after a restart with a changed dataset, agent or judge.

        Held groups are judged or generated again where the change calls for it.

        Raises:
            Conflict: The tokenizer has changed, so nothing can be kept.
        """
        self._connection.ask("AcceptChanges", timeout)
