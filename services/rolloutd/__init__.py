"""A rollout buffer service for reinforcement learning on language models.

The names exported here and the stubs in `rolloutd.v1` are the public Python API. Every other
module is private.
"""

from rolloutd.client import Client
from rolloutd.client.results import (
    Batch,
    BatchStats,
    RunStatus,
    TaskStatus,
    WeightsResult,
    WorkerStatus,
)
from rolloutd.contexts import FilterContext, JudgeContext
from rolloutd.data import Group, Rollout
from rolloutd.errors import (
    Conflict,
    DatasetExhausted,
    Error,
    InvalidRequest,
    Stalled,
    Timeout,
    Unavailable,
    WeightsNeeded,
    WeightsRejected,
)

__all__ = [
    "Batch",
    "BatchStats",
    "Client",
    "Conflict",
    "DatasetExhausted",
    "Error",
    "FilterContext",
    "Group",
    "InvalidRequest",
    "JudgeContext",
    "Rollout",
    "RunStatus",
    "Stalled",
    "TaskStatus",
    "Timeout",
    "Unavailable",
    "WeightsNeeded",
    "WeightsRejected",
    "WeightsResult",
    "WorkerStatus",
]
