"""A rollout buffer service for reinforcement learning on language models.

The public Python API is the names exported here, and the modules `advantages`, `losses`,
`training`, `trl` and `v1`, except for the `worker_*` stubs in `v1`. All else is private.
"""

from rolloutd import advantages
from rolloutd.client import Client
from rolloutd.client.async_client import AsyncClient
from rolloutd.client.batch import Batch
from rolloutd.client.tensors import Tensors
from rolloutd.core.contexts import (
    AgentContext,
    Endpoint,
    EnvironmentContext,
    FilterContext,
    GroupJudgeContext,
    JudgeContext,
    SamplerContext,
    Turn,
)
from rolloutd.core.generator_context import GeneratorContext
from rolloutd.core.group import Group, Rollout
from rolloutd.core.ragged import Ragged
from rolloutd.core.results import (
    AddedPrompts,
    BatchStats,
    Checkpoint,
    EvalMetrics,
    Evaluation,
    FoundRollout,
    GroupSummary,
    PastEvaluation,
    PromptHistory,
    PromptPage,
    PutResult,
    QueryResult,
    RunStatus,
    SearchResult,
    TaskStatus,
    WeightsResult,
    WorkerStatus,
)
from rolloutd.core.sandbox import CommandResult, Sandbox
from rolloutd.core.sequence import Sequence, TurnSpan
from rolloutd.core.version import VERSION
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
    SetupError,
    Stalled,
    Timeout,
    ToolError,
    Unauthenticated,
    Unavailable,
    WeightsNeeded,
    WeightsRejected,
)

__version__ = VERSION

__all__ = [
    "AddedPrompts",
    "AgentContext",
    "AsyncClient",
    "Batch",
    "BatchStats",
    "BufferFull",
    "Checkpoint",
    "CheckpointError",
    "Client",
    "CommandResult",
    "Conflict",
    "DatasetExhausted",
    "Endpoint",
    "EnvironmentContext",
    "Error",
    "EvalMetrics",
    "Evaluation",
    "FilterContext",
    "FoundRollout",
    "GeneratorContext",
    "Group",
    "GroupJudgeContext",
    "GroupSummary",
    "InvalidRequest",
    "JudgeContext",
    "LimitExceeded",
    "NotFound",
    "PastEvaluation",
    "PermissionDenied",
    "PromptHistory",
    "PromptPage",
    "PutResult",
    "QueryResult",
    "Ragged",
    "Rollout",
    "RunStatus",
    "SamplerContext",
    "Sandbox",
    "SearchResult",
    "Sequence",
    "SetupError",
    "Stalled",
    "TaskStatus",
    "Tensors",
    "Timeout",
    "ToolError",
    "Turn",
    "TurnSpan",
    "Unauthenticated",
    "Unavailable",
    "WeightsNeeded",
    "WeightsRejected",
    "WeightsResult",
    "WorkerStatus",
    "advantages",
]
