"""The one argument that a user's function takes. New fields may be added to each."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from rolloutd.core.group import Group, Rollout
from rolloutd.core.sandbox import NO_SANDBOX, Sandbox


@dataclass(frozen=True, kw_only=True)
class JudgeContext:
    """What a judge scores.

    Attributes:
        rollout: The finished answer.
        group: Its prompt, label and metadata. `group.rollouts` holds only this rollout.
        options: The judge's `options` from the config.
        workdir: The folder in which the rollout's program ran, or that its agent asked for. None
            if there is none, or if the rollout was judged before.
        sandbox: The rollout's, as its agent left it, but with no process running.
    """

    rollout: Rollout
    group: Group
    options: Mapping[str, Any]
    workdir: Path | None = None
    sandbox: Sandbox = NO_SANDBOX


@dataclass(frozen=True, kw_only=True)
class GroupJudgeContext:
    """What a judge with `scope: group` scores. It returns one result for each rollout, in order.

    Attributes:
        group: The whole group, with every rollout finished.
        options: The judge's `options` from the config.
        workdirs: For each rollout, in order, what `JudgeContext.workdir` would be.
        sandboxes: Likewise, each rollout's sandbox.
    """

    group: Group
    options: Mapping[str, Any]
    workdirs: tuple[Path | None, ...] = ()
    sandboxes: tuple[Sandbox, ...] = ()


@dataclass(frozen=True, kw_only=True)
class FilterContext:
    """What a filter keeps or rejects.

    Attributes:
        group: The whole group, with every rollout judged.
        options: The filter's `options` from the config.
    """

    group: Group
    options: Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class SamplerContext:
    """One visit to a row. A sampler returns the chance that the row is drawn, from 0 to 1.

    The row's figures are those of `PromptHistory`, as they were when the last batch was taken.

    Attributes:
        row: Its place in the dataset, from 0.
        epoch: The pass over the dataset, from 0.
        train_step: The batch that is being made.
        options: The sampler's `options` from the config.
    """

    row: int
    epoch: int
    train_step: int
    rollouts: int
    failed_groups: int
    last_step: int | None
    pass_rate: float | None
    reward_mean: float | None
    response_tokens_mean: float | None
    options: Mapping[str, Any]
    _read: Callable[[], Mapping[str, Any]] = field(repr=False)

    @cached_property
    def columns(self) -> Mapping[str, Any]:
        """The row as its file has it. It is read only when asked for."""
        return self._read()


@dataclass(frozen=True, kw_only=True)
class EnvironmentContext:
    """What the `multi_turn` agent's environment replies to.

    Attributes:
        group: The prompt, label and metadata. `group.rollouts` is empty.
        messages: The conversation so far. The model's newest turn is the last.
        turn: How many turns the model has taken, from 1.
        options: The agent's `options` from the config.
        metadata: JSON values that the environment puts here are kept from turn to turn, and become
            the rollout's `metadata`.
        sandbox: The rollout's.
    """

    group: Group
    messages: Sequence[Mapping[str, Any]]
    turn: int
    options: Mapping[str, Any]
    metadata: dict[str, Any] = field(default_factory=dict)
    sandbox: Sandbox = NO_SANDBOX


@dataclass(frozen=True, kw_only=True)
class Turn:
    """What the model wrote in one turn.

    Attributes:
        ids: The sampled ids, with the token that ended the turn. A frozen role has none.
        finish_reason: "stop", "length", "context_limit" or "max_turns".
        last: No turn can follow, as tokens or turns have run out.
        message: The turn as a chat message: `content`, and `reasoning_content` and `tool_calls` if
            it has any. A call's `arguments` are a dict, or its text if that cannot be read.
    """

    ids: Sequence[int]
    finish_reason: str
    last: bool
    message: Mapping[str, Any] = field(default_factory=dict)
    _decode: Callable[[Sequence[int]], str]

    @cached_property
    def text(self) -> str:
        """With special tokens, but without the one that ended the turn."""
        return self._decode(self.ids)


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    """Where an OpenAI or Anthropic client takes one rollout's turns.

    Attributes:
        base_url: It ends in `/v1`, and suits the clients of both makers.
        api_key: Opens this rollout only, until its agent returns.
    """

    base_url: str
    api_key: str = field(repr=False)


class AgentContext(ABC):
    """One rollout, as its agent drives it.

    After an interruption the agent is run again from its start, perhaps on another node. The calls
    that it had already made return what they did before, at once. So it must make the same calls
    given the same results: put whatever is random or has an effect inside `call`.

    Attributes:
        group: The prompt, label and metadata. `group.rollouts` is empty.
        options: The agent's `options` from the config.
        session_id: Unique to this rollout, and the same after an interruption.
        metadata: JSON values that the agent puts here become the rollout's `metadata`.
    """

    group: Group
    options: Mapping[str, Any]
    session_id: int
    metadata: dict[str, Any]

    @property
    def endpoint(self) -> Endpoint:
        """Takes this rollout's turns over HTTP, in any order and several at once."""
        raise NotImplementedError

    @property
    def workdir(self) -> Path:
        """A new folder on this node, which lasts until the rollout is judged."""
        raise NotImplementedError

    @property
    def sandbox(self) -> Sandbox:
        """The rollout's. A replay gets the stored results, and its commands are run again."""
        raise NotImplementedError

    async def ask(
        self, role: str, messages: Sequence[Mapping[str, Any]], **parameters: Any
    ) -> Turn:
        """Gives the turn of one of the task's roles after a whole conversation. Calls may overlap.

        `parameters` are those of Chat Completions, such as `tools`, `stop` and `max_tokens`. If the
        role has no room for a turn, the turn is empty and `last`. The second time in a row, the
        call ends the rollout instead, and does not return.
        """
        raise NotImplementedError

    @abstractmethod
    async def generate(self) -> Turn:
        """Samples the model's next turn. Await it before the next `generate` or `reply`.

        If the replies leave no room for it, the turn is empty and `last`. Called after a turn that
        is `last`, it ends the rollout instead, and does not return.
        """

    @abstractmethod
    async def reply(self, messages: str | Sequence[Mapping[str, Any]]) -> None:
        """Adds chat messages, or text from the user, with mask 0, if a turn follows them."""

    @abstractmethod
    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls a function, sync or async, and stores its result as JSON.

        Raises:
            ToolError: The function raised, or overran the agent's `tool_timeout_s`.
        """
