"""Twenty minutes of `continuous`, with a judge, a filter, weight updates and checkpoints."""

import shutil
import time
from collections import defaultdict
from collections.abc import Iterator

import redis

from benchmarks.report import Row, run
from benchmarks.rig import Layout, Rig, open_rig

_QUARTER_S = 300
_LAYOUT = Layout(
    # The history of steps is bounded too, but its usual 1,000 would take longer to fill.
    {"strategy": "continuous", "max_staleness": 2, "history_steps": 100},
    # It rejects 4 groups in 10, so that the kept 100 of those are there after the warm-up.
    task={
        "judge": {"name": "regex", "options": {"pattern": r"^w\d*0 "}},
        "filter": "mixed_rewards",
    },
    prompt_tokens=150,
    engines=2,
    simulator="--max-running-requests 64 --speedup 3",
)


def soak() -> Iterator[Row]:
    """Compares the peaks of the last quarter and the second. The first is the warm-up."""
    peaks: dict[str, list[float]] = defaultdict(lambda: [0.0] * 4)
    with open_rig(_LAYOUT) as rig, redis.Redis("127.0.0.1", rig.redis_port) as store:
        began = time.monotonic()
        for batch in rig.buffer.batches(16):
            step, quarter = batch.train_step, int((time.monotonic() - began) / _QUARTER_S)
            if quarter == 4:
                break
            rig.buffer.update_weights(model_step=step, path=rig.weights(step))
            shutil.rmtree(rig.folder / f"step-{step - 10}", ignore_errors=True)
            if step % 20 == 0:
                rig.buffer.save(f"step-{step}")
            for name, value in _sample(rig, store):
                peaks[name][quarter] = max(peaks[name][quarter], value)
        work = f"{step:,} steps, {rig.generated_tokens():,} tokens"
    for name, own in peaks.items():
        yield Row(name, ", ".join(f"{peak:.4g}" for peak in own), work, own[3] / own[1], 1.1)


def _sample(rig: Rig, store: redis.Redis) -> Iterator[tuple[str, float]]:
    for name in "buffer", "inference":
        yield f"{name} MB", rig.memory(name) / 1e6
        yield f"{name} file descriptors", sum(process.num_fds() for process in rig.processes(name))
    yield "Redis MB", store.info("memory")["used_memory"] / 1e6
    yield "Redis keys", store.dbsize()


if __name__ == "__main__":
    run(soak)
