"""Dataset files, read by row number. No reader holds its rows as Python objects."""

from rolloutd.buffer.datasets.files.dataset import DatasetFiles

__all__ = ["DatasetFiles"]
