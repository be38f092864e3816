"""Agents decide what happens between a prompt and a finished rollout."""

from collections.abc import Awaitable, Callable

from rolloutd.inference.generation import Generation


async def single_turn(generation: Generation) -> None:
    """One answer to the prompt."""
    await generation.generate()


AGENTS: dict[str, Callable[[Generation], Awaitable[None]]] = {"single_turn": single_turn}
