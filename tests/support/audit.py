"""Reads a run straight from Redis, and checks that its keys agree with each other."""

import json

import redis


def audit(redis_url, run):
    """Returns the group records by id. The run must be standing still."""
    prefix = f"rolloutd:{{{run}}}:"
    with redis.Redis.from_url(redis_url, decode_responses=True) as client:
        keys = {key.removeprefix(prefix) for key in client.keys(f"{prefix}*")}
        groups = {int(i): json.loads(g) for i, g in client.hgetall(f"{prefix}groups").items()}
        batches = [json.loads(batch) for batch in client.hvals(f"{prefix}batches")]
        places = sorted(
            (int(member), key)
            for key in keys
            if key.startswith("status:")
            for member in client.zrange(prefix + key, 0, -1)
        )
        names, pipe = [key for key in keys if key.startswith("payload:")], client.pipeline(False)
        for name in names:
            pipe.hkeys(prefix + name)
        payloads = dict(zip(names, map(set, pipe.execute()), strict=True))

    assert places == sorted(
        (i, f"status:{group['task_name']}:{group['status']}") for i, group in groups.items()
    ), "every group is in exactly one status set, its own"
    assert payloads == {
        f"payload:{i}": {
            group["prompt"],
            *(r["payload"] for r in group["rollouts"] if "payload" in r),
            *(f"{r['payload']}+{n}" for r in group["rollouts"] for n in range(r.get("pieces", 0))),
        }
        for i, group in groups.items()
    }, "no payload is missing, and none has leaked"
    assert sorted(i for batch in batches for i in batch["group_ids"]) == sorted(
        i for i, group in groups.items() if group["status"] == "archived"
    ), "every archived group is in exactly one batch"
    for group in groups.values():
        assert ("lease" in group) == (group["status"] == "running")
    others = {key for key in keys if not key.startswith(("status:", "payload:"))}
    assert others <= {"owner", "sequence", "run", "groups", "batches", "history", "receipts"}
    return groups
