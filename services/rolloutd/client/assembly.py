"""Puts a batch together from the messages of its stream."""

from rolloutd.client.results import Batch, from_wire
from rolloutd.data import Group, read_group
from rolloutd.errors import Unavailable
from rolloutd.v1 import buffer_pb2, rollout_pb2


class BatchAssembly:
    def __init__(self) -> None:
        self._groups: list[Group] = []
        self._fragments: list[bytes] = []
        self._summary: buffer_pb2.BatchSummary | None = None

    def add(self, message: buffer_pb2.ProduceBatchResponse) -> None:
        match message.WhichOneof("content"):
            case "groups":
                self._groups += map(read_group, message.groups.groups)
            case "group_fragment":
                self._fragments.append(message.group_fragment.data)
                if message.group_fragment.last:
                    whole = rollout_pb2.Group.FromString(b"".join(self._fragments))
                    self._groups.append(read_group(whole))
                    self._fragments.clear()
            case "summary":
                self._summary = message.summary

    def finish(self) -> Batch:
        if self._summary is None:
            raise Unavailable("the batch's stream ended early")
        return Batch(
            train_step=self._summary.train_step,
            model_step=self._summary.model_step,
            replayed=self._summary.replayed,
            short=self._summary.short,
            groups=self._groups,
            stats=from_wire(self._summary.stats),
        )
