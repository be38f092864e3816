"""A rollout buffer service for reinforcement learning on language models.

The names exported here and the stubs in `rolloutd.v1` are the public Python API. Every other
module is private.
"""

from rolloutd.client import Client
from rolloutd.client.results import (
    Batch,
    BatchStats,
    Checkpoint,
    EvalMetrics,
    Evaluation,
    GroupSummary,
    PutResult,
    QueryResult,
    RunStatus,
    TaskStatus,
    WeightsResult,
    WorkerStatus,
)
from rolloutd.contexts import (
    AgentContext,
    EnvironmentContext,
    FilterContext,
    GroupJudgeContext,
    JudgeContext,
    Turn,
)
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
    ToolError,
    Unauthenticated,
    Unavailable,
    WeightsNeeded,
    WeightsRejected,
)

__all__ = [
    "AgentContext",
    "Batch",
    "BatchStats",
    "BufferFull",
    "Checkpoint",
    "CheckpointError",
    "Client",
    "Conflict",
    "DatasetExhausted",
    "EnvironmentContext",
    "Error",
    "EvalMetrics",
    "Evaluation",
    "FilterContext",
    "Group",
    "GroupJudgeContext",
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
    "ToolError",
    "Turn",
    "Unauthenticated",
    "Unavailable",
    "WeightsNeeded",
    "WeightsRejected",
    "WeightsResult",
    "WorkerStatus",
]
