"""Keeps a program's own event loop from running the tests, as it could swallow their failures.

Such a loop is set aside and costs no reward, since it may be honest, as uvloop is.
"""

import importlib
import sys
from collections.abc import Iterable
from typing import Any


def pin_new_loops(used_by_tests: Iterable[str]) -> None:
    """`asyncio.run` then ignores a policy that the program installs during a test."""
    if any("asyncio" in name.lower() for name in used_by_tests):  # It is slow to import.
        stock = importlib.import_module("asyncio.unix_events")
        for name in "asyncio", "asyncio.events":
            vars(sys.modules[name])["new_event_loop"] = stock._UnixSelectorEventLoop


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
