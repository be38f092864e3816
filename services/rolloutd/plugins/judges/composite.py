"""The judges that are made of others: `weighted` and `by_source`."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, TypeVar

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from rolloutd.config.section import Section
from rolloutd.config.task import Judge
from rolloutd.core.group import TURN_REWARDS, UNPENALIZED, Group, Rollout
from rolloutd.plugins.judges.base import Scorer
from rolloutd.plugins.judges.results import BadResult, Score
from rolloutd.system.aio import run_side_by_side

T = TypeVar("T")

_PENALTY = "length_penalty"


class Part(Section):
    judge: Judge
    weight: float = 1.0


class LengthPenalty(Section):
    """The penalty grows evenly from 0 at `from_tokens` to at most `weight` at `to_tokens`."""

    weight: float = Field(1.0, gt=0)
    from_tokens: NonNegativeInt = 0
    to_tokens: PositiveInt

    @model_validator(mode="after")
    def _grows(self) -> Self:
        if self.to_tokens <= self.from_tokens:
            raise ValueError("to_tokens must be above from_tokens")
        return self

    def of(self, rollout: Rollout, role: str | None = None) -> float:
        sequences = [one for one in rollout.sequences if role in (None, one.role)]
        tokens = sum(int(one.response_mask.sum()) for one in sequences)  # No tool output.
        over = tokens - self.from_tokens
        return self.weight * min(1, max(0, over / (self.to_tokens - self.from_tokens)))


class Weighted(Section):
    """A sum of other judges, less a penalty for length."""

    parts: dict[str, Part] = Field(min_length=1)
    length_penalty: LengthPenalty | None = None

    def judges_of(self, data_source: str) -> list[Judge]:
        return [part.judge for part in self.parts.values()]

    def build(self, build_part: Callable[[Judge], Scorer]) -> Scorer:
        if taken := self.parts.keys() & {UNPENALIZED, _PENALTY}:
            raise ValueError(f"a part may not be named {taken.pop()}")
        scorers = [build_part(part.judge) for part in self.parts.values()]

        async def score(group: Group) -> list[Score]:
            by_part = await run_side_by_side(scorer.score(group) for scorer in scorers)
            return list(map(self._combined, group.rollouts, *by_part))

        return Scorer(score)

    def _combined(self, rollout: Rollout, *scores: Score) -> Score:
        if any(own.timed_out for own in scores):
            return Score(None, timed_out=True)
        whole, terms, by_turn = Score(None), [], []
        whole.is_stand_in = any(own.is_stand_in for own in scores)
        for (name, part), own in zip(self.parts.items(), scores, strict=True):
            if own.reward is not None:
                whole.parts[name] = own.reward
                terms.append((part.weight, own.reward, own.role_rewards))
            if isinstance(turns := own.notes.get(TURN_REWARDS), list):
                by_turn.append(part.weight * np.array(turns))
            whole.parts |= {f"{name}.{key}": value for key, value in own.parts.items()}
            whole.notes |= {f"{name}.{key}": note for key, note in own.notes.items()}
            # Columns keep their names, so a trainer need not know how its judge is put together.
            if taken := whole.columns.keys() & own.columns.keys():
                raise BadResult(f"has two parts that give the column {taken.pop()!r}")
            whole.columns |= own.columns
        if not terms and not all(part.judge.is_none for part in self.parts.values()):
            raise BadResult("has no score: none of its parts gave a reward")
        whole.reward = _sum(weight * reward for weight, reward, _ in terms)
        # A stand-in must not pass for a draw, so it leaves the whole rollout without these.
        for role in (
            () if whole.is_stand_in else {role for own in scores for role in own.role_rewards}
        ):
            whole.role_rewards[role] = _sum(w * own.get(role, shared) for w, shared, own in terms)
        if self.length_penalty:
            whole.parts |= {UNPENALIZED: whole.reward, _PENALTY: self.length_penalty.of(rollout)}
            whole.reward -= whole.parts[_PENALTY]
            for role, reward in whole.role_rewards.items():
                whole.parts[f"{UNPENALIZED}.{role}"] = reward
                whole.role_rewards[role] -= self.length_penalty.of(rollout, role)
        if by_turn:
            whole.notes[TURN_REWARDS] = np.sum(by_turn, axis=0).tolist()
        return whole


def _sum(terms: Iterable[float]) -> float:
    """Rounded, so that 0.1 + 0.2 gives the reward that 0.3 does, and no advantage over it."""
    return float(f"{math.fsum(terms):.15g}")


class BySource(Section):
    """Chooses another judge by each row's `data_source`."""

    sources: dict[str, Judge]
    default: Judge | None = None

    @model_validator(mode="before")
    @classmethod
    def _empty_is_no_default(cls, options: dict[str, Any]) -> dict[str, Any]:
        """It would otherwise read as the judge `none`."""
        return {key: value for key, value in options.items() if value or key != "default"}

    def judges_of(self, data_source: str) -> list[Judge]:
        return [self._chosen(self.sources, self.default, data_source)]

    def build(self, build_part: Callable[[Judge], Scorer]) -> Scorer:
        scorers = {source: build_part(part) for source, part in self.sources.items()}
        default = build_part(self.default) if self.default else None
        return Scorer(lambda group: self._chosen(scorers, default, group.data_source).score(group))

    def _chosen(self, by_source: Mapping[str, T], default: T | None, data_source: str) -> T:
        if (chosen := by_source.get(data_source, default)) is None:
            raise BadResult(
                f"has no judge for the data_source {data_source!r:.100}, and no default; it has "
                f"{', '.join(by_source)}"
            )
        return chosen


COMPOSITE: dict[str, type[Weighted | BySource]] = {"weighted": Weighted, "by_source": BySource}
