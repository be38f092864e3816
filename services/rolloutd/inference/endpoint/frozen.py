"""The turns of frozen roles. Each comes from another server, and goes only into the journal.

An outage is waited out. Only this module holds a role's key, so no agent can have it.

`<|` is sent as `< |`, which keeps most models' control tokens out.
"""

import asyncio
import json
import logging
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import msgspec

from rolloutd.config import Config
from rolloutd.config.roles import FrozenRole
from rolloutd.inference.endpoint.apis import chat_completions
from rolloutd.inference.endpoint.apis.base import Json
from rolloutd.inference.endpoint.exchange import ChatRequest, Refusal, Reply
from rolloutd.inference.endpoint.instructions import unfenced, with_rules
from rolloutd.inference.interrupt import Interrupt
from rolloutd.inference.rollouts import journal
from rolloutd.inference.rollouts.builder import RolloutBuilder
from rolloutd.plugins.caller import OutageGuard
from rolloutd.plugins.judges.base import ServerBusy, ServerFailed
from rolloutd.plugins.judges.server import chat_server
from rolloutd.plugins.process import ServerError
from rolloutd.plugins.protocol import Outcome, overran

log = logging.getLogger(__name__)

PASSED_ON = ("temperature", "top_p")
"""A request's parameters that a frozen role honours, though the policy does not."""

_TRIES = 3
_GRACE_S = 1.0  # How long an interrupt waits for a turn. The next node asks for it again.


class Declined(Exception):
    """A server that works has refused this one request, as for its length or its content."""


@dataclass
class _Call:
    request: ChatRequest
    reply: Reply | None = None
    is_refused: bool = False


class FrozenModel:
    """One frozen role of one task, for all its rollouts on this service."""

    def __init__(self, name: str, settings: FrozenRole, on_outage: Callable[[], None]) -> None:
        self._name, self._settings = name, settings
        key = settings.api_key.get_secret_value() if settings.api_key else None
        self._server = chat_server(settings.url, key, settings.headers)
        self._guard = OutageGuard(self._post, _greeting, settings.concurrency, (), on_outage)
        self._has_declined = False

    @property
    def outage(self) -> str:
        """What its requests wait for, or empty."""
        return self._guard.outage and f"{self._name} ({self._guard.outage})"

    async def reply(self, request: ChatRequest) -> Reply:
        """Raises `Declined`, or `ServerError` if a server that works keeps failing at this."""
        if request.prefill:
            raise Refusal("a frozen role's turn cannot be given its first words")
        for _ in range(_TRIES):  # Also a refusal, which may have been the last of an outage.
            error = (await self._guard.ask(call := _Call(request))).error
            if call.reply:
                return call.reply
        if not call.is_refused:
            raise ServerError(f"{self._name} {error}")
        if not self._has_declined:
            self._has_declined = True
            log.warning("%s %s. More of this kind are not logged.", self._name, error)
        raise Declined(f"{self._name} {error}")

    async def _post(self, call: _Call) -> Outcome:
        call.is_refused = False
        try:
            async with asyncio.timeout(self._settings.timeout_s):
                answer = await self._server.post(self._body(call.request))
            call.reply = chat_completions.read_reply(answer)
        except TimeoutError:
            return Outcome(overran(self._settings.timeout_s).error, server_failed=True)
        except ServerBusy as error:
            return Outcome(str(error), retry_after_s=error.retry_after_s)
        except ServerFailed as error:
            call.is_refused = bool(error.refusal)
            return Outcome(str(error), server_failed=True)
        except Refusal as error:
            cause = f"got no chat completion from {self._server}: {error}"
            return Outcome(cause, server_failed=True)
        return Outcome()

    def _body(self, request: ChatRequest) -> Json:
        messages = chat_completions.write_messages(with_rules(request.messages, request))
        # Its server would read <|im_end|> in the policy's words as the end of that message.
        messages = json.loads(json.dumps(messages).replace("<|", "< |"))
        tools = [*request.tools, *request.deferred_tools]
        asked = {
            **{k: v for k in PASSED_ON if isinstance(v := request.ignored.get(k), int | float)},
            "tools": tools or None,
            "tool_choice": "none" if tools and not request.may_call else None,
            "stop": request.stop or None,
            "max_tokens": request.max_tokens,
        }
        body = {key: value for key, value in asked.items() if value is not None}
        return body | self._settings.request | {"model": self._settings.model, "messages": messages}


def _greeting(_: _Call) -> _Call:
    return _Call(ChatRequest(messages=[{"role": "user", "content": "Say hello."}]))


def frozen_models(
    config: Config, on_outage: Callable[[], None]
) -> dict[str, dict[str, FrozenModel]]:
    """By task and role. `on_outage` is called as an outage begins or ends."""
    return {
        task.name: {
            role: FrozenModel(f"the role {role} of task {task.name}", settings, on_outage)
            for role, settings in task.roles.items()
            if isinstance(settings, FrozenRole)
        }
        for task in config.all_tasks
    }


class FrozenTurns:
    """Those of one rollout. A request that equals a stored one gets the stored turn."""

    def __init__(
        self,
        models: Mapping[str, FrozenModel],
        builder: RolloutBuilder,
        interrupt: Interrupt,
        on_change: Callable[[], None],
    ) -> None:
        self.models = models  # By role.
        self.counts: Counter[str] = Counter()  # By role.
        self._builder, self._interrupt, self._on_change = builder, interrupt, on_change
        self._unclaimed: dict[str, deque[Reply]] = defaultdict(deque)  # By digest.
        for entry in journal.read(builder.journal) if models else ():
            if isinstance(entry, journal.FrozenTurn):
                self._unclaimed[entry.digest].append(msgspec.convert(entry.answer, Reply))

    async def reply(self, request: ChatRequest, digest: str) -> Reply:
        """Raises as `FrozenModel.reply` does, or `Interrupted`."""
        self.counts[request.role] += 1
        if stored := self._unclaimed[digest]:
            return stored.popleft()
        async with self._interrupt.cutting_short(_GRACE_S):
            reply = await self.models[request.role].reply(request)
        if request.format_rule:
            content = unfenced(reply.message["content"])
            reply = replace(reply, message={**reply.message, "content": content})
        self._builder.note(journal.FrozenTurn(digest, msgspec.to_builtins(reply)))
        self._builder.is_urgent = True
        self._on_change()
        return reply
