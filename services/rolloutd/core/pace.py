"""How fast a worker decodes, and whether that is too slow beside the others."""

from collections.abc import Iterable

from rolloutd.v1.worker_pb2 import Pace


def typical(paces: Iterable[Pace]) -> Pace:
    """The median, rounded up: of two workers it is the faster one. Empty if none is measured."""
    measured = sorted((p for p in paces if p.tokens_per_s), key=lambda pace: pace.tokens_per_s)
    return measured[len(measured) // 2] if measured else Pace()


def is_slow(own: Pace, others: Pace, factor: float) -> bool:
    """Load slows each request of a healthy worker too, but its total rises. So both must lag."""
    total, others_total = (pace.tokens_per_s * pace.requests for pace in (own, others))
    return 0 < own.tokens_per_s < others.tokens_per_s / factor and total < others_total / 2
