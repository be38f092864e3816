"""A history's files, with no run: each rollout once, within the bound, as others read them."""

import itertools
import shutil
from collections import Counter
from pathlib import Path

import duckdb
import numpy as np
import pyarrow.parquet as pq
import pytest

import rolloutd
from rolloutd.config import Config
from rolloutd.core.group import read_group, write_group
from rolloutd.history import rows
from rolloutd.history.layout import Branch, Evaluation, Notes, Step
from rolloutd.history.reading import Reading
from rolloutd.history.retention import shrunk
from rolloutd.history.rows import Stamp
from rolloutd.history.store import Store
from rolloutd.history.writer import Writer, prepare, write
from rolloutd.v1 import rollout_pb2 as pb
from tests.project.test_docs import blocks
from tests.support.history import rows_in


def wire(*rollouts, **fields):
    group = rolloutd.Group(prompt_ids=[5, 6], rollouts=list(rollouts), **fields)
    return pb.Group.FromString(b"".join(write_group(group)))


def step_of(step, groups=1, tokens=3, leader="0123abcd"):
    """Its rows and its note. Nothing in them compresses."""
    draw = np.random.default_rng(step)

    def rollout():
        ids, logprobs = draw.integers(50_000, size=tokens), -draw.random(tokens)
        text = draw.bytes(tokens).hex()
        return rolloutd.Rollout(
            response_ids=ids, logprobs=logprobs, model_step=0, response=text, reward=step
        )

    stamps = [Stamp(f"{leader}.{step * 100 + n}", "b", step) for n in range(groups)]
    note = Step(branch="b", train_step=step, model_step=0, stats={}, entry=f"{leader}.{step}99")
    return rows.to_table([(stamp, wire(rollout(), rollout())) for stamp in stamps]), [note]


def add_in_parts(writer, table, notes, groups):
    """As a large job is added, with so many groups in each part."""
    parts = [table[start : start + 2 * groups] for start in range(0, len(table), 2 * groups)]
    plans = writer.plans([part["entry"].to_pylist() for part in parts], table.nbytes)
    writer.add_rows(map(prepare, parts, plans))
    writer.add_notes(notes)
    writer.keep_within_bound(map)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_a_group_comes_back_whole_and_a_judge_can_read_it_without_its_tokens(tmp_path):
    prompt = [{"role": "user", "content": "What is 2 + 2?"}]
    said = {"role": "assistant", "content": "After long thought, I hold it to be 4 \u2028"}
    arrays = {"response_ids": [7, 8], "logprobs": [-1, -2], "model_step": 3}
    plain = rolloutd.Rollout(**arrays, response=said["content"], messages=[*prompt, said], reward=1)
    several = rolloutd.Rollout(
        sequences=[rolloutd.Sequence(prompt_ids=[n], **arrays) for n in (1, 2)],
        reward_parts={"form": 0.5},
    )
    fields = {"messages": prompt, "label": {"is": 4}, "metadata": {"level": 1}}
    group = wire(plain, several, **fields, images=[b"picture"])
    group.train_step = 4

    write(tmp_path, [(stamp := Stamp("one", "b", 4), group)])

    table = pq.read_table(tmp_path)
    assert rows.to_groups(table) == [(stamp, group)]
    assert table["response_tokens"].to_pylist() == [2, 4]
    ((_, bare),) = rows.to_groups(table.drop_columns(list(rows.TOKEN_COLUMNS)))
    read = read_group(bare)
    assert {name: getattr(read, name) for name in fields} == fields
    assert read.rollouts[0].messages == [*prompt, said]
    assert read.rollouts[0].answer == table["answer"][0].as_py() == said["content"]


def test_the_column_answer_is_what_a_client_reads():
    def said(mask, steps, prompt_ids=None, count=1, response="<think>a</think> b"):
        arrays = {"response_ids": [7, 8, 9], "logprobs": [0, 0, 0], "response_mask": mask}
        arrays |= {"response_model_steps": steps} | ({"prompt_ids": [1]} if prompt_ids else {})
        sequences = [rolloutd.Sequence(**arrays) for _ in range(count)]
        return rolloutd.Rollout(sequences=sequences, response=response)

    masks, steps = list(itertools.product((0, 1), repeat=3)), ([0, 0, 1], [0, -1, 0])
    group = wire(*itertools.starmap(said, itertools.product(masks, steps, (0, 1), (1, 2))))

    answers = rows.to_table([(Stamp("one", "b", 1), group)])["answer"].to_pylist()

    assert answers == [one.answer for one in read_group(group).rollouts]
    assert Counter(answers) == {"b": 6, "": 58}


