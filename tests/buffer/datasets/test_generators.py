"""Datasets that a function makes."""

import pytest
import redis

import rolloutd
from rolloutd.buffer.datasets.catalog import Datasets
from rolloutd.config import Config
from tests.project.test_docs import example
from tests.support.cluster import rows_of

FAULTY = """
import random

def unseeded(context): return {"prompt": str(random.random())}
def raises(context): return {"prompt": str(1 / (context.row - 3))}
def text(context): return "Hm?"
async def waits(context): return {"prompt": "Hm?"}
"""


def generated(**dataset):
    dataset = {"generator": "sums:row"} | dataset
    return {"name": "sums", "dataset": dataset, "group_size": 1, "judge": "none"}


def prompts_of(batch):
    return [group.messages[0]["content"] for group in batch.groups]


def test_rows_come_without_end_and_are_the_same_after_a_resume(cluster):
    (cluster.folder / "sums.py").write_text(example("docs/datasets.md", "context.random"))
    held_out = generated(seed=2, rows=4) | {"name": "held-out"}
    buffer = cluster.start(generated(), eval_tasks=[held_out])
    first = cluster.step(1, size=40)
    buffer.save("one")
    second = cluster.batch(2, size=40)

    cluster.restart_buffer()
    buffer.resume("one", replace=True)
    again = cluster.batch(2, size=40)

    assert rows_of(first) + rows_of(again) == list(range(80))
    assert prompts_of(again) == prompts_of(second)
    assert len({*prompts_of(first), *prompts_of(second), *prompts_of(buffer.evaluate())}) == 84
    with redis.Redis.from_url(cluster.redis_url) as store:
        assert not store.exists(f"rolloutd:{{{cluster.run}}}:prompts"), "no history of rows"
    with pytest.raises(rolloutd.InvalidRequest, match="rows without end"):
        buffer.prompts()

    cluster.restart(generated(seed=3))
    with pytest.raises(rolloutd.Conflict, match="the dataset of task sums"):
        cluster.batch(3)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("unseeded", "made row 31 in two ways"),
        ("raises", "raised ZeroDivisionError.* for row 3"),
        ("text", "must give a dict"),
        ("waits", "must not be async"),
        ("absent", "cannot load"),
    ],
)
def test_a_faulty_generator_is_refused_at_the_start(tmp_path, model, name, words):
    (tmp_path / "sums.py").write_text(FAULTY)
    settings = {"model": "m", "tasks": [generated(generator=f"sums:{name}")]}

    with pytest.raises(rolloutd.SetupError, match=f"the generator of task sums: .*{words}"):
        Datasets(Config.model_validate(settings, context={"folder": tmp_path}), model)


@pytest.mark.parametrize(
    ("dataset", "words"), [({"seed": 2}, "needs dataset.rows"), ({"rows": 4}, "are trained on")]
)
def test_an_eval_task_needs_an_end_and_rows_of_its_own(dataset, words):
    held_out = generated(**dataset) | {"name": "held-out"}

    with pytest.raises(ValueError, match=words):
        Config.model_validate({"model": "m", "tasks": [generated()], "eval_tasks": [held_out]})
