"""`rolloutd check` tries each task's judge."""

from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import rolloutd
from rolloutd.cli.commands import app
from tests.plugins.test_judges import named
from tests.support.cluster import free_port, task


@pytest.fixture
def check(cluster):
    def check(judge, rows=({},), *options, source="", **settings):
        (cluster.folder / "rewards.py").write_text(source)
        rows = [{"question": "Q", "label": "1"} | row for row in rows]
        cluster.configure(task(rows=rows, judge=judge, **settings))
        words = ["check", str(cluster.write_config()), *options]
        return CliRunner().invoke(app, words, catch_exceptions=False).stdout

    return check


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("judge", "good", "bad", "cause"),
    [
        ("math", "1", {"value": 1}, "is not text"),
        ("math", "1", "1.250,5", "points between its thousands"),
        ("math", "1", "7-", "ends in an operator"),
        ("choice", "B", "Paris", "is not the letter of a choice"),
        ("exact", "7-", {"value": 1}, "is not text"),
        (named("code", sandbox=False), ["assert f(1)"], ["f(1) == 2"], "its tests assert nothing"),
        (named("regex", pattern="(.)"), "1", None, "is not text"),
        (named("weighted", parts={"a": {"judge": "math"}}), "1", "7-", "ends in an operator"),
        (named("by_source", sources={}, default="math"), "1", "7-", "ends in an operator"),
    ],
)
def test_the_row_of_a_label_that_cannot_be_read_is_named(check, judge, good, bad, cause):
    rows = [{"label": good}] * 30 + [{"label": bad}] * 2

    with pytest.raises(rolloutd.Error, match=f"line 31: .*{cause}.* 1 more, such as .*line 32"):
        check(judge, rows)
    assert check(judge, rows, "--rows", "30").endswith("ok\n")


def test_a_label_that_no_judge_will_read_is_no_fault(check):
    judge = named("by_source", sources={"sums": "math", "form": named("regex", pattern="x")})
    rows = [
        {"data_source": "sums"},
        {"data_source": "form", "label": {"value": 1}},
        {"data_source": "sums", "label": "7-", "question": "too long " * 50},
    ]

    assert "warning: task" not in check(judge, rows, dataset={"max_prompt_tokens": 50})
    with pytest.raises(rolloutd.Error, match=r"line 2: .* no judge for the data_source 'code'"):
        check(judge, [rows[0], {"data_source": "code"}])


def test_a_decimal_from_parquet_is_read_as_the_judge_will_get_it(check, tmp_path):
    pq.write_table(pa.table({"question": ["Q"], "label": [Decimal("1.5")]}), tmp_path / "a.parquet")

    assert check("math", dataset={"path": "a.parquet"}).endswith("ok\n")


def test_a_label_that_only_its_own_spelling_matches_gets_a_warning(check):
    shown = check("math", [{"label": one} for one in ("\\frac{1}{2}", "B", "Evelyn", "\\frac{1}{")])

    assert "line 3): math cannot read the label 'Evelyn' as a formula" in shown
    assert "2 of the 4 distinct labels" in shown


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def f(completions, level, **kwargs): ...", "line 1: .* needs the column 'level'"),
        ("def f(completions, trainer_state, **kwargs): ...", "cannot call .*trainer_state"),
        ("def f(completions, **kwargs): return [kwargs['level']]", "KeyError: 'level'"),
        ("def f(args, sample): return args.rm_url", "args.rm_url; add it to the judge's options"),
        ("def f(args, sample): return sample.session", "sample.session; a sample has prompt"),
        ("def f(a, b, c, d, e): ...", "cannot call .* a verl compute_score gets"),
        ("def f(context): pass", "not a finite number"),
        ("def f(context): return float(context.rollout.answer)", "ValueError: could not convert"),
    ],
)
def test_a_function_that_would_fail_in_the_first_batch_is_refused(check, source, cause):
    with pytest.raises(rolloutd.Error, match=cause):
        check("rewards:f", source=source)


@pytest.mark.parametrize(
    "source",
    [
        "def f(completions, label, **kwargs): return [1, 0]",
        "async def f(args, sample): return sample.response == sample.label",
        "def f(context): return 1 / (len(context.group.rollouts) == 1)",
    ],
)
def test_a_function_that_runs_passes(check, source):
    shown = check("rewards:f", source=source)

    assert ("warning: task" in shown, shown.endswith("ok\n")) == (False, True)


def test_a_function_is_tried_on_each_data_source(check):
    source = "def f(data_source, solution_str, ground_truth): return {'a': 1}[data_source]"

    with pytest.raises(rolloutd.Error, match=r"line 31: .*KeyError: 'b'"):
        check("rewards:f", [{"data_source": "a"}] * 30 + [{"data_source": "b"}], source=source)


def test_a_failure_that_a_real_rollout_may_not_have_is_a_warning(check):
    agent = named("multi_turn", environment="plugins:says_again", turns=2)
    source = "def f(context): return context.rollout.metadata['won']"

    of_agent = check("rewards:f", [{}] * 3, source=source, agent=agent)
    of_server = check(named("http", url=f"http://127.0.0.1:{free_port()}"))

    assert (of_agent.count("KeyError: 'won'"), of_agent.endswith("ok\n")) == (1, True)
    assert ("may reach a server" in of_server, of_server.endswith("ok\n")) == (True, True)


def test_a_judge_that_needs_a_sandbox_gets_a_warning_unless_its_task_has_none(check):
    source = "async def f(context): return (await context.sandbox.run('true')).exit_code"

    assert "a made-up answer has no sandbox" in check("rewards:f", source=source)
    with pytest.raises(rolloutd.Error, match="its task has sandbox: false"):
        check("rewards:f", source=source, sandbox=False)


def test_a_function_that_does_not_get_the_whole_solution_gets_a_warning(check):
    source = "def f(completions, solution, **kwargs): return [1, 0]"
    row = {"label": None, "solution": "So $\\boxed{2\\sqrt{3}}$."}

    assert "only what the box in the column solution holds" in check(
        "rewards:f", [row], source=source
    )
