"""How a program ends: by itself or at its time limit, and with what result."""

import asyncio
import contextlib
import json
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rolloutd.core.nesting import MAX_DEPTH, shallow_json
from rolloutd.errors import brief
from rolloutd.inference.agents.base import AgentError
from rolloutd.inference.agents.session import Session
from rolloutd.sandbox.base import Output

STDERR_BYTES = 2000
"""What is kept of the end of stderr."""

RESULT_BYTES = 1 << 20
NO_RESULT_FILE = f"it must be a file of at most {RESULT_BYTES} bytes"

_SHORTEST_WAIT_S = 0.1


@dataclass(kw_only=True)
class Ending:
    """A program has either a failure or a result, so a failed one's result is never read.

    Attributes:
        failure: Words that can follow "the program". Empty after a success.
        is_models_doing: Only the model can have caused the failure. It is scored, since a new try
            would let a model escape a bad reward.
        advice: A sentence for an error that may have its cause in the config.
    """

    failure: str = ""
    stderr: str = ""
    result: dict[str, Any] = field(default_factory=dict)
    timed_out: bool = False
    is_models_doing: bool = False
    advice: str = ""


async def ends_in_time(running: asyncio.Future[Any], timeout_s: float, context: Session) -> bool:
    """The clock stands still during a pause, and while a turn is awaited."""
    clock = context.recorder.agent_clock
    deadline = clock() + timeout_s
    while not running.done():
        if (left_s := deadline - clock()) <= 0:  # The clock may have stood still meanwhile.
            return False
        await asyncio.wait([running], timeout=max(left_s, _SHORTEST_WAIT_S))
    return True


def stderr_of(output: Output) -> str:
    return output.stderr[-STDERR_BYTES:].decode(errors="replace").strip()


def overrun(timeout_s: float) -> Ending:
    return Ending(failure=f"did not end within {timeout_s:g} s, its timeout_s", timed_out=True)


def signal_of(status: int) -> signal.Signals | None:
    """A status gives a signal as a shell does."""
    with contextlib.suppress(ValueError):
        return signal.Signals(status - 128)
    return None


def exit_words(status: int) -> str:
    found = signal_of(status)
    return f"exited with status {status}" + (f" ({found.name})" if found else "")


def check_arguments(command: Sequence[str], env: Mapping[str, str]) -> None:
    """uvloop would cut a text at a NUL."""
    if any("\0" in text for text in (*command, *env, *env.values())):
        raise not_started(ValueError("an argument or a variable holds a NUL character"))


def not_started(error: Exception) -> AgentError:
    return AgentError(
        f"the program could not be started: {brief(error)}. A prompt that no argument can hold "
        "is in the file that ROLLOUT_INPUT names."
    )


def unreadable(error: Exception) -> Ending:
    cause = getattr(error, "strerror", None) or error  # A path would make each error another.
    return Ending(failure=f"wrote a ROLLOUT_RESULT that cannot be read: {cause}")


def parse_result(data: bytes) -> dict[str, Any]:
    """Raises ValueError."""
    if len(data) > RESULT_BYTES:
        raise ValueError(NO_RESULT_FILE)
    try:
        result = json.loads(data)
    except RecursionError:
        raise ValueError(f"it is nested over {MAX_DEPTH} levels deep") from None
    if not isinstance(result, dict):
        raise ValueError("it must hold a JSON object")
    shallow_json(result)  # It refuses what a rollout's metadata cannot hold.
    return result
