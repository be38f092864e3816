"""Turns one row into a stored prompt, whether a file or a trainer gave it."""

import math
from pathlib import Path
from typing import Any

from rolloutd import limits
from rolloutd.buffer.prompts.layout import Row, read_row
from rolloutd.buffer.rules.records import Prompt
from rolloutd.chat import Chat
from rolloutd.config.task import Task
from rolloutd.data import to_json
from rolloutd.model_files import ModelFiles
from rolloutd.packing import pack_ids
from rolloutd.plugins.tools import tool_schemas
from rolloutd.v1 import rollout_pb2


class TooLong(ValueError):
    """The row is well formed, but its prompt is over the limit."""


class PromptMaker:
    """Its methods block, and raise ValueError with the cause for a row that cannot be used."""

    def __init__(self, task: Task, model: ModelFiles, folder: Path) -> None:
        self.task = task
        self.tools = [*task.dataset.tools] or tool_schemas(task, folder)
        self._model = model
        self._chat = Chat(model, task.dataset)
        room = model.context_length - 1 if model.context_length else limits.ROLLOUT_TOKENS
        self._max_tokens = min(
            task.dataset.max_prompt_tokens or math.inf, room, limits.ROLLOUT_TOKENS
        )

    def read(self, columns: dict[str, Any]) -> Row:
        row, judge = read_row(columns, self.task.dataset), self.task.judge.name
        self._model.check_ids(row.prompt_ids)
        if row.label in (None, "") and judge in ("math", "exact"):
            raise ValueError(
                f"the {judge} judge needs a label; the row has values for "
                f"{', '.join(k for k, v in columns.items() if v not in (None, ''))}. "
                "Fill it in, or set dataset.label_key."
            )
        return row

    def tokenize(self, row: Row) -> list[int]:
        ids = row.prompt_ids or self._chat.prompt_ids(row.messages, row.tools or self.tools)
        if len(ids) > self._max_tokens:
            raise TooLong(f"its {len(ids)} tokens exceed the limit of {self._max_tokens}")
        return ids

    def prompt(self, row: Row, number: int, epoch: int, sessions: list[int]) -> Prompt:
        ids = self.tokenize(row)
        group = rollout_pb2.Group(
            prompt_ids=pack_ids(ids),
            messages_json=_json(row.messages or None),
            label_json=_json(row.label),
            data_source=row.data_source,
            row=number,
            epoch=epoch,
            metadata_json=_json(row.metadata or None),
        )
        return Prompt(group.SerializeToString(), sessions, len(ids))


def _json(value: Any) -> str:
    return to_json(value, default=str)  # Parquet has dates and decimals.
