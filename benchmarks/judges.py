"""Counts how often the `math` judge is right, beside plain math-verify.

    python -m benchmarks.judges DATA

DATA holds `gsm8k/test.jsonl`, from openai/grade-school-math, and a folder `qwen-math-eval` with
these files of QwenLM/Qwen2.5-Math's `evaluation`: olympiadbench.jsonl, minerva_math.jsonl,
svamp.jsonl, mmlu_stem.jsonl and math_cot_100.jsonl. It prints how well rows are read and answers
judged, and fails if a target is missed.
"""

import argparse
import json
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import math_verify

from rolloutd.buffer.datasets.files import DatasetFiles
from rolloutd.buffer.datasets.layout import read_row
from rolloutd.config.task import Dataset
from rolloutd.plugins.judges.marks import last_boxed
from rolloutd.plugins.judges.math import is_correct

RIGHT_AT_LEAST = 0.98
BOXED = ["So we get $\\boxed{{{}}}$."]
SENTENCES = [
    "After 3 steps, the final answer is ${}$.",
    "We checked 2 cases. Therefore the value is \\({}\\).",
    "Step 4 ends the proof.\n\n**Answer:** ${}$",
]


@dataclass(frozen=True)
class Case:
    answer: str
    label: Any  # As the dataset reader gives it, with no settings.
    formula: str  # The label's bare formula, for plain math-verify.


@dataclass(frozen=True)
class Trial:
    name: str
    cases: list[Case]
    at_least: float = 0  # The share of the cases that must score 1.
    at_most: float = 1


def read(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def label_of(row: dict[str, Any]) -> Any:
    return read_row(row, Dataset()).label


def altered(formula: str) -> str:
    """Raises the first digit by one, or turns a 9 into 8. A formula with no digit gains a term."""
    changed = re.sub(r"\d", lambda digit: "1234567898"[int(digit[0])], formula, count=1)
    return changed if changed != formula else f"{formula}+1"


def respelled(formula: str) -> str:
    """The same value as a model would write it, so that equal text alone cannot pass."""
    formula = re.sub(r"(?<=\d)e(-?\d+)$", r" \\times 10^{\1}", formula)
    formula = re.sub(r"\\left|\\right", "", formula).replace("\\frac", "\\dfrac")
    formula = re.sub(r"\^\{(\d)\}", r"^\1", formula)
    return f"{formula}.0" if formula.isdigit() else formula


def _choices(row: dict[str, Any]) -> list[str]:
    return [f"{letter}. {text}" for letter, text in zip("ABCD", row["choices"], strict=True)]


# By file: the texts that a row's prompt must hold, and its label.
EXPECTED: dict[str, Callable[[dict[str, Any]], tuple[list[str], Any]]] = {
    "olympiadbench": lambda row: ([row["question"]], row["final_answer"]),
    "minerva_math": lambda row: ([row["problem"]], last_boxed(row["solution"])),
    "svamp": lambda row: ([row["Body"], row["Question"]], row["Answer"]),
    "mmlu_stem": lambda row: ([row["question"], *_choices(row)], "ABCD"[row["answer"]]),
    "math_cot_100": lambda row: ([row["system"], row["question"]], row["answer"]),
}


def count_read(path: Path) -> tuple[int, int, int]:
    """The file's rows, those that give a whole prompt, and those that give the right label."""
    files, whole, right = DatasetFiles([path]), 0, 0
    for number, columns in enumerate(rows := read(path)):
        texts, label = EXPECTED[path.stem](columns)
        row = read_row(files.read(number), Dataset())
        prompt = "\n".join(message["content"] for message in row.messages)
        whole += all(text.strip() in prompt for text in texts)
        right += row.label == label
    return len(rows), whole, right


def written(name: str, labelled: list[tuple[Any, str]]) -> Iterator[Trial]:
    def cases(forms: list[str], change: Any) -> list[Case]:
        return [
            Case(form.format(change(formula)), label, formula)
            for label, formula in labelled
            for form in forms
        ]

    yield Trial(f"{name}: right, boxed", cases(BOXED, str), RIGHT_AT_LEAST)
    yield Trial(f"{name}: right, in sentences", cases(SENTENCES, str), RIGHT_AT_LEAST)
    yield Trial(f"{name}: right, respelled", cases(BOXED, respelled), RIGHT_AT_LEAST)
    yield Trial(f"{name}: altered", cases(BOXED + SENTENCES, altered), at_most=0)


def bare(formula: str) -> str:
    return formula.replace("$", "").strip().rstrip(".")


def gsm8k(rows: list[dict[str, Any]]) -> Iterator[Trial]:
    solved = [re.sub("<<.*?>>", "", row["answer"]).split("\n#### ") for row in rows]
    labels = list(map(label_of, rows))
    forms = {
        "its solutions": "{steps}\n#### {number}",
        "the same, ending in a sentence": "{steps}\nThe answer is {number}.",
        "the same, with no final line": "{steps}",
        "altered": "{steps}\n#### {wrong}",
    }
    for name, form in forms.items():
        cases = [
            Case(form.format(steps=steps, number=number, wrong=altered(number)), label, number)
            for (steps, number), label in zip(solved, labels, strict=True)
        ]
        yield Trial(f"GSM8K: {name}", cases, "{number}" in form, "{wrong}" not in form)


def sampled(rows: list[dict[str, Any]]) -> Iterator[Trial]:
    def unboxed(text: str) -> str:
        return re.sub(r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}", r"\1", text)

    for suffix, change in ("", str), (", boxes removed", unboxed):
        for verdict in "right", "wrong":
            cases = [
                Case(change(answer), label_of(row), row["answer"])
                for row in rows
                for answer, score in zip(row["code"], row["score"], strict=True)
                if score == (verdict == "right")
            ]
            yield Trial(f"MATH, a model's answers: scored {verdict} by Qwen{suffix}", cases)


def trials(data: Path) -> Iterator[Trial]:
    qwen = data / "qwen-math-eval"
    rows = read(qwen / "olympiadbench.jsonl")
    yield from written("OlympiadBench", [(label_of(r), bare(r["final_answer"][0])) for r in rows])
    rows = read(qwen / "minerva_math.jsonl")
    yield from written("Minerva", [(label_of(r), bare(last_boxed(r["solution"]))) for r in rows])
    yield from gsm8k(read(data / "gsm8k" / "test.jsonl"))
    yield from sampled(read(qwen / "math_cot_100.jsonl"))


def plain_math_verify(case: Case) -> bool:
    label = math_verify.parse(f"${case.formula}$")
    return bool(math_verify.verify(label, math_verify.parse(case.answer)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data, missed = parser.parse_args().data, []
    print("| File | Rows | Whole prompts | Right labels |\n|---|---|---|---|")
    for name in EXPECTED:
        counts = count_read(data / "qwen-math-eval" / f"{name}.jsonl")
        print(f"| {name} | {' | '.join(f'{count:,}' for count in counts)} |")
        missed += [name] * (len(set(counts)) > 1)
    print("\n| Answers | Count | `math` gives 1 | math-verify gives 1 |\n|---|---|---|---|")
    for trial in trials(data):
        ours = sum(is_correct(case.answer, case.label) for case in trial.cases)
        plain = sum(map(plain_math_verify, trial.cases))
        print(f"| {trial.name} | {len(trial.cases):,} | {ours:,} | {plain:,} |", flush=True)
        if not trial.at_least <= ours / len(trial.cases) <= trial.at_most:
            missed.append(trial.name)
    sys.exit(f"missed: {'; '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
