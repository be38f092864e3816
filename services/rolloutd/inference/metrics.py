"""The inference service's Prometheus metrics. Labels are this node's workers, and the tasks."""

from prometheus_client import Counter, Gauge, Histogram

_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)

TOKENS = Counter("rolloutd_worker_tokens", "Tokens sampled.", ["worker"])
REQUESTS = Gauge("rolloutd_worker_requests", "Requests in flight.", ["worker"])
SLOTS = Gauge("rolloutd_worker_slots", "Requests that the server runs at once.", ["worker"])
ROLLOUTS = Gauge("rolloutd_worker_rollouts", "Rollouts, in tools or not.", ["worker"])
HELD_ROLLOUTS = Gauge("rolloutd_worker_held_rollouts", "Rollouts held for memory.", ["worker"])
KV_CACHE_TOKENS = Gauge("rolloutd_worker_kv_cache_tokens", "The size of the KV cache.", ["worker"])
CONTEXT_TOKENS = Gauge(
    "rolloutd_worker_context_tokens", "The contexts of the rollouts that are let in.", ["worker"]
)
INPUT_TOKENS = Counter("rolloutd_worker_input_tokens", "Tokens sent in requests.", ["worker"])
CACHED_TOKENS = Counter("rolloutd_worker_cached_tokens", "Input tokens found cached.", ["worker"])
ERRORS = Counter("rolloutd_worker_errors", "Requests that ended in an error.", ["worker"])
SET_ASIDE = Gauge(
    "rolloutd_worker_set_aside", "1 while a worker is set aside as failing or slow.", ["worker"]
)
LOAD_SECONDS = Histogram(
    "rolloutd_worker_load_seconds", "Time to load weights.", ["worker"], buckets=_BUCKETS
)
IGNORED_PARAMETERS = Counter(
    "rolloutd_endpoint_ignored_parameters",
    "Requests at the endpoint with a parameter that was not honoured.",
    ["task", "parameter"],
)
JUDGE_SECONDS = Histogram(
    "rolloutd_judge_seconds", "Time to get a reward, queueing included.", ["task"], buckets=_BUCKETS
)
