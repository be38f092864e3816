"""How the `math` and `choice` judges read an answer and a label."""

import pytest

from rolloutd.plugins.judges import choice
from rolloutd.plugins.judges.math import is_correct


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        # Marks.
        (r"The final answer is $\frac{1}{7}$.", r"\frac{1}{7}", "7"),
        (r"The answer is \frac{1}{7}.", "1/7", "7"),
        (r"Of 8, <answer>\frac{3}{4}</answer>", r"\frac{3}{4}", "4"),
        (r"\boxed{2} <answer>$\frac{3}{4}$", r"\frac{3}{4}", "2"),
        (r"\fbox{\frac{3}{4}} of 8", r"\frac{3}{4}", "8"),
        (r"\boxed {\frac{3}{4}} of 8", r"\frac{3}{4}", "8"),
        (r"Of 8, $\boxed 4$", "4", "8"),
        (r"\boxed{4}, in a \boxed{} as step 2 asks", "4", "2"),
        (r"\boxed{\left\{1, 2\right\}}", "2, 1", "2"),
        ("**Final Answer:**\n$$\n12\n$$\nIt took 3 steps.", "12", "3"),
        ("### Final Answer\n\n12, found in 3 steps", "12", "3"),
        ("Answer: 18\nI hope this answer is helpful.", "18", "helpful"),
        ("To answer this, take 3 and add 4. That is 7.", "7", "3"),
        ("The answer is 5. No, the answer is 6.", "6", "5"),
        ("She has 5. The answer is Evelyn.", r"\text{Evelyn}", "5"),
        ("It might be 5.\nAnswer: I cannot tell", "I cannot tell", "5"),
        # Several values.
        (r"\boxed{2} and \boxed{3}", "2, 3", "3"),
        (r"$x = \boxed{2}$ or $x = \boxed{3}$", "3, 2", "3"),
        (r"x is \boxed{3}, so the total is \boxed{12}", "12", "3, 12"),
        (r"\boxed{5}. So the answer is \boxed{5}", "5", "5, 6"),
        ("The roots are $2$, $3$ and $4$.", "2,3,4", "4"),
        ("The answer is 2 or 3.", "2, 3", "2"),
        ("It meets the axis at (1, 2).", "(1,2)", "2"),
        ("In 2020, 15 people came.", "15", "2020"),
        (r"\boxed{5\text{ cm}, 7\text{ cm}}", "5, 7", "5"),
        ("3 4", "4", "7"),
        (r"\boxed{3 4}", "3 4", "7"),
        # Sentences.
        ("Answer: 12 apples (3 for each of 4 children)", "12", "4"),
        ("Answer: 12 apples for 4 children", "12", "4"),
        ("Answer: After 3 days, she has 12 apples.", "12", "3"),
        ("Answer: 12 (3 * 4)", "12", "144"),
        ("Answer: 3 x 4 = 12", "12", "3"),
        ("She had $5 and now has $12.", "12", "5"),
        ("So it is 12 for every $n$.", "12", "n"),
        (r"With 2 cases, the limit is \(-n\).", "-n", "2"),
        ("He earns **$18**/day!", "18", "1"),
        ("That's 18 in a week", "18", "7"),
        ("In all: 300+312=612 M&M's", "612", "312"),
        ("- 18 apples", "18", "-18"),
        ("\N{CJK UNIFIED IDEOGRAPH-5171}5\N{CJK UNIFIED IDEOGRAPH-4E2A}", "5", "6"),
        # Notation.
        ("Answer: 2*sqrt(3)", r"\sqrt{12}", "3"),
        ("Answer: 2*sqrt(3)", r"2\sqrt3", "2"),
        ("So it is 2\N{SQUARE ROOT}3.", r"2\sqrt{3}", "3"),
        ("So it is 2*pi.", r"2\pi", "2"),
        ("Answer: 2**10", "1024", "10"),
        ("Answer: x\N{SUPERSCRIPT TWO} + 1", "1+x^2", "1"),
        ("Answer: it is \N{MINUS SIGN}5", "-5", "5"),
        ("It takes 1 1/2 hours.", "1.5", "1"),
        ("It takes 1\N{VULGAR FRACTION ONE HALF} hours.", "1.5", "1"),
        ("It is 45\N{DEGREE SIGN}.", r"45^\circ", "46"),
        (r"\boxed{10\,000}", "10{,}000", "0"),
        (r"\boxed{\frac{1}{3} \approx 0.33}", "1/3", "3"),
        (r"\boxed{3+2\mathrm{i}}", "2i+3", "5"),
        (r"\boxed{9.8\,\mathrm{m/s}^2}", 9.8, 9.9),
        ("The answer is 7 m/s.", 7, 8),
        ("The area is 25 cm\N{SUPERSCRIPT TWO}.", 25, 2),
        ("The area is 25 m^2.", 25, 2),
        (r"\boxed{1011_2}", "1011_{2}", "1011_3"),
        (r"\boxed{6m}", "6", "7"),
        (r"\boxed{6}", "6 bananas", "6m"),
        (r"\boxed{\frac{R}{r}}", "R/r", "r/R"),
        (r"\boxed{N=n+1}", "N = 1+n", "N=n"),
        # Very small and very large numbers.
        (r"\boxed{0.00002}", 0.00002, 0.00003),
        (r"\boxed{\frac{1}{50000}}", 0.00002, 0.0000201),
        (r"\boxed{4.5\times10^{33}}", "4.5e33", "4.6e33"),
        (r"\boxed{L = 4.5\cdot 10^{33} \text{ erg}}", 4.5e33, 4.5e32),
        ("It is 4.5 x 10^33.", 45 * 10**32, 33),
        (r"\boxed{7\times10^{-19}}", "7e-19", r"3\times10^{-19}"),
        (r"\boxed{7\times10^{-19} x}", r"x \cdot 7e-19", r"3\times10^{-19} x"),
        (r"\boxed{(1, 0.00000007)}", "(1, 7e-8)", "(1, 0.00000003)"),
        (r"\boxed{2^{-99}}", r"\frac{1}{2^{99}}", r"\frac{1}{2^{100}}"),
        (r"\boxed{0.333333}", "1/3", "1/4"),
        # Labels.
        (r"\boxed{1.6}", r"With $f=72$, $s=\boxed{1.6} \mathrm{~cm}$", r"$1.6 f=\boxed{72}$"),
        ("It is 18.", "9 * 2 = 18\n#### 18", "18 - 9 = 9\n#### 9"),
        (r"\boxed{84, 69}", ["$69$,$84$"], ["$69$", "$84$"]),
        ("Of the 4 options, the answer is (B).", "B", "4"),
        (r"\boxed{\textbf{(B) } 12}", "B", "C"),
    ],
)
def test_math_reads_the_whole_final_answer(answer, right, wrong):
    assert (is_correct(answer, right), is_correct(answer, wrong)) == (True, False)


