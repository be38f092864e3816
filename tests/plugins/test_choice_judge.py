"""How the `choice` judge tells a chosen letter from a formula, in several languages."""

# ruff: noqa: RUF001

from pathlib import Path

import pytest

from rolloutd import Group, Rollout
from rolloutd.config.task import Judge
from rolloutd.plugins.judges.choice import chosen
from rolloutd.plugins.judges.registry import build_judge


@pytest.mark.parametrize(
    ("answer", "letter"),
    [
        ("So \\boxed{v \\ll c}.\nAnswer: D", "D"),
        ("So \\boxed{E \\propto m}.\nAnswer: B", "B"),
        ("So \\boxed{E}.\nAnswer: B", "B"),
        ("It is \\boxed{c}, so the answer is D.", "D"),
        ("The answer is (B) \\boxed{42}", "B"),
        ("We get \\boxed{42}, which is option C.", "C"),
        ("\\boxed{B}\nThe answer is C only without friction.", "B"),
        ("Answer: A\nNo: \\boxed{B}", "B"),
        ("\\boxed{\\textbf{(B)}\\ \\frac{1}{2}}", "B"),
        ("\\boxed{B\\quad 42}", "B"),
        ("Answer: B $\\frac{1}{2}$", "B"),
        ("Answer: B - Paris", "B"),
        ("Answer: B (Paris)", "B"),
        ("Answer: B\r\n", "B"),
        ("(A) is too small. We get \\boxed{42}", None),
        *((f"\\boxed{{{formula}}}", None) for formula in ("E \\propto m", "A\\omega", "C(n, 2)")),
        *((f"Answer: {formula}", None) for formula in ("E ≈ 3", "B × v", "C - 1", "F \\cdot d")),
        ("The chance is P(A) here.", None),
    ],
)
def test_a_formula_chooses_nothing_and_hides_no_choice(answer, letter):
    assert chosen(answer) == letter


@pytest.mark.parametrize(
    ("answer", "letter"),
    [
        *((text, "B") for text in ("答案是 B", "答案：B。", "A不对，故选B", "正确答案为（Ｂ）")),
        *((text, "B") for text in ("答案是B选项", "应选择选项B，不选A", "选项A错误，选项B正确")),
        *((text, "B") for text in ("答えはBです。", "정답은 B입니다.", "Ответ: B", "Answer：B")),
        *((text, "B") for text in ("La respuesta correcta es la B.", "Réponse : B")),
        ("Die Antwort ist **B**.", "B"),
        *((text, None) for text in ("答案是A或B", "答案：A、B", "答案不是B", "答案是AB")),
        ("Respuesta: B o C", None),
    ],
)
def test_other_languages(answer, letter):
    assert chosen(answer) == letter


OPTIONS = "Which?\n\nA. B cells\nB. E. coli\nC. A and B\nD. \\omega^2\nE. None"


@pytest.mark.parametrize(
    ("answer", "letter"),
    [
        ("Answer: E. coli", None),
        ("C is wrong. It is the dog.", None),
        ("Answer: C (or maybe D)", None),
        ("A is incorrect, so the answer is B.", "B"),
        ("E. coli", None),
        ("\\boxed{\\text{B cells}}", None),
        ("Answer: B. E. coli", "B"),
        ("Answer: (A) B cells", "A"),
        ("Answer: C) A and B", "C"),
        ("Answer: D \\omega^2", "D"),
        ("Answer: (A) B cells, (B) E. coli", None),
        ("Answer: E", "E"),
    ],
)
def test_a_letter_in_an_options_text_chooses_nothing(answer, letter):
    assert chosen(answer, OPTIONS) == letter


async def test_the_judge_reads_the_options_in_the_prompt():
    rollout = Rollout(response="Answer: (A) B cells", response_ids=[1], logprobs=[0], model_step=0)
    messages = [{"role": "user", "content": OPTIONS}]
    group = Group(prompt_ids=[1], messages=messages, rollouts=[rollout], label="A")

    (score,) = await build_judge(Judge(name="choice"), Path()).score(group)

    assert score.reward == 1


@pytest.mark.parametrize("piece", ["答案", "answer is ", " ", "\n", "(", "\\boxed{", "A ", "pick "])
def test_a_model_that_repeats_itself_chooses_nothing(piece):
    assert chosen(f"So {piece * 20_000}.", OPTIONS) is None
