"""Times one task's `math` judge, alone and while another task's slow judge has a long queue.

python -m benchmarks.judge_delay
"""

import asyncio
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.report import Row, compared, run
from rolloutd.config import Config
from rolloutd.plugins.pool import PluginPool, open_plugins
from rolloutd.v1 import rollout_pb2 as pb

_ROUNDS = 8  # The two cases take turns, so that the machine's noise falls on both.
_SLOW = "import time\n\ndef judge(context):\n    time.sleep(1)\n    return 1\n"
_GROUP = pb.Group(label_json='"1/2"', rollouts=[pb.Rollout(response=r"It is $\boxed{0.5}$.")])


async def _time_calls(pool: PluginPool) -> list[float]:
    times = []
    for _ in range(100):
        began = time.perf_counter()
        await pool.judge("quick", _GROUP)
        times.append(time.perf_counter() - began)
        await asyncio.sleep(0.005)
    return times


async def _time_calls_beside_a_queue(pool: PluginPool) -> list[float]:
    queue = [asyncio.create_task(pool.judge("slow", _GROUP)) for _ in range(256)]
    await asyncio.gather(*queue[:4])  # By then, the slow task's processes have started.
    times = await _time_calls(pool)
    for call in queue:
        call.cancel()
    await asyncio.wait(queue)
    return times


async def _measure(folder: Path) -> Row:
    (folder / "slow.py").write_text(_SLOW)
    tasks = [{"name": "quick", "judge": "math"}, {"name": "slow", "judge": "slow:judge"}]
    config = Config.model_validate({"model": "none", "tasks": tasks}, context={"folder": folder})
    alone, beside = [], []
    async with open_plugins(config) as pool:
        await _time_calls(pool)  # This warms the judge's caches.
        for _ in range(_ROUNDS):
            alone += await _time_calls(pool)
            beside += await _time_calls_beside_a_queue(pool)
    alone_s, beside_s = median(alone), median(beside)
    return compared("`math`, beside 256 queued calls of 1 s", beside_s, "alone", alone_s, 1.25)


def beside_a_slow_judge() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        yield asyncio.run(_measure(Path(folder)))


if __name__ == "__main__":
    run(beside_a_slow_judge)
