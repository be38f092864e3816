"""A run for one test: the real services, a real Redis, and simulated SGLang servers."""

import contextlib
import http.client
import itertools
import json
import os
import random
import secrets
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import redis
import yaml
from prometheus_client.parser import text_string_to_metric_families

import rolloutd
from rolloutd.buffer.service import open_buffer
from rolloutd.config import load_config
from rolloutd.inference.service import run_inference
from rolloutd.simulator.model import Continuation, logprobs_of
from rolloutd.simulator.server import serve
from rolloutd.simulator.settings import Faults, Settings
from rolloutd.simulator.state import State
from rolloutd.v1.buffer_pb2 import ProduceBatchRequest
from rolloutd.v1.buffer_pb2_grpc import BufferServiceStub
from tests.support.audit import audit, collect, unnamed
from tests.support.loop import until
from tests.support.models import EOS

ADMIN_KEY = "admin-key"


def _own_ports():
    """Each test process has ports of its own, since a port looks free until its server binds it.

    They lie below those that SGLang's launcher holds, and that Linux gives to outgoing connections.
    """
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    ports = range(10_000 + worker, 20_000, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")))
    return itertools.cycle(random.SystemRandom().sample(ports, len(ports)))


_PORTS = _own_ports()


def free_port():
    for port in itertools.islice(_PORTS, 100):
        address = ("127.0.0.1", port)
        with contextlib.suppress(OSError), socket.create_server(address):
            return port
    raise OSError("no port is free")


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def questions(count):
    return [{"question": f"What is {n} + 1?", "answer": f"#### {n + 1}"} for n in range(count)]


def task(name="sums", *, rows=200, dataset=None, sampling=None, **settings):
    """A task for `Cluster.configure`. `rows` is a count of questions, or the rows themselves."""
    return {
        "name": name,
        "rows": questions(rows) if isinstance(rows, int) else rows,
        "dataset": {"shuffle": False} | (dataset or {}),
        "sampling": {"max_tokens": 100} | (sampling or {}),
        "group_size": 2,
        "judge": "none",
    } | settings


def outside_group(rewards=(0.0, 1.0), model_step=0, **fields):
    rollouts = [
        rolloutd.Rollout(
            response_ids=[7, 8, 9], logprobs=[-1, -2, -3], reward=r, model_step=model_step
        )
        for r in rewards
    ]
    return rolloutd.Group(**{"prompt_ids": [5, 6], "rollouts": rollouts} | fields)


def rollouts_of(batch):
    return [rollout for group in batch.groups for rollout in group.rollouts]


def rows_of(batch):
    return [group.row for group in batch.groups]


class Simulator:
    def __init__(self, cluster, port, settings):
        self._loop = cluster.loop
        self.state = self._loop.call(State, settings, cluster.model)
        self.state.journal = []
        self.url, self._serving = self._loop.enter(serve(self.state, port=port))
        self.port = int(self.url.rpartition(":")[2])

    def faults(self, **faults):
        self._loop.call(self.state.set_faults, Faults(**faults))

    def script(self, *turns):
        """From now on it writes these turns: each is text and ids, and gets an end token."""
        model = self.state.model

        def encode(piece):
            is_text = isinstance(piece, str)
            return (
                model._files.tokenizer.encode(piece, add_special_tokens=False)
                if is_text
                else [piece]
            )

        opening = bytes(np.array(encode("assistant:")))
        self.turns = [[i for piece in turn for i in encode(piece)] + [EOS] for turn in turns]

        def write(context, _written, params, _seed, weights):
            *earlier, begun = bytes(context).split(opening)
            rest = self.turns[min(len(earlier), len(turns)) - 1][len(begun) // 8 :]
            ids = np.array(rest[: params.max_new_tokens])
            finish = {"type": "stop" if ids[-1] == EOS else "length"}
            return Continuation(ids, logprobs_of(ids, len(context), weights), finish)

        model.write = write

    def until_held(self, count):
        until(lambda: len(self.state.engine.held) == count)

    def release(self, *rows, limit=None):
        """Lets the held requests for these rows of `questions` run to their end."""
        engine, starts = self.state.engine, tuple(f"user: What is {row} +" for row in rows)

        def release():
            text = self.state.model.text
            for sequence in [s for s in engine.held if text(s.input_ids).startswith(starts)][
                :limit
            ]:
                engine.held.remove(sequence)
                sequence.hold_at = None
                engine.add(sequence)

        self._loop.call(release)

    @property
    def paths(self):
        """Without the calls that reserve the server and score the fixed sequence."""
        return [
            path
            for path, body in self.state.journal
            if not path.endswith("_session") and "logprob_start_len" not in body
        ]

    @property
    def requests(self):
        return [body for path, body in self.state.journal if path == "/generate" and "rid" in body]

    def stop(self):
        self._serving.stop()


class Cluster:
    def __init__(self, loop, folder, redis_url, model_dir, model):
        self.loop, self.folder, self.redis_url = loop, folder, redis_url
        self.model_dir, self.model = model_dir, model
        self.run = f"test-{secrets.token_hex(4)}"
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.client = rolloutd.Client(self.address, connect_timeout=20, reconnect_timeout=20)
        self.threads = ThreadPoolExecutor(8)
        self.simulators, self.services, self.buffers = [], [], []
        self.weights = {0: str(model_dir)}
        shutil.copy(Path(__file__).with_name("plugins.py"), folder)

    @property
    def simulator(self):
        return self.simulators[0]

    def start(self, *tasks, workers=1, simulator=None, inference=None, **production):
        """Starts everything. The keyword arguments are the config's `production`."""
        self.configure(*tasks, inference=inference, **production)
        self.start_buffer()
        self.until_leading()
        if workers:
            self.start_inference(*(self.add_simulator(**simulator or {}) for _ in range(workers)))
            self.until_ready(workers)
        return self.client

    def configure(self, *tasks, inference=None, eval_tasks=(), **production):
        tasks, eval_tasks = [dict(spec) for spec in tasks or [task()]], list(map(dict, eval_tasks))
        for spec in (*tasks, *eval_tasks):
            if "rows" in spec:
                path = write_rows(self.folder / f"{spec['name']}.jsonl", spec.pop("rows"))
                spec["dataset"] = {"path": path.name} | spec["dataset"]
        self.settings = {
            "run": self.run,
            "model": str(self.model_dir),
            "redis_url": self.redis_url,
            "history": None,  # Its writer is a process, which takes a second to start.
            "buffer": {"grpc_port": self.port, "http_port": 0},
            "inference": {"admin_api_key": ADMIN_KEY} | (inference or {}),
            "production": {"stall_timeout_s": 30} | production,
            "tasks": tasks,
            "eval_tasks": eval_tasks,
        }

    def write_config(self, **changes):
        settings = dict(self.settings)
        for key, value in changes.items():
            settings[key] = (settings.get(key) or {}) | value if isinstance(value, dict) else value
        (self.folder / "run.yaml").write_text(yaml.dump(settings, Dumper=yaml.CSafeDumper))
        return self.folder / "run.yaml"

    def config(self, **changes):
        return load_config(self.write_config(**changes), {})

    def start_buffer(self, **changes):
        opened = open_buffer(self.config(**changes), self.model)
        service, running = self.loop.enter(opened, lambda service: service.run())
        self.buffers.append(running)
        self.url = f"http://{service.http_address}"
        return service

    def http(self, method, path, body=None, **headers):
        """Gives the status, and the reply as JSON if it is that. Text is sent as it is."""
        data = body if isinstance(body, str | None) else json.dumps(body)
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=30)
        with contextlib.closing(connection):
            connection.request(method, path, data, headers)
            reply = connection.getresponse()
            text = reply.read().decode()
        return reply.status, json.loads(text) if "json" in reply.headers["content-type"] else text

    def api(self, method, path, body=None):
        status, reply = self.http(method, f"/v1/{path}", body)
        assert status == 200, reply
        return reply

    def metrics(self):
        """By a sample's name and the values of its labels, in the order of the labels' names."""
        families = text_string_to_metric_families(self.http("GET", "/metrics")[1])
        return {
            (s.name, *s.labels.values()): s.value for family in families for s in family.samples
        }

    def restart_buffer(self):
        self.buffers.pop().stop()
        self.start_buffer()
        self.until_leading()

    def until_leading(self):
        """The client waits for this by itself, but a bare stub or an HTTP request does not."""
        until(lambda: self.http("GET", "/readyz")[0] == 200)

    def restart(self, *tasks, **production):
        """Restarts both services with another config."""
        while self.services:
            self.services.pop().stop()
        self.buffers.pop().stop()
        self.configure(*tasks, **production)
        self.start_buffer()
        self.start_inference(*self.simulators)
        self.until_ready(len(self.simulators))

    def add_simulator(self, port=0, **settings):
        """By default, its answers have about 20 tokens and take about 5 ms."""
        defaults = {
            "model_path": str(self.model_dir),
            "admin_api_key": ADMIN_KEY,
            "median_tokens": 20,
            "rollout_sigma": 0.3,
            "speedup": 30,
            "scores_prompts": True,
        }
        self.simulators.append(Simulator(self, port, Settings(**defaults | settings)))
        return self.simulators[-1]

    def start_inference(self, *simulators, address=None, **settings):
        config = self.config(inference={"urls": [s.url for s in simulators]} | settings)
        service = run_inference(config, self.model, address or self.address)
        self.services.append(self.loop.start(service))
        return self.services[-1]

    def until_ready(self, count, timeout=20):
        def ready():
            for service in self.services:
                if service.task.done() and not service.task.cancelled():
                    service.task.result()
            status = self.client.status()
            serving = ("ready", status.weights_version)
            return [(w.state, w.weights_version) for w in status.workers].count(serving) == count

        until(ready, timeout)

    def until_counts(self, **counts):
        """The status can be a commit ahead of Redis, so this waits for both."""

        def in_redis(status):
            sets = store.scan_iter(f"rolloutd:{{{self.run}}}:status:*:{status}", count=10_000)
            return sum(map(store.zcard, sets))

        until(lambda: counts.items() <= self.client.status().counts.items())
        with redis.Redis.from_url(self.redis_url) as store:
            until(lambda: all(in_redis(status) == count for status, count in counts.items()))

    def batch(self, step, size=2, **options):
        return self.client.produce_batch(batch_size=size, train_step=step, **options)

    def batch_later(self, step, size=2):
        return self.threads.submit(self.batch, step, size)

    def leave_request(self, step, size):
        """Asks for a batch, and leaves once production has begun. Hold the simulator first."""
        with grpc.insecure_channel(self.address) as channel:
            request = ProduceBatchRequest(batch_size=size, train_step=step)
            stream = BufferServiceStub(channel).ProduceBatch(request, timeout=20)
            assert next(stream).HasField("progress")
            stream.cancel()
        self.client.pause_produce()  # A round trip, by which the buffer has seen the caller go.
        self.client.continue_produce()

    def ready_groups(self, step, count):
        """Leaves `count` groups completed, and not taken."""
        self.simulator.faults(hold_all_at=0)
        self.leave_request(step, count)
        self.simulator.faults()
        self.until_counts(completed=count)

    def checkpoint(self, name):
        """A folder that the simulator accepts. Its path decides what the simulator writes."""
        path = self.folder / f"weights-{name}"
        path.mkdir(exist_ok=True)
        (path / "model.safetensors").touch()
        return path

    def update(self, step):
        self.weights[step] = str(self.checkpoint(step))
        return self.client.update_weights(model_step=step, path=self.weights[step])

    def step(self, step, size=2):
        batch = self.batch(step, size)
        self.check_tokens(batch)
        self.update(step)
        return batch

    def check_tokens(self, batch):
        """Each token is in its place, and came from the weights that its model step names."""
        for group in batch.groups:
            for rollout in (one for r in group.rollouts for one in r.sequences):
                ids, steps = rollout.response_ids, rollout.response_model_steps
                assert (
                    0
                    < len(ids)
                    == len(rollout.logprobs)
                    == len(rollout.response_mask)
                    == len(steps)
                )
                assert not rollout.logprobs[steps < 0].any()
                for step in np.unique(steps[steps >= 0]):
                    expected = logprobs_of(ids, len(rollout.prompt_ids), self.weights[step])
                    assert np.array_equal(rollout.logprobs[steps == step], expected[steps == step])

    def records(self):
        """The stored groups of a run that may be moving."""
        with redis.Redis.from_url(self.redis_url) as client:
            stored = client.hgetall(f"rolloutd:{{{self.run}}}:groups")
        return {int(group_id): json.loads(record) for group_id, record in stored.items()}

    def stored(self):
        return audit(self.redis_url, self.run)

    def unnamed(self):
        return unnamed(self.redis_url, self.run)

    def close(self):
        self.client.close()
        self.threads.shutdown(cancel_futures=True)
        for simulator in self.simulators:
            simulator.faults()
        failures = []
        for part in (*self.services, *self.buffers, *self.simulators):
            try:
                part.stop()
            except Exception as failure:  # noqa: BLE001 - stop the others first
                failures.append(failure)
        if failures:
            raise failures[0]
        if self.unnamed():  # The services were stopped in the middle of their work.
            self.loop.run(collect(self.redis_url, self.run))
            assert not self.unnamed()
