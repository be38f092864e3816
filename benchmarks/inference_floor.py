"""The floor of an inference service: fetching and parsing replies with aiohttp and msgspec."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import aiohttp
import msgspec

from benchmarks.rig import ADMIN_KEY, VOCAB_SIZE
from rolloutd.config.task import Sampling
from rolloutd.inference.engines.base import Request
from rolloutd.inference.engines.sglang.wire import encode_request


class _Meta(msgspec.Struct):
    output_token_logprobs: list[tuple[float, int, None]] = []


class _Event(msgspec.Struct):
    meta_info: _Meta
    output_ids: list[int] = []


_decode = msgspec.json.Decoder(_Event).decode


def request_bodies(count: int, prompt_tokens: int, max_tokens: int) -> list[bytes]:
    """As the service would send them."""
    draw, sampling = random.Random(1), Sampling(max_tokens=max_tokens)
    prompts = [draw.choices(range(3, VOCAB_SIZE), k=prompt_tokens) for _ in range(count // 8)]
    requests = (
        Request(f"{n:032x}", prompts[n // 8], prompt_tokens, sampling, max_tokens, 0, None, None)
        for n in range(count)
    )
    return [encode_request(request, incremental=True) for request in requests]


async def fetch_all(urls: Sequence[str], bodies: Sequence[bytes]) -> float:
    """Gives the CPU seconds for each token."""
    began = time.process_time()
    async with _fetching(urls, bodies) as (_, replies):
        tokens = sum(await replies)
    return (time.process_time() - began) / tokens


async def abort_all(urls: Sequence[str], bodies: Sequence[bytes], after_s: float) -> float:
    """Gives the seconds from the aborts to the last reply."""
    async with _fetching(urls, bodies) as (session, replies):
        await asyncio.sleep(after_s)
        began = time.perf_counter()
        aborts = (session.post(f"{url}/abort_request", json={"abort_all": True}) for url in urls)
        for reply in await asyncio.gather(*aborts):
            reply.release()
        await replies
        return time.perf_counter() - began


@asynccontextmanager
async def _fetching(
    urls: Sequence[str], bodies: Sequence[bytes]
) -> AsyncIterator[tuple[aiohttp.ClientSession, asyncio.Future[list[int]]]]:
    async def fetch(url: str, body: bytes) -> int:
        tokens, unread = 0, b""
        async with session.post(f"{url}/generate", data=body) as reply:
            async for data in reply.content.iter_any():
                *lines, unread = (unread + data).split(b"\n")
                tokens += sum(len(_decode(e[6:]).output_ids) for e in lines if e[:7] == b"data: {")
        return tokens

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Authorization": f"Bearer {ADMIN_KEY}"},
        raise_for_status=True,
    ) as session:
        yield (
            session,
            asyncio.gather(*(fetch(urls[n % len(urls)], b) for n, b in enumerate(bodies))),
        )
