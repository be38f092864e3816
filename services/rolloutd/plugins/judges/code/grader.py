"""Scores a program against a row's tests, once a trial has shown that they can judge one."""

import hashlib
import json
from typing import Any, NamedTuple

from rolloutd.core.nesting import is_too_deep
from rolloutd.errors import Unavailable
from rolloutd.plugins.judges.code import source
from rolloutd.plugins.judges.code.blocks import find_program, whole_program
from rolloutd.plugins.judges.code.compare import difference
from rolloutd.plugins.judges.code.forms import BadTests, Suite
from rolloutd.plugins.judges.code.harness.job import CALLED, Call, Frame, Job
from rolloutd.plugins.judges.code.runner import Run, Runner
from rolloutd.plugins.judges.results import BadResult, Score

_TRIES = 3  # A program can kill its own process, so a kill must lead to a score in the end.
_REMEMBERED_TRIALS = 10_000
_EMPTY = f"""def {{}}(*arguments, **named):
    globals()["{CALLED}"] = True
    raise NameError("the program is empty")
"""


class _Verdict(NamedTuple):
    errors: list[str]  # For each test: why it failed, or an empty text.
    run: Run

    @property
    def passed(self) -> float:
        return self.errors.count("") / len(self.errors)

    @property
    def first_error(self) -> str:
        errors = (f"test {place}: {error}" for place, error in enumerate(self.errors, 1) if error)
        return next(errors, "").encode(errors="replace").decode()


