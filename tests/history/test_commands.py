"""The commands that read a history's files."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

import rolloutd
from rolloutd.cli.commands import app
from rolloutd.history.layout import Branch, Step
from rolloutd.history.rows import Stamp
from rolloutd.history.writer import write
from tests.support.past import HACK, NEW, OLD, group_of, strip_tokens, write_past


def run(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout


@pytest.fixture
def past(tmp_path):
    return write_past(tmp_path / ".rolloutd" / "history" / "default")


@pytest.fixture
def config(tmp_path, past):
    shutil.copy(Path(__file__).parents[1] / "support" / "plugins.py", tmp_path)
    settings = {"model": "none", "tasks": [{"name": "sums", "judge": "exact"}]}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(settings))
    return tmp_path / "run.yaml"


def test_search_reads_a_folder_or_the_history_of_a_config(past, config, tmp_path):
    for place in past, config:
        shown = run("search", HACK, "--history", place, "--branch", OLD)
        assert "4 of 61 rollouts match, the first at step 7" in shown
        assert f"Well, {HACK} it is." in shown
    with pytest.raises(rolloutd.NotFound, match="holds no history"):
        run("search", "--history", tmp_path)


def test_rescore_shows_where_a_mended_judge_disagrees(config):
    found = json.loads(run("rescore", config, "--branch", OLD, "--limit", 2, "--json"))

    assert (found["judged"], found["changed"], found["reward_mean"]) == (60, 4, 0.5)
    assert found["by_step"] == {"7": 1, "8": 1, "9": 1, "10": 1}
    assert [(d["given"], d["reward"], HACK in d["answer"]) for d in found["largest"]] == [
        (1, 0, True)
    ] * 2
    assert found["skipped"] == {"the config has no judge for task held": 1}


@pytest.mark.slow
def test_rescore_judges_whole_groups_knows_lost_lengths_and_reports_a_failing_judge(config, past):
    words = ("rescore", config, "--branch", OLD, "--text", HACK, "--judge")
    whole = json.loads(run(*words, "plugins:length", "--json"))
    strip_tokens(past / "rollouts" / "00000007.parquet")

    stripped = json.loads(run(*words, "plugins:length", "--json"))

    assert (whole["judged"], stripped) == (8, whole | {"without_tokens": 2})
    assert "8 of 8 rollouts get another" in run(*words, '{"name": "plugins:length"}')
    with pytest.raises(rolloutd.Error, match="no rollout could be judged"):
        run(*words, "plugins:forgets_to_return")


def test_compare_takes_the_steps_that_two_branches_have_both_made_on_their_own(past):
    found = json.loads(run("compare", past, "--json"))

    assert [found[key] for key in ("a", "b", "first_step", "last_step")] == [OLD, NEW, 6, 9]
    (task,), (evaluation,) = found["tasks"], found["evaluations"]
    assert (task["a"]["reward_mean"], task["b"]["reward_mean"]) == (15 / 24, 0.5)
    assert [one["a"]["reward_mean"] > 0.5 for one in found["steps"]] == [False, True, True, True]
    assert (evaluation["a"]["reward_mean"], evaluation["b"]["reward_mean"]) == (0, 1)
    assert [(p["task_name"], p["name"]) for p in found["prompts"]] == [
        ("held", "What is 0 + 1?"),
        ("sums", "What is 1 + 1?"),
    ]
    assert "Both have judged 4 prompts" in run("compare", past, "--branch", OLD, "--branch", NEW)
    with pytest.raises(rolloutd.InvalidRequest, match="both sides"):
        run("compare", past, "--branch", NEW)


def test_compare_matches_the_prompts_of_two_runs_by_their_text(past, tmp_path):
    (group := group_of(1, 1, ["no"], [0])).row = 77
    notes = [Branch(branch="b", lineage=(("b", 1),))]
    notes.append(Step(branch="b", train_step=1, model_step=0, stats={}))
    write(tmp_path / "other", [(Stamp("e", "b", 1), group)], notes)

    found = json.loads(run("compare", past, tmp_path / "other", "--json"))

    assert (found["last_step"], found["common_prompts"], found["prompts"][0]["row"]) == (1, 1, 1)


def test_export_reads_a_history_and_says_what_has_lost_its_tokens(past, tmp_path):
    def export(where):
        words = ("export", "--history", past, "--out", out, "--replace", "--where")
        result = CliRunner().invoke(app, [*map(str, words), where], catch_exceptions=False)
        return [json.loads(line) for line in out.read_text().splitlines()], result.stderr

    out = tmp_path / "out.jsonl"
    strip_tokens(past / "rollouts" / "00000001.parquet")

    rows, warning = export('{"train_step": 8}')
    assert [row["rollout_id"] for row in rows] == [800, 801, 810, 811]
    assert warning == "This is the present branch. --branch takes from-000001-aa.\n"
    assert len(export('{"step": 8}')[0]) == 7
    assert export('{"status": "completed"}')[0] == []
    assert "2 of them have text but no tokens" in export('{"train_step": 1}')[1]
    with pytest.raises(rolloutd.NotFound, match="only the batches 1 to 9"):
        export('{"train_step": 10}')
