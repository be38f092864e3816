"""The math judge, and what may come back from a user's judge."""

import pytest

import rolloutd
from rolloutd.plugins.math_judge import is_correct
from tests.support.cluster import rollouts_of, task


@pytest.mark.parametrize(
    ("response", "label", "correct"),
    [
        ("It is 73.", "073", True),
        ("1250", "1,250", True),
        ("That makes $1,250.00.", 1250, True),
        ("27", 27.0, True),
        ("149", "49", False),
        ("9 - 4 = 5", "5", True),
        ("pages 3-5", "5", True),
        ("so x = -5", "5", False),
        ("\\boxed{12}, after 3 steps", "12", True),
        ("\\boxed{\\frac{1}{2}}", "0.5", True),
        ("\\boxed{2\\sqrt{2}}", "\\sqrt{8}", True),
        ("\\boxed{x + 1}", "x + 2", False),
        ("#### 18\nThat took 2 steps.", "18", True),
        ("#### Step 1\nWe get 7", "7", True),
        ("**Answer:** 18 dollars\nSee step 2.", "18", True),
        ("Answer: $\\frac{3}{4}$", "3/4", True),
        ("\\boxed{12", "12", True),
        ("\\boxed{)(}", "12", False),
        ("I do not know.", "0", False),
        ("", "0", False),
    ],
)
def test_math_finds_and_compares_the_final_answer(response, label, correct):
    assert is_correct(response, label) is correct


@pytest.mark.parametrize("label", [None, "", {"value": 1}])
def test_a_label_that_math_cannot_use_is_an_error_and_not_a_zero(label):
    with pytest.raises(ValueError, match="label"):
        is_correct("1", label)


def test_math_judges_through_the_services(cluster):
    rows = [{"question": f"Q{n}", "answer": "#### 7"} for n in range(40)]
    cluster.start(task(rows=rows, group_size=8, judge="math"))

    rollouts = rollouts_of(cluster.batch(1, size=40))

    assert [r.reward for r in rollouts] == [float(r.response.endswith(" 7")) for r in rollouts]
    assert {r.reward for r in rollouts} == {0, 1}


@pytest.mark.parametrize("value", [float("nan"), "1", None, {"score": 1}])
def test_a_result_that_is_no_finite_number_is_a_failure(cluster, value):
    judge = {"name": "plugins:constant", "options": {"value": value}}
    cluster.start(task(judge=judge), max_rejected_streak=1)

    with pytest.raises(rolloutd.Stalled, match="not a finite number"):
        cluster.batch(1, size=1)


def test_a_failed_judge_call_is_retried_without_generating_again(cluster):
    cluster.start(task(judge="plugins:fails_once"))

    assert [rollout.reward for rollout in rollouts_of(cluster.batch(1))] == [1] * 4
    assert len(cluster.simulator.requests) == 4
