"""An SGLang server that someone else runs.

Two runs on one server would each load their weights over the other's, so a service reserves it. The
lock is an empty SGLang session: its id can be open only once, and it ends by itself when its holder
dies. Renewing one means closing it for a moment, so there are two, renewed in turn.
"""

import asyncio
import contextlib
import itertools
import logging
import socket
from urllib.parse import urlsplit

import msgspec

from rolloutd.config.services import Inference
from rolloutd.inference.engines.base import EngineError, Refused
from rolloutd.inference.engines.sglang.engine import SGLang
from rolloutd.system.addresses import is_this_machine

log = logging.getLogger(__name__)

LAPSE_S = 10.0
_SESSIONS = ("rolloutd-reservation-a", "rolloutd-reservation-b")
_RELEASE_TIMEOUT_S = 2


class AttachedSGLang(SGLang):
    sees_our_files = False

    def __init__(self, url: str, settings: Inference) -> None:
        """This blocks, since it looks the host up."""
        super().__init__(f"{socket.gethostname()}/{url.partition('://')[2]}", url, settings)
        host = urlsplit(url).hostname or ""
        self.host = "" if is_this_machine(host) else host
        self.reservation_lapse_s = LAPSE_S
        self._is_reserved = False

    async def reserve(self, *, by_force: bool) -> bool:
        if not self._is_reserved:
            opened = [session for session in _SESSIONS if await self._open_session(session)]
            self._is_reserved = by_force or len(opened) == len(_SESSIONS)
            if not self._is_reserved:
                await self._close_sessions(*opened)
        return self._is_reserved

    async def _keep_up(self) -> None:
        """Renews the reservation whenever it is held, and gives it up when cancelled."""
        try:
            for session in itertools.cycle(_SESSIONS):
                await asyncio.sleep(LAPSE_S / 5)
                if self._is_reserved:
                    with contextlib.suppress(EngineError):  # The worker's probes report that.
                        await self._close_sessions(session)
                        await self._open_session(session)
        finally:
            try:
                if self._is_reserved:
                    await asyncio.wait_for(self._close_sessions(*_SESSIONS), _RELEASE_TIMEOUT_S)
            except (EngineError, TimeoutError):
                log.info("worker %s stays reserved for up to %g s", self.name, LAPSE_S)

    async def _open_session(self, session: str) -> bool:
        body = {"session_id": session, "capacity_of_str_len": 0, "timeout": LAPSE_S}
        try:
            await self._send("/open_session", self._user, msgspec.json.encode(body), LAPSE_S)
        except Refused as refusal:
            if "still open" in str(refusal):
                return False
            if not self._is_reserved:
                log.warning("worker %s cannot be kept from other runs: %s", self.name, refusal)
        return True

    async def _close_sessions(self, *sessions: str) -> None:
        for session in sessions:
            body = msgspec.json.encode({"session_id": session})
            await self._send("/close_session", self._user, body, LAPSE_S)
