"""A rollout buffer service for reinforcement learning on language models.

The names exported here and the stubs in `rolloutd.v1` are the public Python API. Every other
module is private.
"""

from rolloutd.client import Client
from rolloutd.client.results import (
    Batch,
    BatchStats,
    Checkpoint,
    RunStatus,
    TaskStatus,
    WeightsResult,
    WorkerStatus,
)
from rolloutd.contexts import FilterContext, JudgeContext
from rolloutd.data import Group, Rollout
from rolloutd.errors import (
    CheckpointError,
    Conflict,
    DatasetExhausted,
    Error,
    InvalidRequest,
    LimitExceeded,
    NotFound,
    PermissionDenied,
    Stalled,
    Timeout,
    Unauthenticated,
    Unavailable,
    WeightsNeeded,
    WeightsRejected,
)

__all__ = [
    "Batch",
    "BatchStats",
    "Checkpoint",
    "CheckpointError",
    "Client",
    "Conflict",
    "DatasetExhausted",
    "Error",
    "FilterContext",
    "Group",
    "InvalidRequest",
    "JudgeContext",
    "LimitExceeded",
    "NotFound",
    "PermissionDenied",
    "Rollout",
    "RunStatus",
    "Stalled",
    "TaskStatus",
    "Timeout",
    "Unauthenticated",
    "Unavailable",
    "WeightsNeeded",
    "WeightsRejected",
    "WeightsResult",
    "WorkerStatus",
]
