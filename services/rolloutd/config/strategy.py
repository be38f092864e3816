"""What each value of `production.strategy` means."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Strategy:
    """Code asks for one of these properties, and never for a strategy's name.

    Attributes:
        over_samples: More groups may start than a batch lacks, to be interrupted once it is full.
        runs_ahead: Groups are generated while no call waits, for as many batches as the staleness
            bounds and `max_buffered_batches` allow.
        shares_gpus: The trainer may use the engines' GPUs. So a batch is handed over only once
            nothing runs, and generation waits for the trainer's next weights.
    """

    over_samples: bool
    runs_ahead: bool
    shares_gpus: bool


STRATEGIES: Mapping[str, Strategy] = {
    "sync": Strategy(over_samples=False, runs_ahead=False, shares_gpus=True),
    "async": Strategy(over_samples=True, runs_ahead=False, shares_gpus=True),
    "continuous": Strategy(over_samples=True, runs_ahead=True, shares_gpus=False),
}
