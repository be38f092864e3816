"""A task's prompts. Which come next depends only on its config and on what the run has stored."""

import hashlib
import json
import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache

from msgspec.structs import replace

from rolloutd.buffer.datasets.files import open_dataset
from rolloutd.buffer.datasets.files.base import Columns
from rolloutd.buffer.datasets.files.generated_rows import FIRST_ROWS
from rolloutd.buffer.datasets.layout import Row, read_row
from rolloutd.buffer.datasets.maker import PromptMaker, TooLong
from rolloutd.buffer.datasets.maker_process import MakerProcess, Wanted
from rolloutd.buffer.datasets.passes import Passes, Visit
from rolloutd.buffer.datasets.samplers import load_sampler
from rolloutd.buffer.state import row_history
from rolloutd.buffer.state.records import Cursor, Prompt
from rolloutd.config import Config
from rolloutd.config.fingerprint import digest
from rolloutd.config.task import Task
from rolloutd.core.contexts import SamplerContext
from rolloutd.core.group import to_json
from rolloutd.core.sessions import session_ids
from rolloutd.errors import InvalidRequest, SetupError, brief
from rolloutd.model.files import ModelFiles
from rolloutd.v1 import rollout_pb2

log = logging.getLogger(__name__)

CHECKED_AT_START = 20_000
"""How many rows are checked at start-up. A run stores a digest of how they were read.

A bad row after them fails its group when it is drawn.
"""

# These settings enter the fingerprint only when set, since stored fingerprints may predate them.
_LATER_SETTINGS = {"prompt_template", "choices_key", "choice_label", "continue_final_message"}

_VISITS = 20_000  # A draw that has visited so many rows gives what it has.
_RECENT_PROMPTS = 128  # More than are ever read ahead.


@dataclass(frozen=True)
class Known:
    """What the run knows of a task's rows. A draw reads it from another thread."""

    pages: row_history.Pages = field(default_factory=dict)
    added: Sequence[str] = ()
    added_rows: int = 0  # `added` may grow during the draw.
    train_step: int = 1


