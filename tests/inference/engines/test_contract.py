"""What every engine does alike. Each test runs on the real SGLang, the real vLLM and transformers.

The reference is always a separate forward pass in this process.
"""

import asyncio
import contextlib
import os
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoProcessor, DynamicCache, Qwen2_5_VLProcessor

from rolloutd.config.task import Sampling
from rolloutd.errors import SetupError
from rolloutd.inference.engines.base import MIXED, ContextFull, Refused, Request
from rolloutd.inference.engines.selection import select_engines
from rolloutd.inference.interrupt import Interrupt
from rolloutd.inference.teacher.pool import open_teachers
from rolloutd.inference.workers.worker import Worker
from rolloutd.model.files import load_model_files
from rolloutd.system.aio import wait_for_event
from tests.cli.test_doctor import examine
from tests.images.test_exactness import ROWS as ROWS_WITH_IMAGES
from tests.support import adapters, distillation, long_agents, models, updates, vision, wrappers
from tests.support.cluster import Cluster, outside_group, rollouts_of, task
from tests.support.loop import until
from tests.support.servers import (
    API_KEY,
    CACHE_BLOCK,
    MASKED,
    SGLANG,
    START_TIMEOUT_S,
    TRANSFORMERS,
    VLLM,
    launching,
)

every_engine = pytest.mark.parametrize("kind", [TRANSFORMERS, SGLANG, VLLM])
every_server = pytest.mark.parametrize("kind", [SGLANG, VLLM])
needs_seeds_and_masks = pytest.mark.skipif(
    os.environ.get("SGLANG_VERSION", "").startswith("0.5"), reason="SGLang 0.5 has neither"
)

PROMPT = list(range(50, 90))
TOKENS = 560  # Three breaks take 128 tokens each at most, and the rest must still be streamed.
LONG = {"max_tokens": TOKENS, "min_tokens": TOKENS, "temperature": 0.7}


def start(cluster, inference, spec, **production):
    production = {"stall_timeout_s": START_TIMEOUT_S, "max_staleness": None} | production
    cluster.start(spec, workers=0, inference=inference, **production)
    cluster.start_inference(**inference)
    cluster.until_ready(1, timeout=START_TIMEOUT_S)
    return cluster.client


class Driver:
    """Calls an engine with no service around it."""

    def __init__(self, cluster, inference):
        cluster.configure(inference=inference)
        [self.engine] = select_engines(cluster.config(), cluster.model)
        self.call = cluster.loop.run
        cluster.services.append(cluster.loop.start(self.engine.run()))
        self.info = self.call(self.engine.probe())

    def load(self, path, version):
        self.call(self.engine.clear())
        self.call(self.engine.load(str(path), version))

    def chunks(self, tokens, ids=PROMPT, least=0, seed=None, **sampling):
        request, chunks = Request(ids, len(PROMPT), Sampling(**sampling), tokens, least, seed), []
        self.call(self.engine.generate(request, chunks.append))
        return chunks

    def ids(self, *arguments, **options):
        return [token for chunk in self.chunks(*arguments, **options) for token in chunk.ids]


@pytest.fixture
def driver(cluster, servers, kind):
    driver = Driver(cluster, servers.settings(kind))
    driver.load(cluster.model_dir, "0.first")
    return driver


@every_engine
@needs_seeds_and_masks
def test_a_request_ends_where_it_should_and_can_be_continued(driver, cluster):
    [greedy] = driver.chunks(8, temperature=0)
    reference = models.forward_logprobs(models.load(cluster.model_dir), PROMPT, greedy.ids)
    assert (len(greedy.ids), greedy.finish, greedy.versions) == (8, "length", {"0.first"})
    assert greedy.logprobs == pytest.approx(reference, abs=1e-3)
    assert driver.ids(8, top_k=1) == greedy.ids

    stop = {"temperature": 0, "stop_token_ids": greedy.ids[:1]}
    [stopped] = driver.chunks(1, **stop)
    assert (stopped.ids, stopped.finish) == (greedy.ids[:1], "stop"), "a stop beats the length"
    assert greedy.ids[0] not in driver.ids(3, least=3, **stop)

    whole = driver.ids(100, least=100, seed=7)
    assert driver.ids(50, PROMPT + whole[:50], least=50, seed=7) == whole[50:]
    assert driver.ids(100, least=100, seed=8) != whole

    free = driver.ids(100, seed=7)
    place = next(place for place, token in enumerate(free) if token >= models.FIRST_WORD + 10)
    [stopped] = driver.chunks(100, seed=7, stop=[cluster.model.decode(free[place : place + 1])])
    assert (stopped.ids, stopped.finish) == (free[: place + 1], "stop")


