"""Rows that the user's function makes. None is stored, so each must come out the same again."""

import inspect
import json
import threading
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path

from rolloutd.buffer.datasets.files.base import Columns
from rolloutd.config.fingerprint import digest, of_code
from rolloutd.config.task import Task
from rolloutd.core import limits
from rolloutd.core.generator_context import GeneratorContext
from rolloutd.errors import SetupError, brief
from rolloutd.plugins.lookup import find_anew

FIRST_ROWS = 32
"""So many are made at start-up. They show a change that no file does, such as a library's."""

_ONE_AT_A_TIME = threading.Lock()  # A function may seed and use the global `random`.


class GeneratedRows:
    """Offers what `DatasetFiles` does."""

    def __init__(self, task: Task, folder: Path) -> None:
        assert task.dataset.generator
        self._dataset, self._plugin, self._folder = task.dataset, task.dataset.generator, folder
        try:
            self._function = find_anew(self._plugin, folder)
            rows = range(min(len(self), FIRST_ROWS))
            first = list(map(self._as_text, rows))
            for row in reversed(rows):
                if self._as_text(row) != first[row]:
                    raise ValueError(
                        f"it made row {row} in two ways. Take all chance from context.random."
                    )
        except ValueError as error:
            raise SetupError(f"the generator of task {task.name}: {error}") from None
        self.checksum = digest(of_code(self._plugin, folder), task.dataset.seed, first)

    def __len__(self) -> int:
        return self._dataset.rows or limits.GENERATED_ROWS

    def where(self, row: int) -> str:
        return f"{self._plugin.name}, row {row}"

    def folder_of(self, row: int) -> Path:
        return self._folder

    def read(self, row: int) -> Columns:
        """Raises ValueError, with the cause, for a row that cannot be made."""
        options = deepcopy(self._plugin.options)
        context = GeneratorContext(row=row, seed=self._dataset.seed, options=options)
        try:
            with _ONE_AT_A_TIME:
                columns = self._function(context)
        except (Exception, SystemExit) as error:  # The user's code can raise anything.
            raise ValueError(f"it raised {brief(error)} for row {row}") from error
        if inspect.iscoroutine(columns):
            columns.close()
            raise ValueError("it must not be async")
        if not isinstance(columns, Mapping):
            raise ValueError(f"it gave {columns!r:.60} for row {row}, and must give a dict")
        return dict(columns)

    def check_unchanged(self) -> None:
        """The function's code is held as it was loaded."""

    def _as_text(self, row: int) -> str:
        try:
            return json.dumps(self.read(row), default=str)
        except TypeError as error:
            raise ValueError(f"row {row} is not JSON: {error}") from None
