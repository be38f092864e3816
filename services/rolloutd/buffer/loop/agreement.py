"""Decides which logprobs a version's workers must agree with. None of this is stored.

They are the trainer's, if it sent any. Otherwise they are those of the worker that most others
agree with. A tie goes to the likelier logprobs, since broken weights find plain text unlikely.

One step is far within the tolerance. So a worker that is just as it was also fails if a sound
worker has changed between the same two versions. See `inference/workers/movement.py`.
"""

import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from rolloutd.config import Config
from rolloutd.core.weights_check import GARBAGE_NATS, are_numbers, fault
from rolloutd.errors import InvalidRequest
from rolloutd.model.files import ModelFiles
from rolloutd.v1.worker_pb2 import WeightsCheck, WorkerClaim

_TEXT = (
    "The ferry leaves the harbour at seven, and takes three hours to reach the island. On the way "
    "it passes 12 small rocks, a lighthouse and the wreck of a fishing boat. If each of its 48 "
    "passengers pays 5 coins, the captain collects 48 * 5 = 240 coins before the ship has even "
    "left the shore."
)
_TOKENS = 64


def fixed_check(config: Config, model: ModelFiles) -> WeightsCheck:
    """The check has no ids if the config turns the check off."""
    if (tolerance := config.inference.weights_check.tolerance) is None:
        return WeightsCheck()
    return WeightsCheck(ids=fixed_sequence(model), tolerance=tolerance)


def fixed_sequence(model: ModelFiles) -> list[int]:
    return list(model.tokenizer.encode(_TEXT))[: min(_TOKENS, model.context_length or _TOKENS)]


class _Vote:
    """What a worker's claim says of its weights."""

    def __init__(self, claim: WorkerClaim) -> None:
        self.claim = claim  # The newest that says so.
        self.row = np.array(claim.check_logprobs[:])
        self.changed_from, self.unchanged_from = claim.changed_from, claim.unchanged_from

    def renew(self, claim: WorkerClaim) -> bool:
        """Gives False if the claim says something else."""
        old, self.claim = self.claim, claim
        return old is claim or (
            (self.changed_from, self.unchanged_from) == (claim.changed_from, claim.unchanged_from)
            and old.check_logprobs == claim.check_logprobs
        )


@dataclass
class _Version:
    check: WeightsCheck
    from_trainer: bool = False
    # By worker name. They outlive their workers, so that a lone dissenter never becomes right.
    votes: dict[str, _Vote] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)
    floor: float = -math.inf  # A lower mean logprob is far below the version's before.
    # Each worker so far is unchanged or below the floor, so none serves until the rest have voted.
    is_in_doubt: bool = False


def _may_yet_vote(worker: WorkerClaim, version: str) -> bool:
    status = worker.status
    has_loaded = status.weights_version == version and status.state != "loading"
    return bool(status.instance) and status.state != "failed" and not has_loaded


def _shown(claim: WorkerClaim, state: str, error: str = "") -> WorkerClaim:
    shown = deepcopy(claim)
    shown.status.state, shown.status.error, shown.disagrees = state, error, state == "failed"
    return shown


def count_backers(rows: NDArray[np.float64], tolerance: float) -> NDArray[np.int64]:
    """For each row of logprobs: how many rows are within the tolerance of it.

    Those within half of it from the median all back each other, so only the rest are compared.
    """
    is_central = np.abs(rows - np.median(rows, axis=0)).mean(axis=1) < tolerance / 2
    backers: NDArray[np.int64] = is_central * is_central.sum()
    for outlier in np.flatnonzero(~is_central):
        agrees = np.abs(rows - rows[outlier]).mean(axis=1) <= tolerance
        backers += agrees & is_central
        backers[outlier] = agrees.sum()
    return backers


