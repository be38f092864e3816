"""The `agent` judge: the reward is what the agent put under `reward` in the rollout's metadata."""

from pydantic import FiniteFloat

from rolloutd.config.loading import read_options
from rolloutd.config.section import Section
from rolloutd.config.task import Judge
from rolloutd.core.group import Group, Rollout
from rolloutd.plugins.judges.base import BadResult, Score, Scorer, each_rollout, read_score


class Options(Section):
    unfinished_reward: FiniteFloat = 0.0  # For an agent that was stopped before it had a reward.


def build(judge: Judge) -> Scorer:
    settings = read_options(Options, judge.options)

    async def score(rollout: Rollout, _: Group) -> Score:
        if "reward" in rollout.metadata:
            return read_score(rollout.metadata["reward"], rollout)
        if rollout.finish_reason != "stop" or "error" in rollout.metadata:
            return Score(settings.unfinished_reward)
        raise BadResult(
            'found no reward. A program writes {"reward": 1} to the file that ROLLOUT_RESULT '
            "names, and a Python agent sets context.metadata['reward']"
        )

    return each_rollout(score)
