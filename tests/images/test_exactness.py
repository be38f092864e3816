"""A trainer's forward pass reproduces the logprobs of rollouts that saw images."""

import asyncio
import contextlib
import time

import pytest
from transformers import AutoProcessor

import rolloutd
from rolloutd.inference.engines.transformers.batch import Batch
from rolloutd.inference.engines.transformers.engine import Transformers
from rolloutd.model.files import load_model_files
from tests.project.test_docs import example
from tests.support import vision
from tests.support.cluster import Cluster, outside_group, rollouts_of, task
from tests.support.loop import until

# Qwen's processor leaves these sizes as they are. Pillow, which resizes here, rounds otherwise than
# torchvision does in SGLang, and that alone moves a logprob by 1e-3.
ONE, OTHER = vision.picture(0, (56, 56)), vision.picture(9, (56, 56))
TWO = [vision.uri(vision.picture(n, (112, 28 * n))) for n in (1, 2)]
ROWS = [
    {"question": "What is this?", "image": vision.uri(ONE)},
    {"question": "No picture."},
    {"question": "Is <image> like <image>?", "images": TWO},
]


@pytest.fixture
def cluster_of(loop, tmp_path, redis_url):
    with contextlib.ExitStack() as stack:
        yield lambda path: stack.enter_context(
            contextlib.closing(
                Cluster(loop, tmp_path, redis_url, path, load_model_files(str(path)))
            )
        )


def check_through_an_update(cluster, has_begun, tokens, rows=ROWS, **inference):
    """The weights change while every rollout is under way."""
    changed = vision.write_changed_weights(cluster.model_dir, cluster.folder / "changed")
    sampling, dataset = {"max_tokens": tokens, "min_tokens": tokens}, {"epochs": 1}
    production = {"strategy": "continuous", "max_staleness": None, "stall_timeout_s": 600}
    buffer = cluster.start(
        task(rows=rows, dataset=dataset, sampling=sampling), workers=0, **production
    )
    buffer.put_groups([outside_group()])
    cluster.batch(1, size=1)
    cluster.start_inference(**inference)
    until(has_begun, timeout=600)

    buffer.update_weights(model_step=1, path=changed)
    batch = cluster.batch(2, size=len(rows))

    assert [set(r.response_model_steps) for r in rollouts_of(batch)] == [{0, 1}] * 2 * len(rows)
    old, new, eos = vision.load(cluster.model_dir), vision.load(changed), cluster.model.eos_ids
    processor = AutoProcessor.from_pretrained(cluster.model_dir)
    longest = tokens + max(len(group.prompt_ids) for group in batch.groups)
    parts = batch.micro_batches(2 * longest, advantages=None)
    worst = max(vision.worst_logprob_error(p, {0: old, 1: new}, processor, eos) for p in parts)
    print(f"the worst logprob is off by {worst:.1e}")
    assert worst < 1e-3
    assert vision.worst_logprob_error(parts[0], {0: old, 1: old}, processor, eos) > 1e-2
    return batch, {0: old, 1: new}, processor


def on_transformers(cluster, monkeypatch, tokens=60, rows=ROWS):
    """The engine waits for all rollouts, and until the update decodes only 20 tokens a second."""
    advance, decode, steps = Batch.advance, Transformers._decode, []

    async def together(engine, sequences):
        is_due = steps or len(sequences) == 2 * len(rows)
        await (decode(engine, sequences) if is_due else asyncio.sleep(0.01))

    def slowed(batch, kept, new):
        if not cluster.client.status().model_step:
            steps.append(len(kept))
            time.sleep(0.05)
        return advance(batch, kept, new)

    monkeypatch.setattr(Batch, "advance", slowed)
    monkeypatch.setattr(Transformers, "_decode", together)
    return check_through_an_update(
        cluster, lambda: len(steps) > 2, tokens, rows, engine="transformers"
    )


@pytest.mark.parametrize("write", [vision.write_smolvlm, vision.write_qwen])
def test_on_transformers(cluster_of, monkeypatch, tmp_path, model_dir, write):
    cluster = cluster_of(write(tmp_path / "model", model_dir))

    batch, by_step, processor = on_transformers(cluster, monkeypatch)

    whole, eos = batch.padded(advantages=None), cluster.model.eos_ids
    assert vision.worst_logprob_error(whole, by_step, processor, eos) < 1e-3
    for images in whole.images:
        images[:] = [OTHER if one == ONE else one for one in images]
    assert vision.worst_logprob_error(whole, by_step, processor, eos) > 1e-2, "it sees the pixels"


@pytest.mark.sglang
def test_the_real_smolvlm_on_transformers(cluster_of, monkeypatch, tmp_path):
    cluster = cluster_of(vision.real_smolvlm(tmp_path / "model"))

    on_transformers(cluster, monkeypatch, tokens=24, rows=ROWS[:1])


def test_an_environments_images_on_transformers(cluster, processor):
    options = {"environment": "tests.support.vision:shows_a_picture"}
    sampling = {"max_tokens": 500, "stop_token_ids": list(range(3, 323, 4))}
    spec = task(rows=ROWS, agent={"name": "multi_turn", "options": options}, sampling=sampling)
    cluster.start(spec, workers=0)
    cluster.start_inference(engine="transformers")

    tensors = cluster.batch(1, size=3).padded(advantages=None)

    assert list(map(len, tensors.images)) == [3, 3, 2, 2, 4, 4]
    assert (
        vision.worst_logprob_error(tensors, {0: vision.load(cluster.model_dir)}, processor) < 1e-3
    )


def test_a_processor_with_other_settings_and_packed_tensors_are_refused(cluster, processor):
    cluster.start(task(rows=ROWS))
    batch = cluster.batch(1)
    other = AutoProcessor.from_pretrained(cluster.model_dir, do_image_splitting=False)

    with pytest.raises(rolloutd.InvalidRequest, match="another number of tokens"):
        batch.padded(advantages=None).model_inputs(other)
    with pytest.raises(rolloutd.InvalidRequest, match="needs padded"):
        batch.packed(advantages=None).model_inputs(processor)


def test_the_example_of_the_docs_runs(cluster):
    cluster.start(task(rows=ROWS, judge="plugins:length"))
    names = {"AutoProcessor": AutoProcessor, "MODEL": cluster.model_dir, "batch": cluster.batch(1)}

    exec(
        example("docs/images.md", "model_inputs"),
        names := names | {"model": vision.load(cluster.model_dir)},
    )

    assert names["logits"].shape[:2] == names["part"].input_ids.shape
