from importlib.util import find_spec
from pathlib import Path

import pytest

from rolloutd.model.files import load_model_files

TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")


@pytest.fixture
def read(tmp_path, model):
    from tests.buffer.datasets.reading import groups_of, open_source, save

    def read(rows, files=model, suffix=".jsonl", **settings):
        return groups_of(open_source(save(tmp_path / f"data{suffix}", rows), files, **settings))

    return read


@pytest.fixture
def with_template(model_dir):
    """Gives the tests' model with one of the real chat templates in TRL's wheel."""
    files = load_model_files(str(model_dir))

    def with_template(name):
        files.tokenizer.chat_template = (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")
        return files

    with_template.names = sorted(
        p.stem for p in TEMPLATES.glob("*.jinja") if "training" not in p.stem
    )
    return with_template
