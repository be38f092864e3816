"""A task's prompts, in an order that depends only on its seed and the stored cursor."""

import hashlib
import logging
from collections.abc import Iterable

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from rolloutd.buffer.datasets.files import DatasetFiles
from rolloutd.buffer.datasets.layout import Row
from rolloutd.buffer.datasets.maker import PromptMaker, TooLong
from rolloutd.buffer.datasets.revisions import Revision
from rolloutd.buffer.rules.sessions import session_ids
from rolloutd.buffer.state.records import READER_VERSION, Cursor, Prompt
from rolloutd.config import Config
from rolloutd.config.fingerprint import digest
from rolloutd.config.task import Task
from rolloutd.core.group import to_json
from rolloutd.errors import SetupError, brief
from rolloutd.model.files import ModelFiles
from rolloutd.v1 import rollout_pb2

log = logging.getLogger(__name__)

CHECKED_AT_START = 20_000
"""How many rows are checked at start-up. A run stores a digest of how they were read.

A bad row after them fails its group when it is drawn.
"""

# These settings enter the fingerprint only when set, since stored fingerprints may predate them.
_LATER_SETTINGS = {"prompt_template", "choices_key", "choice_label", "continue_final_message"}


class PromptSource:
    """Draws one task's prompts from its files. The methods block, so call them in a thread."""

    def __init__(self, task: Task, model: ModelFiles, config: Config) -> None:
        self.maker = PromptMaker(task, model, config.folder)
        self.files = DatasetFiles(task.dataset.path)
        self._task, self._dataset = task, task.dataset
        self._template = model.tokenizer.chat_template
        self._skips = task.dataset.overlong == "skip" and not config.delivers_rejected
        self._order: tuple[int, NDArray[np.int64]] | None = None
        self._first_revised: dict[Revision, int] = {}  # The first row seen with each revision.
        self.reading = self._check_first_rows()

    def fingerprint(self) -> dict[str, str]:
        dataset = self._dataset
        wording = (dataset.prompt_key, dataset.label_key, dataset.system_prompt, self.maker.tools)
        later = dataset.model_dump(include=_LATER_SETTINGS, exclude_defaults=True)
        order = f"seed {dataset.seed}" if dataset.shuffle else "in order"
        template = dataset.apply_chat_template and (self._template, dataset.chat_template_kwargs)
        return {
            "dataset": digest(self.files.checksum, *wording, *sorted(later.items())),
            "dataset order": f"{len(self.files)} rows, {order}",
            "chat template": digest(template),
        }

    def draw(self, cursor: Cursor, count: int) -> tuple[list[Prompt], Cursor]:
        """Reads up to `count` rows of the cursor's epoch. Skips and counts over-long prompts.

        Draws nothing once a row is known that the run's version of the reader read differently.
        """
        if cursor == Cursor():
            cursor = Cursor(reader_version=READER_VERSION)
        rows = self._order_of(cursor.epoch)[cursor.position : cursor.position + count].tolist()
        prompts = self.prompts(rows, cursor.epoch)
        if cause := self._read_differently(cursor.reader_version):
            log.warning("task %s waits for a decision on %s", self._task.name, cause)
            return [], replace(cursor, stopped_by=cause)
        position, skipped = cursor.position + len(rows), cursor.skipped + len(rows) - len(prompts)
        if position >= len(self.files):
            return prompts, replace(cursor, epoch=cursor.epoch + 1, position=0, skipped=skipped)
        return prompts, replace(cursor, position=position, skipped=skipped)

    def prompts(self, rows: Iterable[int], epoch: int) -> list[Prompt]:
        self.files.check_unchanged()
        prompts = []
        for number in rows:
            origin = f"{self._task.name}:{self._dataset.seed}:{epoch}:{number}"
            sessions = session_ids(origin, self._task.group_size)
            try:
                prompts.append(self.maker.prompt(self._read(number), number, epoch, sessions))
            except SetupError:
                raise  # The file is at fault, and not this row.
            except Exception as cause:  # noqa: BLE001 - the error becomes the group's
                text = cause if isinstance(cause, ValueError) else brief(cause)
                error = f"{self.files.where(number)}: {text}".encode(errors="replace").decode()
                log.warning("passing over %s", error)
                if not (self._skips and isinstance(cause, TooLong)):
                    place = rollout_pb2.Group(row=number, epoch=epoch).SerializeToString()
                    prompts.append(Prompt(place, sessions, error=error))
        self.files.check_unchanged()  # A write may have begun meanwhile.
        return prompts

    def check_row(self, number: int, *, tokenize: bool) -> tuple[Row, list[int]]:
        """Raises SetupError for a bad row. The ids are empty if it is skipped or not tokenized."""
        try:
            row = self._read(number)
            return row, self.maker.tokenize(row) if tokenize else []
        except ValueError as error:
            if isinstance(error, TooLong) and self._dataset.overlong == "skip":
                return row, []
            raise SetupError(f"{self.files.where(number)}: {error}") from None

    def _read(self, number: int) -> Row:
        row = self.maker.read(self.files.read(number))
        for revision in row.revisions:
            self._first_revised.setdefault(revision, number)
        return row

    def _read_differently(self, version: int) -> str:
        return "; ".join(
            f"{self.files.where(self._first_revised[revision])}: {revision.effect}"
            for revision in Revision
            if revision.version > version and revision in self._first_revised
        )

    def _check_first_rows(self) -> str:
        """Gives a digest of the first rows as they were read, to show any change of the reader."""
        count, usable = min(len(self.files), CHECKED_AT_START), False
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

    def _order_of(self, epoch: int) -> NDArray[np.int64]:
        if self._order is None or self._order[0] != epoch:
            order = np.arange(len(self.files))
            if self._dataset.shuffle:
                # Unlike Generator, RandomState gives the same order in every numpy release.
                np.random.RandomState([self._dataset.seed, epoch]).shuffle(order)
            self._order = epoch, order
        return self._order[1]
