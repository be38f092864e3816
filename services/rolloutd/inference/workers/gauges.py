"""What the status and the metrics show of one worker's load."""

import time

from rolloutd.inference import metrics
from rolloutd.inference.engines.base import Chunk, Request
from rolloutd.inference.workers.admission import Admission
from rolloutd.inference.workers.in_flight import InFlight
from rolloutd.v1.buffer_pb2 import WorkerStatus

_FADE = 0.998  # The hit rate follows about the last 500 requests.
_COUNT_EVERY_S = 0.5  # Counting the contexts visits every rollout.


class Gauges:
    def __init__(self, name: str, admission: Admission, in_flight: InFlight) -> None:
        self.errors = metrics.ERRORS.labels(name)
        self._admission, self._in_flight = admission, in_flight
        self._tokens = metrics.TOKENS.labels(name)
        self._input = metrics.INPUT_TOKENS.labels(name)
        self._cached = metrics.CACHED_TOKENS.labels(name)
        self._recent_input = self._recent_cached = self._counted_at = 0.0
        self._context_tokens = 0
        metrics.REQUESTS.labels(name).set_function(lambda: in_flight.count)
        metrics.SLOTS.labels(name).set_function(lambda: admission.info.max_running)
        metrics.ROLLOUTS.labels(name).set_function(lambda: admission.rollouts)
        metrics.HELD_ROLLOUTS.labels(name).set_function(lambda: admission.held)
        metrics.KV_CACHE_TOKENS.labels(name).set_function(lambda: admission.info.cache_tokens)
        metrics.CONTEXT_TOKENS.labels(name).set_function(lambda: admission.context_tokens)

    def count(self, request: Request, chunk: Chunk) -> None:
        self._tokens.inc(len(chunk.ids))
        if chunk.finish and chunk.cached_tokens is not None:
            self._input.inc(len(request.input_ids))
            self._cached.inc(chunk.cached_tokens)
            self._recent_input = self._recent_input * _FADE + len(request.input_ids)
            self._recent_cached = self._recent_cached * _FADE + chunk.cached_tokens

    def describe(self, status: WorkerStatus) -> None:
        admission = self._admission
        status.slots, status.requests = admission.info.max_running, self._in_flight.count
        status.rollouts, status.held_rollouts = admission.rollouts, admission.held
        status.kv_cache_tokens = admission.info.cache_tokens
        if not admission.rollouts or time.monotonic() > self._counted_at + _COUNT_EVERY_S:
            self._context_tokens, self._counted_at = admission.context_tokens, time.monotonic()
        status.context_tokens = self._context_tokens
        if self._recent_input:
            status.cache_hit_rate = self._recent_cached / self._recent_input
