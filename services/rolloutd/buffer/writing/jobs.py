"""What the leader and its writing process say to each other."""

from msgspec import Struct

from rolloutd.buffer.state.records import GroupRecord


class Connect(Struct, frozen=True):
    """It goes with each job. The URL may hold a password, so it is on no command line."""

    redis_url: str
    run: str
    lease: str  # The leader's token. Nothing is written once it has run out.


class WriteHistory(Struct, frozen=True, tag=True):
    location: str
    max_bytes: float
    entries: list[str]  # Names in the backlog, oldest first.
    part_bytes: int  # Of pieces, for one process at a time.
    writers: int  # The most processes that may work on parts at once.


class WriteExport(Struct, frozen=True, tag=True):
    path: str
    groups: list[GroupRecord]
    train_step: int
    trainable_from: dict[str, int]  # By task. Empty if no batch has delivered the groups.


Job = WriteHistory | WriteExport


class Reply(Struct, frozen=True):
    written: list[str] = []  # The entries that are done with. Any others are not committed yet.
    lost_rollouts: int = 0  # Of those entries. They could not be read.
    why_lost: str = ""
    growing_bytes: int = 0  # As in `history/writer.py`.
