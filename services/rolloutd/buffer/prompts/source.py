"""A task's prompts, in an order that depends only on its seed and the stored cursor."""

import json
import logging
import math
from dataclasses import dataclass

import numpy as np
from jinja2 import TemplateError
from numpy.typing import NDArray

from rolloutd.buffer.prompts.jsonl import JsonLines
from rolloutd.buffer.prompts.layout import Row, read_row
from rolloutd.buffer.rules.records import Cursor
from rolloutd.buffer.rules.sessions import session_ids
from rolloutd.config.task import Task
from rolloutd.errors import SetupError
from rolloutd.fingerprint import digest
from rolloutd.model_files import ModelFiles
from rolloutd.packing import pack_ids
from rolloutd.v1 import rollout_pb2

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prompt:
    payload: bytes  # A rolloutd.v1.Group without ids, status or rollouts.
    session_ids: list[int]


class _Unusable(Exception):
    """The row is well formed, but the model cannot take its prompt."""


class PromptSource:
    """Checks every row when it is made. Its methods block, so call them in a thread."""

    def __init__(self, task: Task, model: ModelFiles) -> None:
        assert task.dataset is not None
        self._task, self._dataset = task, task.dataset
        self._model = model
        self._rows = JsonLines(task.dataset.path)
        self._order: tuple[int, NDArray[np.int64]] | None = None
        room = model.context_length - 1 if model.context_length else math.inf
        self._max_tokens = min(task.dataset.max_prompt_tokens or math.inf, room)
        self._check_rows()

    def fingerprint(self) -> dict[str, str]:
        dataset = self._dataset
        wording = (dataset.prompt_key, dataset.label_key, dataset.system_prompt)
        order = f"seed {dataset.seed}" if dataset.shuffle else "in order"
        return {
            "dataset": digest(self._rows.checksum, *wording),
            "dataset order": f"{len(self._rows)} rows, {order}",
            "chat template": digest(self._model.tokenizer.chat_template),
        }

    def draw(self, cursor: Cursor, count: int) -> tuple[list[Prompt], Cursor]:
        """Reads up to `count` rows of the cursor's epoch. Skips and counts unusable prompts."""
        rows = self._order_of(cursor.epoch)[cursor.position : cursor.position + count].tolist()
        prompts = []
        for number, columns in zip(rows, self._rows.read(rows), strict=True):
            try:
                row = read_row(columns, self._dataset)
                prompts.append(self._prompt(row, number, cursor.epoch))
            except _Unusable as cause:
                log.warning("skipping %s: %s", self._rows.where(number), cause)
        position, skipped = cursor.position + len(rows), cursor.skipped + len(rows) - len(prompts)
        if position >= len(self._rows):
            return prompts, Cursor(cursor.epoch + 1, 0, skipped)
        return prompts, Cursor(cursor.epoch, position, skipped)

    def _check_rows(self) -> None:
        usable, last_cause = False, ""
        for number, columns in enumerate(self._rows.read(range(len(self._rows)))):
            try:
                row = read_row(columns, self._dataset)
                self._model.check_ids(row.prompt_ids)
                if row.label is None and self._task.judge.name == "math":
                    raise ValueError("the math judge needs a label. Set dataset.label_key.")
                usable = usable or bool(self._tokenize(row))
            except ValueError as error:
                raise SetupError(f"{self._rows.where(number)}: {error}") from None
            except _Unusable as cause:
                last_cause = f"{self._rows.where(number)}: {cause}"
        if not usable:
            raise SetupError(f"task {self._task.name} has no usable prompt; {last_cause}")

    def _order_of(self, epoch: int) -> NDArray[np.int64]:
        if self._order is None or self._order[0] != epoch:
            order = np.arange(len(self._rows))
            if self._dataset.shuffle:
                # Unlike Generator, RandomState gives the same order in every numpy release.
                np.random.RandomState([self._dataset.seed, epoch]).shuffle(order)
            self._order = epoch, order
        return self._order[1]

    def _prompt(self, row: Row, number: int, epoch: int) -> Prompt:
        group = rollout_pb2.Group(
            prompt_ids=pack_ids(self._tokenize(row)),
            messages_json=json.dumps(row.messages) if row.messages else "",
            label_json="" if row.label is None else json.dumps(row.label),
            data_source=row.data_source,
            row=number,
            epoch=epoch,
            metadata_json=json.dumps(row.metadata) if row.metadata else "",
        )
        origin = f"{self._task.name}:{self._dataset.seed}:{epoch}:{number}"
        return Prompt(group.SerializeToString(), session_ids(origin, self._task.group_size))

    def _tokenize(self, row: Row) -> list[int]:
        ids = row.prompt_ids or self._encode(row)
        if len(ids) > self._max_tokens:
            raise _Unusable(f"its {len(ids)} tokens exceed the limit of {self._max_tokens}")
        return ids

    def _encode(self, row: Row) -> list[int]:
        tokenizer = self._model.tokenizer
        if not tokenizer.chat_template:
            text = "\n\n".join(message["content"] for message in row.messages)
        else:
            try:
                text = str(
                    tokenizer.apply_chat_template(
                        row.messages, add_generation_prompt=True, tokenize=False
                    )
                )
            except TemplateError as error:
                raise _Unusable(f"the chat template refuses it: {error}") from None
        try:
            text.encode()
        except UnicodeEncodeError:
            raise _Unusable("it holds half of a surrogate pair") from None
        # A template writes its own special tokens. Adding them again would double the BOS.
        return list(tokenizer.encode(text, add_special_tokens=not tokenizer.chat_template))
