"""Keeps groups from a client that would misread them."""

from collections.abc import Container, Iterable, Iterator

from rolloutd.buffer.state.records import GroupRecord
from rolloutd.config.task import Task
from rolloutd.errors import Conflict
from rolloutd.v1 import buffer_pb2 as pb


def check_tasks(tasks: Iterable[Task], features: Container[int]) -> None:
    """Refuses before anything is generated, as a program's prompts are its own."""
    _refuse_first((task.name for task in tasks if task.agent.name == "program"), features)


def check_readable(groups: Iterable[GroupRecord], features: Container[int]) -> None:
    _refuse_first((group.task_name for group in groups if group.has_sequences), features)


def _refuse_first(task_names: Iterator[str], features: Container[int]) -> None:
    if pb.FEATURE_SEQUENCES not in features and (name := next(task_names, None)):
        raise Conflict(
            f"the task {name} has rollouts with several sequences, or with prompts of their own, "
            "which this client would misread. Upgrade its rolloutd package, or send "
            "FEATURE_SEQUENCES, and repeat the call. Nothing is lost."
        )
