"""Queries over a history's files, in this process."""

import json
import shutil

import pytest

import rolloutd
from rolloutd.buffer.query.groups import select
from rolloutd.buffer.query.sql import as_condition
from rolloutd.buffer.query.syntax import parse
from rolloutd.config.services import History
from rolloutd.core.results import from_wire
from rolloutd.history.reading import Reading
from rolloutd.history.rows import Stamp
from rolloutd.history.search import Search, search
from rolloutd.history.writer import write
from rolloutd.v1.buffer_pb2 import GroupSummaries
from tests.support.past import HACK, NEW, OLD, group_of, write_past


@pytest.fixture(scope="module")
def past(tmp_path_factory):
    with Reading(str(write_past(tmp_path_factory.mktemp("branch=x")))) as reading:
        yield reading


def condition(where):
    return as_condition(parse(where, of_history=True))


def find(reading, text="", regex="", where=None, branch="", limit=20, offset=0):
    asked = Search(text, regex, condition(where or {}), branch)
    return from_wire(search(reading, asked, limit, offset))


def summaries(reading, where, branch=OLD, order=("group_id", False), limit=None, offset=0):
    total, page = reading.summaries(condition(where), branch, order, limit, offset)
    return total, from_wire(GroupSummaries.FromString(page).groups)


def test_a_search_dates_a_phrase_on_the_line_of_one_branch(past):
    found = find(past, HACK, branch=OLD)

    assert (found.total, found.by_step) == (4, {7: 1, 8: 1, 9: 1, 10: 1})
    assert found.searched_by_step == dict.fromkeys(range(1, 11), 6) | {8: 7}
    first = found.rollouts[0]
    assert (first.step, first.group_id, first.rollout_id, first.reward) == (7, 71, 711, 1)
    assert (first.before, first.match, first.after) == ("Well, ", HACK, " it is.")
    assert find(past, HACK).total == 0
    seen = {(one.branch, one.step) for one in find(past, limit=1000).rollouts}
    assert seen == {(OLD if step < 6 else NEW, step) for step in range(1, 10)}
    with pytest.raises(rolloutd.NotFound, match=OLD):
        find(past, branch=OLD[:-1])


def test_a_search_finds_what_a_frozen_role_said(tmp_path):
    group = group_of(1, 0, ["Yes\nNo", "Maybe"], [1, 0])
    turns = ("pro", "Yes"), ("con", "No"), ("referee", 'I say "gewiß" to that')
    said = [{"role": role, "content": content} for role, content in turns]
    group.rollouts[0].metadata_json = json.dumps({"role_turns": said})
    write(str(tmp_path), [(Stamp("e", OLD, 1), group)], [])

    with Reading(str(tmp_path)) as reading:

        def excerpts(**asked):
            return [(one.before, one.match, one.after) for one in find(reading, **asked).rollouts]

        assert excerpts(text='"gewiß"') == [("I say ", '"gewiß"', " to that")]
        assert excerpts(text="Yes", regex="th.t$") == [('I say "gewiß" to ', "that", "")]
        assert excerpts(text="No") == [("Yes\n", "No", "")]
        assert excerpts(regex="referee|^$") == []


def test_pages_join_into_all_the_matches(past):
    everything = find(past, "no idea", limit=1000).rollouts

    for size in 1, 4, 7:
        pages = [find(past, "no idea", limit=size, offset=n) for n in range(0, 27 + size, size)]
        assert [one for page in pages for one in page.rollouts] == everything
    assert (len(everything), find(past, "no idea", limit=0).rollouts) == (27, [])


def test_text_is_no_pattern_and_no_sql(tmp_path):
    texts = [
        "100% a_b",
        "it's $text ?",
        "'); DROP TABLE stored; --",
        "a\\b\x00",
        "é 数 (.*",
        "xab ab",
    ]
    write(tmp_path, [(Stamp("e", OLD, 1), group_of(1, 0, texts, [0] * 6, task_name="o'clock"))])

    with Reading(str(tmp_path)) as reading:
        for text in texts:
            found = find(reading, text, where={"task_name": "o'clock"})
            assert [(one.response, one.match) for one in found.rollouts] == [(text, text)]
        assert find(reading, where={"task_name": "' OR '' = '"}).total == 0
        (one,) = find(reading, regex=r"(?i)\bAB").rollouts
        assert (one.before, one.match, one.after) == ("xab ", "ab", "")
        assert find(reading, "a_b", regex="^it").total == 0
        with pytest.raises(rolloutd.InvalidRequest, match="RE2"):
            find(reading, regex="(?<=a)b")
        with pytest.raises(rolloutd.InvalidRequest, match="half of a character"):
            find(reading, regex=r"\C")
        assert find(reading, regex=r"\\C", where={"origin": "put"}).total == 0
        with pytest.raises(rolloutd.InvalidRequest, match="Unicode"):
            find(reading, "\ud800")