@every_engine
def test_an_abort_ends_only_the_requests_that_it_names_and_brings_their_tokens(driver):
    engine, named = driver.engine, Request(PROMPT, len(PROMPT), Sampling(), 700, 700)
    other = replace(named, max_new_tokens=300, min_new_tokens=300, request_id="f" * 32)

    async def run():
        chunks, others, begun = [], [], asyncio.Event()

        async def abort():
            await begun.wait()
            await engine.abort([])
            await engine.abort([named.request_id])

        await asyncio.gather(
            engine.generate(named, lambda chunk: (chunks.append(chunk), begun.set())),
            engine.generate(other, others.append),
            abort(),
        )
        return chunks, others

    chunks, others = driver.call(run())

    assert [chunk.finish for chunk in chunks] == [None] * (len(chunks) - 1) + ["abort"]
    assert all(len(chunk.ids) == len(chunk.logprobs) for chunk in chunks)
    assert 0 < sum(len(chunk.ids) for chunk in chunks) < 700
    assert (sum(len(chunk.ids) for chunk in others), others[-1].finish) == (300, "length")


@every_engine
def test_scores_checksums_and_labels_follow_the_weights(driver, cluster):
    engine, call = driver.engine, driver.call
    changed = models.write_changed_weights(cluster.model_dir, cluster.folder / "changed", seed=1)
    (empty := cluster.folder / "empty").mkdir()
    checksums = [call(engine.checksum())]

    for version, path in ("1.other", changed), ("2.again", cluster.model_dir):
        driver.load(path, version)
        with pytest.raises(Refused):
            driver.load(empty, MIXED)

        expected = models.forward_logprobs(models.load(path), PROMPT[:1], PROMPT[1:])
        assert call(engine.score(PROMPT)) == pytest.approx(expected, abs=1e-3)
        assert call(engine.probe()).version == version
        checksums.append(call(engine.checksum()))
    assert checksums[0] == checksums[2] != checksums[1]


@every_server
def test_a_server_tells_its_kind_its_context_and_what_it_had_cached(driver, kind):
    longest = [50] * (driver.info.max_length - 2)
    assert driver.engine.kind.lower() == kind
    assert len(driver.ids(1, longest)) == 1
    with pytest.raises(ContextFull):
        driver.ids(1, [50] * 1024)

    cached = [driver.chunks(tokens, least=tokens)[-1].cached_tokens for tokens in (1, 1, 130)]
    driver.call(driver.engine.clear())
    cached.append(driver.chunks(1)[-1].cached_tokens)

    hit = (len(PROMPT) - 1) // CACHE_BLOCK[kind] * CACHE_BLOCK[kind]
    assert cached[1:] == [hit, hit, 0]


@every_server
def test_a_load_alone_reserves_nothing(driver, cluster, servers, kind):
    assert driver.call(Driver(cluster, servers.settings(kind)).engine.reserve(by_force=False))


@every_server
def test_a_reserved_server_is_kept_from_others_until_its_service_stops(
    driver, cluster, servers, kind
):
    first, second, call = driver.engine, Driver(cluster, servers.settings(kind)).engine, driver.call

    assert call(first.reserve(by_force=False))
    driver.load(cluster.model_dir, "1.next")

    assert not call(second.reserve(by_force=False))
    assert call(second.probe()).version == "1.next"
    assert driver.chunks(1)[0].versions == {"1.next"}
    cluster.services.pop(0).stop()
    assert call(second.reserve(by_force=False))