def test_small_writes_share_a_file_that_others_read_as_it_is(tmp_path):
    for step in range(1, 6):
        Writer(Store(tmp_path)).add(*step_of(step))

    assert len(Store(tmp_path).files()) == 1
    query = blocks("docs/history.md", "sql")[0]
    with duckdb.connect() as database:
        means = database.sql(query.replace(".rolloutd/history/default", str(tmp_path))).fetchall()
    assert means == [(step, step) for step in range(1, 6)]
    assert len(pq.read_table(tmp_path)) == 10  # As pandas does.


@pytest.mark.parametrize("full_bytes", [0, 1 << 20])
def test_a_kill_at_any_rename_leaves_no_rollout_twice_and_none_out(
    tmp_path, monkeypatch, full_bytes
):
    rename = Path.replace
    for last, renames in itertools.product(range(6), (False, True)):
        folder, calls = tmp_path / f"{last}-{renames}", itertools.count()

        def dying(path, target, last=last, renames=renames, calls=calls):
            if (number := next(calls)) != last or renames:
                rename(path, target)
            if number == last:
                raise KeyboardInterrupt

        def add_all(folder=folder):
            writer = Writer(Store(folder), full_bytes=full_bytes)
            for step in 1, 2, 3:
                writer.add(*step_of(step, leader=f"0123abc{step // 3}"))

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", dying)
            with pytest.raises(KeyboardInterrupt):
                add_all()
        add_all()

        assert [row["train_step"] for row in rows_in(folder)] == [1, 1, 2, 2, 3, 3]
        assert [note.train_step for note in Reading(str(folder)).notes().steps] == [1, 2, 3]


@pytest.mark.parametrize("last", range(1, 4))
def test_a_large_job_that_is_killed_between_its_files_may_be_cut_otherwise_the_next_time(
    tmp_path, last
):
    (table, notes), puts = step_of(1, groups=7, tokens=500), itertools.count()

    def dying():
        if next(puts) == last:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        add_in_parts(Writer(Store(tmp_path, dying), full_bytes=60_000), table, notes, groups=2)
    assert len(rows_in(tmp_path)) == 4 * last
    add_in_parts(Writer(Store(tmp_path), full_bytes=60_000), table, notes, groups=3)

    assert [row["entry"] for row in rows_in(tmp_path)] == table["entry"].to_pylist()


@pytest.mark.slow
def test_far_past_its_bound_large_jobs_are_thinned_as_they_come_and_share_files(tmp_path):
    puts, bound = itertools.count(), 400_000
    writer = Writer(Store(tmp_path, lambda: next(puts)), bound)
    for step in range(1, 13):
        before, files = next(puts), Store(tmp_path).files()
        add_in_parts(writer, *step_of(step, groups=96, tokens=400), groups=32)
        assert size_of(tmp_path) <= bound

    found, totals = rows_in(tmp_path, "train_step", "weight"), Counter()
    for row in found:
        totals[row["train_step"]] += row["weight"]
    weights = {row["weight"] for row in found}
    assert totals == dict.fromkeys(range(1, 13), 192)
    assert 2 <= min(weights) <= max(weights) <= 2 * min(weights)
    assert len(Store(tmp_path).files()) - len(files) <= 1, "for the last step's three parts"
    assert next(puts) - before < 12, "each part would be put again for each time that it shrinks"


def test_a_writer_that_stalls_past_its_fence_cannot_undo_the_next_ones_work(tmp_path):
    def next_leader_comes():
        Writer(Store(tmp_path)).add(*step_of(2, leader="ffffffff"))

    with pytest.raises(FileNotFoundError):
        Writer(Store(tmp_path, fence=next_leader_comes)).add(*step_of(1))

    assert [row["train_step"] for row in rows_in(tmp_path)] == [2, 2]


