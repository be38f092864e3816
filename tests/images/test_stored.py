"""A stored rollout with images, which an agent left half-way at the endpoint, goes on."""

import json
import shutil
from pathlib import Path

import pytest

from tests.formats import endpoint_run
from tests.support import endpoint
from tests.support.vision import uri

FOLDERS = sorted((Path(__file__).parents[1] / "formats").glob("*/endpoint"))


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.parent.name)
@pytest.mark.parametrize("source", ["dump", "checkpoint"])
def test_its_turns_are_replayed_and_its_images_are_whole(cluster, start_redis, folder, source):
    uris = json.loads((folder / "contents.json").read_text())
    if source == "dump":
        shutil.copy(folder / "dump.rdb", cluster.folder)
    cluster.redis_url = start_redis("--dir", str(cluster.folder))
    endpoint_run.configure(cluster, uris)
    shutil.copytree(folder / "checkpoint", cluster.config().checkpoint_folder / "old")
    cluster.start_buffer()
    if source == "checkpoint":
        cluster.client.resume("old")
    (recorded_model,) = cluster.client.status().weights_paths
    cluster.weights[0] = recorded_model
    cluster.start_inference(endpoint.parrot(cluster.add_simulator(model_path=recorded_model)))
    cluster.waiting = cluster.batch_later(1, size=1)

    answers = list(endpoint_run.converse(agent := endpoint.borrow(), uris))

    (sequence,) = endpoint.finish(cluster, agent).sequences
    (group,) = cluster.waiting.result().groups
    assert (group.group_id, answers) == (1, list(endpoint_run.ANSWERS))
    assert list(map(uri, [*group.images, *sequence.images])) == uris
    assert cluster.simulator.state.engine.generated_tokens == len("Certainly") + 1 - 4
