"""The `agent` judge: the reward is `reward` or `role_rewards` in the rollout's metadata."""

from collections.abc import Mapping
from typing import Any

from rolloutd.core.group import Group, Rollout
from rolloutd.plugins.judges.base import BuiltIn
from rolloutd.plugins.judges.results import ROLE_REWARDS, BadResult, Score


class AgentJudge(BuiltIn):
    unfinished_reward: float = 0.0  # For an agent that was stopped before it had a reward.

    def score(self, rollout: Rollout, group: Group) -> Any:
        if ROLE_REWARDS in rollout.metadata:
            given = rollout.metadata.get("reward", {})
            named = given if isinstance(given, Mapping) else {"reward": given}
            return {**named, ROLE_REWARDS: rollout.metadata[ROLE_REWARDS]}
        if "reward" in rollout.metadata:
            return rollout.metadata["reward"]
        if rollout.finish_reason != "stop" or "error" in rollout.metadata:
            return Score(self.unfinished_reward, is_stand_in=True)
        raise BadResult(
            'found no reward. A program writes {"reward": 1} to the file that ROLLOUT_RESULT '
            "names, and a Python agent sets context.metadata['reward']"
        )