@pytest.mark.slow
def test_past_its_bound_old_steps_lose_their_tokens_and_then_all_are_thinned_alike(tmp_path):
    bound, seen = 1_000_000, set()
    writer = Writer(Store(tmp_path), bound, full_bytes=0)
    for step in range(1, 25):
        writer.add(*step_of(step, groups=16, tokens=2_000))
        found = rows_in(tmp_path, "train_step", "weight", "turns")
        whole = sorted({row["train_step"] for row in found if row["turns"] is not None})
        weights = {row["weight"] for row in found}
        assert size_of(tmp_path) <= bound
        assert whole == list(range(step - len(whole) + 1, step + 1))
        assert weights == {1} or not whole
        assert max(weights) <= 2 * min(weights)
        seen.add("thinned" if max(weights) > 1 else "whole" if len(whole) == step else "stripped")

    assert seen == {"whole", "stripped", "thinned"}
    totals = Counter()
    for row in found:
        totals[row["train_step"]] += row["weight"]
    assert totals == dict.fromkeys(range(1, 25), 32)
    assert set(Counter(row["entry"] for row in rows_in(tmp_path)).values()) == {2}


def test_when_nothing_can_be_thinned_the_oldest_files_go_and_nothing_comes_twice(tmp_path):
    for step in *range(1, 9), 8:
        Writer(Store(tmp_path), 50_000, full_bytes=0).add(*step_of(step, tokens=2_000))

    steps = [row["train_step"] for row in rows_in(tmp_path)][::2]
    assert size_of(tmp_path) <= 50_000
    assert 1 < steps[0] < 8
    assert steps == list(range(steps[0], 9))


def test_it_leaves_room_on_its_disk_for_redis(tmp_path, monkeypatch):
    disk = shutil.disk_usage(tmp_path)._replace(total=100 << 30, free=1 << 30)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)

    with pytest.raises(OSError, match="nearly full, with 1024 MiB free"):
        Writer(Store(tmp_path)).add(*step_of(1))


def test_a_damaged_file_is_named_and_not_overwritten(tmp_path):
    Writer(Store(tmp_path)).add(*step_of(1))
    (path := Path(Store(tmp_path).files()[0].path)).write_bytes(b"half a file")

    with pytest.raises(OSError, match=f"{path} is damaged"):
        Writer(Store(tmp_path))


def test_a_branch_has_the_steps_and_evaluations_that_lead_to_it():
    notes, later = Notes(), Branch(branch="b", lineage=(("a", 1), ("b", 3)))
    for name, step in ("a", 1), ("a", 2), ("a", 3), ("b", 3):
        notes.add([Step(branch=name, train_step=step, model_step=step - 1, stats={})])
        notes.add([Evaluation(branch=name, task_name="t", model_step=step, result={})])

    own = notes.along(later)

    assert [(one.branch, one.train_step) for one in own.steps] == [("a", 1), ("a", 2), ("b", 3)]
    assert [one.branch for one in own.evaluations] == ["a", "a", "b"]


@pytest.mark.parametrize(
    ("history", "location"),
    [
        ({}, "/state/history/run"),
        ({"dir": "/data"}, "/data/run"),
        ({"dir": "s3://bucket/a/"}, "s3://bucket/a/run"),
        (None, None),
    ],
)
def test_the_config_says_where_it_is(history, location):
    config = Config(
        run="run", model="m", state_dir="/state", tasks=[{"name": "t"}], history=history
    )
    assert config.history_location == location


@pytest.mark.parametrize(
    "url", ["gs://bucket", "s3://", "s3://key:secret@bucket", "s3://b?region=x"]
)
def test_another_url_is_refused(url):
    with pytest.raises(ValueError, match="s3://BUCKET/PREFIX"):
        Config(model="m", tasks=[{"name": "t"}], history={"dir": url})


def test_thinning_keeps_both_kinds_of_a_dataset_that_alternates():
    table, _ = step_of(1, groups=64, tokens=1)

    kept = shrunk(shrunk(table, 2), 3)["entry"].unique().to_pylist()

    odd = sum(int(entry.rpartition(".")[2]) % 2 for entry in kept)
    assert len(kept) == 16
    assert 4 <= odd <= 12
