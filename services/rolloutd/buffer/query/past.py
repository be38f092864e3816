"""Puts queries to a history, for a buffer and for a dashboard with no run alike."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from typing import Any

from rolloutd.buffer.query.sql import as_condition
from rolloutd.buffer.query.syntax import FIELDS, Query, parse, parse_order
from rolloutd.history.readers import Readers
from rolloutd.history.reading import Reading
from rolloutd.history.search import Search, search
from rolloutd.v1 import buffer_pb2 as pb

_CATCH_UP_S = 10


class Past:
    """An empty `branch` means the one that the run is on. With no history, calls raise NotFound."""

    def __init__(
        self, readers: Readers, written: Callable[[float], Awaitable[str]] | None = None
    ) -> None:
        """`written` waits, for so many seconds at most, until a run's rollouts are in files.

        It gives the reason if they are not.
        """
        self.ask, self._written = readers.ask, written
        self.is_kept = readers.location is not None

    async def catch_up(self) -> str:
        """Lets a trainer find the batch that it has just taken. Gives the reason if it cannot."""
        return await self._written(_CATCH_UP_S) if self._written and self.is_kept else ""

    async def search(
        self, text: str, regex: str, query: Query, branch: str, limit: int, offset: int
    ) -> pb.SearchResponse:
        asked = Search(text, regex, as_condition(query), branch)
        behind = await self.catch_up()
        found = await self.ask(search, asked, limit, offset)
        found.incomplete = behind or found.incomplete
        return found

    async def summaries(
        self, query: Query, branch: str, order: str, limit: int | None, offset: int
    ) -> tuple[int, list[pb.GroupSummary]]:
        by, where = parse_order(order, (*FIELDS, "step")), as_condition(query)
        total, page = await self.ask(Reading.summaries, where, branch, by, limit, offset)
        return total, list(pb.GroupSummaries.FromString(page).groups)

    async def group(
        self, group_id: int, entry: str, branch: str
    ) -> tuple[pb.GroupSummary, bytes] | None:
        """With no `entry`, the group as it last ended."""
        query = parse({"group_id": group_id} | ({"entry": entry} if entry else {}), of_history=True)
        found = await self.ask(Reading.one_group, as_condition(query), branch)
        return found and (pb.GroupSummaries.FromString(found[0]).groups[0], found[1])

    async def whole(
        self, field: str, values: Iterable[Any], branch: str
    ) -> AsyncGenerator[list[list[bytes]]]:
        """Serialized groups, by `entry`, or by `group_id` as they last ended. A file at a time."""
        where = as_condition(parse({field: {"$in": list(values)}}, of_history=True))
        for part in await self.ask(Reading.locate, where, branch, only_last=field == "group_id"):
            yield [[group] for group in await self.ask(Reading.serialized, part)]