def through_updates(cluster, monkeypatch, inference, sampling, ways, rows=1, **production):
    """Gives a batch whose every rollout was aborted in mid-request before each of the updates."""
    generate, waiting = Worker.generate, []

    async def break_off(worker, request, version, take, interrupt):
        if int(version.partition(".")[0]) == len(ways):
            return await generate(worker, request, version, take, interrupt)
        own, closed = Interrupt(), asyncio.Event()
        await generate(worker, request, version, lambda chunk: (take(chunk), own.set()), own)
        waiting.append(version)
        with interrupt.calling(closed.set):
            return await wait_for_event(closed, START_TIMEOUT_S)

    monkeypatch.setattr(Worker, "generate", break_off)
    spec = task(rows=rows, dataset={"epochs": 1}, sampling=sampling)
    buffer = start(cluster, inference, spec, strategy="continuous", **production)
    groups = rows if isinstance(rows, int) else len(rows)
    buffer.put_groups([outside_group() for _ in ways])
    for step in range(1, len(ways) + 1):
        cluster.batch(step, size=1)
    for step, way in enumerate(ways, 1):
        until(lambda step=step: len(waiting) == 2 * groups * step, START_TIMEOUT_S)
        assert not buffer.update_weights(model_step=step, **way).failed_workers
    batch = cluster.batch(len(ways) + 1, size=groups)
    steps = [set(rollout.response_model_steps) for rollout in rollouts_of(batch)]
    assert steps == [set(range(len(ways) + 1))] * 2 * groups
    return batch


@every_engine
def test_logprobs_are_exact_across_updates_by_folder_broadcast_and_delta(
    cluster, servers, monkeypatch, kind
):
    by_step = {step: wrappers.changed(cluster.model_dir, step).eval() for step in (1, 2, 3)}
    by_step[0], deltas = (
        models.load(cluster.model_dir),
        {"path": cluster.folder / "d", "delta": True},
    )
    ways = [
        {"model": by_step[1], "path": cluster.folder / "1"},
        {"model": by_step[2]},
        {"model": by_step[3], **deltas},
    ]

    batch = through_updates(cluster, monkeypatch, servers.settings(kind), LONG, ways)

    worst = models.worst_logprob_error(batch.groups, by_step, 0.7, [models.EOS])
    print(f"the worst logprob is off by {worst:.1e}")
    assert worst < 1e-3
    for step in 1, 2, 3:
        late = by_step | {step: by_step[step - 1]}
        assert models.worst_logprob_error(batch.groups, late, 0.7, [models.EOS]) > 1e-2

    by_step[3].model.norm.weight.data *= 1.5  # A client's first delta was a whole copy.
    result = cluster.client.update_weights(model_step=4, model=by_step[3], **deltas)
    assert (result.bytes_sent < 20_000, result.check_gap < 1e-3) == (True, True)


@torch.inference_mode()
def worst_error_over_masks(sequence, by_step):
    """Each mask must also be the likeliest ids, as many as top-k and top-p leave."""
    ids = torch.tensor(np.concatenate([sequence.prompt_ids, sequence.response_ids])).long()
    logits = {step: model(ids[None, :-1]).logits[0, -TOKENS:] for step, model in by_step.items()}
    errors = []
    for place, mask in enumerate(sequence.columns["sampling_mask"].tolist()):
        own = logits[sequence.response_model_steps[place]][place].double() / 0.7
        own[models.EOS] = -torch.inf
        assert own[mask].min() > own.topk(len(mask)).values[-1] - 1e-3
        expected = own[sequence.response_ids[place]] - own[mask].logsumexp(0)
        errors.append(abs(float(expected) - sequence.logprobs[place]))
    return max(errors)


@every_engine
@needs_seeds_and_masks
def test_logprobs_are_exact_over_a_kept_mask_across_adapters(cluster, servers, monkeypatch, kind):
    by_step = {step: adapters.adapted(cluster.model_dir, step) for step in (1, 2)}
    by_step[0] = models.load(cluster.model_dir)
    ways = [{"model": by_step[1], "path": cluster.folder / "1"}, {"model": by_step[2]}]
    sampling = LONG | MASKED | {"top_p": 0.3}

    batch = through_updates(cluster, monkeypatch, servers.settings(kind, lora=True), sampling, ways)

    for [sequence] in (rollout.sequences for rollout in rollouts_of(batch)):
        sizes = sequence.columns["sampling_mask"].lengths
        assert sizes.min() < sizes.max() <= 20, (
            "top-p leaves out more at some places than at others"
        )
        worst = worst_error_over_masks(sequence, by_step)
        print(f"the worst logprob is off by {worst:.1e}")
        assert worst < 1e-3


