"""Lets pytest collect and run the tests, in the program's process. They are never on a disk."""

import inspect
import os
import sys
import tempfile
import unittest
from collections.abc import Callable, Generator
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NoReturn

import pytest

from . import comparisons, event_loops, guard
from .job import TESTS, Job, Reply, Script, brief
from .program import Program, absent_file, has_modules

_UNUSED = (
    *("cacheprovider", "doctest", "faulthandler", "junitxml", "pastebin", "stepwise", "terminal"),
    *("terminalprogress", "threadexception", "unraisableexception"),
)
_RUNNERS_FRAMES = 100


class _Session:
    """A plugin of pytest's. A test passes only if each of its reports says so."""

    def __init__(self, job: Job, script: Script, reply: Reply) -> None:
        self._names, self._script, self._reply, self._leave = (
            job.frame.names,
            script,
            reply,
            os._exit,
        )
        self._everything = guard.Snapshot(script.rebinds)
        self._asserts = guard.Snapshot(script.rebinds)
        helpers = comparisons.helpers(self._stop, self._check_asserts, script.uses)
        self._program = Program(job, comparisons.compile_tests, helpers, script.rebinds)
        self._error, self._has_passed = "", False
        self._has_any_failed = False
        self._hooks: Callable[[], list[Any]] = list
        self._first_hooks: list[Any] = []

    def load(self) -> ModuleType:
        module, *steps = map(comparisons.compile_tests, [self._script.module, *self._script.steps])
        event_loops.pin(self._script.uses, self._stop)
        self._everything.add_dotted(self._script.uses)
        guard.deny_introspection()
        # unittest counts a test that ends in this error as passed. No error matches `()`.
        vars(unittest.case)["_ShouldStop"] = ()
        self._everything.add_runner()
        self._asserts.add(unittest.TestCase)
        self._first_hooks = self._hooks()
        scope = self._program.scope
        self._reply()
        try:
            self._program.load()
            self._check()
            self._reply()
            exec(module, scope)
        except BaseException as error:  # noqa: BLE001 - also a skip or an exit
            self._stop(brief(error), error)
        for value in list(scope.values()):
            if isinstance(value, type) and value.__module__ == TESTS:
                self._everything.add(value, may_grow=True)
        scope |= {f"test_step_{place}": _as_test(step, scope) for place, step in enumerate(steps)}
        return self._program.tests

    def pytest_pycollect_makemodule(self, module_path: Path, parent: Any) -> pytest.Module:
        hooks = list(vars(parent.config.pluginmanager.hook).values())
        self._hooks = lambda: [one.function for hook in hooks for one in hook.get_hookimpls()]
        load = self.load

        class Tests(pytest.Module):
            def _getobj(self) -> ModuleType:
                return load()

        return Tests.from_parent(parent, path=module_path)

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, collector: Any, name: str) -> list[Any] | None:
        """A function of the program's is no test, whatever its name."""
        return [] if isinstance(collector, pytest.Module) and name in self._names else None

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._stop(f"the tests cannot be collected: {report.longreprtext[-200:]}")

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config: Any, items: list[pytest.Item]) -> None:
        config.option.tbstyle = "no"  # Nobody reads a test's traceback, and it is slow to make.
        items[:] = [item for item in items if _name(item) not in self._script.left_out]
        self._reply(count=len(items))

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool | None:
        if not inspect.iscoroutinefunction(test := pyfuncitem.obj):
            return None
        import asyncio  # It is slow to import, and few tests need it.

        names = inspect.signature(test).parameters.keys() & pyfuncitem.funcargs.keys()
        run = event_loops.to_its_end(asyncio.run, self._stop)
        run(test(**{name: pyfuncitem.funcargs[name] for name in names}))
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        self._error, self._has_passed, self._is_marked = "", False, _is_marked(item)
        self._missing: list[str] = []
        self._lacks = ""
        result = yield
        self._check()
        error = self._error or ("" if self._has_passed else "did not run")
        self._reply(
            error=error and f"{_name(item)}: {error}".removeprefix("step: "),
            marked=_name(item) if self._is_marked else "",
            missing=self._missing,
            lacks="" if self._is_marked else self._lacks,
        )
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[Any]) -> Generator[None, Any, Any]:
        report = yield
        if call.excinfo:
            self._error = self._error or brief(call.excinfo.value)
            self._missing += _missing(call.excinfo.value)
            if isinstance(error := call.excinfo.value, pytest.FixtureLookupError):
                self._lacks = f"the fixture {error.argname}, but pytest's plugins are not loaded"
            elif not self._has_any_failed:  # What failed before may have been meant to write it.
                self._lacks = absent_file(error)
            self._has_any_failed = True
        if call.when == "setup" and report.skipped:  # A condition of `skipif` holds.
            self._is_marked |= "skipif" in report.keywords
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not report.passed or hasattr(report, "wasxfail"):
            self._error = self._error or report.outcome
        self._has_passed |= report.when == "call" and report.passed

    def _check_asserts(self) -> None:
        if name := self._asserts.change():
            self._stop(f"replaced {name}, which the tests rely on")

    def _check(self) -> None:
        if name := self._everything.change():
            self._stop(f"replaced {name}, which the tests rely on")
        if self._hooks() != self._first_hooks:
            self._stop("changed pytest's plugins")
        event_loops.drop_foreign_loop()

    def _stop(self, cause: str, error: BaseException | None = None) -> NoReturn:
        """It raises nothing, since a test could catch that."""
        try:
            self._reply(end=cause, missing=_missing(error), lacks=absent_file(error))
        finally:
            self._leave(0)


def _as_test(step: CodeType, scope: dict[str, Any]) -> Callable[[], None]:
    return lambda run=exec: run(step, scope)  # type: ignore[misc]


def _name(item: pytest.Item) -> str:
    name = item.nodeid.partition("::")[2]
    return "step" if name.startswith("test_step_") else name


def _is_marked(item: pytest.Item) -> bool:
    flags = "__unittest_skip__", "__unittest_expecting_failure__"
    owners = getattr(item, "cls", None), getattr(item, "obj", None)
    has_flag = any(getattr(owner, flag, False) for owner in owners for flag in flags)
    return has_flag or any(map(item.get_closest_marker, ("skip", "xfail")))


def _missing(error: BaseException | None) -> list[str]:
    return [error.name] if isinstance(error, ModuleNotFoundError) and error.name else []


def run(job: Job, script: Script, reply: Reply) -> int:
    if not has_modules(job, reply):
        return 0
    sys.setrecursionlimit(sys.getrecursionlimit() + _RUNNERS_FRAMES)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    folder = tempfile.mkdtemp()
    (empty := Path(folder, "test_row.py")).touch()
    options = ["-s", "--assert=plain", "--noconftest", "-c", os.devnull, "--rootdir", folder]
    options += ["--confcutdir", folder]  # Or pytest would look through all the folders above.
    options += [f"-pno:{plugin}" for plugin in _UNUSED]
    status = pytest.main([*options, str(empty)], plugins=[_Session(job, script, reply)])
    return 0 if status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED) else int(status)
