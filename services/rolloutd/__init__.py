"""A rollout buffer service for reinforcement learning on language models.

The names exported here and the stubs in `rolloutd.v1` are the public Python API. Every other
module is private.
"""

from rolloutd.client import Client
from rolloutd.client.results import (
    Batch,
    BatchStats,
    Checkpoint,
    GroupSummary,
    PutResult,
    QueryResult,
    RunStatus,
    TaskStatus,
    WeightsResult,
    WorkerStatus,
)
from rolloutd.contexts import FilterContext, JudgeContext
from rolloutd.data import Group, Rollout
from rolloutd.errors import (
    BufferFull,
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
    "BufferFull",
    "Checkpoint",
    "CheckpointError",
    "Client",
    "Conflict",
    "DatasetExhausted",
    "Error",
    "FilterContext",
    "Group",
    "GroupSummary",
    "InvalidRequest",
    "JudgeContext",
    "LimitExceeded",
    "NotFound",
    "PermissionDenied",
    "PutResult",
    "QueryResult",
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
