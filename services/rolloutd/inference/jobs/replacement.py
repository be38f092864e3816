"""A failure belongs to one rollout, which is replaced under a new seed. Its group goes on.

The model's own doing, such as running out of tokens, is no failure. Neither is an outage, which the
work waits out. What is left is whatever the agent, its sandbox, the engine, the teacher or the
judge raised.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from rolloutd.core.sessions import next_session
from rolloutd.errors import ToolError, Unavailable
from rolloutd.inference.agents.base import AgentError
from rolloutd.inference.agents.isolation import with_place
from rolloutd.inference.engines.base import EngineError
from rolloutd.inference.interrupt import Interrupted
from rolloutd.plugins.pool import PluginError
from rolloutd.redaction import redact
from rolloutd.sandbox.base import SandboxError
from rolloutd.v1 import rollout_pb2 as pb

TRIES = 3


class RolloutFailed(Exception):
    """`cause` names the part that raised. It is None if no other rollout would fare better."""

    def __init__(self, cause: str | None, text: str) -> None:
        super().__init__(redact(text).encode(errors="replace").decode())
        self.cause = cause


@contextmanager
def blamed_on(part: str | None) -> Iterator[None]:
    """Turns any error into `RolloutFailed`."""
    try:
        yield
    except (Interrupted, RolloutFailed, Unavailable):
        raise
    except EngineError as error:
        raise RolloutFailed("engine" if part == "agent" else part, str(error)) from error
    except (PluginError, AgentError) as error:
        raise RolloutFailed(part, str(error)) from error
    except SandboxError as error:
        raise RolloutFailed("sandbox", str(error)) from error
    except ToolError as error:
        raise RolloutFailed(part, f"a call that the agent made failed: {error}") from error
    except Exception as error:
        raise RolloutFailed(part, f"the {part or 'service'} raised {with_place(error)}") from error


def successor(failed: pb.Rollout, cause: str) -> pb.Rollout:
    return pb.Rollout(
        rollout_id=failed.rollout_id,
        session_id=next_session(failed.session_id),
        replaced=[*failed.replaced, cause],
    )
