"""What a judge is given, and what every judge is once it is built."""

from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from rolloutd.config.section import Section
from rolloutd.config.task import Judge, Task
from rolloutd.core.group import Group, Rollout
from rolloutd.core.packing import NOT_SAMPLED
from rolloutd.plugins.judges.results import BadResult, Score, listed, read_score
from rolloutd.sandbox.remote import Lendable
from rolloutd.system.aio import resolved
from rolloutd.v1 import rollout_pb2 as pb

WAITING_CALLS = 256  # The `concurrency` of a judge that does not block.


class ServerBusy(BadResult):
    """A judge's server is down or busy. `retry_after_s` is 0 if it did not say for how long."""

    def __init__(self, cause: str, retry_after_s: float = 0) -> None:
        super().__init__(cause)
        self.retry_after_s = retry_after_s


class ServerFailed(BadResult):
    """A judge's server failed at one call. It may be down, or unable to score this one rollout."""

    def __init__(self, cause: str, refusal: int | None = None) -> None:
        super().__init__(cause)
        self.refusal = refusal  # The status, if that blames the request, as for a wrong key or URL.


class Place(msgspec.Struct, frozen=True):
    """What a judge knows of its run, its dataset, and the judges that it is a part of."""

    hidden: tuple[str, ...] = ()  # The run's files, which no sandbox may show.
    label_key: str | None = None
    is_chat: bool = True
    in_a_sum: bool = False


class Evidence(msgspec.Struct, frozen=True):
    """What only a judge's caller knows of a rollout."""

    # The model's own turns, if they had replies. Cutting those out takes a tokenizer.
    sampled_text: str | None = None
    workdir: str | None = None
    sandbox: str | None = None  # The address at which it is lent.


@dataclass(kw_only=True, eq=False)
class GroupToJudge(Group):
    """The mappings are by rollout id. Only the service has more than `evidence`."""

    evidence: Mapping[int, Evidence] = field(repr=False)
    sandboxes: Mapping[int, Lendable] = field(default_factory=dict, repr=False)
    message: pb.Group = field(default_factory=pb.Group, repr=False)  # It came in this.


def evidence_of(rollout: Rollout, group: Group) -> Evidence:
    known = group.evidence if isinstance(group, GroupToJudge) else {}
    return known.get(rollout.rollout_id, Evidence())


def has_replies(rollout: Rollout) -> bool:
    return any(NOT_SAMPLED in one.response_model_steps for one in rollout.sequences)


class Traits(msgspec.Struct):
    """What a judge says of itself. The pool runs it accordingly."""

    needs_whole_group: bool = False
    is_async: bool = False  # One process can run many of its calls at once.
    only_waits: bool = False  # It only asks a server, so it can run in the service's own loop.
    keeps_time: bool = False  # It ends its own work at `timeout_s`, and gives that a score.


@dataclass(frozen=True)
class Scorer:
    # Gives a score for each rollout that the group holds.
    score: Callable[[Group], Coroutine[Any, Any, list[Score]]]
    traits: Traits = field(default_factory=Traits)


def each_rollout(function: Callable[[Rollout, Group], Any], **traits: bool) -> Scorer:
    """`function` is sync or async, and gives what `read_score` takes."""

    async def score(group: Group) -> list[Score]:
        return [
            read_score(await resolved(function(one, replace(group, rollouts=[one]))), one)
            for one in group.rollouts
        ]

    return Scorer(score, Traits(**traits))


def whole_group(function: Callable[[Group], Any], **traits: bool) -> Scorer:
    """As `each_rollout`, for a function that gives a list of results."""

    async def score(group: Group) -> list[Score]:
        results = listed(await resolved(function(group)), len(group.rollouts))
        return list(map(read_score, results, group.rollouts))

    return Scorer(score, Traits(needs_whole_group=True, **traits))


class BuiltIn(Section):
    """A built-in judge that has no parts. Its fields are its options. It overrides one method."""

    def score(self, rollout: Rollout, group: Group) -> Any:
        raise NotImplementedError

    def build(self, judge: Judge, place: Place) -> Scorer:
        """For a judge that has traits or a state. Raises ValueError."""
        return each_rollout(self.score)

    @classmethod
    def warm_up(cls) -> None:
        """Loads what is slow to load, once for all judge processes. It must start no thread."""

    @classmethod
    def build_in_service(cls, judge: Judge, task: Task, folder: Path) -> Scorer | None:
        """For a judge that drives the rollout's sandbox itself, which no judge process can."""
        return None
