"""Counts the rollouts that are generated for each group that `mixed_rewards` keeps.

70% of the prompts are always solved. Each of the others has its own pass rate, drawn evenly from
0 to 1. The services are real, and the figure is a count, so the machine's speed does not matter.
"""

from collections.abc import Iterator

from benchmarks.report import Row, run
from benchmarks.rig import Layout, open_rig

_GROUP_SIZE, _PILOT_SIZE, _BATCH_SIZE, _STEPS = 16, 4, 64, 8
_JUDGE = """
from random import Random

def solved(context):
    row = Random(context.group.row)
    rate = 1 if row.random() < 0.7 else row.random()
    return float(Random(context.rollout.session_id).random() < rate)
"""


def _rollouts_a_group(pilot_size: int | None) -> float:
    task = {"group_size": _GROUP_SIZE, "pilot_size": pilot_size, "sampling": {"max_tokens": 4}}
    layout = Layout(
        production={"max_staleness": None},
        task=task | {"judge": "rewards:solved", "filter": "mixed_rewards"},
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
    own, whole = _rollouts_a_group(_PILOT_SIZE), _rollouts_a_group(None)
    name = f"Rollouts for each kept group of {_GROUP_SIZE}, with `pilot_size: {_PILOT_SIZE}`"
    yield Row(name, f"{own:.1f}", f"no pilot: {whole:.1f}", whole / own, 1.8, at_least=True)


if __name__ == "__main__":
    run(pilot)
