import shutil
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def _rewards(tmp_path):
    shutil.copy(Path(__file__).with_name("rewards.py"), tmp_path)
