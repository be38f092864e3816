"""What the client's calls return. `proto/rolloutd/v1/buffer.proto` defines each field."""

from rolloutd.core.results.batches import (
    NAMED_FIGURES,
    BatchStats,
    EvalMetrics,
    Evaluation,
    PastEvaluation,
)
from rolloutd.core.results.groups import (
    FoundRollout,
    GroupSummary,
    PutResult,
    QueryResult,
    SearchResult,
)
from rolloutd.core.results.prompts import AddedPrompts, PromptHistory, PromptPage
from rolloutd.core.results.run import (
    LIMITING_PARTS,
    Checkpoint,
    RunStatus,
    TaskStatus,
    WeightsResult,
    WorkerStatus,
)
from rolloutd.core.results.wire import from_wire

__all__ = [
    "LIMITING_PARTS",
    "NAMED_FIGURES",
    "AddedPrompts",
    "BatchStats",
    "Checkpoint",
    "EvalMetrics",
    "Evaluation",
    "FoundRollout",
    "GroupSummary",
    "PastEvaluation",
    "PromptHistory",
    "PromptPage",
    "PutResult",
    "QueryResult",
    "RunStatus",
    "SearchResult",
    "TaskStatus",
    "WeightsResult",
    "WorkerStatus",
    "from_wire",
]
