"""A task's prompts, in an order that depends only on its seed and the stored cursor."""

import logging
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from rolloutd.buffer.prompts.files import DatasetFiles
from rolloutd.buffer.prompts.maker import PromptMaker, TooLong
from rolloutd.buffer.rules.records import Cursor, Prompt
from rolloutd.buffer.rules.sessions import session_ids
from rolloutd.config import Config
from rolloutd.config.task import Task
from rolloutd.errors import SetupError
from rolloutd.fingerprint import digest
from rolloutd.model_files import ModelFiles
from rolloutd.v1 import rollout_pb2

log = logging.getLogger(__name__)

CHECKED_AT_START = 20_000  # Rows. A bad row after these fails its group when it is drawn.


class PromptSource:
    """Its methods block, so call them in a thread."""

    def __init__(self, task: Task, model: ModelFiles, config: Config) -> None:
        self.maker = PromptMaker(task, model, config.folder)
        self.files = DatasetFiles(task.dataset.path)
        self._task, self._dataset = task, task.dataset
        self._template = model.tokenizer.chat_template
        self._skips = task.dataset.overlong == "skip" and not config.delivers_rejected
        self._order: tuple[int, NDArray[np.int64]] | None = None
        self._check_first_rows()

    def fingerprint(self) -> dict[str, str]:
        dataset = self._dataset
        wording = (dataset.prompt_key, dataset.label_key, dataset.system_prompt, self.maker.tools)
        order = f"seed {dataset.seed}" if dataset.shuffle else "in order"
        template = dataset.apply_chat_template and (self._template, dataset.chat_template_kwargs)
        return {
            "dataset": digest(self.files.checksum, *wording),
            "dataset order": f"{len(self.files)} rows, {order}",
            "chat template": digest(template),
        }

    def draw(self, cursor: Cursor, count: int) -> tuple[list[Prompt], Cursor]:
        """Reads up to `count` rows of the cursor's epoch. Skips and counts over-long prompts."""
        rows = self._order_of(cursor.epoch)[cursor.position : cursor.position + count].tolist()
        prompts = self.prompts(rows, cursor.epoch)
        position, skipped = cursor.position + len(rows), cursor.skipped + len(rows) - len(prompts)
        if position >= len(self.files):
            return prompts, Cursor(cursor.epoch + 1, 0, skipped)
        return prompts, Cursor(cursor.epoch, position, skipped)

    def prompts(self, rows: Iterable[int], epoch: int) -> list[Prompt]:
        self.files.check_unchanged()
        prompts = []
        for number in rows:
            origin = f"{self._task.name}:{self._dataset.seed}:{epoch}:{number}"
            sessions = session_ids(origin, self._task.group_size)
            try:
                row = self.maker.read(self.files.read(number))
                prompts.append(self.maker.prompt(row, number, epoch, sessions))
            except ValueError as cause:
                error = f"{self.files.where(number)}: {cause}".encode(errors="replace").decode()
                log.warning("passing over %s", error)
                if not (self._skips and isinstance(cause, TooLong)):
                    place = rollout_pb2.Group(row=number, epoch=epoch).SerializeToString()
                    prompts.append(Prompt(place, sessions, error=error))
        return prompts

    def check_row(self, number: int, *, tokenize: bool) -> list[int] | None:
        """Raises SetupError for a bad row. Gives its ids, unless it is skipped or not tokenized."""
        try:
            row = self.maker.read(self.files.read(number))
            return self.maker.tokenize(row) if tokenize else None
        except ValueError as error:
            if isinstance(error, TooLong) and self._dataset.overlong == "skip":
                return None
            raise SetupError(f"{self.files.where(number)}: {error}") from None

    def _check_first_rows(self) -> None:
        count, usable = min(len(self.files), CHECKED_AT_START), False
        refuses = self._dataset.overlong == "refuse"
        for number in range(count):
            usable |= self.check_row(number, tokenize=refuses or not usable) is not None
        if not usable:
            raise SetupError(
                f"task {self._task.name} has no usable prompt: its first {count} all exceed "
                "dataset.max_prompt_tokens or the model's context"
            )

    def _order_of(self, epoch: int) -> NDArray[np.int64]:
        if self._order is None or self._order[0] != epoch:
            order = np.arange(len(self.files))
            if self._dataset.shuffle:
                # Unlike Generator, RandomState gives the same order in every numpy release.
                np.random.RandomState([self._dataset.seed, epoch]).shuffle(order)
            self._order = epoch, order
        return self._order[1]
