"""One rollout's own session with an MCP server.

No two rollouts share a session or a process. A replay gives a new one the earlier calls again. The
model is told of a broken server only if its own call broke it.

A replay leaves out calls of read-only tools, and a server at a URL that has no sessions gets no
finished call twice.
"""

import asyncio
import contextlib
import json
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from typing import Any, TypedDict

from mcp import types

from rolloutd.core.parts import Content
from rolloutd.errors import ToolError, Unavailable
from rolloutd.inference.agents.base import AgentError
from rolloutd.inference.agents.calls import record
from rolloutd.inference.agents.held_folder import HeldFolder
from rolloutd.inference.agents.session import Session
from rolloutd.inference.sandboxes.lazy import Taken
from rolloutd.plugins.mcp.connection import Broken, Connection, Crashed, Down, Refused
from rolloutd.plugins.mcp.launching import InSandbox, OnNode
from rolloutd.plugins.mcp.listing import McpServer
from rolloutd.plugins.mcp.results import content_of
from rolloutd.plugins.mcp.stdio import Launch
from rolloutd.redaction import redact
from rolloutd.sandbox.base import SandboxError, SandboxUnavailable, Spec
from rolloutd.sandbox.running import Running
from rolloutd.sandbox.steps import Other

_TRIES = 3  # A call that the server has broken at so often is taken for the cause.
_MOST_SUSPECTS = 10_000
_STATE_LOST = "It starts anew at the next call."


class Made(TypedDict):
    """A call and how it ended: "ok", "error", "broke" or "cut". The journal stores it."""

    tool: str
    arguments: dict[str, Any]
    ending: str


class Servers:
    """A task's servers, and what its rollouts' sessions have in common."""

    def __init__(
        self, servers: Sequence[McpServer], held: HeldFolder, timeout_s: float, *, sees: bool
    ) -> None:
        self._servers, self.held, self.timeout_s, self.sees = servers, held, timeout_s, sees
        self._breaks = Counter[tuple[int, str]]()

    @contextlib.asynccontextmanager
    async def sessions(self, context: Session) -> AsyncIterator[dict[str, "McpSession"]]:
        """By the name of a tool."""
        context.lazy_sandbox.amend = self._amend
        async with contextlib.AsyncExitStack() as stack:
            sessions: dict[str, McpSession] = {}
            for number, server in enumerate(self._servers):
                session = McpSession(server, self, context, f"mcp {number}")
                stack.push_async_callback(session.close)
                sessions |= dict.fromkeys(server.tools, session)
            yield sessions

    def _amend(self, spec: Spec) -> Spec:
        for server in self._servers:
            spec = server.command.amend(spec) if isinstance(server.command, InSandbox) else spec
        return spec

    def is_to_blame(self, session_id: int, made: Made) -> bool:
        """Counts one break of the server during this call."""
        self._breaks[key := (session_id, json.dumps([made["tool"], made["arguments"]])[:200])] += 1
        if self._breaks[key] >= _TRIES:
            return bool(self._breaks.pop(key))
        if len(self._breaks) > _MOST_SUSPECTS:
            del self._breaks[next(iter(self._breaks))]
        return False


