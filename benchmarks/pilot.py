"""Counts the rollouts that are generated for each group that `mixed_rewards` keeps.

70% of the prompts are always solved. The others are solved half of the time, or each at its own
rate, drawn evenly from 0 to 1. The figure is a count, so the speed of the machine does not matter.
"""

from collections.abc import Iterator

from benchmarks.report import Row, run
from benchmarks.rig import Layout, open_rig

_GROUP_SIZE, _PILOT_SIZE, _BATCH_SIZE, _STEPS = 16, 4, 64, 8
_JUDGE = """
from random import Random

def solved(context):
    row = Random(context.group.row)
    rate = 1 if row.random() < 0.7 else context.options["rate"] or row.random()
    return float(Random(context.rollout.session_id).random() < rate)
"""


def _rollouts_a_group(pilot_size: int | None, rate: float | None) -> float:
    task = {"group_size": _GROUP_SIZE, "pilot_size": pilot_size, "sampling": {"max_tokens": 4}}
    judge = {"name": "rewards:solved", "options": {"rate": rate}}
    layout = Layout(
        production={"max_staleness": None},
        task=task | {"judge": judge, "filter": "mixed_rewards"},
        files={"rewards.py": _JUDGE},
        prompt_tokens=4,
        engines=1,
        simulator="--speedup 100",
    )
    with open_rig(layout) as rig:
        batches = list(rig.buffer.batches(_BATCH_SIZE, last_step=_STEPS))
    groups = [group for batch in batches for group in batch.groups]
    assert {len(group.rollouts) for group in groups} == {_GROUP_SIZE}
    return sum(batch.stats.produced_samples for batch in batches) / len(groups)


def pilot() -> Iterator[Row]:
    for rate, words, target in (0.5, "half of the time", 1.8), (None, "at any rate", None):
        own, whole = _rollouts_a_group(_PILOT_SIZE, rate), _rollouts_a_group(None, rate)
        name = f"`pilot_size: {_PILOT_SIZE}`, the others solved {words}"
        yield Row(name, f"{own:.1f}", f"no pilot: {whole:.1f}", whole / own, target, at_least=True)


if __name__ == "__main__":
    run(pilot)
