"""What the history of two million rows costs, and what a slow draw costs the other calls."""

import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import numpy as np
import redis

from benchmarks.report import Row, compared, duration, run, timed
from benchmarks.rig import Layout, Rig, open_rig
from rolloutd.buffer.checkpoints import manifest
from rolloutd.buffer.checkpoints.prompt_files import PROMPTS_FILE, write_prompts
from rolloutd.buffer.state.prompt_table import PromptTable
from rolloutd.buffer.state.row_history import DTYPE, PAGE_ROWS

_SMALL, _LARGE = 20_000, 2_000_000
_STEPS, _BATCH = 15, 128
_SLOW_ROW_S = 0.05
_PLUGINS = f"""
import time
def judge(context): return context.rollout.session_id % 2
def slow(context): time.sleep({_SLOW_ROW_S}); return 1
"""


def _layout(rows: int, sampler: str) -> Layout:
    return Layout(
        production={"max_staleness": None},
        task={
            "dataset": {"path": "rows.jsonl", "sampler": sampler},
            "judge": "own:judge",
            "group_size": 2,
            "sampling": {"max_tokens": 4},
        },
        files={"own.py": _PLUGINS, "rows.jsonl": '{"prompt": [5, 6, 7]}\n' * rows},
        engines=1,
        simulator="--speedup 1000",
    )


def _fill_history(folder: Path, rows: int) -> None:
    """Gives every row of a checkpoint a history, which a real run would need days for."""
    histories = np.zeros(rows, DTYPE)
    histories["rollouts"], histories["last_step"] = 8, 1
    histories["judged_groups"] = histories["finished_groups"] = 1
    histories["pass_rate"] = np.random.default_rng(1).integers(0, 9, rows) / 8
    pages = {n: page.tobytes() for n, page in enumerate(histories.reshape(-1, PAGE_ROWS))}
    write_prompts(folder, {"bench": PromptTable(pages)})
    saved = manifest.read_manifest(folder)
    files = saved.files | {PROMPTS_FILE: manifest.measure(folder / PROMPTS_FILE)}
    manifest.write_manifest(folder, msgspec.structs.replace(saved, files=files))


def _measure(rig: Rig, rows: int) -> dict[str, float]:
    buffer = rig.buffer
    _fill_history(Path(buffer.save("full").path), rows)
    with redis.Redis("127.0.0.1", rig.redis_port) as store:
        before = store.info("memory")["used_memory"], rig.memory("buffer")
        figures = {"resume": timed(buffer.resume, "full")}
        figures["redis"] = store.info("memory")["used_memory"] - before[0]
    figures["memory"] = rig.memory("buffer") - before[1]
    buffer.produce_batch(batch_size=_BATCH, train_step=1)
    cpu_s = rig.cpu_s("buffer")
    for step in range(2, 2 + _STEPS):
        buffer.produce_batch(batch_size=_BATCH, train_step=step)
    figures["cpu"] = (rig.cpu_s("buffer") - cpu_s) / _STEPS
    figures["hardest"] = timed(buffer.prompts, order="pass_rate")
    return figures | {"save": timed(buffer.save, "again")}


def history() -> Iterator[Row]:
    with open_rig(_layout(_SMALL, "difficulty")) as rig:
        small = _measure(rig, _SMALL)
    with open_rig(_layout(_LARGE, "difficulty")) as rig:
        large = _measure(rig, _LARGE)
    label = f"{_LARGE:,} rows"
    yield compared(
        f"{label}: the buffer's CPU a batch", large["cpu"], f"{_SMALL:,}", small["cpu"], 1.3
    )
    for key, name, limit in ("redis", "Redis memory", 64), ("memory", "the buffer's memory", None):
        size = f"{large[key] / 1e6:.0f} MB"
        yield Row(f"{label}: {name}", size, "a row", large[key] / _LARGE, limit, " bytes")
    for key, name in ("hardest", "list the hardest"), ("save", "save"), ("resume", "resume"):
        yield Row(f"{label}: {name}", duration(large[key]), "", large[key], unit=" s")


def slow_draws() -> Iterator[Row]:
    """`continue_produce` on a run that is not paused takes one tick, and changes nothing."""
    with open_rig(_layout(1_000, "own:slow")) as rig, ThreadPoolExecutor(1) as thread:
        call = thread.submit(rig.buffer.produce_batch, batch_size=_BATCH, train_step=1)
        times = []
        while not call.done():
            times.append(timed(rig.buffer.continue_produce))
        call.result()
    round_s = 32 * _SLOW_ROW_S
    yield compared("Slow draws: the slowest tick", max(times), "a draw of 32 rows", round_s, 0.25)
    yield compared("... and the median", statistics.median(times), "the same", round_s, None)


if __name__ == "__main__":
    run(history, slow_draws)
