"""The model inside this process, through transformers. It runs anywhere that torch does."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from torch.utils.hooks import RemovableHandle

from rolloutd.core.ragged import Ragged
from rolloutd.errors import brief
from rolloutd.inference.engines.base import (
    CHUNK_TOKENS,
    MIXED,
    RELEASED,
    UNLABELLED,
    Chunk,
    Engine,
    EngineError,
    Refused,
    Request,
    ServerInfo,
    Take,
    Top,
)
from rolloutd.inference.engines.stopping import Stops
from rolloutd.inference.engines.transformers import loading
from rolloutd.inference.engines.transformers.batch import Batch, Context
from rolloutd.inference.engines.transformers.sampling import Pick, sample
from rolloutd.model.files import ModelFiles
from rolloutd.model.scores import score
from rolloutd.system.process_group import ProcessGroup
from rolloutd.v1.buffer_pb2 import Broadcast, Bucket

T = TypeVar("T")

_MAX_BATCH = 64
_DEFAULT_CONTEXT = 32_768
_GATHER_S = 0.02  # Requests come in bursts, and one prefill for a burst is cheaper than several.


@dataclass(eq=False)
class _Sequence:
    request: Request
    stops: Stops
    ids: list[int]  # The input, then the new tokens.
    picks: list[Pick] = field(default_factory=list)  # The new tokens that are in no chunk yet.
    chunks: asyncio.Queue[Chunk | EngineError] = field(default_factory=asyncio.Queue)
    done: bool = False


class Transformers(Engine):
    """Decodes one token for a whole batch at a time, in a thread. All else is on the event loop."""

    kind = "transformers"
    starts_empty = True

    def __init__(self, name: str, files: ModelFiles, first_weights: str) -> None:
        self.name = name
        self._files = files
        self._first_weights = first_weights
        self._group: ProcessGroup | None = None
        self._model: Any = None  # Loaded when the buffer names the run's weights.
        self._adapter: list[RemovableHandle] = []
        self._version = UNLABELLED
        self._open: dict[str, _Sequence] = {}
        self._arrived = asyncio.Event()
        self._thread = ThreadPoolExecutor(1, "transformers")

    async def run(self) -> None:
        try:
            while True:
                await self._arrived.wait()
                await asyncio.sleep(_GATHER_S)
                self._arrived.clear()
                while sequences := self._unfinished()[:_MAX_BATCH]:
                    try:
                        await self._decode(sequences)
                    except Exception as error:  # noqa: BLE001 - each request gets the error
                        for sequence in sequences:
                            sequence.done = True
                            sequence.chunks.put_nowait(EngineError(brief(error)))
        finally:
            self._thread.shutdown(wait=False, cancel_futures=True)

    async def probe(self) -> ServerInfo:
        return ServerInfo(self._version, self._files.context_length or _DEFAULT_CONTEXT, _MAX_BATCH)

    async def generate(self, request: Request, take: Take) -> None:
        sequence = _Sequence(request, Stops(request.sampling, self._files), [*request.input_ids])
        self._open[request.request_id] = sequence
        self._arrived.set()
        try:
            while isinstance(chunk := await sequence.chunks.get(), Chunk):
                take(chunk)
                if chunk.finish:
                    return
            raise chunk
        finally:
            sequence.done = True
            del self._open[request.request_id]

    async def score(self, ids: Sequence[int]) -> list[float]:
        try:
            return await self._in_thread(score, self._model, ids)
        except Exception as error:  # torch raises many unrelated types.
            raise EngineError(f"cannot score with the weights: {brief(error)}") from error

    async def checksum(self) -> str:
        return await self._in_thread(loading.checksum, self._model)

    async def abort(self, request_ids: Collection[str] | None) -> None:
        for sequence in self._unfinished():
            if request_ids is None or sequence.request.request_id in request_ids:
                self._give(sequence, "abort")

    async def clear(self) -> None:
        await self.abort(None)  # No cache outlives its batch.

    async def load(self, path: str, version: str, *, keep_cache: bool = False) -> None:
        try:
            self._model = await self._in_thread(self._load_model, path)
        except Exception as error:  # transformers and safetensors raise many unrelated types.
            raise Refused(f"cannot load {path}: {brief(error)}") from error
        self._version = version

    async def load_adapter(self, path: str, version: str) -> None:
        try:
            await self._in_thread(self._change_adapter, path)
        except Exception as error:  # torch and safetensors raise many unrelated types.
            raise Refused(f"cannot load the adapter {path}: {brief(error)}") from error
        self._version = version

    async def relabel(self, version: str) -> None:
        raise Refused("nobody else can load weights into the transformers engine")

    async def receive(
        self, broadcast: Broadcast, first_rank: int, version: str, on_bucket: Callable[[], None]
    ) -> None:
        self._version = MIXED
        tensors: dict[str, Any] = {}
        try:
            group = await self._in_thread(self._join, broadcast, first_rank)
            for bucket in broadcast.buckets:
                tensors |= await self._in_thread(self._receive, group, bucket, broadcast.backend)
                on_bucket()
            self._model = await self._in_thread(loading.with_tensors, self._model, tensors)
        except Exception as error:  # torch raises many unrelated types.
            raise EngineError(f"cannot receive the weights: {brief(error)}") from error
        self._version = version

    async def release(self, parts: Collection[str]) -> None:
        if "weights" in parts:
            self._model, self._version = None, RELEASED
        await self._in_thread(loading.free_memory)

    async def restore(self, parts: Collection[str]) -> None:
        """Loading takes the memory back."""

    def _change_adapter(self, path: str) -> None:
        new = loading.attach_adapter(self._model, path) if path else []
        old, self._adapter = self._adapter, new
        for hook in old:
            hook.remove()

    def _load_model(self, path: str) -> Any:
        return loading.load_model(path, self._files, self._first_weights)

    def _join(self, broadcast: Broadcast, rank: int) -> ProcessGroup:
        self._group = ProcessGroup.stay_or_join(self._group, broadcast, rank)
        if self._model is None:
            self._model = self._load_model(self._first_weights)
        return self._group

    def _receive(self, group: ProcessGroup, bucket: Bucket, backend: str) -> dict[str, Any]:
        device = self._model.device if backend == "nccl" else "cpu"
        specs = [(tensor.name, tensor.dtype, tensor.shape) for tensor in bucket.tensors]
        return {name: tensor.cpu() for name, tensor in group.receive(specs, device).items()}

    async def _decode(self, sequences: list[_Sequence]) -> None:
        """Decodes until all are done, or so many wait that a new batch is worth its prefill."""
        contexts = [Context(tuple(s.ids), tuple(s.request.images)) for s in sequences]
        batch = await self._in_thread(Batch, self._model, contexts, self._files.vision)
        while True:
            picks = await self._in_thread(_sample_all, batch, sequences)
            for sequence, pick in zip(sequences, picks, strict=True):
                self._append(sequence, pick)
            rows = [row for row, sequence in enumerate(sequences) if not sequence.done]
            sequences = [sequences[row] for row in rows]
            if 2 * len(sequences) <= min(len(self._unfinished()), _MAX_BATCH):
                return
            await self._in_thread(batch.advance, rows, [s.ids[-1] for s in sequences])

    def _append(self, sequence: _Sequence, pick: Pick) -> None:
        if sequence.done:
            return
        sequence.ids.append(pick.token)
        sequence.picks.append(pick)
        response = sequence.ids[sequence.request.prompt_length :]
        if sequence.stops.end(response, checked=len(response) - 1):
            self._give(sequence, "stop")
        elif len(sequence.ids) - len(sequence.request.input_ids) >= sequence.request.max_new_tokens:
            self._give(sequence, "length")
        elif len(sequence.picks) == CHUNK_TOKENS:  # This engine is slow, and a chunk is cheap.
            self._give(sequence, None)

    def _give(self, sequence: _Sequence, finish: Literal["stop", "length", "abort"] | None) -> None:
        picks, top, mask = sequence.picks, None, None
        if sequence.request.sampling.top_logprobs:
            top = Top.of([pick.top_ids for pick in picks], [pick.top_logprobs for pick in picks])
        if sequence.request.sampling.keep_mask:
            mask = Ragged.of_ids([pick.mask for pick in picks])
        ids, logprobs = [pick.token for pick in picks], [pick.logprob for pick in picks]
        versions = frozenset([self._version])
        sequence.chunks.put_nowait(Chunk(finish, ids, logprobs, versions, top=top, mask=mask))
        sequence.picks, sequence.done = [], finish is not None

    def _unfinished(self) -> list[_Sequence]:
        return [sequence for sequence in self._open.values() if not sequence.done]

    async def _in_thread(self, function: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *args)


def _sample_all(batch: Batch, sequences: list[_Sequence]) -> list[Pick]:
    return [
        sample(logits, sequence.request, sequence.ids, sequence.stops.ids)
        for logits, sequence in zip(batch.logits, sequences, strict=True)
    ]