class McpSession:
    """It connects when first needed."""

    def __init__(self, server: McpServer, shared: Servers, context: Session, kind: str) -> None:
        """`kind` names the server's steps in the sandbox's journal."""
        self._shared, self._context, self._kind = shared, context, kind
        self._server, self._settings = server, server.settings
        self._connection: Connection | None = None
        self._has_started = False
        self._is_confined = isinstance(self._server.command, InSandbox)
        if self._is_confined:
            # It starts before any command of the model's, which so cannot be what stops it.
            context.lazy_sandbox.earlier.insert(0, Taken(Other(kind, None), None))
            context.lazy_sandbox.repeaters[kind] = self._in_a_new_sandbox

    async def close(self) -> None:
        if connection := self._connection:
            self._connection = None
            await connection.close()

    async def call(self, name: str, arguments: dict[str, Any]) -> Content:
        """Raises ToolError for what the model is to be told of."""
        _check_it_is_json(arguments)
        tool = self._server.tools[name]
        made = Made(tool=tool.name, arguments=arguments, ending="cut")
        is_read_only = tool.annotations and tool.annotations.read_only_hint
        has_effects = not (self._settings.stateless or is_read_only)
        must_repeat = has_effects and not self._is_confined  # A sandbox repeats its own steps.
        fault = "" if self._is_confined else await self._connect()  # It is off the call's clock.

        async def mcp_tool() -> dict[str, Any]:
            nonlocal must_repeat
            must_repeat, cause = False, fault
            if self._is_confined:
                cause = await self._connect(await self._context.lazy_sandbox.running())
            if cause:
                return {"content": cause, "ending": "broke"}
            try:
                return {"content": await self._make(made), "ending": made["ending"]}
            finally:
                if self._is_confined and has_effects:
                    record(self._kind, made)

        try:
            stored = await self._context.call(mcp_tool)
        except ToolError as error:
            stored = {"content": str(error), "ending": "cut"}
        if must_repeat:
            made["ending"] = stored["ending"]
            await self._repeat(made)
        if stored["ending"] != "ok":
            raise ToolError(stored["content"] or "the tool failed")
        content: Content = stored["content"]
        return content

    async def _connect(self, running: Running | None = None) -> str:
        """Gives what the model is told if a server that it has stopped does not start again."""
        if self._connection:
            return ""
        launch = await self._launch(running)
        self._connection = Connection(self._settings, launch, is_modern=self._server.is_modern)
        try:
            await self._connection.open()
            if not launch:  # A command's files are held, but another server may be at a URL by now.
                self._check_tools(await self._connection.tools(self._settings.start_timeout_s))
        except (Broken, Refused) as error:
            await self.close()
            if launch and self._has_started:
                return f"the tool's server did not start again: it {error}"
            failure: type[Exception] = SandboxUnavailable if running else Unavailable
            if isinstance(error, Crashed) and self._server.depends_on_row:
                failure = SandboxError
            raise failure(f"{self._settings} {error}") from None
        except BaseException:
            await self.close()
            raise
        self._has_started = True
        return ""

    async def _launch(self, running: Running | None) -> Launch | None:
        match self._server.command:
            case InSandbox() as command if running:
                return command.launch(running)
            case OnNode() as command:
                folder = await asyncio.to_thread(self._shared.held.current)
                return command.launch(folder, self._context.workdir)
        return None

    def _check_tools(self, tools: list[types.Tool]) -> None:
        now = {tool.name: tool.input_schema for tool in tools}
        for tool in self._server.tools.values():
            if now.get(tool.name) != tool.input_schema:
                raise Down(
                    f"has changed its tool {tool.name}; put it back, or restart the services"
                )

    async def _make(self, made: Made, *, may_break: bool = False) -> Content:
        """Sets the call's ending. Raises Unavailable."""
        try:
            result = await self._watched(made)
        except Refused as error:
            made["ending"] = "error"
            return str(error)
        except Broken as error:
            # The model can kill whatever is in its sandbox, and must gain no replay by that.
            is_the_models = may_break or self._is_confined or isinstance(error, Crashed)
            if isinstance(error, Down) or not (
                is_the_models or self._shared.is_to_blame(self._context.session_id, made)
            ):
                raise Unavailable(f"{self._settings} {error}") from None
            made["ending"] = "broke"
            await self.close()  # Not before an outage is raised, as it may outlast the call's time.
            return f"the tool's server {error}\n{_STATE_LOST}"
        made["ending"] = "error" if result.is_error else "ok"
        content = content_of(result, sees=self._shared.sees)
        return redact(content) if result.is_error and isinstance(content, str) else content

    async def _watched(self, made: Made) -> types.CallToolResult:
        """A server at a URL that answers nothing at all must not pass for a slow tool."""
        connection = self._connection
        assert connection
        timeout_s = self._shared.timeout_s
        call = asyncio.create_task(connection.call(made["tool"], made["arguments"]))
        try:
            await asyncio.wait([call], timeout=timeout_s / 2)
            if not (call.done() or self._server.command):
                probe = asyncio.create_task(connection.tools(timeout_s / 3))
                await asyncio.wait([call, probe], return_when=asyncio.FIRST_COMPLETED)
                failure = probe.exception() if probe.done() else None
                probe.cancel()
                if isinstance(failure, Broken) and not call.done():
                    raise failure
            return await call
        finally:
            call.cancel()

    async def _in_a_new_sandbox(self, running: Running, made: Made | None) -> None:
        await self._connect(running)
        if made:
            await self._repeat(made)

    async def _repeat(self, first: Made) -> None:
        """The model's later turns rest on what it was told. A state that differs is not theirs."""
        again, was = first.copy(), first["ending"]
        again["ending"] = "cut"
        if self._connection and not self._connection.has_session:
            return
        if self._connection and (was != "broke" or self._server.command):  # A URL serves others.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._shared.timeout_s):
                    await self._make(again, may_break=was in ("broke", "cut"))
        if was == "broke":
            await self.close()
        elif was == "ok" and again["ending"] != "ok":
            failure = SandboxError if self._is_confined else AgentError
            raise failure(
                f"{self._settings} failed at an earlier call of {first['tool']} in a replay"
            )


def _check_it_is_json(arguments: dict[str, Any]) -> None:
    """Python reads more than JSON, and the SDK would end the session over it."""
    try:
        json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        raise ToolError("the arguments hold a number or a character that JSON has not") from None