@pytest.mark.parametrize(
    ("label", "right", "wrong"),
    [
        ("5 m", r"\boxed{500\text{ cm}}", r"\boxed{5\text{ cm}}"),
        ("5 m", "The answer is 5.", "The answer is 5 kg."),
        ("5 cm", "There are 5 in all.", "It is 5 in."),
        ("5cm", "It is 5 centimeters.", "It is 5 meters."),
        (r"5 \mathrm{~m}", r"$\boxed{5}$ metres", r"$\boxed{5}$ feet"),
        (r"So $s=\boxed{1.6} \mathrm{~cm}$", "<answer>16 mm</answer>", "<answer>1.6 mm</answer>"),
        (r"25 \text{ cm}^2", "It is 25 square centimeters.", r"\boxed{25 \text{ cm}^{3}}"),
        ("36 km/h", r"\boxed{v = 10 \text{ m/s}}", "Answer: 36 miles per hour"),
        ("90 minutes", r"\boxed{\frac{3}{2}} hours", "#### 90 seconds"),
        (r"100^\circ C", "It is 212 degrees Fahrenheit.", "It is 100\N{DEGREE SIGN}F."),
        ("18 dollars", "She has 1,800 cents.", "She has 18 cents."),
        ("5 m", "The answer is 500 cm in total.", "The answer is 5 cm in total."),
        ("5 m", "It is **500 cm** long.", "It comes to **5 kg** in all."),
        ("5 miles", "She runs 5 miles per day.", "She runs 5 km per day."),
        ("36 km per hour", "It goes 10 meters per second.", "It goes 36 km per second."),
        ("90 minutes", r"\boxed{1 hour 30 minutes}", "It takes 90 seconds to finish."),
        ("90 minutes", "The answer is 1 hour and 30 minutes.", "It is 1 hour and 90 minutes."),
        ("30 minutes", "It takes 0.5 hours at most.", "It comes to 1 hour and 30 minutes."),
        ("5 feet 6 inches", "He is 66 inches tall.", "He is 5 feet 7 inches tall."),
        (
            r"5\text{ cm}, 7\text{ cm}",
            r"\boxed{7 \text{ cm}, 5 \text{ cm}}",
            r"\boxed{7 \text{ cm}}",
        ),
        ("2 m g h", r"\boxed{2 h g m}", r"\boxed{2 m g}"),
        ("5 m", r"\boxed{5} m, with 25 cm to spare.", r"\boxed{5} cm, from a roll of 25 m."),
        ("5 m", r"\boxed{5} m, and not 5 cm.", "The answer is 5 cm. It is not 5 m."),
        ("12 apples", "She has 12 fruits.", "She has 13 apples."),
        ("2ab", r"\boxed{2ba}", r"\boxed{2}"),
        (r"2\pi \text{ m}", r"\boxed{2\pi} meters", r"\boxed{2\pi \text{ km}}"),
    ],
)
def test_units_count_where_the_label_and_the_answer_both_have_one(label, right, wrong):
    assert is_correct(right, label)
    assert not is_correct(wrong, label)


