"""Agents whose contexts together are far larger than the engine's memory."""

import asyncio

from prometheus_client import REGISTRY

from tests.support.cluster import rollouts_of, task

TURNS, MEMORY_TOKENS, GROUPS = 7, 1_536, 16
TASK = task(
    rows=[{"prompt": [5 + row]} for row in range(GROUPS)],
    agent={"name": f"{__name__}:grows", "options": {"max_turns": TURNS}},
    sampling={"max_tokens": 450, "stop_token_ids": list(range(3, 323, 4))},
)


async def grows(context):
    """It stops at about 400 tokens, most of them replies that no other rollout has."""
    while not (await context.generate()).last:
        await context.call(asyncio.sleep, 0.01)
        await context.reply(f"{context.session_id:016}"[-16:] * 3)


def share_of_earlier_tokens_cached(cluster):
    """Takes a batch. A turn's earlier tokens are all up to the end of the turn before."""
    labels = {"worker": cluster.client.status().workers[0].name}
    before = REGISTRY.get_sample_value("rolloutd_worker_cached_tokens_total", labels)
    rollouts = rollouts_of(cluster.batch(1, size=GROUPS))
    cached = REGISTRY.get_sample_value("rolloutd_worker_cached_tokens_total", labels) - before
    assert min(len(rollout.turns) for rollout in rollouts) > 3
    return cached / sum(1 + end for r in rollouts for _, _, end in r.turns[:-1])
