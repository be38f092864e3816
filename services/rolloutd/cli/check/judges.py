"""Tries each task's judge on its dataset.

A built-in judge reads every label. The user's own, and a reward server, may be slow or cost money,
so they score made-up answers to a few rows.
"""

from collections.abc import Iterable, Mapping

from rolloutd.buffer.datasets.layout import Row
from rolloutd.cli.check.code import check_code
from rolloutd.cli.check.rows import Rows
from rolloutd.config import Config
from rolloutd.errors import SetupError
from rolloutd.model.files import ModelFiles
from rolloutd.plugins.judges.label_check import LabelCheck
from rolloutd.plugins.pool import ServerError, open_plugins
from rolloutd.plugins.trials import is_worth_a_trial, try_plugins
from rolloutd.v1 import rollout_pb2 as pb

_MOST_FORMULAS = 1000  # Distinct labels that math-verify parses, at some milliseconds each.

Trials = dict[int, Row]  # By their numbers: the rows to make up answers to.


def check_labels(config: Config, rows: Rows, judged: Iterable[tuple[int, Row]]) -> Trials:
    """Prints warnings, and raises SetupError for a fault. The judge must be known to load."""
    check = LabelCheck(rows.task.judge)
    faults: list[tuple[str, str]] = []
    formulas: dict[str, int] = {}  # The labels of `math`, each with its first row.
    code_rows: list[int] = []
    trials: Trials = {}
    for number, row in judged:
        try:
            read = check.read(row.label, row.data_source, row.metadata, row.messages)
        except ValueError as error:
            faults.append((rows.where(number), str(error)))
            continue
        if "code" in read:
            code_rows.append(number)
        for formula in read.get("math") or ():
            if len(formulas) < _MOST_FORMULAS:
                formulas.setdefault(formula, number)
        tried = [one.data_source for one in trials.values()]
        if is_worth_a_trial(rows.task, read, row.data_source, tried):
            trials[number] = row
    if faults:
        (where, cause), *others = faults
        examples = "; ".join(f"{other}, where it {why}" for other, why in others[:3])
        more = f". It cannot score {len(others)} more, such as {examples}" if others else ""
        raise SetupError(f"{where}: the judge of task {rows.task.name} {cause}{more}")
    if formulas:
        _warn_of_spelling(rows, formulas)
    _warn_of_cut_solutions(rows, trials)
    if code_rows:
        check_code(config, rows, code_rows)
    return trials


def _warn_of_spelling(rows: Rows, first_rows: dict[str, int]) -> None:
    from rolloutd.plugins.judges.formulas import is_formula  # sympy takes a second to import.

    if words := [label for label in first_rows if not is_formula(label)]:
        rows.warn(
            f"math cannot read the label {words[0]!r:.100} as a formula, so only an answer that is "
            f"spelled like it scores 1. That holds for {len(words)} of the {len(first_rows)} "
            "distinct labels that were parsed.",
            rows.where(first_rows[words[0]]),
        )


def _warn_of_cut_solutions(rows: Rows, trials: Trials) -> None:
    """TRL's `accuracy_reward` looks for a formula in `solution`, and reads `2\\sqrt{3}` as 2."""
    for number, row in trials.items():
        solution = rows.source.files.read(number).get("solution")
        if solution not in (None, row.label) and "solution" not in row.metadata:
            text = "the judge gets only what the box in the column solution holds, with no $ or box"
            rows.warn(text, rows.where(number))
            return


async def try_judges(config: Config, model: ModelFiles, trials: Mapping[Rows, Trials]) -> None:
    """Loads every judge, and stops trying one at its first failure."""
    async with open_plugins(config, on_outage=None) as pool:
        for rows, own in trials.items():
            task, made = rows.task, rows.source.prompts(own, epoch=0)
            prompts = [pb.Group.FromString(prompt.payload) for prompt in made]
            if not (failure := await try_plugins(pool, task, model, prompts)):
                continue
            if isinstance(failure.error, ServerError):
                excuse = "The inference nodes may reach a server that this host cannot."
                failure = failure._replace(excuse=excuse)
            if not failure.excuse:
                raise SetupError(f"{rows.where(failure.row)}: in task {task.name}, {failure}")
            rows.warn(str(failure), rows.where(failure.row))