class PromptSource:
    """Draws one task's prompts from its files. The methods block, so call them in a thread."""

    def __init__(self, task: Task, model: ModelFiles, config: Config) -> None:
        self.maker = PromptMaker(task, model, config)
        self.files = open_dataset(task, config.folder)
        self._task, self._dataset = task, task.dataset
        self._template = model.tokenizer.chat_template
        self._skips = task.dataset.overlong == "skip" and not config.production.delivers_rejected
        self._passes = Passes(task.dataset, len(self.files))
        self._sampler = load_sampler(task, config.folder)
        self._recent_prompt = lru_cache(_RECENT_PROMPTS)(self._prompt)
        self.process = MakerProcess(self.maker)
        self.reading = self._check_first_rows()

    def fingerprint(self) -> dict[str, str]:
        dataset = self._dataset
        wording = (dataset.prompt_key, dataset.label_key, dataset.system_prompt, self.maker.tools)
        later = dataset.model_dump(include=_LATER_SETTINGS, exclude_defaults=True)
        order = f"seed {dataset.seed}" if dataset.shuffle else "in order"
        order = "endless" if dataset.is_endless else f"{len(self.files)} rows, {order}"
        template = dataset.apply_chat_template and (self._template, dataset.chat_template_kwargs)
        return {
            "dataset": digest(self.files.checksum, *wording, *sorted(later.items())),
            "dataset order": order,
            "chat template": digest(template),
        }

    def draw(
        self,
        cursor: Cursor,
        count: int,
        known: Known | None = None,
        stop: threading.Event | None = None,
    ) -> tuple[list[Prompt], Cursor]:
        """Gives up to `count` prompts, and the cursor after the last row that it visited.

        Skips and counts over-long prompts. Gives none only at the dataset's end, or on `stop`.
        """
        known, prompts = known or Known(), list[Prompt]()
        visits = 0
        with self._files_unchanged(), self.process.making(self._rows_ahead(cursor, count, known)):
            while not (stop and stop.is_set()):
                if (visit := self._passes.next_visit(cursor, known.added_rows)) is None:
                    break
                cursor, visits = visit.after, visits + 1
                if self._is_chosen(visit, known):
                    added = self._added_row(visit.row, known.added)
                    if prompt := self._recent_prompt(visit.row, visit.epoch, added):
                        prompts.append(replace(prompt, after=cursor))
                    else:
                        cursor = replace(cursor, skipped=cursor.skipped + 1)
                if not prompts:
                    self._check_not_barren(visits, known)
                elif len(prompts) == count or cursor.epoch > visit.epoch or visits >= _VISITS:
                    break
        return prompts, cursor

    def prompts(self, rows: Iterable[int], epoch: int, added: Sequence[str] = ()) -> list[Prompt]:
        """The prompts of these rows, whatever the sampler would choose."""
        with self._files_unchanged():
            made = (self._prompt(row, epoch, self._added_row(row, added)) for row in rows)
            return [prompt for prompt in made if prompt]

    def data_sources(self, rows: Iterable[int]) -> list[str]:
        """Of rows of the files that are known to be readable."""
        with self._files_unchanged():
            return [read_row(self.files.read(row), self._dataset).data_source for row in rows]

    def check_added(self, rows: Sequence[str], check_label: Callable[[Row], object]) -> None:
        """Raises InvalidRequest for the first JSON text that `rolloutd check` would refuse."""
        for place, text in enumerate(rows):
            try:
                self.maker.prompt(row := self.maker.read(_object_in(text)), place, 0, [])
                check_label(row)
            except (ValueError, RecursionError) as error:
                if not (isinstance(error, TooLong) and self._dataset.overlong == "skip"):
                    raise InvalidRequest(f"row {place} of those given: {error}") from None

    def row_of(self, number: int, added: Sequence[str]) -> Row:
        """Raises ValueError or SetupError if the row cannot be read."""
        return read_row(self._columns(number, added), self._dataset)

    def texts_of(self, number: int, added: Sequence[str]) -> tuple[str, str]:
        """The row's last user message, or why the row cannot be read; and its label."""
        try:
            row = self.row_of(number, added)
        except (ValueError, SetupError) as error:
            return f"(cannot be read: {error})", ""
        asked = [message for message in row.messages if message["role"] == "user"] or row.messages
        text = str(asked[-1]["content"]) if asked else f"({len(row.prompt_ids)} token ids)"
        if row.label is None or isinstance(row.label, str):
            return text, row.label or ""
        return text, json.dumps(row.label, ensure_ascii=False, default=str)

    def check_row(self, number: int, *, tokenize: bool) -> tuple[Row, list[int]]:
        """Raises SetupError for a bad row. The ids are empty if it is skipped or not tokenized."""
        try:
            row = self._read(number)
            return row, self.maker.tokenize(row) if tokenize else []
        except ValueError as error:
            if isinstance(error, TooLong) and self._dataset.overlong == "skip":
                return row, []
            raise SetupError(f"{self.files.where(number)}: {error}") from None

    def _rows_ahead(self, cursor: Cursor, count: int, known: Known) -> Wanted:
        """The next `count` rows of the files that a draw would choose, within this pass."""
        for _ in range(_VISITS):
            if not count or (visit := self._passes.next_visit(cursor, known.added_rows)) is None:
                return
            cursor, number = visit.after, visit.row
            if number < len(self.files) and self._is_chosen(visit, known):
                count -= 1
                with suppress(Exception):  # The draw meets the same error, and reports it.
                    yield (
                        (number, visit.epoch),
                        self.files.read(number),
                        self.files.folder_of(number),
                    )
            if cursor.epoch > visit.epoch:
                return

    def _is_chosen(self, visit: Visit, known: Known) -> bool:
        history = row_history.read_row(known.pages, visit.row)
        if history.retired or self._sampler is None:
            return not history.retired
        context = SamplerContext(
            row=visit.row,
            epoch=visit.epoch,
            train_step=known.train_step,
            options=self._dataset.sampler.options,
            _read=lambda: self._columns(visit.row, known.added),
            **history.figures(),
        )
        (lot,) = session_ids(f"{self._origin(visit.row, visit.epoch)}:lot", 1)
        return lot / 2**53 < self._sampler(context)

    def _check_not_barren(self, visits: int, known: Known) -> None:
        rows = 0 if self._dataset.is_endless else len(self.files) + known.added_rows
        if visits > max(2 * rows, _VISITS):
            raise SetupError(
                f"none of {visits} rows in a row was drawn: each is retired or too long, or has "
                "next to no chance under dataset.sampler"
            )

    def _prompt(self, number: int, epoch: int, added: str | None) -> Prompt | None:
        """None if the row is skipped. `added` is the row itself, unless the files hold it."""
        sessions = session_ids(self._origin(number, epoch), self._task.group_size)
        if made := self.process.made.get((number, epoch)):
            return replace(made, session_ids=sessions)
        try:
            row = self._read(number) if added is None else self.maker.read(_object_in(added))
            return self.maker.prompt(row, number, epoch, sessions)
        except SetupError:
            raise  # The file is at fault, and not this row.
        except Exception as cause:  # noqa: BLE001 - the error becomes the group's
            text = cause if isinstance(cause, ValueError) else brief(cause)
            where = self.files.where(number) if added is None else f"added row {number}"
            error = f"{where}: {text}".encode(errors="replace").decode()
            log.warning("passing over %s", error)
            if self._skips and isinstance(cause, TooLong):
                return None
            place = rollout_pb2.Group(row=number, epoch=epoch).SerializeToString()
            return Prompt(place, sessions, error=error, row=number, epoch=epoch)

    def _origin(self, number: int, epoch: int) -> str:
        return f"{self._task.name}:{self._dataset.seed}:{epoch}:{number}"

    def _added_row(self, number: int, added: Sequence[str]) -> str | None:
        return added[number - len(self.files)] if number >= len(self.files) else None

    def _columns(self, number: int, added: Sequence[str]) -> Columns:
        text = self._added_row(number, added)
        return self.files.read(number) if text is None else _object_in(text)

    @contextmanager
    def _files_unchanged(self) -> Iterator[None]:
        self.files.check_unchanged()
        try:
            yield
            self.files.check_unchanged()  # A write may have begun meanwhile.
        except SetupError:
            self._recent_prompt.cache_clear()
            raise

    def _read(self, number: int) -> Row:
        return self.maker.read(self.files.read(number), self.files.folder_of(number))

    def _check_first_rows(self) -> str:
        """Gives a digest of the first rows as they were read, to show any change of the reader."""
        most = FIRST_ROWS if self._dataset.generator else CHECKED_AT_START
        count, usable = min(len(self.files), most), False
        refuses = self._dataset.overlong == "refuse"
        reading = hashlib.sha256()
        for number in range(count):
            row, ids = self.check_row(number, tokenize=refuses or not usable)
            usable |= bool(ids)
            parts = (row.messages, row.prompt_ids, row.tools, row.label)
            reading.update(to_json(parts, default=str).encode())
        if not usable:
            raise SetupError(
                f"task {self._task.name} has no usable prompt: its first {count} all exceed "
                "dataset.max_prompt_tokens or the model's context"
            )
        return digest(reading.hexdigest())


def _object_in(text: str) -> Columns:
    columns = json.loads(text)
    if not isinstance(columns, dict):
        raise ValueError(f"a row is an object with columns, not {text:.60}")
    return columns
