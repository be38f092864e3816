"""`examples/two_roles`, with the tiny model in the real one's place."""

import shutil

import pytest
import yaml

from tests.project.test_examples import EXAMPLES
from tests.trainer.test_training import logged, start, train_here


@pytest.mark.slow
def test_the_trainer_takes_a_step_and_logs_each_role(cluster):
    for name in "game.py", "topics.csv":
        shutil.copy(EXAMPLES / "two_roles" / name, cluster.folder)
    written = yaml.safe_load((EXAMPLES / "two_roles/run.yaml").read_text())
    start(cluster, *written["tasks"])

    out = train_here(cluster, **written["train"] | {"steps": 1})

    assert [len(logged(out, f"batch/role_rewards_mean/{r}")) for r in ("asker", "answerer")] == [
        1,
        1,
    ]
    assert logged(out, "train/sampler_gap")[0][1] < 1e-4
