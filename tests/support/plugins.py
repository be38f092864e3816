"""A user's judges, filters, agents and tools. Each test's cluster has a copy beside its config."""

import asyncio
import os
import random
import sys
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


def slow(context):
    time.sleep(context.options.get("seconds", 0.05))
    return 1.0


def ranks(context):
    lengths = [len(rollout.response_ids) for rollout in context.group.rollouts]
    return [sorted(lengths).index(length) for length in lengths][: context.options.get("only")]


def compute_score(data_source, solution_str, ground_truth, extra_info=None, scale=1):
    return {"score": scale * extra_info["n"], "acc": True, "pred": f"{data_source} {ground_truth}"}


def wins_by_row(context):
    """In the group of row N, the first N rollouts win."""
    return [float(place < context.group.row) for place in range(len(context.group.rollouts))]


def note(event):
    with (HERE / "events").open("a") as events:
        print(event, file=events)


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: One.
        b: The other.
    """
    note(f"add {a} {b}")
    return a + b


async def echo(text: str, times: int = 1, wait_s: float = 0) -> str:
    """Repeats a text.

    Args:
        text: What to repeat.
        times: How often.
        wait_s: How long to take.
    """
    await asyncio.sleep(wait_s)
    return text * times


def says_again(context):
    assert [message["role"] for message in context.messages] == ["user", "assistant"] * context.turn
    return f"Again {context.turn}" if context.turn < context.options["turns"] else None


async def swallows_everything(context):
    try:
        await context.generate()
    except Exception:  # noqa: BLE001 - this is the mistake under test
        context.metadata["gave up"] = True


async def changes_its_mind(context):
    await context.generate()
    if (HERE / "busy").exists():
        await context.reply("More")
    await context.generate()


def fails_on_odd_rows_while_flagged(context):
    assert not ((HERE / "busy").exists() and context.group.row % 2), "flagged"
    return 1.0


def fails_while_flagged(context):
    assert not ((HERE / "busy").exists() and context.group.row == 1), "flagged"
    return 1.0


def numbers_its_calls(context):
    """Each reward is the number of the row's call that gave it. Only the first leaves a note."""
    note(context.group.row)
    call = (HERE / "events").read_text().split().count(str(context.group.row))
    notes = {"first": "yes"} if call == 1 else {}
    return [{"reward": call} | notes for _ in context.group.rollouts]


def notes(context):
    import numpy as np

    return {"reward": 1, "list": [1, "a"], "dict": {"k": [None]}, "array": np.arange(5000)}


class Fatal(BaseException):
    pass


MISTAKES = {
    "Exception": lambda: RuntimeError("misbehaving"),
    "BaseException": lambda: Fatal("misbehaving"),
    "CancelledError": lambda: asyncio.CancelledError("misbehaving"),
    "group": lambda: BaseExceptionGroup("several", [Fatal("misbehaving"), ValueError("too")]),
    "exit": lambda: sys.exit("misbehaving"),
}


async def misbehaves_at_random(context):
    """Fails `options.rate` of its runs, before or after its one turn. A repeat draws anew."""
    mistake = random.choice(list(MISTAKES.values()))
    misbehaves = random.random() < context.options.get("rate", 0.02)
    if not misbehaves or random.random() < 0.5:
        await context.generate()
    if misbehaves:
        raise mistake()


def sizes_of_images(context):
    own = context.rollout.sequences[0].images
    return {"reward": 1, "prompt": len(context.group.images[0]), "all": len(own)}
