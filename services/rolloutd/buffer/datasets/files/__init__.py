"""Dataset files, read by row number. No reader holds its rows as Python objects.

pyarrow reads Parquet and Arrow, and Python's `json` and `csv` read text, since pyarrow's JSON
reader gives a column one type: a label 4 becomes 4.0 beside 4.5, and fails beside "x". Neither it
nor DuckDB's takes UTF-16.
"""

from pathlib import Path

from rolloutd.buffer.datasets.files.dataset import DatasetFiles
from rolloutd.buffer.datasets.files.generated_rows import GeneratedRows
from rolloutd.buffer.datasets.files.harbor_rows import HarborRows
from rolloutd.config.task import Task

__all__ = ["DatasetFiles", "open_dataset"]


def open_dataset(task: Task, folder: Path = Path()) -> DatasetFiles | GeneratedRows | HarborRows:
    """`folder` is the config's. Raises SetupError."""
    if task.dataset.generator:
        return GeneratedRows(task, folder)
    return HarborRows(task) if task.dataset.is_harbor else DatasetFiles(task.dataset.path)
