"""An SGLang server that only scores."""

import asyncio

import msgspec

from rolloutd.inference.engines.base import EngineError, Top
from rolloutd.inference.engines.remote import RemoteScorer
from rolloutd.inference.engines.replies import read
from rolloutd.inference.engines.sglang import wire


class SGLangScorer(RemoteScorer):
    async def model(self, timeout_s: float) -> str:
        reply = await self._call("/model_info", None, timeout_s)
        return read(reply, wire.ModelInfo).model_path

    async def score(self, ids: list[int], start: int) -> tuple[list[float], Top | None]:
        k = self._settings.top_k
        body = wire.encode_scoring(ids, start=start, top_k=k)
        reply = await self._call("/generate", body, self._settings.timeout_s)
        return await asyncio.to_thread(wire.decode_scores, reply, ids, start=start, top_k=k)

    async def decode(self, runs: list[list[int]]) -> list[str]:
        body = msgspec.json.encode({"tokens": runs, "skip_special_tokens": False})
        reply = await self._call("/v1/detokenize", body, self._settings.timeout_s)
        if len(texts := read(reply, wire.Texts).text) != len(runs):
            raise EngineError("it did not decode the ids that it was sent")
        return texts
