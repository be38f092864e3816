"""The `agent` judge: the reward is what the agent put under `reward` in the rollout's metadata."""

from typing import Any

from rolloutd.core.group import Group, Rollout
from rolloutd.plugins.judges.base import BuiltIn
from rolloutd.plugins.judges.results import BadResult


class AgentJudge(BuiltIn):
    unfinished_reward: float = 0.0  # For an agent that was stopped before it had a reward.

    def score(self, rollout: Rollout, group: Group) -> Any:
        if "reward" in rollout.metadata:
            return rollout.metadata["reward"]
        if rollout.finish_reason != "stop" or "error" in rollout.metadata:
            return self.unfinished_reward
        raise BadResult(
            'found no reward. A program writes {"reward": 1} to the file that ROLLOUT_RESULT '
            "names, and a Python agent sets context.metadata['reward']"
        )