def test_strict_math_takes_no_answer_from_a_sentence():
    assert not is_correct("The answer is 7.", 7, strict=True)
    assert is_correct("<answer>7</answer>", 7, strict=True)


@pytest.mark.parametrize(
    ("label", "cause"),
    [
        ({"value": 1}, "is not text"),
        (["1", None], "is not text"),
        (float("nan"), "is not text"),
        ("$ $", "is empty"),
        ("1.250,5", "points between its thousands"),
        ("7-", "ends in an operator"),
        ("We first show that two moves are enough for him. " * 4, "dataset.label_key"),
    ],
)
@pytest.mark.parametrize("answer", ["1", ""])
def test_a_label_that_math_cannot_read_is_an_error_whatever_the_answer(answer, label, cause):
    with pytest.raises(ValueError, match=cause):
        is_correct(answer, label)


@pytest.mark.parametrize(
    "piece",
    ["9", "1 + ", "(", " (and", "$", r"\[", "answer is ", r"\boxed{", r"2 \text{ m} ", " ", "a "],
)
def test_a_model_that_repeats_itself_scores_zero(piece):
    assert not is_correct(f"So {piece * 20_000}", r"\frac{1}{7}")


def test_working_that_was_cut_off_is_not_evaluated():
    assert not is_correct(r"We need $9^{9^{9^{9}}}$ and then", "7")


@pytest.mark.parametrize(
    ("answer", "letter"),
    [
        ("B", "B"),
        ("b", "B"),
        ("(J)", "J"),
        ("B. The mitochondria", "B"),
        ("**C) 42**", "C"),
        ("Of the 4 options, the answer is (B).", "B"),
        ("(A) is too small, and (C) too large.\nAnswer: **B**", "B"),
        ("The answer is A because B is too large.", "A"),
        ("The correct answer is:\n\nD. A larger mass", "D"),
        ("The answer is A. No, the answer is C. I hope this answer is useful.", "C"),
        (r"A is wrong, so $\boxed{\text{C}}$", "C"),
        ("<answer> D </answer>", "D"),
        ("Option A fails. Option C is correct.", "C"),
        ("A fails, so I would choose option D.", "D"),
        ("A cell divides twice.\n\nC", "C"),
        ("That matches (C).", "C"),
        ("A cell divides twice.", None),
        ("I cannot tell.", None),
        ("The answer is a larger mass.", None),
        ("The answer is not B.", None),
        ("The answer is A or B.", None),
        ("Answer: A, B, C, D", None),
        (r"\boxed{A} and \boxed{B}", None),
        (r"\boxed{A+1}", None),
        ("A. one\nB. two\nC. three", None),
        ("(A) (B) (C) (D)", None),
        ("A B C D", None),
        ("", None),
    ],
)
def test_choice_takes_the_one_letter_that_was_chosen(answer, letter):
    scored = [one for one in "ABCDEFGHIJ" if choice.is_correct(answer, one)]

    assert scored == [letter] * bool(letter)


@pytest.mark.parametrize("label", [2, "Paris", None])
def test_a_label_that_is_no_letter_is_an_error_for_choice(label):
    with pytest.raises(ValueError, match="the label"):
        choice.is_correct("B", label)
