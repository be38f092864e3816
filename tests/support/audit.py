"""Reads a run straight from Redis, and checks that its keys agree with each other."""

import json

import redis

# One script, so that no commit falls between two reads. It leaves out the payloads' bytes.
SNAPSHOT = """#!lua flags=no-writes
local found = {}
for _, key in ipairs(redis.call("KEYS", ARGV[1] .. "*")) do
  local name, content = key:sub(#ARGV[1] + 1), {}
  if name == "groups" or name == "batches" then content = redis.call("HGETALL", key) end
  if name:find("^status:") then content = redis.call("ZRANGE", key, 0, -1) end
  if name:find("^payload:") then content = redis.call("HKEYS", key) end
  table.insert(found, { name, content })
end
return found
"""


def audit(redis_url, run):
    """Returns the group records by id."""
    with redis.Redis.from_url(redis_url, decode_responses=True) as client:
        keys = dict(client.eval(SNAPSHOT, 0, f"rolloutd:{{{run}}}:"))
    flat = keys.get("groups", [])
    groups = {int(i): json.loads(group) for i, group in zip(flat[::2], flat[1::2], strict=True)}
    batches = [json.loads(batch) for batch in keys.get("batches", [])[1::2]]
    places = sorted((int(i), key) for key in keys if key.startswith("status:") for i in keys[key])
    payloads = {key: set(names) for key, names in keys.items() if key.startswith("payload:")}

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
    hashes = {"groups", "batches", "history", "receipts", "evaluations", "prompts"}
    assert others <= {"owner", "sequence", "run", *hashes}
    return groups
