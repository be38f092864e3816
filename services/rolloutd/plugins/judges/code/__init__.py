"""The `code` judge: 1 if the answer's program passes all of the row's tests.

`suite` reads a row, `blocks` finds the program, and `grader` scores it. `runner` starts the
`harness`, which is all that runs in the sandbox.
"""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rolloutd.config.loading import read_options
from rolloutd.config.task import Judge
from rolloutd.core.group import Group, Rollout
from rolloutd.errors import SetupError, Unavailable
from rolloutd.plugins.judges.base import BuiltIn, Place, Scorer, each_rollout
from rolloutd.plugins.judges.code.grader import Grader
from rolloutd.plugins.judges.code.runner import Options, Runner, compiled_harness
from rolloutd.plugins.judges.code.suite import read_suite
from rolloutd.plugins.judges.results import Score


class CodeJudge(Options, BuiltIn):
    @classmethod
    def warm_up(cls) -> None:
        compiled_harness()

    def build(self, judge: Judge, place: Place) -> Scorer:
        grader = open_grader(judge, list(map(Path, place.hidden)))

        async def score(rollout: Rollout, group: Group) -> Score:
            suite = read_suite(group.label, group.metadata, group.messages)
            return await grader.score_answer(rollout.answer, suite)

        return each_rollout(score, keeps_time=True)


def open_grader(judge: Judge, hidden: Sequence[Path] = ()) -> Grader:
    """Raises ValueError unless a right program passes.

    A sandbox shows /usr and Python's folder, and the run's `hidden` files may lie under those.
    """
    options = read_options(Options, judge.options)
    grader = Grader(Runner(options, judge.timeout_s, hidden), options.tolerance)
    try:
        with ThreadPoolExecutor(1) as thread:  # This thread may have an event loop already.
            thread.submit(asyncio.run, grader.open()).result()
    except (SetupError, Unavailable) as error:
        advice = (
            ". With the option sandbox: false, the model's programs run with all of this user's "
            "rights"
        )
        cause = str(error).rstrip(".")
        raise ValueError(f"code cannot run programs: {cause}{advice * options.sandbox}") from None
    return grader
