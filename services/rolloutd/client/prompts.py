"""The client's calls about a task's rows, and about past evaluations."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rolloutd.client.connection import Connection
from rolloutd.client.requests import build, listed
from rolloutd.core.results import AddedPrompts, PastEvaluation, PromptPage, from_wire
from rolloutd.errors import InvalidRequest
from rolloutd.v1 import buffer_pb2 as pb


class PromptCalls:
    """A part of `Client`."""

    _connection: Connection

    def prompts(
        self,
        task_name: str | None = None,
        *,
        order: str = "row",
        limit: int = 100,
        offset: int = 0,
        timeout: float | None = None,
    ) -> PromptPage:
        """Gives a page of a task's rows, each with its history.

        Args:
            task_name: None will do if the run has only one task.
            order: A field of `PromptHistory` that is a number, with a "-" before it for
                descending. "pass_rate" gives the hardest first. Rows that lack it come last.
            limit: The size of the page, up to 1,000.
            offset: How many rows come before the page.
            timeout: Seconds.
        """
        asked = {"task_name": task_name, "order": order, "limit": limit, "offset": offset}
        page: PromptPage = from_wire(self._connection.ask("ListPrompts", timeout, **asked))
        return page

    def add_prompts(
        self,
        task_name: str | None,
        rows: Iterable[Mapping[str, Any]],
        *,
        request_id: str | None = None,
        timeout: float | None = None,
    ) -> AddedPrompts:
        """Adds rows to a task that has a dataset: all of them, or none. They are drawn next.

        Args:
            task_name: None will do if the run has only one task.
            rows: Each is like a line of the task's files. One call takes 32,768, of 16 MiB in all.
            request_id: A repeat of it adds nothing. With None, a call with the same rows as an
                earlier one counts as a repeat.
            timeout: Seconds.

        Raises:
            InvalidRequest: A row cannot be used. The message names it.
            Conflict: The `request_id` has added other rows, or the config has changed.
        """
        texts = [as_json(row, f"row {n}") for n, row in enumerate(listed(rows, "rows"))]
        asked = {"task_name": task_name, "rows_json": texts, "request_id": request_id}
        added: AddedPrompts = from_wire(self._connection.ask("AddPrompts", timeout, **asked))
        return added

    def retire_prompts(
        self,
        task_name: str | None,
        rows: Iterable[int],
        *,
        retired: bool = True,
        timeout: float | None = None,
    ) -> None:
        """Stops rows from being drawn. Their history stays, and groups already drawn go on.

        Args:
            task_name: None will do if the run has only one task.
            rows: Their numbers, as in `group.row`. One call takes 32,768.
            retired: False brings the rows back.
            timeout: Seconds.
        """
        asked = {"task_name": task_name, "rows": listed(rows, "rows"), "retired": retired}
        self._connection.ask("RetirePrompts", timeout, **asked)

    def evaluations(
        self, task_name: str | None = None, *, timeout: float | None = None
    ) -> list[PastEvaluation]:
        """Gives the metrics of past evaluations, scheduled or called, by model step.

        Args:
            task_name: One of the config's `eval_tasks`. None means all.
            timeout: Seconds.
        """

        def read(messages: Iterator[pb.ListEvaluationsResponse]) -> list[PastEvaluation]:
            return [from_wire(message.evaluation) for message in messages]

        request = build(pb.ListEvaluationsRequest, task_name=task_name)
        return self._connection.stream("ListEvaluations", request, read, timeout)


def as_json(value: Any, what: str = "the query") -> str:
    try:
        return json.dumps(value, default=lambda array: array.tolist())
    except (AttributeError, TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"{what} is not JSON: {error}") from None
