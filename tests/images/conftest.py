import contextlib

import pytest
from transformers import AutoProcessor, Qwen2_5_VLProcessor

from rolloutd.model.files import load_model_files
from tests.support import vision
from tests.support.cluster import Cluster


@pytest.fixture(autouse=True)
def _no_videos(monkeypatch):
    """The part of Qwen's processor for videos needs torchvision, which CPU torch cannot load."""
    parts = classmethod(lambda _: ["image_processor", "tokenizer"])
    monkeypatch.setattr(Qwen2_5_VLProcessor, "get_attributes", parts)


@pytest.fixture(scope="session")
def seeing_dir(tmp_path_factory, model_dir):
    return vision.write_smolvlm(tmp_path_factory.mktemp("seeing"), model_dir)


@pytest.fixture(scope="session")
def seeing(seeing_dir):
    return load_model_files(str(seeing_dir))


@pytest.fixture(scope="session")
def processor(seeing_dir):
    return AutoProcessor.from_pretrained(seeing_dir)


@pytest.fixture
def cluster(loop, tmp_path, redis_url, seeing_dir, seeing):
    with contextlib.closing(Cluster(loop, tmp_path, redis_url, seeing_dir, seeing)) as cluster:
        yield cluster
