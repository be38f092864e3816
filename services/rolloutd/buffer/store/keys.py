"""Every key of a run. All start with `rolloutd:{RUN}:`; the braces keep them in one hash slot.

    owner                 string      the fencing token of the scheduling process; expires
    sequence              string      the number of the last commit
    run                   string      a RunRecord
    groups                hash        group id -> GroupRecord
    batches               hash        train step -> BatchRecord
    history               hash        train step -> BatchRecord, without its groups
    receipts              hash        request id of a put -> Receipt
    evaluations           hash        "TASK MODEL_STEP" -> EvalRecord
    prompts               hash        "TASK page N" -> the history of 16 rows (`row_history.py`)
                                      "TASK outcome N" -> an Outcome that is in no page yet
                                      "TASK added N" -> an Addition
    prompts:WRITE         hash        the same, for a resume that is not committed; expires
    status:TASK:STATUS    sorted set  group ids, scored by themselves
    payload:GROUP_ID      hash        "prompt:WRITE" -> rolloutd.v1.Group, without its rollouts
                                      "ROLLOUT_ID:WRITE" -> the first piece of a rollout's bytes
                                      "ROLLOUT_ID:WRITE+N" -> its next pieces, from N = 0
    trash                 set         "GROUP_ID NAME": payloads to delete once nobody reads them
    staged                set         the same, for the payloads of a resume that is not committed
    pending               set         the same, for the payloads that went ahead of a large commit

A rollout's pieces join into a rolloutd.v1.Rollout, and then `delta_size` bytes of Deltas.
WRITE is unique to each write, and a payload counts only once a GroupRecord names it. So a process
that has lost the run cannot overwrite tokens.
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
        self.prompts = f"{self.prefix}prompts"
        self.trash = f"{self.prefix}trash"
        self.staged = f"{self.prefix}staged"
        self.pending = f"{self.prefix}pending"

    def status(self, task_name: str, status: Status) -> str:
        return f"{self.prefix}status:{task_name}:{status}"

    def payload(self, group_id: int | str) -> str:
        return f"{self.prefix}payload:{group_id}"

    def staged_prompts(self, write: str) -> str:
        return f"{self.prompts}:{write}"
