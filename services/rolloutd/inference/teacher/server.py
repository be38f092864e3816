"""One of a teacher's servers: whether it is usable, and why not."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Callable

import aiohttp

from rolloutd.config.teacher import Teacher
from rolloutd.errors import SetupError
from rolloutd.inference.engines.base import EngineError, QueueFull, Refused, Scorer, Top
from rolloutd.inference.engines.selection import scorer_at
from rolloutd.inference.teacher.vocabulary import OtherVocabulary, check_vocabulary
from rolloutd.model.files import ModelFiles

log = logging.getLogger(__name__)

_PROBE_INTERVAL_S = 1.0
_PROBE_TIMEOUT_S = 10
_LONGEST_REST_S = 30.0


class SequenceFailed(EngineError):
    """The server failed at one sequence, and could score another."""


class TeacherServer:
    """It is usable from a check of its vocabulary until a call fails, or its model changes.

    `fault` stays until the server has done what it failed at, so a server that answers probes and
    fails every request keeps its reason.
    """

    _scorer: Scorer  # Chosen anew after each failure, as the server may come back as another kind.

    def __init__(
        self,
        url: str,
        settings: Teacher,
        student: ModelFiles,
        session: aiohttp.ClientSession,
        on_change: Callable[[], None],
    ) -> None:
        self.url = url
        self.is_usable = False
        self.fault = "it has not answered yet"
        self.in_flight = 0
        self._settings = settings
        self._student = student
        self._session = session
        self._on_change = on_change
        self._checked_model: str | None = None
        self._rest_s = 0.0  # Before it is used again. It doubles while scoring keeps failing.

    async def run(self) -> None:
        """Raises `SetupError` if the server is up at the start, with another vocabulary."""
        is_first = True
        while True:
            try:
                await self._probe()
            except EngineError as error:
                if is_first and isinstance(error, OtherVocabulary):
                    raise SetupError(f"cannot use the teacher at {self.url}: {error}") from None
                self._rest_s = 0
                self._fail(error)
            is_first = False
            await asyncio.sleep(_PROBE_INTERVAL_S)

    async def score(self, ids: list[int], start: int) -> tuple[list[float], Top | None]:
        """For the ids from `start` on. `Refused` means that no other try would do better."""
        self.in_flight += 1
        try:
            scores = await self._score(ids, start)
        except Refused:
            raise
        except EngineError as error:
            if not isinstance(error, QueueFull) and await self._can_score(ids[:1] * 3):
                raise SequenceFailed(str(error)) from None
            if self.is_usable:
                self._rest_s = min(2 * self._rest_s or _PROBE_INTERVAL_S / 2, _LONGEST_REST_S)
                self._fail(error)
            raise
        finally:
            self.in_flight -= 1
        if self.is_usable:
            self._rest_s, self.fault = 0, ""
        return scores

    async def _can_score(self, ids: list[int]) -> bool:
        with contextlib.suppress(EngineError, TimeoutError):
            async with asyncio.timeout(_PROBE_TIMEOUT_S):
                return self.is_usable and bool(await self._score(ids, len(ids) - 1))
        return False

    async def _score(self, ids: list[int], start: int) -> tuple[list[float], Top | None]:
        logprobs, top = await self._scorer.score(ids, start)
        if not logprobs or (self._settings.top_k and not top) or not math.isfinite(sum(logprobs)):
            raise EngineError("its logprobs are missing, or not finite")
        return logprobs, top

    async def _probe(self) -> None:
        if not self.is_usable:
            await asyncio.sleep(self._rest_s)
            self._scorer = await scorer_at(self.url, self._settings, self._session)
        if (model := await self._scorer.model(_PROBE_TIMEOUT_S)) != self._checked_model:
            self.is_usable = False
            await check_vocabulary(self._student, self._scorer.decode)
            self.is_usable, self._checked_model = True, model
            self.fault = self.fault if self._rest_s else ""
            self._on_change()

    def _fail(self, error: EngineError) -> None:
        if str(error) != self.fault:
            log.warning("the teacher at %s: %s", self.url, error)
        self.is_usable, self._checked_model, self.fault = False, None, str(error)
        self._on_change()
