"""The floor of an inference service: fetching and parsing replies with aiohttp and msgspec."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import aiohttp
import msgspec
from tokenizers import Tokenizer

from benchmarks.rig import ADMIN_KEY, VOCAB_SIZE
from rolloutd.config.task import Sampling
from rolloutd.inference.engines.base import Request
from rolloutd.inference.engines.sglang.wire import encode_request

_IN_FLIGHT = 288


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
    requests = (Request(prompts[n // 8], prompt_tokens, sampling, max_tokens) for n in range(count))
    return [encode_request(request, incremental=True) for request in requests]


async def fetch_all(urls: Sequence[str], bodies: Sequence[bytes]) -> float:
    """Gives the CPU seconds for each token."""
    began = time.process_time()
    async with _fetching(urls, bodies) as (_, replies):
        tokens = sum(map(len, await replies))
    return (time.process_time() - began) / tokens


async def keep_busy(url: str, bodies: Sequence[bytes], tokenizer: Tokenizer) -> float:
    """Gives the CPU seconds for each token, with as many in flight as a service would have.

    It also decodes each answer once, as a delivered rollout has its text.
    """
    waiting = iter(bodies)

    async def work() -> int:
        tokens = 0
        for body in waiting:
            tokenizer.decode(ids := await _fetch(session, url, body))
            tokens += len(ids)
        return tokens

    began = time.process_time()
    async with _session() as session:
        tokens = sum(await asyncio.gather(*(work() for _ in range(_IN_FLIGHT))))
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
) -> AsyncIterator[tuple[aiohttp.ClientSession, asyncio.Future[list[list[int]]]]]:
    async with _session() as session:
        replies = (_fetch(session, urls[n % len(urls)], body) for n, body in enumerate(bodies))
        yield session, asyncio.gather(*replies)


def _session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Authorization": f"Bearer {ADMIN_KEY}"},
        raise_for_status=True,
    )


async def _fetch(session: aiohttp.ClientSession, url: str, body: bytes) -> list[int]:
    ids, unread = list[int](), b""
    async with session.post(f"{url}/generate", data=body) as reply:
        async for data in reply.content.iter_any():
            *lines, unread = (unread + data).split(b"\n")
            for event in lines:
                if event.startswith(b"data: {"):
                    ids += _decode(event[6:]).output_ids
    return ids
