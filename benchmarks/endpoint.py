"""What the endpoint for agents adds to a turn. The simulated engine takes next to no time."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import endpoint_program
from benchmarks.report import Row, compared, duration, run
from benchmarks.rig import Layout, open_rig

_AGENTS, _SHORT, _LONG = 64, 6_000, 60_000


def added_time() -> Iterator[Row]:
    """Each agent takes a turn about once a second."""
    results = _run_programs(_AGENTS, _SHORT, turns=15, pause_s=1)
    own, floor = (median(s for one in results for s in one[key]) for key in ("own", "floor"))
    name = f"A turn at {_SHORT:,} tokens, with {_AGENTS} agents at once"
    against = f"the engine: {duration(floor)}"
    yield Row(name, duration(own), against, 1000 * (own - floor), 8, " ms more")


def growth() -> Iterator[Row]:
    short, long = (_run_programs(1, size, 100, pause_s=0)[0]["cpu_s"] for size in (_SHORT, _LONG))
    yield compared(f"The service's CPU for a turn at {_LONG:,}", long, f"{_SHORT:,}", short, 10)


def _run_programs(count: int, tokens: int, turns: int, pause_s: float) -> list[dict[str, Any]]:
    words = [sys.executable, "-S", "{config_dir}/program.py", tokens, turns, pause_s]
    agent = {"name": "program", "options": {"command": words}}
    layout = Layout(
        {},
        # The program compares with the engine itself, and reads the service's time in /proc.
        task={"group_size": count, "agent": agent, "sandbox": False},
        inference={"max_programs": count},
        files={"program.py": Path(endpoint_program.__file__).read_text()},
        prompt_tokens=1,
        engines=1,
        simulator=f"--speedup 10000 --context-length {2 * _LONG}",
    )
    with open_rig(layout) as rig:
        places = {"engine": rig.urls[0], "pid": rig.processes("inference")[0].pid}
        (rig.folder / "rig.json").write_text(json.dumps(places))
        (group,) = rig.buffer.produce_batch(batch_size=1, train_step=1).groups
    if any(len(rollout.sequences) > 1 for rollout in group.rollouts):
        raise RuntimeError("a program's turns did not make one sequence")
    return [rollout.metadata for rollout in group.rollouts]


if __name__ == "__main__":
    run(added_time, growth)
