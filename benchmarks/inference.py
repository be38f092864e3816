"""What the services cost while simulated engines generate."""

import gc
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import uvloop
from tokenizers import Tokenizer

import rolloutd
from benchmarks import inference_floor
from benchmarks.report import Row, duration, run, timed
from benchmarks.rig import Layout, open_rig

_PROMPT_TOKENS, _RESPONSE_TOKENS = 512, 2_048
_ENDLESS = "--median-tokens 1000000 --max-total-tokens 100000000"
_NO_BOUND = {"max_staleness": None}


def in_flight() -> Iterator[Row]:
    engines, rollouts = 4, 4_096
    each = rollouts // engines
    layout = Layout(
        _NO_BOUND,
        task={"sampling": {"max_tokens": _RESPONSE_TOKENS}},
        inference={"max_concurrency": each},
        prompt_tokens=_PROMPT_TOKENS,
        engines=engines,
        simulator=f"{_ENDLESS} --max-running-requests {each} --speedup 6",
    )
    bodies = inference_floor.request_bodies(rollouts, _PROMPT_TOKENS, _RESPONSE_TOKENS)
    gc.disable()  # It would slow the floor down, and find nothing.
    with open_rig(layout) as rig, ThreadPoolExecutor(1) as pool:
        before = rig.cpu_s("inference")
        rig.set_faults(hold_all_at=1)  # Otherwise the first might end before the last have begun.
        call = pool.submit(rig.buffer.produce_batch, batch_size=rollouts // 8, train_step=1)
        rig.until(lambda: rig.generated_tokens() == rollouts)
        rig.set_faults()
        tokens = call.result().trainable_tokens
        own = (rig.cpu_s("inference") - before) / tokens
        floor = uvloop.run(inference_floor.fetch_all(rig.urls, bodies))
    gc.enable()
    name = "An inference service's CPU a token, with 4,096 in flight"
    yield Row(name, _micro(own), f"floor: {_micro(floor)}", own / floor, 3)


def pause() -> Iterator[Row]:
    """Each has about 1,000 tokens by then. A speedup would add a backlog of tokens to parse."""
    rollouts, max_tokens, run_s = 1_024, 16_000, 18
    layout = Layout(
        _NO_BOUND,
        task={"sampling": {"max_tokens": max_tokens}},
        prompt_tokens=_PROMPT_TOKENS,
        engines=4,
        simulator=_ENDLESS,
    )
    bodies = inference_floor.request_bodies(rollouts, _PROMPT_TOKENS, max_tokens)
    own, floor = [], []
    with open_rig(layout) as rig, ThreadPoolExecutor(1) as pool:
        for _ in range(3):
            floor.append(uvloop.run(inference_floor.abort_all(rig.urls, bodies, run_s)))
            call = pool.submit(rig.buffer.produce_batch, batch_size=rollouts // 8, train_step=1)
            time.sleep(run_s)
            own.append(timed(rig.buffer.pause_produce))
            rig.buffer.start(fresh=True)
            if not isinstance(call.exception(), rolloutd.Conflict):
                raise RuntimeError("the rollouts ended before the pause")
            rig.buffer.continue_produce()
    own_s, floor_s = median(own), median(floor)
    against = f"the engines: {duration(floor_s)}"
    yield Row("Pause 1,024 rollouts", duration(own_s), against, own_s - floor_s, 0.5, " s more")


def wake() -> Iterator[Row]:
    """The judge's reward is the time at which it ran."""
    layout = Layout(
        _NO_BOUND,
        task={"judge": "clock:now"},
        files={"clock.py": "import time\ndef now(context): return time.time()"},
        prompt_tokens=_PROMPT_TOKENS,
        engines=1,
        simulator="--speedup 100",
    )
    waits = []
    with open_rig(layout) as rig:
        for batch in rig.buffer.batches(4, last_step=50):
            awake = time.time()
            waits.append(awake - max(r.reward or 0 for g in batch.groups for r in g.rollouts))
    name = "From the last reward to the trainer, for 4 groups of 8"
    yield Row(name, f"slowest of 50: {duration(max(waits))}", "", 1000 * median(waits), 20, " ms")


def services() -> Iterator[Row]:
    """With no speedup, so that running rollouts are stored as often as in a real run."""
    few, many = _cpu_a_token(1), _cpu_a_token(10)
    for name, own in many.items():
        label = f"10 inference services: {name} CPU a token"
        yield Row(label, _micro(own), f"1 service: {_micro(few[name])}", own / few[name], 1.1)
    own, floor = many["inference"], _paced_floor()
    yield Row(
        "... an inference service's", _micro(own), f"floor: {_micro(floor)}", own * 1e6, 3, " µs"
    )


def _cpu_a_token(count: int) -> dict[str, float]:
    layout = Layout(
        _NO_BOUND | {"strategy": "continuous"},
        prompt_tokens=150,
        engines=count,
        services=count,
    )
    with open_rig(layout) as rig:
        marks = [
            (rig.generated_tokens(), {n: rig.cpu_s(n) for n in ("buffer", "redis", "inference")})
            for _ in rig.buffer.batches(32 * count, last_step=5)
        ]
    (tokens, cpu), (last_tokens, last_cpu) = marks[0], marks[-1]
    return {name: (last_cpu[name] - cpu[name]) / (last_tokens - tokens) for name in cpu}


def _paced_floor() -> float:
    """At an engine's real pace, each chunk wakes a process whose caches have gone cold."""
    bodies = inference_floor.request_bodies(1_024, 150, max_tokens=4_096)
    with open_rig(Layout(_NO_BOUND, prompt_tokens=1, prompts=1, engines=1)) as rig:
        tokenizer = Tokenizer.from_file(str(rig.folder / "model" / "tokenizer.json"))
        return uvloop.run(inference_floor.keep_busy(rig.urls[0], bodies, tokenizer))


def _micro(seconds: float) -> str:
    return f"{seconds * 1e6:.2f} µs"


if __name__ == "__main__":
    run(in_flight, pause, wake, services)