@every_engine
@needs_seeds_and_masks
def test_each_way_of_sending_an_adapter_gives_pefts_logprobs(cluster, servers, kind):
    every_id = {"keep_mask": True, "top_k": models.VOCAB_SIZE}
    start(cluster, servers.settings(kind, lora=True), task(sampling={"max_tokens": 5} | every_id))

    adapters.send_adapters(cluster)


@every_engine
def test_logprobs_are_exact_with_images_on_an_engine_that_the_service_launches(
    loop, tmp_path, redis_url, model_dir, monkeypatch, kind
):
    parts = classmethod(lambda _: ["image_processor", "tokenizer"])  # Videos need torchvision.
    monkeypatch.setattr(Qwen2_5_VLProcessor, "get_attributes", parts)
    path = vision.write_qwen(tmp_path / "model", model_dir)
    changed = vision.write_changed_weights(path, tmp_path / "changed")
    sampling = {"max_tokens": 300, "min_tokens": 300, "temperature": 0.7}
    cluster = Cluster(loop, tmp_path, redis_url, path, load_model_files(str(path)))
    with contextlib.closing(cluster):
        inference, ways = launching(kind) | {"admin_api_key": None}, [{"path": changed}]
        batch = through_updates(cluster, monkeypatch, inference, sampling, ways, ROWS_WITH_IMAGES)

    old, new, tensors = vision.load(path), vision.load(changed), batch.padded(advantages=None)
    reference = AutoProcessor.from_pretrained(path), [models.EOS], 0.7
    worst = vision.worst_logprob_error(tensors, {0: old, 1: new}, *reference)
    print(f"the worst logprob is off by {worst:.1e}")
    assert worst < 1e-3
    assert vision.worst_logprob_error(tensors, {0: old, 1: old}, *reference) > 1e-2


@every_engine
def test_a_wrapped_model_arrives_whole_or_is_refused_also_while_gpus_are_shared(
    cluster, servers, kind
):
    buffer = start(cluster, servers.settings(kind), task(sampling={"max_tokens": 5}))
    updates.send_wrapped_models(cluster, wrappers.ddp)
    updates.send_what_would_not_load(cluster)

    for path in None, cluster.folder / "shared":
        step = buffer.status().train_step
        model = wrappers.changed(cluster.model_dir, step).eval()
        with warnings.catch_warnings(action="ignore"):  # There is nothing to free on a CPU.
            buffer.release_memory()
        buffer.restore_memory(["weights"])
        buffer.update_weights(model_step=step, model=model, path=path)
        buffer.restore_memory()
        updates.assert_serves(cluster, step, model)


