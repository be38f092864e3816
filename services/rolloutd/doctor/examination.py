"""The checks of one engine. Each gives what it saw, or raises.

They look at effects, since a server may report success for updates that change nothing.
"""

import asyncio
import statistics
import time
from collections.abc import Callable

import numpy as np

from rolloutd.buffer.loop.agreement import fixed_sequence
from rolloutd.buffer.state.records import MEMORY_PARTS
from rolloutd.config import Config
from rolloutd.config.services import DEFAULT_TOLERANCE
from rolloutd.core.weights_check import GARBAGE_NATS, are_numbers, gap
from rolloutd.doctor.findings import Failed, Skipped
from rolloutd.inference.engines.base import (
    MIXED,
    RELEASED,
    UNLABELLED,
    Chunk,
    Engine,
    EngineError,
    ServerInfo,
)
from rolloutd.inference.interrupt import Interrupt
from rolloutd.inference.workers.in_flight import InFlight
from rolloutd.inference.workers.trial import TRIAL_TOKENS, trial_prompt, trial_request
from rolloutd.model.files import ModelFiles
from rolloutd.system.aio import run_together

LABEL = "doctor"
STOP_THE_RUN = "Stop that run, or try other engines."
NO_CHANGE = 1e-3  # In nats a token.

_LONG_TOKENS = 4_096


class Examination:
    def __init__(self, engine: Engine, config: Config, model: ModelFiles) -> None:
        self.engine = engine
        self.info = ServerInfo(UNLABELLED, 0, 0)
        self.scores: list[float] = []  # Of the fixed sequence, under the config's model.
        self._config = config
        self._in_flight = InFlight(engine, config.inference)
        self._prompt = trial_prompt(model)
        self._fixed = fixed_sequence(model)
        self._tolerance = config.inference.weights_check.tolerance or DEFAULT_TOLERANCE

    async def run(self) -> None:
        await run_together(self.engine.run(), self._in_flight.run())

    async def reach(self) -> str:
        """Changes nothing on the server."""
        settings = self._config.inference
        limit_s = settings.attach_timeout_s if settings.urls else settings.launch_timeout_s
        deadline = time.monotonic() + limit_s
        while True:
            try:
                self.info = await self.engine.probe()
                break
            except EngineError:
                if time.monotonic() > deadline:
                    raise
            await asyncio.sleep(0.2)
        if self.info.mask_obstacle and any(t.sampling.keep_mask for t in self._config.all_tasks):
            raise Failed(f"a task sets sampling.keep_mask, but it {self.info.mask_obstacle}")
        deadline = time.monotonic() + 1.5 * self.engine.reservation_lapse_s
        while not await self.engine.reserve(by_force=False):  # A dead service's reservation lapses.
            if time.monotonic() > deadline:
                raise Failed("a live run is using it", STOP_THE_RUN)
            await asyncio.sleep(0.5)
        return f"{self.info.max_running} requests at once, of up to {self.info.max_length} tokens"

    async def check_generation(self) -> str:
        if self.info.version in (RELEASED, MIXED) or self.engine.starts_empty:
            if self.info.version == RELEASED:
                await self.engine.restore(MEMORY_PARTS)
            await self.engine.load(self._config.model, LABEL)
        ids, logprobs, _ = await self._generate(self._prompt, TRIAL_TOKENS)
        return f"{len(ids)} tokens, {await self._compare(ids, logprobs)}"

    async def check_abort(self) -> str:
        tokens = min(_LONG_TOKENS, self.info.max_length - len(self._prompt) - 2 * TRIAL_TOKENS)
        interrupt, asked_at = Interrupt(), []

        def abort() -> None:
            asked_at.append(time.monotonic())
            interrupt.set()

        ids, logprobs, finish = await self._generate(self._prompt, tokens, interrupt, abort)
        took_s = time.monotonic() - asked_at[0]
        if finish != "abort" and len(asked_at) == 1:
            raise Skipped("the request ended before it could be aborted")
        if finish != "abort":
            raise Failed(f"a request ran on to its end, {took_s:.1f} s after its abort")
        more, later, _ = await self._generate(self._prompt + ids, TRIAL_TOKENS)
        compared = await self._compare(ids + more, logprobs + later)
        return f"stopped in {took_s:.2f} s after {len(ids)} tokens, and went on, {compared}"

    async def check_reload(self) -> str:
        self.require_loads()
        before = await self.score()
        await self.load()
        self.scores = await self.score()
        if self.scores and not (
            are_numbers(self.scores)
            and statistics.fmean(self.scores) > statistics.fmean(before) - GARBAGE_NATS
        ):
            raise Failed("it reported success, and now finds plain text most unlikely")
        return "loaded the config's model again"

    async def check_release(self) -> str:
        self.require_loads()
        if self._config.inference.saves_memory and (obstacle := self.info.release_obstacle):
            raise Failed(f"it frees nothing, as it {obstacle}", "Start it with that flag.")
        await self.engine.release(MEMORY_PARTS)
        await self.engine.restore(MEMORY_PARTS)
        await self.load()
        if self.scores and not gap(await self.score(), self.scores) <= self._tolerance:
            raise Failed("its logprobs are not what they were before the release")
        frees = self.info.release_obstacle and "; without inference.memory_saver it frees nothing"
        return f"released, restored and loaded again{frees}"

    def require_loads(self) -> None:
        """Skips a check after which only a load would mend the weights, if there can be none."""
        if self.info.folder_obstacle:
            raise Skipped(f"the server {self.info.folder_obstacle}, so update it by broadcast")

    async def load(self) -> None:
        await self.engine.clear()
        await self.engine.load(self._config.model, LABEL)
        if (found := (await self.engine.probe()).version) != LABEL:
            raise Failed(f"it reported success, but still names its weights {found}")

    async def score(self) -> list[float]:
        return await self.engine.score(self._fixed)

    async def _generate(
        self,
        input_ids: list[int],
        tokens: int,
        interrupt: Interrupt | None = None,
        on_tokens: Callable[[], None] = lambda: None,
    ) -> tuple[list[int], list[float], str | None]:
        chunks: list[Chunk] = []

        def take(chunk: Chunk) -> None:
            chunks.append(chunk)
            if chunk.ids:
                on_tokens()

        request = trial_request(input_ids, tokens)
        await self._in_flight.generate(request, take, interrupt or Interrupt())
        if not (ids := [token for chunk in chunks for token in chunk.ids]):
            raise Failed("a request ended with no tokens")
        return ids, [logprob for chunk in chunks for logprob in chunk.logprobs], chunks[-1].finish

    async def _compare(self, response: list[int], logprobs: list[float]) -> str:
        if not (scored := await self.engine.score(self._prompt + response)):
            return "with no scoring pass to compare, as the server gives none"
        # The median, since logprobs shift wherever the request forbids a likely end token.
        found = float(np.median(np.abs(np.subtract(scored[-len(response) :], logprobs))))
        if not found <= self._tolerance:
            raise Failed(
                f"its logprobs differ from those of its own scoring pass by {found:.3g} a token",
                "Try without speculative decoding or a quantized KV cache, or with another "
                "attention back end.",
            )
        return f"with a median logprob gap of {found:.1g} to a scoring pass"
