"""A program that compacts and starts a sub-agent, on real engines, through an update and a kill."""

import contextlib
import re
import subprocess
import sys
import time
from collections import Counter

import numpy as np
import pytest

from rolloutd.inference import metrics
from rolloutd.inference.engines.transformers.batch import Batch
from rolloutd.model.files import load_model_files
from tests.support import models, real_sglang
from tests.support.cluster import Cluster, task
from tests.support.endpoint import causes, program
from tests.support.loop import until

SHORT, LONG = 8, 300
SOLVER = f"""
from concurrent.futures import ThreadPoolExecutor

replies = []

def ask(*texts, tokens={SHORT}):
    replies.append(reply := chat(*texts, max_tokens=tokens))
    return reply

def wait_for(name):
    (HERE / f"before {{name}}").touch()
    while not (HERE / name).exists():
        time.sleep(0.02)

history = ["Plan a story about a lighthouse."]
if sys.argv[1] != "quick":
    history += [ask(*history), "Add a storm."]
    history += [ask(*history), "Sum that up."]
    compacted = [f"The plan is: {{ask(*history)}} Now write it."]
    wait_for("parallel")
    with ThreadPoolExecutor() as threads:
        aside = threads.submit(ask, "Describe a storm at sea.", tokens={LONG})
        history = [*compacted, ask(*compacted, tokens={LONG}), aside.result()[:40]]
    wait_for("last turn")
ask(*history)
record(replies=replies)
"""


def start(cluster):
    """`min_tokens` keeps each turn going until its request's `max_tokens`."""
    sampling = {"max_tokens": 1000, "min_tokens": 1000, "temperature": 0.8, "top_p": 0.9}
    agent = program(cluster.folder, SOLVER, "{prompt}")
    rows = [{"prompt": "quick"}, {"prompt": "long"}]
    spec = task(rows=rows, dataset={"epochs": 1}, group_size=1, agent=agent, sampling=sampling)
    spec["sandbox"] = False  # The program and the test signal each other with files.
    production = {"over_sample_threshold": 0, "max_staleness": None, "max_buffered_batches": 1}
    cluster.start(spec, workers=0, strategy="continuous", stall_timeout_s=400, **production)


def stored_turns(cluster):
    """The sampled tokens that Redis has of each sequence."""
    (group,) = cluster.client.get_groups([2])
    counts = [int(one.response_mask.sum()) for one in group.rollouts[0].sequences]
    return [count for count in counts if count]


def update_in_the_middle_of_two_calls(cluster, has_begun):
    changed = models.write_changed_weights(cluster.model_dir, cluster.folder / "changed", seed=1)
    cluster.batch(1, size=1)
    until((cluster.folder / "before parallel").exists, timeout=120)
    (cluster.folder / "parallel").touch()
    until(has_begun, timeout=200)
    cluster.client.update_weights(model_step=1, path=changed)
    until((cluster.folder / "before last turn").exists, timeout=300)
    return models.load(cluster.model_dir), models.load(changed)


def check(cluster, old, new):
    (rollout,) = cluster.batch(2, size=1).groups[0].rollouts
    sequences, eos = rollout.sequences, list(cluster.model.eos_ids)

    def worst_error(*by_step):
        return max(
            np.abs(
                models.forward_logprobs(model, one.prompt_ids, one.response_ids, 0.8, eos)
                - one.logprobs
            )[one.response_model_steps == step].max(initial=0)
            for one in sequences
            for step, model in enumerate(by_step)
        )

    print(f"the worst logprob is off by {(worst := worst_error(old, new)):.1e}")
    assert worst < 1e-3
    assert min(worst_error(old, old), worst_error(new, new)) > 1e-2
    assert causes(rollout) == ["", "new_conversation", "new_conversation"]
    steps = [set(sequences[i].response_model_steps[start:end]) for i, start, end in rollout.turns]
    assert steps == [{0}, {0}, {0}, {0, 1}, {0, 1}, {1}]
    turns = [sequences[i].response_ids[start:end] for i, start, end in rollout.turns]
    assert [len(turn) for turn in turns] == [SHORT] * 3 + [LONG] * 2 + [SHORT]
    assert sum(one.response_mask.sum() for one in sequences) == 4 * SHORT + 2 * LONG
    # Skipping a special token while decoding would join the bytes around it into other letters.
    special = "|".join(map(re.escape, cluster.model.tokenizer.all_special_tokens))
    texts = [re.sub(special, "", cluster.model.decode(t, special_tokens=True)) for t in turns]
    texts = [text.strip() for text in texts]
    assert Counter(texts) == Counter(reply.strip() for reply in rollout.metadata["replies"])


@pytest.mark.slow
def test_on_transformers(cluster, monkeypatch):
    advance, steps = Batch.advance, []

    def slowed(batch, *arguments):
        """From the two calls' start until the update, it decodes only 20 tokens a second."""
        if (cluster.folder / "parallel").exists() and not cluster.client.status().model_step:
            steps.append(time.sleep(0.05))
        return advance(batch, *arguments)

    monkeypatch.setattr(Batch, "advance", slowed)
    start(cluster)
    cluster.start_inference(engine="transformers")
    old, new = update_in_the_middle_of_two_calls(cluster, lambda: len(steps) > 20)
    (cluster.folder / "last turn").touch()

    check(cluster, old, new)


@pytest.mark.sglang
def test_on_sglang_and_another_node_finishes_it(loop, tmp_path, redis_url):
    path = real_sglang.small_model()
    cluster = Cluster(loop, tmp_path, redis_url, path, load_model_files(str(path)))
    with real_sglang.serving(tmp_path / "sglang.log") as url, contextlib.closing(cluster):
        start(cluster)
        config = cluster.write_config(inference={"urls": [url], "startup_timeout_s": 400})
        with subprocess.Popen([sys.executable, "-m", "rolloutd", "inference", config]) as node:
            try:
                old, new = update_in_the_middle_of_two_calls(
                    cluster, lambda: len(stored_turns(cluster)) == 3
                )
                until(lambda: stored_turns(cluster) == [3 * SHORT, LONG, LONG])
            finally:
                node.kill()
        (cluster.folder / "last turn").touch()
        before = sampled_here()
        cluster.start_inference(urls=[url])

        check(cluster, old, new)
        assert sampled_here() - before == SHORT


def sampled_here():
    """By the inference services in this process."""
    samples = metrics.TOKENS.collect()[0].samples
    return sum(sample.value for sample in samples if sample.name.endswith("_total"))
