"""The size of a delta after a real step, and how long generation pauses for one over a slow link.

The link is a proxy on loopback, between the inference service and a real S3 server.
"""

import asyncio
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.report import Row, compared, run
from benchmarks.rig import Layout, Rig, free_ports, is_listening
from rolloutd.client.weights.deltas import FILE_BYTES
from rolloutd.client.weights.folders import model_files
from rolloutd.client.weights.models import ModelWeights
from rolloutd.deltas.writer import Writer
from rolloutd.system import conda

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DELTA_FETCH_S = 5  # The link is so slow that a pause which held the fetch could not pass.
_ROUNDS = 5


class Trainer:
    """Every step takes the same gradient, since a CPU needs half a minute for one in bfloat16."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
        self._optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-6)
        text = (Path(__file__).parents[1] / "LICENSE").read_text()
        ids = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[:, :64]
        self.model(ids, labels=ids).loss.backward()

    def step(self) -> None:
        self._optimizer.step()


def size() -> Iterator[Row]:
    for dtype, limit in (torch.bfloat16, 5), (torch.float32, None):
        trainer = Trainer(dtype)
        before = [own.detach().clone() for own in trainer.model.parameters()]
        with tempfile.TemporaryDirectory() as folder:
            writer = Writer(folder)
            writer.write(0, model_files(ModelWeights(trainer.model), FILE_BYTES))
            trainer.step()
            _, sent = writer.write(1, model_files(ModelWeights(trainer.model), FILE_BYTES))
        pairs = zip(before, trainer.model.parameters(), strict=True)
        changed = sum(int((old != new).sum()) for old, new in pairs) / sum(map(torch.numel, before))
        whole = sum(own.nbytes for own in before)
        yield Row(
            f"A delta after one AdamW step at 1e-6, in {str(dtype).removeprefix('torch.')}",
            f"{sent / 1e6:.2f} MB, for {changed:.2%} of the values",
            f"the model: {whole / 1e6:.0f} MB",
            100 * sent / whole,
            limit,
            "%",
        )


class Link:
    """A TCP proxy. All its connections together carry at most `bytes_per_s` from the server."""

    def __init__(self, port: int, server_port: int) -> None:
        self.bytes_per_s = float("inf")
        self._server_port, self._busy = server_port, asyncio.Lock()
        threading.Thread(target=asyncio.run, args=[self._serve(port)], daemon=True).start()

    async def _serve(self, port: int) -> None:
        await (await asyncio.start_server(self._connect, "127.0.0.1", port)).serve_forever()

    async def _connect(self, asked: asyncio.StreamReader, back: asyncio.StreamWriter) -> None:
        answered, onward = await asyncio.open_connection("127.0.0.1", self._server_port)
        await asyncio.gather(self._carry(asked, onward), self._carry(answered, back))

    async def _carry(self, source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        with suppress(ConnectionError):
            while data := await source.read(1 << 16):
                async with self._busy:
                    await asyncio.sleep(len(data) / self.bytes_per_s)
                sink.write(data)
                await sink.drain()
        sink.close()


class RealRig(Rig):
    """Its one service runs the real model, and reaches S3 only through `link`."""

    def __init__(self, stack: ExitStack) -> None:
        task = {"group_size": 2, "sampling": {"max_tokens": 1}}
        engine = {"engine": "transformers"}
        super().__init__(
            Layout({"strategy": "sync"}, task, inference=engine, prompt_tokens=4, prompts=64), stack
        )
        s3_port, link_port = free_ports(2)
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(
            dict.fromkeys(["AWS_ACCESS_KEY_ID", "MINIO_ROOT_USER"], "dummy-user"),
            **dict.fromkeys(["AWS_SECRET_ACCESS_KEY", "MINIO_ROOT_PASSWORD"], "dummy-password"),
            **dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], os.devnull),
            **dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER"], "off"),
            AWS_DEFAULT_REGION="us-east-1",
            AWS_EC2_METADATA_DISABLED="true",
            AWS_ENDPOINT_URL=f"http://127.0.0.1:{link_port}",
        )
        minio = asyncio.run(conda.fetched("MinIO", "minio-server", "Try again")) / "bin" / "minio"
        (self.folder / "s3" / "runs").mkdir(parents=True)  # The bucket.
        self.launch(
            "s3",
            "env",
            f"HOME={self.folder}",
            str(minio),
            "server",
            "--address",
            f"127.0.0.1:{s3_port}",
            "s3",
        )
        self.link = Link(link_port, s3_port)
        self._rolloutd("inference", "buffer.yaml")
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{s3_port}"  # For the trainer.
        self.until(lambda: is_listening(s3_port) and self._is_serving())

    def pause_s(self, update: Callable[[], object]) -> float:
        """For how long, during the call, the worker was not ready with the weights in force."""
        paused_s, last = 0.0, time.perf_counter()
        with ThreadPoolExecutor(1) as pool:
            updating = pool.submit(update)
            while not updating.done():
                time.sleep(0.01)
                is_paused, now = not self._is_serving(), time.perf_counter()
                paused_s, last = paused_s + is_paused * (now - last), now
        updating.result()
        return paused_s

    def _is_serving(self) -> bool:
        run = self.buffer.status()
        return [(w.state, w.weights_version) for w in run.workers] == [
            ("ready", run.weights_version)
        ]

    def _config(self, layout: Layout, grpc_port: int) -> dict[str, Any]:
        return super()._config(layout, grpc_port) | {"model": MODEL}


def pause() -> Iterator[Row]:
    trainer = Trainer(torch.bfloat16)
    with ExitStack() as stack:
        rig = RealRig(stack)

        def next_update(**way: Any) -> Callable[[], Any]:
            step = rig.buffer.status().train_step + 1
            rig.buffer.produce_batch(batch_size=1, train_step=step)
            trainer.step()
            return partial(rig.buffer.update_weights, model_step=step, model=trainer.model, **way)

        by_delta = partial(next_update, path="s3://runs/weights", delta=True)
        by_delta()()  # The whole copy.
        rig.link.bytes_per_s = by_delta()().bytes_sent / _DELTA_FETCH_S
        local, remote = [], []
        for _ in range(_ROUNDS):
            local.append(rig.pause_s(next_update(path=rig.folder / "local")))
            remote.append(rig.pause_s(by_delta()))
    name = f"The pause of a delta update, over {rig.link.bytes_per_s / 1e3:.0f} kB/s"
    yield compared(name, statistics.median(remote), "a local folder", statistics.median(local), 1.3)


if __name__ == "__main__":
    run(size, pause)