class Agreement:
    def __init__(self, fixed: WeightsCheck) -> None:
        self.ids = list(fixed.ids)
        self._fixed = fixed
        self._versions: dict[str, _Version] = {}

    def validate(self, logprobs: Sequence[float]) -> None:
        if logprobs and len(logprobs) != len(self.ids[1:]):
            raise InvalidRequest(
                f"check_logprobs must have {len(self.ids[1:])} entries, not {len(logprobs)}"
            )
        if not are_numbers(logprobs):
            raise InvalidRequest("the trainer's model gives logprobs that are not numbers")

    def expect(self, version: str, logprobs: Sequence[float]) -> None:
        """Takes the trainer's logprobs for a new version."""
        if logprobs:
            check = self._with(logprobs, "the trainer's model")
            self._versions[version] = _Version(check, from_trainer=True)

    def check(self, version: str) -> WeightsCheck:
        return self._versions[version].check if version in self._versions else self._fixed

    def review(self, claims: Sequence[WorkerClaim], *versions: str) -> list[WorkerClaim]:
        """Gives the claims back, with a copy for each that it overrules. Forgets other versions.

        A worker comes to the same verdict by itself, but only once it has been sent the check.
        """
        self._versions = {v: self._versions.get(v) or self._new_version() for v in versions}
        judged, length = list(claims), len(self.ids) - 1
        for version, known in self._versions.items():
            voters, has_news = {}, False
            for place, claim in enumerate(claims):
                status = claim.status
                if status.weights_version == version and 0 < len(claim.check_logprobs) == length:
                    name = voters[place] = status.name
                    if not (name in known.votes and known.votes[name].renew(claim)):
                        known.votes[name], has_news = _Vote(claim), True
            if has_news:
                self._judge(known)
            for place, name in voters.items():
                if name in known.faults:
                    judged[place] = _shown(claims[place], "failed", known.faults[name])
                elif claims[place].disagrees:  # It disagreed with a worker that is now outvoted.
                    judged[place] = _shown(claims[place], "loading")
            if known.is_in_doubt and any(_may_yet_vote(worker, version) for worker in judged):
                for place in voters:
                    if judged[place].status.state == "ready":
                        judged[place] = _shown(claims[place], "loading")
        return judged

    def _new_version(self) -> _Version:
        earlier = next((known.check.logprobs for known in self._versions.values()), None)
        floor = fmean(earlier) - self._fixed.tolerance if earlier else -math.inf
        return _Version(self._fixed, floor=floor)

    def _judge(self, known: _Version) -> None:
        votes = sorted(known.votes.items(), key=lambda pair: pair[0])
        rows = np.array([vote.row for _, vote in votes])
        check = deepcopy(known.check if known.from_trainer else self._most_agreed(votes, rows))
        with np.errstate(invalid="ignore"):
            gaps = np.abs(rows - (check.logprobs[:] or rows)).mean(axis=1)
            is_sound, is_low = gaps <= check.tolerance, rows.mean(axis=1) < known.floor
        sound = (vote for (_, vote), agrees in zip(votes, is_sound, strict=True) if agrees)
        check.differs_from[:] = sorted({vote.changed_from for vote in sound} - {""})
        known.check = check
        known.is_in_doubt = all(
            vote.unchanged_from or low for (_, vote), low in zip(votes, is_low, strict=True)
        )
        known.faults = {
            name: error
            for (name, vote), agrees in zip(votes, is_sound, strict=True)
            if (vote.unchanged_from or not agrees)
            and (error := fault(vote.claim.check_logprobs, check, vote.unchanged_from))
        }

    def _most_agreed(
        self, votes: list[tuple[str, _Vote]], rows: NDArray[np.float64]
    ) -> WeightsCheck:
        if not (places := np.flatnonzero(np.isfinite(rows).all(axis=1))).size:
            return self._fixed
        backers = count_backers(rows[places], self._fixed.tolerance)
        # A worker that has not changed wins a tie only against garbage.
        doubts = GARBAGE_NATS * np.array([bool(vote.unchanged_from) for _, vote in votes])[places]
        likelihood = np.where(backers == backers.max(), rows[places].mean(axis=1) - doubts, -np.inf)
        name, best = votes[places[likelihood.argmax()]]
        return self._with(best.claim.check_logprobs, f"worker {name}")

    def _with(self, logprobs: Sequence[float], source: str) -> WeightsCheck:
        check = WeightsCheck(logprobs=logprobs, source=source)
        check.MergeFrom(self._fixed)
        return check
