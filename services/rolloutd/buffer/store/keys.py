"""Every key of a run.

The records start with `rolloutd:{RUN}:`. The braces keep them in one hash slot, under one commit.

    owner                 string      the fencing token of the scheduling process; expires
    sequence              string      the number of the last commit
    run                   string      a RunRecord
    groups                hash        group id -> GroupRecord
    batches               hash        train step -> BatchRecord
    history               hash        train step -> BatchRecord, without its groups
    receipts              hash        request id of a put -> Receipt
    evaluations           hash        "TASK MODEL_STEP" -> EvalRecord
    backlog               hash        an entry's name -> Entry, until the history has it
    prompts               hash        "TASK page N" -> the history of 16 rows (`row_history.py`)
                                      "TASK outcome N" -> an Outcome that is in no page yet
                                      "TASK added N" -> an Addition
    prompts:WRITE         hash        the same, for a resume that is not committed; expires
    status:TASK:STATUS    sorted set  group ids, scored by themselves

The tokens start with `rolloutd:RUN:`, so a cluster spreads them over its shards.

    pieces:KEY            hash        a prompt's name -> rolloutd.v1.Group, without its rollouts
                                      NAME -> the first piece of a rollout's bytes
                                      NAME+N -> its next pieces, from N = 0
                                      a lease's token -> the newest rolloutd.v1.Report under it

A rollout's pieces join into a rolloutd.v1.Rollout, and then `delta_size` bytes of Deltas. No key or
name is used twice, and a piece counts only once a GroupRecord names it. So any process may write
pieces, and none can overwrite tokens.
"""

from rolloutd.buffer.state.status import Status


class Keys:
    def __init__(self, run: str) -> None:
        self.prefix = f"rolloutd:{{{run}}}:"
        self.owner = f"{self.prefix}owner"
        self.sequence = f"{self.prefix}sequence"
        self.run = f"{self.prefix}run"
        self.groups = f"{self.prefix}groups"
        self.batches = f"{self.prefix}batches"
        self.history = f"{self.prefix}history"
        self.receipts = f"{self.prefix}receipts"
        self.evaluations = f"{self.prefix}evaluations"
        self.backlog = f"{self.prefix}backlog"
        self.prompts = f"{self.prefix}prompts"
        self.pieces = f"rolloutd:{run}:pieces:"  # A group's key follows.

    def status(self, task_name: str, status: Status) -> str:
        return f"{self.prefix}status:{task_name}:{status}"

    def staged_prompts(self, write: str) -> str:
        return f"{self.prompts}:{write}"
