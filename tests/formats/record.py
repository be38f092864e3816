"""Records the current format into an empty folder: python -m tests.formats.record FOLDER

Have Redis 7.0 on PATH, since newer servers read its dumps and it does not read theirs.
"""

import contextlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import redis

from rolloutd.config import fingerprint
from rolloutd.inference.engines.base import CHUNK_TOKENS
from rolloutd.model.files import load_model_files
from tests.formats import agent_run, endpoint_run, history_run, pieces_run
from tests.formats.run import configure, contents
from tests.support import endpoint
from tests.support.cluster import Cluster, free_port, outside_group
from tests.support.loop import Loop, until
from tests.support.models import write_model
from tests.support.vision import write_smolvlm

WORK = Path("/tmp/rolloutd-format")  # Its name ends up in the files.


def fill(cluster):
    """Leaves groups delivered, completed, failed, and running with tokens of two model steps."""
    simulator = cluster.add_simulator(expert_layers=2)
    cluster.start_inference(simulator)
    cluster.api("PATCH", "config", {"production": {"max_staleness": 7}})
    cluster.batch(1)
    cluster.batch(2)
    cluster.until_counts(completed=4, running=0)
    simulator.faults(hold_all_at=3)
    group = outside_group(task_name="outside", metadata={"é": 1})
    cluster.client.put_groups([group], request_id="put")
    cluster.batch(3)
    simulator.until_held(4)
    # Each rollout that replaces a failed one is held too.
    until(lambda: simulator.release(4) or cluster.client.status().counts.get("failed"))
    cluster.until_counts(failed=1, running=1)
    until(lambda: running_tokens(cluster) == [3, 3])
    cluster.update(1)
    until(lambda: running_tokens(cluster) == [6, 6])


def running_tokens(cluster):
    running = [group for group in cluster.records().values() if group["status"] == "running"]
    return [rollout.get("tokens") for group in running for rollout in group["rollouts"]]


def store(cluster, out, train_step=1):
    shutil.copytree(cluster.client.save("checkpoint", train_step).path, out / "checkpoint")
    with redis.Redis.from_url(cluster.redis_url) as server:
        server.save()
    shutil.copy(WORK / "dump.rdb", out)


def record_single_turns(cluster, out):
    configure(cluster)
    cluster.start_buffer()
    cluster.until_leading()
    fill(cluster)
    store(cluster, out)
    cluster.client.pause_produce()
    (out / "contents.json").write_text(json.dumps(contents(cluster)))


def record_agents(cluster, out):
    agent_run.configure(cluster)
    cluster.start_buffer()
    cluster.until_leading()
    simulator = agent_run.add_simulator(cluster)
    cluster.start_inference(simulator)
    cluster.batch(1, size=1)
    evaluation = agent_run.evaluation(cluster)
    simulator.faults(hold_all_at=90)  # Only the second turn is that long.
    cluster.batch_later(2, size=1)
    simulator.until_held(2)
    cluster.services.pop().stop()
    cluster.until_counts(aborted=1)
    store(cluster, out)
    stored = {"groups": agent_run.contents(cluster), "evaluation": evaluation}
    (out / "contents.json").write_text(json.dumps(stored))


def record_pieces(cluster, out):
    pieces_run.configure(cluster)
    cluster.start_buffer()
    cluster.until_leading()
    simulator = cluster.add_simulator(speedup=0.5, incremental_streaming_output=True)
    simulator.faults(hold_all_at=CHUNK_TOKENS + 50)
    cluster.start_inference(simulator)
    cluster.batch_later(1, size=1)
    simulator.until_held(2)
    until(lambda: min(running_tokens(cluster)) > CHUNK_TOKENS)
    assert all(one["pieces"] and one["delta_size"] for one in cluster.records()[1]["rollouts"])
    with redis.Redis.from_url(cluster.redis_url) as server:
        server.save()
    out.mkdir()
    shutil.copy(WORK / "dump.rdb", out)
    counts = running_tokens(cluster)
    simulator.faults()
    cluster.until_counts(archived=1)
    rollouts = pieces_run.contents(cluster)
    begun = [
        {name: rollout[name][:count] for name in ("response_ids", "logprobs")}
        for rollout, count in zip(rollouts, counts, strict=True)
    ]
    (out / "contents.json").write_text(json.dumps(begun))


def record_history(cluster, out):
    history_run.configure(cluster)
    cluster.start_buffer()
    cluster.until_leading()
    cluster.start_inference(cluster.add_simulator())
    history_run.fill(cluster)
    store(cluster, out)
    (out / "contents.json").write_text(json.dumps(history_run.contents(cluster)))


def record_endpoint(cluster, out):
    endpoint_run.configure(cluster, uris := endpoint_run.pictures())
    cluster.start_buffer()
    cluster.until_leading()
    cluster.start_inference(simulator := endpoint.parrot(cluster.add_simulator()))
    cluster.batch_later(1, size=1)
    next(answers := endpoint_run.converse(endpoint.borrow(), uris))
    simulator.faults(hold_all_at=4)
    cluster.threads.submit(next, answers)
    simulator.until_held(1)
    cluster.services.pop().stop()
    cluster.until_counts(aborted=1)
    store(cluster, out, train_step=0)
    (out / "contents.json").write_text(json.dumps(uris))


def with_new_redis(record, out, *, sees=False):
    WORK.mkdir()
    port, model = free_port(), write_model(WORK / "model")
    model = write_smolvlm(WORK / "seeing", model) if sees else model
    url, files = f"redis://127.0.0.1:{port}", load_model_files(str(model))
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, cwd=WORK, stdout=subprocess.DEVNULL) as server:
        cluster = Cluster(Loop(), WORK, url, model, files)
        try:
            with contextlib.closing(cluster):
                record(cluster, out)
        finally:
            server.terminate()
            shutil.rmtree(WORK)


if __name__ == "__main__":
    fingerprint._of_files = lambda *_: {}  # The agents' files are the tests', and will change.
    with_new_redis(record_single_turns, Path(sys.argv[1]))
    with_new_redis(record_agents, Path(sys.argv[1], "agents"))
    with_new_redis(record_pieces, Path(sys.argv[1], "pieces"))
    with_new_redis(record_history, Path(sys.argv[1], "history"))
    with_new_redis(record_endpoint, Path(sys.argv[1], "endpoint"), sees=True)
