"""HOSTS_DATASET names a JSONL file of questions to train on, in place of the example's sums."""

import os
import re
import shutil
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.hosts import network
from tests.hosts.site import NAMES, NODES, Site
from tests.support import models, real_sglang
from tests.support.loop import until
from tests.support.torchrun import TRAINER, read_log

pytestmark = pytest.mark.hosts

STEPS, BATCH_SIZE = 8, 4


@pytest.fixture
def site(tmp_path):
    try:
        with network.hosts(*NAMES) as hosts, Site(hosts, tmp_path) as site:
            yield site
    except network.Unavailable as reason:
        pytest.skip(f"cannot make hosts here: {reason}")


def test_a_trainer_that_calls_the_buffer_on_loopback_still_reaches_the_workers(site, model_dir):
    """This is where a trainer stands under Compose."""
    task = {"dataset": str(TRAINER.with_name("train.jsonl")), "sampling": {"max_tokens": 4}}
    site.up({"model": str(model_dir), "inference": {"engine": "transformers"}, "tasks": [task]})
    trainer = f"""
        import pytest, rolloutd, transformers

        model = transformers.AutoModelForCausalLM.from_pretrained("{model_dir}")
        with rolloutd.Client("127.0.0.1:50051") as buffer:
            buffer.produce_batch(batch_size=2, train_step=1)
            with pytest.raises(rolloutd.WeightsRejected, match="cannot reach the trainer.*host="):
                buffer.update_weights(model_step=1, model=model, host="127.0.0.1", timeout=60)
            result = buffer.update_weights(model_step=1, model=model, timeout=60)
            assert len(result.confirmed_workers) == 2
    """

    assert site.start("buffer", sys.executable, "-c", textwrap.dedent(trainer)).wait(300) == 0

    assert site.proxy.requests == []
    stock = "import urllib.request as u; u.urlopen('http://buffer:8000/readyz')"
    assert site.start("trainer", sys.executable, "-c", stock).wait(60) == 1
    assert site.proxy.requests == ["GET http://buffer:8000/readyz HTTP/1.1"]


def test_the_example_trains_by_folder_and_by_broadcast_through_lost_links(site, tmp_path):
    model, out = real_sglang.small_model(), tmp_path / "out"
    site.up(config_for(model, tmp_path))
    node = site.hosts[NODES[1]]

    def keep_weights():
        for marker in out.glob("checkpoints/step-*/complete"):
            if not (kept := tmp_path / marker.parent.name).exists():
                shutil.copytree(marker.parent, kept, copy_function=os.link)

    def wait(condition):
        def holds():
            assert trainer.poll() in (None, 0)
            keep_weights()
            return condition(site.status())

        until(holds, timeout=900)

    def is_generating():
        metrics = site.get(node.name, 8001, "/metrics")
        return float(re.search(r"^rolloutd_worker_requests{.*} (\S+)", metrics, re.M)[1]) > 0

    for last, flags in (STEPS // 2, []), (STEPS, ["--broadcast"]):
        trainer = site.start(
            *("trainer", sys.executable, TRAINER, "--address", "buffer:50051", "--out", out),
            *("--model", model, "--init-method", f"file://{tmp_path}/ranks-{last}", *flags),
            *("--steps", last, "--batch-size", BATCH_SIZE, "--save-every", 1, "--eval-every", 0),
            RANK="0",
            WORLD_SIZE="1",
        )
        wait(lambda status, last=last: status["model_step"] > last - STEPS // 2 and is_generating())
        node.set_link(up=False)
        wait(lambda status: len(status["workers"]) == 1)
        node.set_link(up=True)
        wait(lambda _, trainer=trainer: trainer.poll() == 0)
        wait(lambda s: [w["weights_version"] for w in s["workers"]] == [s["weights_version"]] * 2)

    delivered = [row for entry in read_log(out, 0).values() for _, row in entry.get("prompts", [])]
    assert sorted(delivered) == list(range(STEPS * BATCH_SIZE))
    groups = exported(tmp_path / "batches")
    steps = {int(step) for group in groups for step in group.rollouts[0].response_model_steps}
    assert len(groups) == 2 * len(delivered)
    assert max(steps) > STEPS // 2, "some tokens are from weights that came by broadcast"
    by_step = {step: models.load(tmp_path / f"step-{step}" if step else model) for step in steps}
    error = models.worst_logprob_error(groups, by_step)
    print(f"{len(groups)} rollouts, from steps {sorted(steps)}; worst logprob error {error:.1e}")
    assert error < 1e-3
    stale = by_step | {max(steps): by_step[sorted(steps)[-2]]}
    latest = [g for g in groups if max(steps) in g.rollouts[0].response_model_steps]
    assert models.worst_logprob_error(latest, stale) > 1e-2
    assert site.proxy.requests == []


def config_for(model, folder):
    source = Path(os.environ.get("HOSTS_DATASET") or TRAINER.with_name("train.jsonl"))
    rows = source.read_text().splitlines(keepends=True)[: STEPS * BATCH_SIZE]
    (folder / "rows.jsonl").write_text("".join(rows))
    shutil.copy(Path(models.__file__).with_name("plugins.py"), folder)
    # So small a model solves next to nothing. The second judge gives it something to learn.
    judges = {"math": {"judge": "math"}, "odd": {"judge": "plugins:first_rollout_wins"}}
    return {
        "model": str(model),
        "export": {"dir": str(folder / "batches")},
        "inference": {
            "engine": "sglang",
            "sglang_command": ["env", "GLOO_SOCKET_IFNAME=eth0", real_sglang.SERVE],
            "max_concurrency": 6,
        },
        "production": {"strategy": "async", "over_sample_threshold": 0.5, "lease_s": 10},
        "tasks": [
            {
                "dataset": {"path": "rows.jsonl", "epochs": 1},
                "group_size": 2,
                "sampling": {"max_tokens": 32},
                "judge": {"name": "weighted", "options": {"parts": judges}},
            }
        ],
    }


def exported(folder):
    """Each exported rollout, as a group of one."""
    rows = [row for file in folder.rglob("*.parquet") for row in pq.read_table(file).to_pylist()]
    arrays = ("response_ids", "logprobs", "response_model_steps")
    return [
        SimpleNamespace(
            prompt_ids=row["prompt_ids"],
            rollouts=[SimpleNamespace(**{name: np.array(row[name]) for name in arrays})],
        )
        for row in rows
    ]
