"""Lets a test be a rollout's agent at the endpoint, before a model that says what it is told to."""

import asyncio
import contextlib
import http.client
import json
import queue
import re
import shutil
import sys
import textwrap
import threading
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np

from rolloutd.inference.interrupt import Interrupted
from rolloutd.simulator.model import Continuation, logprobs_of
from tests.support.cluster import task
from tests.support.models import EOS, FIRST_WORD
from tests.support.program import say

SEVEN = FIRST_WORD + 7  # One id for " 7". The tokenizer would choose two.
ADD = {
    "name": "add",
    "parameters": {
        "type": "object",
        "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
    },
}
TOOLS = [{"type": "function", "function": ADD}]

_lent = queue.Queue()


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def program(folder, body, *arguments, **options):
    """The agent that runs `body`, which has the names of `tests.support.program`."""
    head = "import contextlib, fcntl, subprocess, sys, time\nfrom program import *\n"
    here = "HERE = Path(__file__).parent\n"
    (folder / "solve.py").write_text(head + here + textwrap.dedent(body))
    shutil.copy(Path(__file__).with_name("program.py"), folder)
    command = [sys.executable, "-S", "{config_dir}/solve.py", *arguments]
    return {"name": "program", "options": {"command": command} | options}


def user(words):
    return {"role": "user", "content": say(words)}


def parrot(simulator):
    """It answers the last `say` in its context. It writes " 7" as the one id `SEVEN`."""
    model = simulator.state.model

    def encode(text):
        return model._files.tokenizer.encode(text, add_special_tokens=False)

    opening = bytes(np.array(encode("assistant:")))

    def write(context, _written, params, _seed, weights):
        said = re.findall(r"\(([0-9a-f]*)\)", model.text(context))
        words = bytes.fromhex(said[-1]).decode() if said else "Pardon?"
        turn = [*(i for piece in words.split(" 7") for i in (SEVEN, *encode(piece))), EOS][1:]
        begun = len(bytes(context).rpartition(opening)[2]) // 8 if said else 0
        ids = np.array(turn[begun:][: params.max_new_tokens])
        finish = {"type": "stop" if ids[-1] == EOS else "length"}
        return Continuation(ids, logprobs_of(ids, len(context), weights), finish)

    model.write = write
    return simulator


async def lend(context):
    """An agent that leaves its rollout to the test."""
    _lent.put(borrowed := Borrowed(context))
    while not (borrowed.is_done.is_set() or context._context.interrupt.is_set):  # noqa: ASYNC110
        await asyncio.sleep(0.005)
    if not borrowed.is_done.is_set():
        raise Interrupted


def lending(sampling=None, **options):
    agent = {"name": f"{__name__}:lend", "options": options}
    return task(group_size=1, agent=agent, sampling={"max_tokens": 1000} | (sampling or {}))


def start(cluster, spec=None, **settings):
    """Gives the first rollout."""
    while not _lent.empty():
        _lent.get()
    cluster.start(spec or lending(), **settings)
    parrot(cluster.simulator)
    cluster.waiting = cluster.batch_later(1, size=1)
    return borrow()


def borrow():
    return _lent.get(timeout=20)


def finish(cluster, borrowed):
    """Gives the rollout as the trainer gets it."""
    borrowed.is_done.set()
    cluster.check_tokens(batch := cluster.waiting.result(30))
    return batch.groups[0].rollouts[0]


def sampled_texts(cluster, rollout):
    """What is trained on, for each sequence."""
    return [cluster.model.decode(s.response_ids[s.response_mask == 1]) for s in rollout.sequences]


def causes(rollout):
    return [sequence.cause.partition(":")[0] for sequence in rollout.sequences]


class Borrowed:
    def __init__(self, context):
        self.endpoint, self.is_done = context.endpoint, threading.Event()

    @contextlib.contextmanager
    def sending(self, path, body=None, headers=None):
        """Gives the connection, with the request on its way."""
        url = urlsplit(self.endpoint.base_url)
        data = body if isinstance(body, str | bytes | None) else json.dumps(body)
        headers = {"Authorization": f"Bearer {self.endpoint.api_key}"} | (headers or {})
        with contextlib.closing(http.client.HTTPConnection(url.netloc, timeout=30)) as connection:
            connection.request("GET" if body is None else "POST", f"/v1/{path}", data, headers)
            yield connection

    def http(self, path, body=None, headers=None):
        """Gives the status, and the reply's JSON or its events."""
        with self.sending(path, body, headers) as connection:
            reply = connection.getresponse()
            text = reply.read().decode()
        is_stream = reply.headers["Content-Type"] == "text/event-stream"
        return reply.status, events_of(text) if is_stream else json.loads(text)

    def post(self, path, headers=None, **body):
        status, reply = self.http(path, body, headers)
        assert status == 200, reply
        return reply

    def chat(self, *messages, **body):
        """Gives the model's message."""
        return self.post("chat/completions", messages=messages, **body)["choices"][0]["message"]


def events_of(text):
    return [json.loads(data) for data in re.findall(r"^data: (\{.*)", text, re.MULTILINE)]
