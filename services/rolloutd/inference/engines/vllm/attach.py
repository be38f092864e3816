"""A vLLM server that someone else runs.

The label of its weights is all that vLLM stores for a client. So a service reserves the server by
adding its own name to the label, with the time at which the reservation lapses.
"""

import asyncio
import secrets
import time

import aiohttp
from pydantic import SecretStr

from rolloutd.config import Config
from rolloutd.errors import brief
from rolloutd.inference.engines.base import Unreachable
from rolloutd.inference.engines.remote import CONTROL_TIMEOUT_S, Attached
from rolloutd.inference.engines.replies import headers_for, key_in
from rolloutd.inference.engines.vllm.engine import VLLM
from rolloutd.inference.engines.vllm.settings import Needs
from rolloutd.model.files import ModelFiles

_HELD = "+held-"


async def answers_at(url: str, api_key: SecretStr | None) -> bool:
    """Whether the server is a vLLM. No other kind has this route."""
    headers, timeout = headers_for(key_in(api_key)), aiohttp.ClientTimeout(CONTROL_TIMEOUT_S)
    try:
        async with aiohttp.request(
            "GET", f"{url}/version", headers=headers, timeout=timeout
        ) as got:
            if got.status >= 500:  # It is a proxy, whose server is not up.
                got.raise_for_status()
            return got.status == 200
    except (aiohttp.ClientError, TimeoutError) as error:
        raise Unreachable(f"cannot reach a server at {url}: {brief(error)}") from None


class AttachedVLLM(Attached, VLLM):
    def __init__(self, url: str, config: Config, model: ModelFiles) -> None:
        super().__init__(url, config)
        self._needs = Needs(config, model.vision.media_ids)
        self._holder = secrets.token_hex(4)
        self._labelling = asyncio.Lock()  # A renewal must not bring back an older label.

    async def reserve(self, *, by_force: bool) -> bool:
        async with self._labelling:
            label, _, mark = (await super()._read_label()).partition(_HELD)
            holder, _, lapses_at = mark.partition("-")
            left_s = float(lapses_at) - time.time() if mark else 0
            self._is_reserved = by_force or holder == self._holder or left_s <= 0
            is_fresh = holder == self._holder and left_s > 0.8 * self.reservation_lapse_s
            if self._is_reserved and not is_fresh:
                await super()._write_label(self._marked(label))
        return self._is_reserved

    async def _renew(self) -> None:
        await self.reserve(by_force=False)

    async def _give_up(self) -> None:
        async with self._labelling:
            label, _, mark = (await super()._read_label()).partition(_HELD)
            if mark.startswith(self._holder):
                await super()._write_label(label)

    async def _read_label(self) -> str:
        return (await super()._read_label()).partition(_HELD)[0]

    async def _write_label(self, label: str) -> None:
        async with self._labelling:
            await super()._write_label(self._marked(label) if self._is_reserved else label)

    def _marked(self, label: str) -> str:
        return f"{label}{_HELD}{self._holder}-{time.time() + self.reservation_lapse_s:.1f}"
