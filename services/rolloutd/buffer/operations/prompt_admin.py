"""Lists a task's rows with their history, adds rows, and retires them."""

import asyncio
import hashlib
from collections.abc import Sequence

from rolloutd.buffer.datasets.catalog import Datasets
from rolloutd.buffer.datasets.layout import Row
from rolloutd.buffer.datasets.source import PromptSource
from rolloutd.buffer.loop.scheduler import Scheduler
from rolloutd.buffer.query.rows import PROMPT_FIELDS, find_rows
from rolloutd.buffer.query.syntax import parse_order
from rolloutd.buffer.rules import prompts
from rolloutd.core import limits
from rolloutd.errors import Conflict, InvalidRequest, LimitExceeded, NotFound, SetupError
from rolloutd.plugins.judges.label_check import LabelCheck
from rolloutd.v1 import buffer_pb2 as pb

_TEXT_CHARACTERS = 500
_REQUEST_ID_CHARACTERS = 200


class PromptAdmin:
    """Reading and checking rows happens in threads. The changes are rules, run by the mailbox."""

    def __init__(self, scheduler: Scheduler, datasets: Datasets) -> None:
        self._mailbox = scheduler.mailbox
        self._ledger = scheduler.ledger
        self._sources = datasets.sources
        self._listing = asyncio.Lock()  # A listing holds a copy of the task's whole history.

    async def find(
        self, task_name: str, order: str, limit: int, offset: int
    ) -> pb.ListPromptsResponse:
        name, source = self._task(task_name)
        parsed = parse_order(order or "row", PROMPT_FIELDS)
        if limit > limits.PAGE_ROWS:
            raise LimitExceeded(f"a page has up to {limits.PAGE_ROWS} rows, not {limit}")

        def read() -> pb.ListPromptsResponse:
            found = pb.ListPromptsResponse(total=len(source.files) + len(table.added))
            for row, history in find_rows(
                table, found.total, parsed, slice(offset, offset + limit)
            ):
                text, label = (
                    whole[:_TEXT_CHARACTERS].encode(errors="replace").decode()
                    for whole in source.texts_of(row, table.added)
                )
                found.prompts.add(
                    row=row,
                    text=text,
                    label=label,
                    retired=history.retired,
                    recent_pass_rates=history.recent_pass_rates,
                    **history.figures(),
                )
            return found

        async with self._listing:
            table = self._ledger.prompts(name).copy()
            return await asyncio.to_thread(read)

    async def read(self, task_name: str, row: int) -> Row:
        name, source = self._task(task_name, any_length=True)
        added = self._ledger.prompts(name).added
        if row >= (total := len(source.files) + len(added)):
            raise NotFound(f"task {name} has {total} rows, so no row {row}")
        try:
            return await asyncio.to_thread(source.row_of, row, added)
        except (ValueError, SetupError) as error:
            raise Conflict(f"row {row} cannot be read: {error}") from None

    async def add(
        self, task_name: str, rows: Sequence[str], request_id: str
    ) -> pb.AddPromptsResponse:
        name, source = self._task(task_name)
        _check_count(rows)
        if (size := sum(map(len, rows))) > limits.ADDITION_BYTES:
            raise LimitExceeded(
                f"the rows have {size} bytes of JSON, and one call takes {limits.ADDITION_BYTES}"
            )
        if len(request_id) > _REQUEST_ID_CHARACTERS:
            raise LimitExceeded(f"a request_id has up to {_REQUEST_ID_CHARACTERS} characters")

        def check_label(row: Row) -> None:
            try:
                labels.read(row.label, row.data_source, row.metadata, row.messages)
            except ValueError as error:
                raise ValueError(f"the judge {error}") from None

        def check() -> str:
            source.check_added(rows, check_label)
            return request_id or hashlib.sha256("\0".join(rows).encode()).hexdigest()

        labels = LabelCheck(source.maker.task.judge)
        own_id = await asyncio.to_thread(check)
        addition, replayed = await self._mailbox.apply(
            lambda: prompts.add(self._ledger, name, own_id, rows)
        )
        first = len(source.files) + addition.first
        return pb.AddPromptsResponse(rows=range(first, first + len(rows)), replayed=replayed)

    async def retire(self, task_name: str, rows: Sequence[int], *, retired: bool) -> int:
        """Gives how many rows that changed."""
        name, source = self._task(task_name)
        _check_count(rows)
        return await self._mailbox.apply(
            lambda: prompts.retire(self._ledger, name, rows, len(source.files), retired=retired)
        )

    def _task(self, task_name: str, *, any_length: bool = False) -> tuple[str, PromptSource]:
        try:
            task = self._ledger.config.find_task(task_name)
        except ValueError as error:
            raise NotFound(str(error)) from None
        if not task.has_dataset:
            raise InvalidRequest(
                f"task {task.name} has no dataset, and so no rows. Give it a file of at least one."
            )
        if task.dataset.is_endless and not any_length:
            raise InvalidRequest(
                f"task {task.name} has rows without end, so none can be listed, added or retired. "
                "For that, set dataset.rows."
            )
        return task.name, self._sources[task.name]


def _check_count(rows: Sequence[object]) -> None:
    if not rows:
        raise InvalidRequest("give at least one row")
    if len(rows) > limits.BATCH_SIZE:
        raise LimitExceeded(f"one call takes {limits.BATCH_SIZE} rows, not {len(rows)}")
