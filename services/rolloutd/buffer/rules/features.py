"""Keeps groups from a client that would misread them."""

from collections.abc import Container, Iterable, Iterator, Sequence

from rolloutd.buffer.state.records import GroupRecord
from rolloutd.config.task import Task
from rolloutd.errors import Conflict
from rolloutd.v1 import buffer_pb2 as pb

_WHAT = {
    pb.FEATURE_SEQUENCES: "rollouts with several sequences, or with prompts of their own",
    pb.FEATURE_IMAGES: "images",
}


def check_tasks(tasks: Iterable[Task], features: Container[int]) -> None:
    """Refuses before anything is generated, as a program's prompts are its own."""
    programs = (task.name for task in tasks if task.agent.name == "program")
    _refuse_first(programs, pb.FEATURE_SEQUENCES, features)


def check_readable(groups: Sequence[GroupRecord], features: Container[int]) -> None:
    _refuse_first((g.task_name for g in groups if g.has_sequences), pb.FEATURE_SEQUENCES, features)
    _refuse_first((g.task_name for g in groups if g.has_images), pb.FEATURE_IMAGES, features)


def _refuse_first(
    task_names: Iterator[str], needed: pb.Feature.ValueType, features: Container[int]
) -> None:
    if needed not in features and (name := next(task_names, None)):
        raise Conflict(
            f"the task {name} has {_WHAT[needed]}, which this client would misread. Upgrade its "
            f"rolloutd package, or send {pb.Feature.Name(needed)}, and repeat the call. Nothing is "
            "lost."
        )
