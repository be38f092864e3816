"""Turns one row into a stored prompt, whether a file or a trainer gave it."""

import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from rolloutd.buffer.datasets.layout import Row, read_row
from rolloutd.buffer.datasets.media import with_images
from rolloutd.buffer.datasets.omissions import omissions
from rolloutd.buffer.datasets.rendering import Renderer
from rolloutd.buffer.state.records import Prompt
from rolloutd.config import Config
from rolloutd.config.task import Task
from rolloutd.core import limits, parts
from rolloutd.core.images import wire_images
from rolloutd.core.nesting import shallow_json
from rolloutd.core.packing import pack_ids
from rolloutd.model.files import ModelFiles
from rolloutd.plugins.shell import shell_schemas
from rolloutd.plugins.tools import prompt_schemas
from rolloutd.v1 import rollout_pb2

log = logging.getLogger(__name__)

_MOST_REMARKS = 100  # Remarks name columns, and calls may bring new ones for ever.


class TooLong(ValueError):
    """The row is well formed, but its prompt is over the limit."""


class PromptMaker:
    """Makes one task's prompts. The methods block, and raise ValueError for an unusable row."""

    def __init__(self, task: Task, model: ModelFiles, config: Config) -> None:
        self.task = task
        self.tools = prompt_schemas(task, config) or shell_schemas(task)
        self._model = model
        self.renderer = Renderer(model, task.dataset)
        self.remarks: set[str] = set()  # Those that have been logged.
        room = model.context_length - 1 if model.context_length else limits.ROLLOUT_TOKENS
        self._max_tokens = min(
            task.dataset.max_prompt_tokens or math.inf, room, limits.ROLLOUT_TOKENS
        )

    def read(self, columns: dict[str, Any], folder: Path | None = None) -> Row:
        """`folder` is that of the row's file, if it has one."""
        return replace(self._checked(read_row(columns, self.task.dataset), columns), folder=folder)

    def read_prompt(self, prompt: Any) -> Row:
        """Text, messages or token ids that a call gave with no row around them."""
        dataset = self.task.dataset
        if dataset.label_key:
            raise ValueError(f"the task needs a label, so give a dict with {dataset.label_key!r}")
        whole = {"prompt_key": "prompt", "prompt_template": None, "choices_key": None}
        columns = {"prompt": prompt}
        return self._checked(read_row(columns, dataset.model_copy(update=whole)), columns)

    def tokenize(self, row: Row) -> list[int]:
        return self._tokenize(row, self._messages(row))

    def prompt(self, row: Row, number: int, epoch: int, sessions: list[int]) -> Prompt:
        ids = self._tokenize(row, messages := self._messages(row))
        images = parts.images_in(messages)
        self._log_once(row, number)
        group = rollout_pb2.Group(
            prompt_ids=pack_ids(ids),
            messages_json=_json(list(map(parts.as_stored, messages)) or None),
            images=wire_images(images),
            label_json=_json(row.label),
            data_source=row.data_source,
            row=number,
            epoch=epoch,
            metadata_json=_json(row.metadata or None),
        )
        return Prompt(group.SerializeToString(), sessions, len(ids), row=number, epoch=epoch)

    def _messages(self, row: Row) -> list[dict[str, Any]]:
        return with_images(row.messages, row.images, row.folder)

    def _tokenize(self, row: Row, messages: list[dict[str, Any]]) -> list[int]:
        ids = row.prompt_ids or self.renderer.prompt_ids(messages, row.tools or self.tools)
        if len(ids) > self._max_tokens:
            raise TooLong(f"its {len(ids)} tokens exceed the limit of {self._max_tokens}")
        parts.check_pixels(parts.images_in(messages))
        return ids

    def _log_once(self, row: Row, number: int) -> None:
        """Logs each of the warnings that `rolloutd check` would give, the first time."""
        for text in omissions(row, self.task, self.renderer):
            if text not in self.remarks and len(self.remarks) < _MOST_REMARKS:
                self.remarks.add(text)
                log.warning("task %s, in rows such as %d: %s", self.task.name, number, text)

    def _checked(self, row: Row, columns: dict[str, Any]) -> Row:
        self._model.check_ids(row.prompt_ids)
        if row.images:
            self._model.vision.check_it_sees()
        self.renderer.refuse_rendered(row.messages)
        judge = self.task.judge
        if row.label in (None, "") and judge.needs_label:
            raise ValueError(
                f"the {judge.name} judge needs a label; the row has values for "
                f"{', '.join(k for k, v in columns.items() if v not in (None, ''))}. "
                "Fill it in, or set dataset.label_key."
            )
        return row


def _json(value: Any) -> str:
    return shallow_json(value, default=str)  # Parquet has dates and decimals.
