"""Makes what was written outlast a power cut."""

import os
from pathlib import Path


def sync(path: Path) -> None:
    """For a folder, that is the names in it."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
