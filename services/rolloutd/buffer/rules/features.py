"""Keeps groups from a client that would misread them."""

from collections.abc import Container, Iterable

from rolloutd.buffer.state.records import GroupRecord
from rolloutd.errors import Conflict
from rolloutd.v1 import buffer_pb2 as pb


def check_readable(groups: Iterable[GroupRecord], features: Container[int]) -> None:
    if pb.FEATURE_SEQUENCES in features:
        return
    for group in groups:
        if group.has_sequences:
            raise Conflict(
                f"the task {group.task_name} has rollouts with several sequences, or with prompts "
                "of their own, which this client would misread. Upgrade its rolloutd package, or "
                "send FEATURE_SEQUENCES, and repeat the call. Nothing is lost."
            )
