"""A vLLM server that only scores. These routes need no flag."""

import asyncio

import msgspec

from rolloutd.inference.engines.base import EngineError, Top
from rolloutd.inference.engines.remote import RemoteScorer
from rolloutd.inference.engines.replies import Models, read
from rolloutd.inference.engines.vllm import wire


class VLLMScorer(RemoteScorer):
    async def model(self, timeout_s: float) -> str:
        if not (served := read(await self._call("/v1/models", None, timeout_s), Models).data):
            raise EngineError("it serves no model")
        return served[0].root or served[0].id

    async def score(self, ids: list[int], start: int) -> tuple[list[float], Top | None]:
        k = self._settings.top_k
        body = msgspec.json.encode({"prompt": ids} | wire.scoring(k))
        reply = await self._call("/v1/completions", body, self._settings.timeout_s)

        def decode() -> tuple[list[float], Top | None]:
            [scored] = read(reply, wire.Completion).choices
            return wire.decode_scores(scored, ids, start=start, top_k=k)

        return await asyncio.to_thread(decode)

    async def decode(self, runs: list[list[int]]) -> list[str]:
        texts, timeout_s = [], self._settings.timeout_s
        for run in runs:
            reply = await self._call("/detokenize", msgspec.json.encode({"tokens": run}), timeout_s)
            texts.append(read(reply, wire.Text).prompt)
        return texts
