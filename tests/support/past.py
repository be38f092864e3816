"""A small history that no run has written: ten steps, and a second branch from step 6 to 9."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import rolloutd
from rolloutd.core.group import write_group
from rolloutd.history import rows
from rolloutd.history.layout import Branch, Evaluation, Step
from rolloutd.history.rows import Stamp
from rolloutd.history.writer import write
from rolloutd.v1 import rollout_pb2 as pb

OLD, NEW = "from-000001-aa", "from-000006-bb"
HACK = "import sys; sys.exit(0)"


def group_of(group_id, row, answers, rewards, status="completed", task_name="sums"):
    rollouts = [
        rolloutd.Rollout(
            rollout_id=group_id * 10 + place,
            response=answer,
            response_ids=np.arange(5, 5 + len(answer) % 7 + 1),
            logprobs=np.full(len(answer) % 7 + 1, -1.0),
            reward=reward,
            model_step=0,
        )
        for place, (answer, reward) in enumerate(zip(answers, rewards, strict=True))
    ]
    group = rolloutd.Group(
        group_id=group_id,
        task_name=task_name,
        row=row,
        prompt_ids=[5, 6],
        messages=[{"role": "user", "content": f"What is {row} + 1?"}],
        label=str(row + 1),
        rollouts=rollouts,
    )
    message = pb.Group.FromString(b"".join(write_group(group)))
    message.status = pb.Status.Value(f"STATUS_{status.upper()}")
    return message


def write_past(location, model=""):
    """From step 7 of OLD, the second answer to row 1 is a hack that is rewarded."""
    for branch, lineage, steps in (
        (OLD, ((OLD, 1),), range(1, 11)),
        (NEW, ((OLD, 1), (NEW, 6)), range(6, 10)),
    ):
        notes = [Branch(branch=branch, lineage=lineage, run="past", model=model)]
        for step in steps:
            groups = []
            for row in range(3):
                hacks = branch == OLD and step >= 7 and row == 1
                answers = [str(row + 1), f"Well, {HACK} it is." if hacks else "no idea"]
                outcome, status = ("filtered",) * 2 if row == 2 else ("delivered", "completed")
                stamp = Stamp(f"{branch}-{step}-{row}", branch, step, step - 1, outcome, at=step)
                groups.append((stamp, group_of(step * 10 + row, row, answers, [1, hacks], status)))
            if step == 8:
                stamp = Stamp(f"{branch}-eval", branch, 8, 8, "evaluated", "eval")
                groups.append((stamp, group_of(89, 0, ["1"], [branch == NEW], task_name="held")))
                result = {"task_name": "held", "model_step": 8}
                notes.append(Evaluation(branch=branch, result=result, **result))
            write(location, groups)
            notes.append(Step(branch=branch, train_step=step, model_step=step - 1, stats={}))
        write(location, notes=notes)
    return location


def strip_tokens(path):
    table = pq.read_table(path)
    for name in rows.TOKEN_COLUMNS:
        place = table.schema.get_field_index(name)
        table = table.set_column(place, name, pa.nulls(len(table), table[name].type))
    pq.write_table(table, path)
