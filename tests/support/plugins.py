"""A user's judges and filters. Each test's cluster has a copy beside its config."""

import os
import time
from pathlib import Path

HERE = Path(__file__).parent


def length(context):
    print("a judge may print")
    return {"reward": len(context.rollout.response_ids), "row": context.group.row}


def constant(context):
    return context.options.get("value", 1.0)


async def first_rollout_wins(context):
    return context.rollout.rollout_id % 2


def raises(context):
    raise RuntimeError(context.options.get("text", "the reward server is on fire"))


def busy_while_flagged(context):
    while (HERE / "busy").exists() and context.group.row == 0:
        (HERE / "judging").touch()
        time.sleep(0.01)
    return 1.0


def misbehaves_on_row(context):
    with (HERE / "pids").open("a") as pids:
        print(os.getpid(), file=pids)
    action = context.options.get(str(context.group.row))
    if action == "hang":
        time.sleep(1000)
    if action == "exit":
        os._exit(7)
    return 1.0


def fails_once(context):
    flag = HERE / f"tried-{context.rollout.rollout_id}"
    if not flag.exists():
        flag.touch()
        raise ConnectionError("try again")
    return 1.0


def every_nth_row(context):
    assert all(rollout.status == "completed" for rollout in context.group.rollouts)
    return context.group.row % context.options["n"] == 0


def forgets_to_return(context):
    pass
