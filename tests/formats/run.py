"""The run that the stored files are of, and how they are compared."""

from dataclasses import asdict

import numpy as np

from tests.support.cluster import task

PRODUCTION = {"strategy": "continuous", "max_staleness": 5, "over_sample_threshold": 0}
PRODUCTION |= {"max_buffered_batches": 2, "lease_s": 1}

# The fingerprint of a judge's code is stored too.
JUDGE = """
def judge(context):
    if context.group.row == 4:
        raise ValueError(f"{vars(context.group)['label']!r:>4} is hard")
    return {"reward": len(context.rollout.response_ids), "half": 0.5}
"""


def configure(cluster):
    (cluster.folder / "rewards.py").write_text(JUDGE)
    common = {
        "rows": 8,
        "dataset": {"epochs": 1},
        "sampling": {"min_tokens": 10, "max_tokens": 200},
    }
    cluster.run = "stored"
    cluster.configure(
        task("plain", judge="rewards:judge", **common),
        task("experts", return_routed_experts=True, **common),
        {"name": "outside", "weight": 1e-6},
        **PRODUCTION,
    )


def contents(cluster):
    """All that the run holds, as plain values. No group may be running."""
    buffer = cluster.client
    summaries, status = buffer.query(limit=None).groups, buffer.status()
    return plain(
        {
            "steps": [status.train_step, status.model_step],
            "cursors": {name: [own.epoch, own.position] for name, own in status.tasks.items()},
            "max_staleness": cluster.api("GET", "config")["production"]["max_staleness"],
            "summaries": [asdict(summary) for summary in summaries],
            "groups": [asdict(g) for g in buffer.get_groups(s.group_id for s in summaries)],
            "stats": asdict(cluster.batch(status.train_step).stats),
        }
    )


def plain(value):
    if isinstance(value, dict):
        return {str(key): plain(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [plain(inner) for inner in value]
    return value.tolist() if isinstance(value, np.ndarray) else value
