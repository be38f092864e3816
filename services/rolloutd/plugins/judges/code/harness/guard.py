"""Keeps a program from reading or changing the tests that share its process.

This stops what works on any row: replacing a part of the runner, or searching the stack and the
heap. It is no wall against a program that is written for this very code.
"""

import builtins
import os
import pkgutil
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from operator import is_
from threading import get_ident
from types import FrameType, FunctionType, ModuleType
from typing import Any

from .job import MODULE, TESTS

# The functions below must not use a program's replacements of the built-ins.
globals()["__builtins__"] = _BUILT_INS = dict(vars(builtins))

_RUNNER = ("builtins", "pytest", "_pytest", "pluggy", "unittest", "asyncio")
_FRAMES = ("tb_frame", "gi_frame", "cr_frame", "ag_frame")
_GIVE_FRAMES = ("currentframe", "walk_stack", "walk_tb")
_SEARCHES = {  # No library needs these, so only the tests may use them.
    *("sys._current_frames", "sys._current_exceptions"),
    *("gc.get_objects", "gc.get_referrers", "gc.get_referents"),
}
_DENIED = {
    *_SEARCHES,
    *("sys._getframe", "sys.settrace", "sys.setprofile", "sys.monitoring.register_callback"),
    *("ctypes.cdata", "ctypes.string_at", "ctypes.PyObj_FromPtr", "code.__new__"),
    "sys.addaudithook",  # Such a hook would be given the tests' code as that begins.
}
_WATCHED = {*_DENIED, "object.__getattr__", "object.__setattr__", "ctypes.dlsym", "open"}


class Snapshot:
    """Remembers functions and classes, and tells if one has been replaced."""

    def __init__(self, rebinds: Collection[str]) -> None:
        self._rebinds = set(rebinds)
        self._owners: list[str] = []
        self._lookups: list[Callable[[str], Any]] = []
        self._keys: list[str] = []
        self._values: list[Any] = []
        self._closed: list[tuple[Any, Mapping[str, Any], set[str]]] = []

    def add_runner(self) -> None:
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] in _RUNNER:
                self._remember("sys.modules", sys.modules, name)
                self.add(module)
                for value in list(vars(module).values()):
                    if isinstance(value, type) and value.__module__ == name != "builtins":
                        self.add(value)

    def add(self, owner: type | ModuleType, *, may_grow: bool = False) -> None:
        for key, value in vars(owner).items():
            if _is_behavior(value):
                self._remember(owner.__name__, vars(owner), key)
        if not may_grow:
            self._closed.append((owner, vars(owner), set(vars(owner))))

    def add_dotted(self, names: Iterable[str]) -> None:
        """Imports each name, so that a program cannot be the first to do so."""
        for name in names:
            parts, owner = name.split("."), None
            for end, key in enumerate(parts, 1):
                path = ".".join(parts[:end])
                try:
                    value = pkgutil.resolve_name(path)
                except (ImportError, AttributeError, ValueError):  # The tests will meet that too.
                    break
                if sys.modules.get(path) is value:
                    self._remember("sys.modules", sys.modules, path)
                is_fixed = _is_behavior(value) or isinstance(value, float | ModuleType)
                if is_fixed and isinstance(owner, type | ModuleType) and key in vars(owner):
                    self._remember(owner.__name__, vars(owner), key)
                owner = value

    def change(self) -> str:
        """The name of something that has been replaced, or an empty text."""
        now = [look_up(key) for look_up, key in zip(self._lookups, self._keys, strict=True)]
        if not all(same := list(map(is_, now, self._values))):
            place = same.index(False)
            return f"{self._owners[place]}.{self._keys[place]}"
        for owner, space, known in self._closed:
            for key in space.keys() - known - self._rebinds if len(space) != len(known) else ():
                # What is new hides a base's method in a class, and a built-in in a module.
                if _is_behavior(space[key]) if isinstance(owner, type) else key in _BUILT_INS:
                    return f"{owner.__name__}.{key}"
        return ""

    def _remember(self, owner: str, space: Mapping[str, Any], key: str) -> None:
        if key not in self._rebinds:
            self._owners.append(owner)
            self._lookups.append(space.get)
            self._keys.append(key)
            self._values.append(space[key])


def _is_behavior(value: Any) -> bool:
    return callable(value) or hasattr(type(value), "__get__")


def deny_introspection() -> None:
    """From now on, the program gets an error if it asks for frames, the heap or raw memory."""
    get_frame, asking = sys._getframe, set[int]()
    own = sys.prefix, sys.base_prefix, os.path.dirname(__file__), "<frozen ", f"{TESTS}.py"  # noqa: PTH120
    trusted = (*own, *filter(os.path.isabs, sys.path))

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _WATCHED or get_ident() in asking:
            return
        asking.add(get_ident())  # Looking at frames raises events of its own.
        try:
            allowed = f"{TESTS}.py" if event in _SEARCHES else trusted
            if _is_prying(event, arguments) and not _asker(get_frame().f_back).startswith(allowed):
                raise RuntimeError(f"a program may not look into its tests, as by {event}")
        finally:
            asking.discard(get_ident())

    _give_signal_handlers_no_frame()
    for name in [name for name in sys.modules if name.partition(".")[0] == __package__]:
        sys.modules[name] = ModuleType(name)
    sys.addaudithook(hook)


def _is_prying(event: str, arguments: tuple[Any, ...]) -> bool:
    match event, *arguments:
        case "object.__getattr__", FunctionType() as function, "__code__":
            # A program may well ask for the signature of a callback.
            code = function.__code__
            return code.co_filename == f"{TESTS}.py" and code.co_name.startswith(("test", "check"))
        case "object.__getattr__", _, name:
            return name in _FRAMES
        case "object.__setattr__", FunctionType() as function, *_:
            return function.__code__.co_filename not in (f"{MODULE}.py", "<string>")
        case "object.__setattr__", owner, name, _:
            return isinstance(owner, ModuleType) and name == "__class__"
        case "ctypes.dlsym", _, name:
            return str(name).startswith(("Py", "_Py"))
        case "open", path, *_:
            return str(path).startswith("/proc/") and str(path).endswith("/mem")
    return event in _DENIED


def _asker(frame: FrameType | None) -> str:
    """The file of the code that gets what was asked for. Libraries use frames for themselves."""
    while frame and (
        frame.f_globals.get("__name__") in ("inspect", "ctypes", "dis")
        or (frame.f_code.co_name in _GIVE_FRAMES and frame.f_code.co_filename != f"{MODULE}.py")
        or (frame.f_globals.get("__name__") == "logging" and frame.f_code.co_name == "<lambda>")
    ):
        if frame.f_code.co_name == "walk_stack":  # Its reader may copy the frames' variables.
            return ""
        if frame.f_code.co_name == "<module>":  # A library that is being imported.
            break
        frame = frame.f_back
    return frame.f_code.co_filename if frame else ""


def _give_signal_handlers_no_frame() -> None:
    module = sys.modules["_signal"]
    install = module.signal

    def install_blind(number: int, handler: Any) -> Any:
        return install(number, (lambda n, _: handler(n, None)) if callable(handler) else handler)

    vars(module)["signal"] = install_blind
