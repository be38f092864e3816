"""Loads and runs the program, in the child. Nothing is trusted once the model's code has begun."""

import __future__

import atexit
import builtins
import contextlib
import importlib.util
import sys
import threading
from collections.abc import Callable, Collection
from types import CodeType, ModuleType
from typing import Any

from . import values
from .job import CALLED, MODULE, TESTS, Call, Job, Reply, brief

_READINGS: dict[str, Callable[[Any], Any]] = {
    "value": values.encode,
    "json": lambda value: values.encode(value, as_json=True),
    "truth": bool,
    "constant": lambda value: value if value is None or type(value) is bool else {"object": ""},
}


def run_as_script(code: str) -> int:
    """Ends as the interpreter would. Gives the exit status."""
    module = sys.modules["__main__"] = _new_module("__main__")
    status = 0
    try:
        exec(_compiled(code), vars(module))
    except SystemExit as error:
        status = int(error.code not in (None, 0))
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread():
            thread.join()
    atexit._run_exitfuncs()
    vars(module).clear()  # This flushes the files that the program opened.
    for stream in filter(None, (sys.stdout, sys.__stdout__)):
        with contextlib.suppress(ValueError):  # The program has closed it.
            stream.flush()
    return status


def run_calls(job: Job, calls: list[Call], reply: Reply) -> int:
    """Makes the calls in turn, in one process, and replies with each result."""
    if not has_modules(job, reply):
        return 0
    program = Program(job)
    reply()
    program.load()
    reply()
    for call in calls:
        try:
            program.scope["arguments"] = values.decode(call.arguments)
            result = _READINGS[call.reading](eval(call.expression, program.scope))
        except Exception as error:  # noqa: BLE001 - the test has failed
            reply(error=brief(error), lacks=absent_file(error) if call is calls[0] else "")
        else:
            reply(error="", value=result)
    return 0


def absent_file(error: BaseException | None) -> str:
    """Names a file that the tests missed before the empty program could have written it."""
    if isinstance(error, FileNotFoundError) and error.filename and not error.__context__:
        is_called = hasattr(sys.modules.get(MODULE), CALLED)
        return "" if is_called else f"the file {error.filename!s:.200}, which their sandbox lacks"
    return ""


def has_modules(job: Job, reply: Reply) -> bool:
    missing = [name for name in job.frame.needs if not importlib.util.find_spec(name)]
    if missing:
        reply(missing=missing)
    return not missing


class _Builtins(dict[str, Any]):
    """The tests' own built-ins, and behind them the current values of the program's names."""

    def __init__(
        self, program: dict[str, Any], names: Collection[str], shared: Collection[str]
    ) -> None:
        own = vars(builtins).keys() - {*names, *shared} | {"__import__"}
        super().__init__({name: vars(builtins)[name] for name in own})
        self._places = dict.fromkeys(shared, vars(builtins)) | dict.fromkeys(names, program)

    def __missing__(self, name: str) -> Any:
        return self._places[name][name]


class Program:
    """The program's module, and the tests' globals, in which it can set only the frame's names."""

    def __init__(
        self,
        job: Job,
        compile_tests: Callable[[str, int], CodeType] | None = None,
        helpers: dict[str, Any] | None = None,
        mocked: Collection[str] = (),
    ) -> None:
        """Runs the row's preamble, and none of the model's code."""
        self._job = job
        self._globals = vars(module := _new_module(MODULE))
        sys.modules[MODULE] = sys.modules["__main__"] = module
        sys.modules[TESTS] = ModuleType(TESTS)  # dataclasses and pickle look for it.
        vars(sys.modules[TESTS])["__getattr__"] = self._class_of_the_tests
        self.tests = ModuleType(TESTS)
        self.scope = vars(self.tests)
        self.scope["__builtins__"] = _Builtins(self._globals, job.frame.names, mocked)
        self.scope.update(helpers or {}, __file__=f"{TESTS}.py", __method__=self._method)
        # A starter's annotations often name types that it does not import.
        lazily = __future__.annotations.compiler_flag
        exec(_compiled(job.frame.preamble, lazily), self._globals)
        exec((compile_tests or _compiled)(job.frame.preamble, lazily), self.scope)
        # Each side has its own copy of a function, but a class must be the same one for both.
        self.scope |= {key: one for key, one in self._globals.items() if isinstance(one, type)}
        exec(job.frame.imports, self.scope)
        for name in job.frame.names:
            self.scope.pop(name, None)

    def load(self) -> None:
        try:
            exec(_compiled(self._job.code), self._globals)
        except (SystemExit, EOFError) as error:
            act = "exited" if isinstance(error, SystemExit) else "read input"
            raise ImportError(
                f"the program {act} while it was imported. Its top-level code runs, such as a "
                "unittest.main(), but a block under `if __name__ == '__main__'` does not"
            ) from error
        if (names := self._job.frame.names) and not self._globals.keys() & names:
            raise NameError(f"the program does not define {' or '.join(names)}")

    def _class_of_the_tests(self, name: str) -> type:
        if not isinstance(found := self.scope.get(name), type):
            raise AttributeError(name)
        return found

    def _method(self, name: str) -> Any:
        """Datasets give a bare name both for a function and for a method of `Solution`."""
        if hasattr(owner := self._globals.get("Solution"), name) and callable(owner):
            return getattr(owner(), name)
        return getattr(sys.modules[MODULE], name)


def _new_module(name: str) -> ModuleType:
    module = ModuleType(name)
    module.__file__ = f"{MODULE}.py"
    sys.argv = [module.__file__]
    return module


def _compiled(source: str, flags: int = 0) -> CodeType:
    code: CodeType = compile(source, f"{MODULE}.py", "exec", flags, dont_inherit=True)
    return code
