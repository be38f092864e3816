"""Tries each task's judge on its dataset.

A built-in judge reads every label. The user's own, and a reward server, may be slow or cost money,
so they score made-up answers to a few rows.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from rolloutd.buffer.datasets.layout import Row
from rolloutd.cli.check.code import check_code
from rolloutd.cli.check.rows import Rows
from rolloutd.config import Config
from rolloutd.core.group import Group, Rollout, write_group
from rolloutd.errors import SetupError
from rolloutd.model.files import ModelFiles
from rolloutd.plugins.judges.label_check import LabelCheck
from rolloutd.plugins.pool import PluginError, ServerError, open_plugins
from rolloutd.v1 import rollout_pb2 as pb

_FIRST_TRIALS = 3  # Rows. After these, only the first row of each data source is tried.
_MOST_TRIALS = 20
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
            del read["code"]  # It has trials of its own.
        for formula in read.get("math") or ():
            if len(formulas) < _MOST_FORMULAS:
                formulas.setdefault(formula, number)
        if None in read.values() and _is_worth_a_trial(row, trials):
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


def _is_worth_a_trial(row: Row, trials: Trials) -> bool:
    is_new = all(tried.data_source != row.data_source for tried in trials.values())
    return len(trials) < (_MOST_TRIALS if is_new else _FIRST_TRIALS)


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
            task = rows.task
            size = task.group_size if task.name in pool.judged_whole else min(2, task.group_size)
            for number in own:
                try:
                    await pool.judge(task.name, _made_up_group(rows, number, model, size))
                except PluginError as error:
                    _report(rows, rows.where(number), error)
                    break


def _made_up_group(rows: Rows, number: int, model: ModelFiles, size: int) -> pb.Group:
    """Its rollouts give the label and no answer, in turn."""
    group = pb.Group.FromString(rows.source.prompts([number], epoch=0)[0].payload)
    no_answer, label = "I cannot tell.", rows.read(number).label
    answer = "" if label is None else str(label).encode(errors="replace").decode()
    texts = [answer or no_answer, no_answer]
    rollouts = []
    for place in range(size):
        ids = model.tokenizer.encode(text := texts[place % 2], add_special_tokens=False)
        rollouts.append(
            Rollout(
                rollout_id=place + 1,
                response=text,
                response_ids=np.array(ids, np.int32),
                logprobs=np.full(len(ids), -1, np.float32),
                model_step=0,
            )
        )
    answered = Group(task_name=rows.task.name, prompt_ids=np.array([], np.int32), rollouts=rollouts)
    group.rollouts.extend(pb.Group.FromString(b"".join(write_group(answered))).rollouts)
    group.task_name = rows.task.name
    return group


def _report(rows: Rows, where: str, error: PluginError) -> None:
    """It is a fault only if a real rollout could fail in the same way."""
    cause = f"on a made-up answer, {error}"
    if isinstance(error, ServerError):
        rows.warn(f"{cause}. The inference nodes may reach a server that this host cannot.", where)
    elif rows.task.agent.name != "single_turn":
        rows.warn(f"{cause}. That answer lacks the turns and metadata of the task's agent.", where)
    else:
        raise SetupError(f"{where}: in task {rows.task.name}, {cause}") from None
