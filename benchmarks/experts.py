"""The buffer's memory with routed experts, which make a group a hundred times as large."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import rolloutd
from benchmarks.report import Row, duration, megabytes, run
from benchmarks.rig import EXPERTS_PER_TOKEN, Layout, Rig, open_rig

_LAYERS, _TOP_K, _EXPERTS = 60, 8, 128
_PROMPT_TOKENS, _RESPONSE_TOKENS, _GROUP_SIZE = 512, 4_096, 8
_GROUP_BYTES = _GROUP_SIZE * (_PROMPT_TOKENS + _RESPONSE_TOKENS) * _LAYERS * _TOP_K
_NO_BOUND = {"max_staleness": None}
_REDIS = "--appendonly no"
_LIMIT_MB = 200


def saving() -> Iterator[Row]:
    group = _group()
    for size in 0.5e9, 5e9:
        with open_rig(Layout(_NO_BOUND, redis=_REDIS)) as rig:
            idle = rig.memory("buffer")
            for _ in range(round(size / _GROUP_BYTES)):
                rig.buffer.put_groups([group])
            saved = rig.watch(partial(rig.buffer.save, "bench"))
            rig.buffer.start(fresh=True)
            resumed = rig.watch(partial(rig.buffer.resume, "bench", replace=True))
            _check(rig, group)
        for name, own in ("Save", saved), ("Resume", resumed):
            yield _over_idle(f"{name} {size / 1e9:g} GB", own.seconds, own.peak, idle)


def continuing() -> Iterator[Row]:
    """A new inference service takes over interrupted groups, so all their bytes go out to it."""
    groups, tokens = 24, 2_000
    layers = _LAYERS * _TOP_K // EXPERTS_PER_TOKEN  # This gives a token the same number of bytes.
    layout = Layout(
        _NO_BOUND,
        task={"return_routed_experts": True, "sampling": {"max_tokens": tokens + 1}},
        prompt_tokens=_PROMPT_TOKENS,
        engines=1,
        simulator=(
            f"--enable-return-routed-experts --expert-layers {layers} --median-tokens 1000000 "
            "--speedup 100"
        ),
        redis=_REDIS,
    )
    with open_rig(layout) as rig, ThreadPoolExecutor(1) as pool:
        idle, held = rig.memory("buffer"), groups * _GROUP_SIZE * tokens
        rig.set_faults(hold_all_at=tokens)
        call = pool.submit(rig.buffer.produce_batch, batch_size=groups, train_step=1)
        rig.until(lambda: rig.generated_tokens() >= held)
        rig.buffer.pause_produce()
        rig.set_faults()
        rig.restart_inference()
        rig.buffer.continue_produce()
        own = rig.watch(call.result)
        if (again := rig.generated_tokens() - call.result().trainable_tokens) > 0:
            raise RuntimeError(f"{again} tokens were generated twice")
    size = groups * _GROUP_SIZE * (_PROMPT_TOKENS + tokens) * _LAYERS * _TOP_K
    yield _over_idle(f"Continue and deliver {megabytes(size)}", own.seconds, own.peak, idle)


def _group() -> rolloutd.Group:
    random, rows = np.random.default_rng(1), _PROMPT_TOKENS + _RESPONSE_TOKENS - 1
    rollouts = [
        rolloutd.Rollout(
            response_ids=np.ones(_RESPONSE_TOKENS, np.int32),
            logprobs=np.zeros(_RESPONSE_TOKENS, np.float32),
            routed_experts=random.integers(_EXPERTS, size=(rows, _LAYERS, _TOP_K), dtype=np.uint8),
            model_step=0,
        )
        for _ in range(_GROUP_SIZE)
    ]
    return rolloutd.Group(prompt_ids=np.ones(_PROMPT_TOKENS, np.int32), rollouts=rollouts)


def _check(rig: Rig, put: rolloutd.Group) -> None:
    (got,) = rig.buffer.produce_batch(batch_size=1, train_step=1).groups
    for before, after in zip(put.rollouts, got.rollouts, strict=True):
        np.testing.assert_array_equal(before.routed_experts, after.routed_experts)


def _over_idle(name: str, seconds: float, peak: int, idle: int) -> Row:
    measured = f"{megabytes(peak)} at the peak, in {duration(seconds)}"
    return Row(
        name, measured, f"idle: {megabytes(idle)}", (peak - idle) / 1e6, _LIMIT_MB, " MB more"
    )


if __name__ == "__main__":
    run(saving, continuing)