@torch.inference_mode()
def carried_logprobs(by_step, sequence, block):
    """Each step's model goes on from the whole blocks of the earlier models' cache."""
    ids = torch.tensor(np.concatenate([sequence.prompt_ids, sequence.response_ids])).long()
    cache, end, found = DynamicCache(), len(sequence.prompt_ids), []
    for step, count in zip(
        *np.unique(sequence.response_model_steps, return_counts=True), strict=True
    ):
        kept = min(cache.get_seq_length(), (end - 1) // block * block)
        if surplus := cache.get_seq_length() - kept:
            cache.crop(-surplus)
        end += count
        logits = by_step[step](ids[None, kept : end - 1], cache=cache).logits[0, -count:]
        logits[:, models.EOS] = -torch.inf
        found += (logits / 0.7).log_softmax(-1).gather(-1, ids[end - count : end, None]).tolist()
    return np.ravel(found)


@every_server
def test_with_keep_cache_a_reference_that_carries_its_cache_gives_the_logprobs(
    cluster, servers, monkeypatch, kind
):
    by_step = {step: wrappers.changed(cluster.model_dir, step).eval() for step in (1, 2)}
    by_step[0] = models.load(cluster.model_dir)
    ways = [{"model": by_step[1], "path": cluster.folder / "1"}, {"model": by_step[2]}]
    rows, production = [{"prompt": PROMPT}], {"keep_cache": True, "max_staleness": 4}

    batch = through_updates(
        cluster, monkeypatch, servers.settings(kind), LONG, ways, rows, **production
    )

    for [sequence] in (rollout.sequences for rollout in rollouts_of(batch)):
        expected = carried_logprobs(by_step, sequence, CACHE_BLOCK[kind])
        assert abs(sequence.logprobs - expected).max() < 1e-3
    assert models.worst_logprob_error(batch.groups, by_step, 0.7, [models.EOS]) > 1e-2


@every_server
def test_a_teachers_logprobs_match_its_forward_pass_in_every_turn(driver, cluster, servers, kind):
    teacher_dir = models.write_model(cluster.folder / "teacher", seed=1)
    driver.load(teacher_dir, "teacher")
    spec = task(
        agent={"name": "multi_turn", "options": {"environment": "plugins:says_again", "turns": 3}},
        sampling={"max_tokens": 200, "stop_token_ids": list(range(3, 323, 8))},
        teacher={"urls": servers.settings(kind)["urls"], "top_k": 5, "api_key": API_KEY},
    )
    start(cluster, launching("transformers"), spec)

    rollouts = rollouts_of(cluster.batch(1))

    teacher = models.load(teacher_dir)
    assert max(len(rollout.turns) for rollout in rollouts) == 3
    for [sequence] in (rollout.sequences for rollout in rollouts):
        expected = models.forward_logprobs(teacher, sequence.prompt_ids, sequence.response_ids)
        errors = sequence.columns["teacher_logprobs"] - expected * sequence.response_mask
        assert abs(errors).max() < 1e-3
        assert distillation.top_error(teacher, sequence, "teacher_") < 1e-3

    larger = load_model_files(str(vision.write_smolvlm(cluster.folder / "larger", teacher_dir)))

    async def teach_another_student():
        async with open_teachers(cluster.config(), larger, lambda: None) as teachers:
            await teachers["sums"].servers[0].run()

    with pytest.raises(SetupError, match="another vocabulary"):
        cluster.loop.run(teach_another_student())


@every_engine
def test_top_logprobs_are_the_likeliest_after_temperature(cluster, servers, kind):
    sampling = {"max_tokens": 140, "temperature": 0.7, "top_logprobs": 3}
    start(cluster, servers.settings(kind), task(sampling=sampling))

    for [sequence] in (rollout.sequences for rollout in rollouts_of(cluster.batch(1))):
        assert distillation.top_error(models.load(cluster.model_dir), sequence, "", 0.7) < 1e-3


@every_server
@pytest.mark.parametrize("max_concurrency", [None, 64])
def test_agents_find_their_turns_cached_unless_a_fixed_number_crowds_them(
    cluster, servers, kind, max_concurrency
):
    inference = servers.settings(kind) | {"max_concurrency": max_concurrency}
    buffer = start(cluster, inference, long_agents.TASK)

    share = long_agents.share_of_earlier_tokens_cached(cluster)

    print(f"with max_concurrency {max_concurrency}, {share:.0%} of earlier tokens were cached")
    assert share < 0.5 if max_concurrency else share > 0.8
    assert buffer.status().workers[0].kv_cache_tokens == long_agents.MEMORY_TOKENS


@every_engine
def test_the_first_and_the_last_id_of_the_vocabulary_are_scored(driver, cluster):
    ids = [*PROMPT, models.VOCAB_SIZE - 1, 0, models.VOCAB_SIZE - 1, 7]

    scores = driver.call(driver.engine.score(ids))

    reference = models.forward_logprobs(models.load(cluster.model_dir), ids[:1], ids[1:])
    assert scores == pytest.approx(reference, abs=1e-3)


@every_engine
@pytest.mark.parametrize("lora", [False, True])
def test_the_doctor_finds_nothing_wrong(cluster, servers, kind, lora):
    cluster.configure(
        task(sampling=MASKED if lora else {}), inference=servers.settings(kind, lora=lora)
    )

    findings = examine(cluster)

    findings.pop("gpus")  # It is skipped for an attached server.
    assert {name: one.detail for name, one in findings.items() if one.result != "ok"} == {}
