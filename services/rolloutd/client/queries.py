"""The client's calls that find and read groups, in the run and in its history."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter
from typing import Any

from rolloutd.client import streams
from rolloutd.client.connection import Connection
from rolloutd.client.prompts import as_json
from rolloutd.client.requests import build, listed
from rolloutd.core.group import Group
from rolloutd.core.results import QueryResult, SearchResult, from_wire
from rolloutd.v1 import buffer_pb2 as pb


class QueryCalls:
    _connection: Connection

    def query(
        self,
        where: Mapping[str, Any] | None = None,
        *,
        limit: int | None = 100,
        offset: int = 0,
        order: str = "group_id",
        history: bool = False,
        branch: str = "",
        timeout: float | None = None,
    ) -> QueryResult:
        """Summarizes the groups that match. It reads no tokens.

        Args:
            where: Such as `{"task_name": "math", "staleness": {"$between": [1, 3]}}`.
            limit: The size of the page. None means all.
            offset: How many matches come before the page.
            order: A field of queries, with a "-" before it for descending.
            history: Query all that has ended, and not what the run holds.
            branch: Query this branch of the history, with the steps that lead to it.
            timeout: Seconds.
        """

        def read(messages: Iterator[pb.QueryGroupsResponse]) -> QueryResult:
            total = next(messages).total
            groups = [group for message in messages for group in message.summaries.groups]
            return QueryResult(total=total, groups=from_wire(groups))

        request = build(
            pb.QueryGroupsRequest,
            where_json=as_json({} if where is None else where),
            limit=limit,
            offset=offset,
            order=order,
            history=history,
            branch=branch,
        )
        return self._connection.stream("QueryGroups", request, read, timeout)

    def get_groups(
        self, group_ids: Iterable[int], *, branch: str = "", timeout: float | None = None
    ) -> list[Group]:
        """Reads whole groups, in the order of their ids. Those that are nowhere are left out.

        One that has left the run comes from the history, where an old one may have empty arrays.
        With `branch`, all come from that branch of the history.
        """
        groups = self._whole({"group_id": {"$in": listed(group_ids, "group_ids")}}, branch, timeout)
        return sorted(groups, key=attrgetter("group_id"))

    def search(
        self,
        text: str | None = None,
        *,
        regex: str | None = None,
        where: Mapping[str, Any] | None = None,
        branch: str = "",
        limit: int = 20,
        offset: int = 0,
        timeout: float | None = None,
    ) -> SearchResult:
        """Finds rollouts in the history by their `response`, and counts them by step.

        Args:
            text: Found as it is written.
            regex: In RE2's syntax. `(?i)` at its start ignores case.
            where: Such as `{"task_name": "math", "reward": {"$gte": 1}}`.
            branch: With the steps that lead to it. "" means the one that the run is on.
            limit: The size of the page, up to 1,000.
            offset: How many matches come before the page.
            timeout: Seconds.

        Raises:
            NotFound: The run keeps no history, or has no such branch.
            LimitExceeded: The search took more time or memory than the config allows.
        """

        def read(messages: Iterator[pb.SearchResponse]) -> SearchResult:
            merged = pb.SearchResponse()
            for message in messages:
                merged.MergeFrom(message)
            found: SearchResult = from_wire(merged)
            return found

        request = build(
            pb.SearchRequest,
            text=text,
            regex=regex,
            where_json=as_json({} if where is None else where),
            branch=branch,
            limit=limit,
            offset=offset,
        )
        result = self._connection.stream("Search", request, read, timeout)
        if result.incomplete:
            warnings.warn(f"this search is incomplete: {result.incomplete}", stacklevel=2)
        return result

    def _whole(
        self, where: Any, branch: str, timeout: float | None, *, history: bool = False
    ) -> list[Group]:
        asked = {"where_json": as_json(where), "branch": branch, "history": history}
        request = build(pb.QueryGroupsRequest, whole=True, **asked)
        received = self._connection.stream("QueryGroups", request, streams.receive, timeout)
        return received.groups.read()