class Grader:
    """Its methods raise BadTests for a fault of the row's, and Unavailable for an outage."""

    def __init__(self, runner: Runner, tolerance: float) -> None:
        self._runner, self._tolerance = runner, tolerance
        self._trials: dict[bytes, list[str] | BadTests] = {}

    async def open(self) -> None:
        """Raises SetupError too."""
        await self._runner.open()
        verdict = await self._judge("print(input())", Suite("inputs", [["1"]], ["1"]))
        if verdict.first_error:
            raise Unavailable(f"it could not run a right program: {verdict.first_error}")

    async def score_answer(self, answer: str, suite: Suite) -> Score:
        if (code := find_program(answer, suite.frame.names)) is None:
            await self.tried(suite)
            return Score(0.0, {"passed": 0.0}, {"error": "the answer has no block of Python"})
        return await self.score(code, suite)

    async def score(self, code: str, suite: Suite) -> Score:
        suite = await self.tried(suite)
        verdict = await self._judge(whole_program(code, suite), suite, is_the_models=True)
        notes = {"error": error} if (error := verdict.first_error) else {}
        timed_out = bool(error) and verdict.run.timed_out
        return Score(float(not error), {"passed": verdict.passed}, notes, timed_out)

    async def tried(self, suite: Suite) -> Suite:
        """Runs the tests against an empty program, once. Gives them without those they skip."""
        if suite.kind == "inputs" and not suite.checker:  # Reading them has shown enough.
            return suite
        key = hashlib.sha256(ascii(suite).encode()).digest()
        if key not in self._trials:
            if len(self._trials) >= _REMEMBERED_TRIALS:
                del self._trials[next(iter(self._trials))]
            try:
                self._trials[key] = await self._trial(suite)
            except BadTests as error:
                self._trials[key] = error
        if isinstance(found := self._trials[key], BadTests):
            raise found.with_traceback(None)
        if suite.kind == "script":
            return suite._replace(readings=[[suite.readings[0][0]._replace(left_out=found)]])
        return suite

    async def _trial(self, suite: Suite) -> list[str]:
        """No code of the model's runs here, so only this may blame the row."""
        if suite.checker:
            own = list(zip(suite.readings[0], suite.expected, suite.expected, strict=True))
            verdict = await self._check(suite.checker, own, is_trial=True)
            if verdict.first_error:
                cause = verdict.first_error
                raise BadTests(f"have a checker that fails their own outputs: {cause}")
        empty = "".join(map(_EMPTY.format, suite.frame.names))
        errors, run = await self._judge(empty, suite, is_trial=True)
        if suite.kind != "inputs" and not run.has_begun:
            raise BadTests(f"cannot start: their own code {run.cause}")
        marked = [test for test in run.tests if test.marked]
        if run.count == len(marked):
            raise BadTests("hold nothing that pytest collects and does not skip")
        if sum(map(bool, errors)) == sum(bool(test.error) for test in marked):
            raise BadTests("pass an empty program, so they can judge nothing")
        return [test.marked for test in marked]

    async def _judge(
        self, code: str, suite: Suite, *, is_the_models: bool = False, is_trial: bool = False
    ) -> _Verdict:
        job = Job(suite.kind, code, suite.frame if is_trial else suite.frame._replace(needs=()))
        expected_bytes, verdicts = len(json.dumps(suite.expected)), []
        for cases in suite.readings[: 1 if is_trial else None]:
            for _ in range(_TRIES):
                run = await self._runner.run(job, cases, expected_bytes, patient=not is_the_models)
                verdict = await self._verdict(suite, cases, run)
                # A test that has failed stays failed, so a kill buys a program no second chance.
                if not run.was_killed or any(verdict.errors[: len(run.tests)]):
                    break
            verdicts.append(verdict)
            if not verdict.first_error or run.cause:
                break
        if is_trial:
            _check_it_is_sound(run)
        return max(verdicts, key=lambda verdict: verdict.passed)

    async def _verdict(self, suite: Suite, cases: list[Any], run: Run) -> _Verdict:
        count = (run.count or 1) if suite.kind == "script" else len(cases)
        errors = [test.error or "" for test in run.tests[:count]]
        errors += [run.cause or "exited before the tests had ended"] * (count - len(errors))
        if suite.kind == "script":  # pytest has compared.
            return _Verdict(errors, run)
        # By place, what the program gave in each test that it got through.
        given = {place: run.tests[place].value for place, error in enumerate(errors) if not error}
        if suite.checker:
            options = [await self._refusals(suite, cases, given)]
        else:
            unwrapped = [[one for (one,) in suite.expected]] if suite.may_be_wrapped else []
            options = [
                {n: difference(cases[n], given[n], wanted[n], self._tolerance) for n in given}
                for wanted in (suite.expected, *unwrapped)
            ]
        found = min(options, key=lambda faults: sum(map(bool, faults.values())))
        return _Verdict([error or found[place] for place, error in enumerate(errors)], run)

    async def _refusals(
        self, suite: Suite, cases: list[Any], given: dict[int, Any]
    ) -> dict[int, str]:
        """By place: why the checker does not take what the program gave, or an empty text."""
        # Passing on a deep value could exhaust this process's stack.
        found = dict.fromkeys(given, "gave a value that is nested too deeply")
        if places := [place for place, value in given.items() if not is_too_deep(value)]:
            asked = [(cases[place], given[place], suite.expected[place]) for place in places]
            errors, _ = await self._check(suite.checker, asked)
            for place, error in zip(places, errors, strict=True):
                found[place] = error and f"the checker refuses it ({error})"
        return found

    async def _check(
        self, checker: str, asked: list[tuple[Any, Any, Any]], *, is_trial: bool = False
    ) -> _Verdict:
        """The checker has a sandbox of its own, since it gets the expected outputs."""
        calls = [
            Call("check(*arguments)", "truth", [getattr(case, "arguments", case), given, wanted])
            for case, given, wanted in asked
        ]
        frame = Frame(names=["check"], needs=source.packages_in(checker))
        suite = Suite("calls", [calls], [True] * len(calls), frame)
        return await self._judge(checker, suite, is_trial=is_trial)


def _check_it_is_sound(run: Run) -> None:
    if run.was_killed:
        raise BadResult("had its trial of this row's tests killed three times")
    if run.missing:
        names = " and the module ".join(sorted(set(run.missing)))
        raise BadTests(f"need the module {names}; install that beside rolloutd")
    if run.lacks:
        raise BadTests(f"need {run.lacks}")
