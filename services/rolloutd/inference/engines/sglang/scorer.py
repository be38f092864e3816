"""An SGLang server that only scores. Other runs may share it, so nothing here reconfigures it."""

import asyncio

import aiohttp
import msgspec

from rolloutd.config.teacher import Teacher
from rolloutd.errors import brief
from rolloutd.inference.engines.base import EngineError, QueueFull, Refused, Scorer, Top
from rolloutd.inference.engines.sglang import wire


class SGLangScorer(Scorer):
    def __init__(self, url: str, settings: Teacher, session: aiohttp.ClientSession) -> None:
        self._url, self._settings, self._session = url, settings, session
        self._headers = wire.headers_for(wire.key_in(settings.api_key))

    async def model(self, timeout_s: float) -> str:
        reply = await self._call("/model_info", None, timeout_s)
        return wire.read(reply, wire.ModelInfo).model_path

    async def score(self, ids: list[int], start: int) -> tuple[list[float], Top | None]:
        k = self._settings.top_k
        body = wire.encode_scoring(ids, start=start, top_k=k)
        reply = await self._call("/generate", body, self._settings.timeout_s)
        return await asyncio.to_thread(wire.decode_scores, reply, ids, start=start, top_k=k)

    async def decode(self, runs: list[list[int]]) -> list[str]:
        body = msgspec.json.encode({"tokens": runs, "skip_special_tokens": False})
        reply = await self._call("/v1/detokenize", body, self._settings.timeout_s)
        if len(texts := wire.read(reply, wire.Texts).text) != len(runs):
            raise EngineError("it did not decode the ids that it was sent")
        return texts

    async def _call(self, path: str, body: bytes | None, timeout_s: float) -> bytes:
        method, timeout = "GET" if body is None else "POST", aiohttp.ClientTimeout(timeout_s)
        try:
            async with self._session.request(
                method, self._url + path, data=body, headers=self._headers, timeout=timeout
            ) as response:
                reply = await response.read()
        except TimeoutError:
            raise EngineError(f"it did not answer {path} within {timeout_s:g} s") from None
        except aiohttp.ClientError as error:
            raise EngineError(f"it cannot be reached: {brief(error)}") from None
        if response.status == 200:
            return reply
        hint = " (check teacher.api_key)" if response.status in (401, 403) else ""
        kind = {400: Refused, 429: QueueFull, 503: QueueFull}.get(response.status, EngineError)
        raise kind(f"it answered {response.status} to {path}: {wire.error_message(reply)}{hint}")
