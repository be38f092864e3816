"""An agent's `context.ask`: a request at the endpoint, with no HTTP between."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

from rolloutd.core.contexts import Turn
from rolloutd.inference.agents.base import AgentError
from rolloutd.inference.endpoint.apis.base import Memory
from rolloutd.inference.endpoint.apis.chat_completions import ChatCompletions, write_messages
from rolloutd.inference.endpoint.exchange import NoRoom
from rolloutd.inference.endpoint.responder import Responder


class Asking:
    def __init__(
        self, responder: Responder, images: list[bytes], text: Callable[[Sequence[int]], str]
    ) -> None:
        """`images` are the group's, which its messages name by their digests."""
        self._responder, self._images, self._text = responder, images, text
        self._memory = Memory()
        self._refused: set[str] = set()  # The roles whose last request found no room.

    async def turn(
        self, role: str, messages: Sequence[Mapping[str, Any]], parameters: Mapping[str, Any]
    ) -> Turn | None:
        """None if the role has found no room twice in a row. Raises `Refusal`."""
        if not self._responder.roles:
            raise AgentError("the agent used context.ask, so its task needs roles")
        if unfit := parameters.keys() & {"n", "stream", "model"}:
            raise AgentError(f"context.ask gives one turn of one role, and takes no {unfit.pop()}")
        # A copy, since what has been read is remembered, and the agent may change its messages.
        body = deepcopy({**parameters, "messages": write_messages(messages, self._images)})
        request = ChatCompletions(body, self._memory).request
        request = replace(request, role=self._responder.role_of(role))
        try:
            (reply,) = await self._responder.ask(request, is_retry=False, idempotency_key=None)
        except NoRoom as full:
            if role in self._refused:
                return None
            self._refused.add(role)
            empty = {"role": "assistant", "content": ""}
            return Turn(
                ids=[], finish_reason=full.reason, last=True, message=empty, _decode=self._text
            )
        self._refused.discard(role)
        return Turn(
            ids=list(reply.ids),
            finish_reason=reply.finish,
            last=bool(self._responder.why_exhausted(role)),
            message=deepcopy(reply.message),
            _decode=self._text if reply.ids else lambda _: reply.message["content"],
        )
