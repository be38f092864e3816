"""A second stored run: rollouts of several turns, one stopped inside a turn, and an evaluation."""

import json
from dataclasses import asdict

from tests.formats.run import plain
from tests.support.cluster import task

CODE = '''
from pathlib import Path


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: One.
        b: The other.
    """
    with Path(__file__).with_name("calls").open("a") as calls:
        print(a, b, file=calls)
    return a + b


def length(context):
    return len(context.rollout.response_ids) % 2
'''
CALL = json.dumps({"name": "add", "arguments": {"a": 3, "b": 4}})
TURNS = ([f"<tool_call>{CALL}</tool_call>"], ["The sum is 7. " * 7])


def configure(cluster):
    (cluster.folder / "own.py").write_text(CODE)
    cluster.run = "stored"
    common = {"rows": 4, "judge": "own:length", "sampling": {"max_tokens": 400}}
    cluster.configure(
        task("tools", agent={"name": "tool", "options": {"tools": ["own:add"]}}, **common),
        eval_tasks=[task("held-out", **common)],
        enable_partial_rollout=True,
        sync_weights_interval=2,
        max_staleness=1,
        lease_s=1,
    )


def add_simulator(cluster):
    simulator = cluster.add_simulator()
    simulator.script(*TURNS)
    return simulator


def calls(cluster):
    path = cluster.folder / "calls"
    return path.read_text().splitlines() if path.exists() else []


def contents(cluster):
    """The groups of the task `tools`, as plain values."""
    summaries = cluster.client.query({"task_name": "tools"}, limit=None).groups
    groups = cluster.client.get_groups(summary.group_id for summary in summaries)
    return plain([asdict(group) for group in groups])


def evaluation(cluster):
    return plain(asdict(cluster.client.evaluate(timeout=20)))
