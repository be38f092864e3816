"""The run's clock, from which every duration in the buffer comes.

It is monotonic, so a step of the wall clock does not move it. It begins as Unix time, and the run
stores how far the two have parted. So the next scheduler goes on with the same clock, and a stored
moment, such as the beginning of a lease, stays comparable.
"""

import logging
import time
from collections.abc import Callable

from rolloutd.buffer.rules import controls
from rolloutd.buffer.state.ledger import Ledger
from rolloutd.buffer.state.records import RunRecord

log = logging.getLogger(__name__)

_STEP_S = 1.0  # A smaller difference is only the delay between reading the two clocks.


def run_clock(run: RunRecord) -> Callable[[], float]:
    origin = time.time() - run.wall_offset_s - time.monotonic()
    return lambda: origin + time.monotonic()


def follow_wall_clock(ledger: Ledger, now: float) -> None:
    """Keeps the times that users see in step with the wall clock. `now` must be fresh."""
    if abs(step_s := time.time() - ledger.run.unix_time(now)) > _STEP_S:
        log.info("the wall clock has stepped by %+.0f s", step_s)
        controls.follow_clock_step(ledger, step_s)