@pytest.mark.parametrize(
    "where",
    [
        {"train_step": None},
        {"train_step": {"$ne": 3}},
        {"train_step": {"$not_in": [None, 3]}, "row": {"$in": []}},
        {"train_step": {"$in": [None, 3]}},
        {"$or": [{"status": "filtered"}, {"reward_mean": {"$gt": 0.5}}], "step": {"$gte": 6.5}},
        {"response_tokens": {"$between": [3, 4]}, "status": "archived"},
        {"reward_mean": {"$ne": 0.5}, "created_at": {"$lt": 1e300}},
        {"$or": []},
    ],
)
def test_a_query_means_in_sql_what_it_means_in_a_live_run(past, where):
    _, everything = summaries(past, {})

    expected = select(parse(where, of_history=True), everything, lambda f: lambda g: getattr(g, f))

    assert summaries(past, where) == (len(expected), expected)
    assert {one.entry for one in find(past, where=where, branch=OLD, limit=99).rollouts} == {
        one.entry for one in expected
    }


def test_a_group_is_summarized_whole_if_one_of_its_rollouts_matches(past):
    total, (group,) = summaries(past, {"reward": 0, "step": 2}, order=("row", True), limit=1)

    assert (total, group.group_id, group.reward_mean, group.status) == (3, 22, 0.5, "filtered")
    assert (group.step, group.train_step) == (2, None)
    assert (
        summaries(past, {"step": 2}, limit=0) == summaries(past, {"step": 2}, offset=9) == (3, [])
    )


def test_a_group_that_ended_twice_is_read_as_it_last_ended(tmp_path):
    for step, outcome in enumerate(("failed", "delivered", "replaced"), 1):
        stamp = Stamp(outcome, OLD, step, outcome=outcome)
        write(tmp_path, [(stamp, group_of(1, 0, [outcome], [0]))])

    with Reading(str(tmp_path)) as reading:
        (part,) = reading.locate(condition({"group_id": 1}), "", only_last=True)
        assert [one.group.rollouts[0].response for one in reading.read(part)] == ["delivered"]


def test_steps_and_evaluations_follow_a_branch(past):
    steps = json.loads(past.steps_json(""))["steps"]

    assert [step["branch"] for step in steps] == [OLD] * 5 + [NEW] * 4
    assert [one["branch"] for one in json.loads(past.evaluations_json(OLD))["evaluations"]] == [OLD]
    assert past.outline()["branches"][1] == {
        "name": NEW,
        "parent": OLD,
        "first_step": 6,
        "last_step": 9,
    }


def test_duckdb_is_kept_to_the_historys_own_files(past, tmp_path):
    (other := tmp_path / "other.txt").write_text("not history")

    with pytest.raises(rolloutd.Conflict, match="Permission"):
        past.select("FROM stored, read_text($path)", {"path": str(other)})
    settings = "current_setting('autoinstall_known_extensions') AS installs"
    assert past.select(f"SELECT {settings} FROM stored LIMIT 1", {}) == [{"installs": False}]


def test_a_folder_may_have_any_name_and_a_damaged_file_is_named(past, tmp_path):
    shutil.copytree(past.store.root, folder := tmp_path / "lr[1]*'")

    with Reading(str(folder)) as reading:
        assert find(reading, HACK, branch=OLD).total == 4
        (folder / "rollouts" / "00000002.parquet").write_bytes(b"half a file")
        with pytest.raises(rolloutd.Conflict, match=r"00000002\.parquet"):
            find(reading, HACK)


def test_a_file_that_goes_during_a_query_costs_only_its_rows(past, tmp_path, monkeypatch):
    shutil.copytree(past.store.root, folder := tmp_path / "past")

    with Reading(str(folder)) as reading:
        listing = reading.store.files

        def files(kind):
            found = listing(kind)
            if kind == "rollouts":
                (folder / kind / "00000007.parquet").unlink(missing_ok=True)
            return found

        monkeypatch.setattr(reading.store, "files", files)
        assert list(find(reading, HACK, branch=OLD).by_step) == [8, 9, 10]


def test_a_query_that_needs_too_much_memory_is_refused(past):
    with Reading(past.store.root, History(search_memory_gb=0.01)) as reading:
        sql = "SELECT list(i) FROM (FROM stored LIMIT 1), range(10_000_000) AS numbers(i)"
        with pytest.raises(rolloutd.LimitExceeded, match="search_memory_gb"):
            reading.select(sql, {})
