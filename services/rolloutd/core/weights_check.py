"""Whether two holders of the same weights agree on the logprobs of one fixed sequence."""

from collections.abc import Sequence

import numpy as np

from rolloutd.v1.worker_pb2 import WeightsCheck


def gap(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return float(np.abs(np.subtract(list(ours), list(theirs))).mean())


def are_numbers(logprobs: Sequence[float]) -> bool:
    return bool(np.isfinite(list(logprobs)).all())


def fault(logprobs: Sequence[float], check: WeightsCheck) -> str:
    """Why a worker that gave these logprobs must not serve, or nothing."""
    if not (logprobs and check.ids):
        return ""
    if not are_numbers(logprobs):
        return "its weights give logprobs that are not numbers"
    if check.logprobs and (found := gap(logprobs, check.logprobs)) > check.tolerance:
        return (
            f"its logprobs differ from those of {check.source} by {found:.3g} a token, and "
            f"inference.weights_check.tolerance is {check.tolerance:g}"
        )
    return ""
