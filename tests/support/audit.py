"""Reads a run straight from Redis, and checks that its keys agree with each other."""

import json

import redis

from rolloutd.buffer.loop.sweeper import Sweeper
from rolloutd.buffer.store.connection import connect
from rolloutd.buffer.store.store import Store
from rolloutd.config import Config

# One script, so that no commit falls between two reads. It leaves out the pieces' bytes.
SNAPSHOT = """#!lua flags=no-writes
local found = {}
for _, prefix in ipairs(ARGV) do
  for _, key in ipairs(redis.call("KEYS", prefix .. "*")) do
    local name, content = key:sub(#prefix + 1), {}
    if name == "groups" or name == "batches" then content = redis.call("HGETALL", key) end
    if name == "backlog" then content = redis.call("HVALS", key) end
    if name:find("^status:") then content = redis.call("ZRANGE", key, 0, -1) end
    if name:find("^pieces:") then content = redis.call("HKEYS", key) end
    table.insert(found, { name, content })
  end
end
return found
"""


def audit(redis_url, run, shards=()):
    """Returns the group records by id. Pieces may still wait to be swept: see `unnamed`.

    In a cluster, `shards` has the URLs of all primaries, and the run must stand still.
    """
    return _audit(redis_url, run, shards)[0]


def unnamed(redis_url, run, shards=()):
    """By key: the pieces that no record names, and that no running group may yet name."""
    return _audit(redis_url, run, shards)[1]


def forget(redis_url, run):
    """Every search of a server that tests share would visit the keys of all earlier runs."""
    with redis.Redis.from_url(redis_url) as client:
        if keys := client.keys(f"rolloutd:*{run}[}}:]*"):
            client.unlink(*keys)


def names_of(group):
    rollouts = [rollout for rollout in group["rollouts"] if "payload" in rollout]
    later = (f"{r['payload']}+{n}" for r in rollouts for n in range(r.get("pieces", 0)))
    return {group["prompt"], *(rollout["payload"] for rollout in rollouts), *later}


class Idle:
    """Stands for the mailbox of a scheduler that has nothing to commit."""

    async def apply(self, command):
        return command()


async def collect(redis_url, run):
    """Does what the next leader would do about pieces. The run's buffers must have stopped."""
    async with connect(redis_url, run) as database:
        store = Store(database, Config(run=run, model="unused", tasks=[{"name": "unused"}]))
        await store.lease.acquire(alone=True)
        sweeper = Sweeper(store, await store.load(), Idle())
        await sweeper.collect()
        await sweeper.sweep()
        await store.lease.release()


def _audit(redis_url, run, shards):
    records, tokens = f"rolloutd:{{{run}}}:", f"rolloutd:{run}:"
    with redis.Redis.from_url(redis_url, decode_responses=True) as client:
        keys = dict(client.eval(SNAPSHOT, 0, records, *([] if shards else [tokens])))
    for url in shards:
        with redis.Redis.from_url(url, decode_responses=True) as client:
            keys |= {k.removeprefix(tokens): client.hkeys(k) for k in client.keys(f"{tokens}*")}
    flat = keys.get("groups", [])
    groups = {int(i): json.loads(group) for i, group in zip(flat[::2], flat[1::2], strict=True)}
    batches = [json.loads(batch) for batch in keys.get("batches", [])[1::2]]
    places = sorted((int(i), key) for key in keys if key.startswith("status:") for i in keys[key])
    pieces = {key: set(names) for key, names in keys.items() if key.startswith("pieces:")}

    assert places == sorted(
        (i, f"status:{group['task_name']}:{group['status']}") for i, group in groups.items()
    ), "every group is in exactly one status set, its own"
    assert sorted(i for batch in batches for i in batch["group_ids"]) == sorted(
        i for i, group in groups.items() if group["status"] == "archived"
    ), "every archived group is in exactly one batch"
    unwritten = [
        e["ended"]["group"] for e in map(json.loads, keys.get("backlog", [])) if "ended" in e
    ]
    for group in unwritten:
        assert names_of(group) <= pieces[f"pieces:{group['key']}"], "the history's pieces stay"
    for group in groups.values():
        assert ("lease" in group) == (group["status"] == "running")
        own, token = (
            pieces.get(f"pieces:{group['key']}", set()),
            group.get("lease", {}).get("token"),
        )
        assert names_of(group) <= own, "no piece is missing"
        own -= names_of(group) | {name for name in own if token and name.startswith(token)}
    others = {key for key in keys if not key.startswith(("status:", "pieces:"))}
    hashes = {"groups", "batches", "history", "receipts", "evaluations", "prompts", "backlog"}
    assert others <= {"owner", "sequence", "run", *hashes}
    for group in unwritten:
        pieces.pop(f"pieces:{group['key']}", None)
    return groups, {key: names for key, names in pieces.items() if names}
