"""Puts groups and batches together from the messages of a stream."""

from typing import Any

from rolloutd.client.results import Batch, from_wire
from rolloutd.data import Group, read_group
from rolloutd.errors import Unavailable
from rolloutd.v1 import buffer_pb2, rollout_pb2


class GroupAssembly:
    def __init__(self) -> None:
        self.groups: list[Group] = []
        self._fragments: list[bytes] = []

    def add(self, message: Any) -> None:
        """Takes any response that can carry groups."""
        if message.HasField("groups"):
            self.groups += map(read_group, message.groups.groups)
        elif message.HasField("group_fragment"):
            self._fragments.append(message.group_fragment.data)
            if message.group_fragment.last:
                whole = rollout_pb2.Group.FromString(b"".join(self._fragments))
                self.groups.append(read_group(whole))
                self._fragments.clear()


class BatchAssembly(GroupAssembly):
    _summary: buffer_pb2.BatchSummary | None = None

    def add(self, message: buffer_pb2.ProduceBatchResponse) -> None:
        if message.HasField("summary"):
            self._summary = message.summary
        else:
            super().add(message)

    def finish(self) -> Batch:
        if self._summary is None:
            raise Unavailable("the batch's stream ended early")
        return Batch(
            train_step=self._summary.train_step,
            model_step=self._summary.model_step,
            replayed=self._summary.replayed,
            short=self._summary.short,
            groups=self.groups,
            stats=from_wire(self._summary.stats),
        )
