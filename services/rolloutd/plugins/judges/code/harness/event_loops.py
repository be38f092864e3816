"""Keeps a program from swallowing the tests' failures through the event loop, which it can reach.

A program's own loop is set aside and costs no reward, since it may be honest, as uvloop is.
"""

import builtins
import functools
import importlib
import sys
from collections.abc import Callable, Iterable
from types import CoroutineType
from typing import Any, NoReturn

# The functions below must not use a program's replacements of the built-ins.
globals()["__builtins__"] = dict(vars(builtins))

Stop = Callable[[str], NoReturn]


def pin(used_by_tests: Iterable[str], stop: Stop) -> None:
    """`asyncio.run` then uses the stock loop whatever the policy, and its test is seen to end."""
    if any("asyncio" in name.lower() for name in used_by_tests):  # It is slow to import.
        stock = importlib.import_module("asyncio.unix_events")
        for name in "asyncio", "asyncio.events":
            vars(sys.modules[name])["new_event_loop"] = stock._UnixSelectorEventLoop
        runner = sys.modules["asyncio"].Runner
        run, bind = runner.run, functools.partial
        runner.run = lambda own, coro, **named: to_its_end(bind(run, own), stop)(coro, **named)


def to_its_end(run: Callable[..., Any], stop: Stop) -> Callable[..., Any]:
    """Wraps what runs a coroutine. The result is the coroutine's own, and not the loop's word."""

    def checked(*arguments: Any, **named: Any) -> Any:
        if not arguments or type(arguments[0]) is not CoroutineType:
            return run(*arguments, **named)
        results = []

        async def whole() -> Any:
            results.append(await arguments[0])
            return results[0]

        run(whole(), *arguments[1:], **named)
        return results[0] if results else stop("cut an async test short")

    return checked


def drop_foreign_loop() -> None:
    if not (stock := sys.modules.get("asyncio.unix_events")):
        return
    events = vars(sys.modules["asyncio.events"])
    if _is_plain(policy := events["_event_loop_policy"], stock._UnixDefaultEventLoopPolicy):
        loop = policy._local._loop
        if loop is None or _is_plain(loop, stock._UnixSelectorEventLoop):
            return
    events["_event_loop_policy"] = None


def _is_plain(own: Any, kind: type) -> bool:
    """It is of just that class, and hides none of its methods."""
    return type(own) is kind and not any(callable(getattr(kind, key, None)) for key in vars(own))
