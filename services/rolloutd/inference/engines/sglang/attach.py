"""An SGLang server that someone else runs.

The lock that reserves it is an empty SGLang session: its id can be open only once, and it ends by
itself when its holder dies. Renewing one means closing it for a moment, so there are two, renewed
in turn.
"""

import logging

import msgspec

from rolloutd.inference.engines.base import Refused
from rolloutd.inference.engines.remote import Attached
from rolloutd.inference.engines.sglang.engine import SGLang

log = logging.getLogger(__name__)

_SESSIONS = ("rolloutd-reservation-a", "rolloutd-reservation-b")


class AttachedSGLang(Attached, SGLang):
    _renewals = 0

    async def reserve(self, *, by_force: bool) -> bool:
        if not self._is_reserved:
            opened = [session for session in _SESSIONS if await self._open_session(session)]
            self._is_reserved = by_force or len(opened) == len(_SESSIONS)
            if not self._is_reserved:
                await self._close_sessions(*opened)
        return self._is_reserved

    async def _renew(self) -> None:
        session, self._renewals = _SESSIONS[self._renewals % 2], self._renewals + 1
        await self._close_sessions(session)
        await self._open_session(session)

    async def _give_up(self) -> None:
        await self._close_sessions(*_SESSIONS)

    async def _open_session(self, session: str) -> bool:
        lapse_s = self.reservation_lapse_s
        body = {"session_id": session, "capacity_of_str_len": 0, "timeout": lapse_s}
        try:
            await self._send("/open_session", self._user, msgspec.json.encode(body), lapse_s)
        except Refused as refusal:
            if "still open" in str(refusal):
                return False
            if not self._is_reserved:
                log.warning("worker %s cannot be kept from other runs: %s", self.name, refusal)
        return True

    async def _close_sessions(self, *sessions: str) -> None:
        for session in sessions:
            body = msgspec.json.encode({"session_id": session})
            await self._send("/close_session", self._user, body, self.reservation_lapse_s)
