"""Files as people save them."""

import gzip
import json
from datetime import date

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rolloutd.buffer.datasets import source as sources
from rolloutd.buffer.datasets.files import DatasetFiles
from rolloutd.buffer.state.records import Cursor
from rolloutd.config import Config
from rolloutd.core.group import read_group
from rolloutd.errors import SetupError
from rolloutd.v1.rollout_pb2 import Group
from tests.support.cluster import questions, rows_of, task, write_rows

ROWS = [{"question": 'Où, "pourquoi";\nquand?', "answer": "1"}, {"question": "Two", "answer": "2"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'question,answer\n"Où, ""pourquoi"";\nquand?",1\nTwo,2\n'
SEMICOLONS = 'Question ; ANSWER;\n"Où, ""pourquoi"";\nquand?";1;\n;;\nTwo;2;\n'


@pytest.fixture
def draw(tmp_path, model):
    def draw(path, **dataset):
        spec = {"dataset": {"path": path, "shuffle": False} | dataset}
        config = Config.model_validate(
            {"model": "m", "tasks": [spec]}, context={"folder": tmp_path}
        )
        prompts, _ = sources.PromptSource(config.tasks[0], model, config).draw(Cursor(), 1000)
        draw.sessions = [session for prompt in prompts for session in prompt.session_ids]
        return [read_group(Group.FromString(prompt.payload)) for prompt in prompts]

    return draw


def described(groups):
    return [(g.row, g.prompt_ids.tolist(), g.messages, g.label, g.metadata) for g in groups]


SAVED = {
    "a.json": json.dumps(ROWS, indent=2).encode(),
    "nan.json": json.dumps(ROWS).replace('"2"', '"2", "label": NaN').encode(),
    "a.jsonl.gz": gzip.compress(JSONL.encode()),
    "utf16.jsonl": JSONL.replace("\n", "\r\n").encode("utf-16"),
    "utf16be.jsonl": JSONL.encode("utf-16-be"),
    "old-mac.jsonl": JSONL.replace("\n", "\r").encode(),
    "upper.jsonl": JSONL.replace("question", "Question").encode(),
    "bom.json": json.dumps(ROWS).encode("utf-8-sig"),
    "utf32.jsonl": JSONL.encode("utf-32"),
    "utf32le.jsonl": JSONL.encode("utf-32-le"),
    "two-boms.jsonl": f"\ufeff{JSONL}".encode("utf-8-sig"),
    "joined.jsonl": b"".join(line.encode("utf-8-sig") for line in JSONL.splitlines(True)),
    "blank-lines.jsonl": f"\n \n{JSONL}\r\n\x1a".encode("utf-8-sig"),
    "long-line.jsonl": JSONL.replace("{", "{" + " " * 70_000).replace("\n", "\r").encode(),
    "gzipped.jsonl": gzip.compress(JSONL.encode()),
    "unpacked.jsonl.gz": JSONL.encode(),
    "a.csv": CSV.encode(),
    "old-mac.csv": CSV.replace("\n", "\r").encode(),
    "mac-excel.csv": CSV.replace("answer\n", "answer\r").replace("1\n", "1\r").encode(),
    "comma-in-header.csv": SEMICOLONS.replace("ANSWER;", "ANSWER;time (min, s)").encode(),
    "quoted-header.csv": CSV.replace("question", '"question"').encode("utf-8-sig"),
    "excel.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "semicolons.CSV": f"sep=;\n{SEMICOLONS}".encode(),
    "a.tsv.gz": gzip.compress(
        CSV.replace(",1", "\t1").replace(",2", "\t2").replace("n,a", "n\ta").encode("utf-16")
    ),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_to_save_gives_the_same_prompts(draw, tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    clean = write_rows(tmp_path / "clean.jsonl", ROWS)

    assert [row[:4] for row in described(draw(name))] == [row[:4] for row in described(draw(clean))]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_single_column_is_read_and_a_lone_return_stays_in_its_cell(tmp_path, encoding):
    (tmp_path / "a.csv").write_bytes('question\n"A\rB"\nC; or D\n'.encode(encoding))

    files = DatasetFiles([tmp_path / "a.csv"])

    assert [files.read(row)["question"] for row in range(len(files))] == ["A\rB", "C; or D"]


BROKEN = {
    "latin.jsonl.gz": (gzip.compress(JSONL.encode("latin-1")), "line 1: not UTF-8"),
    "latin.csv": (CSV.encode("latin-1"), "latin.csv, line 2: not UTF-8"),
    "quotes.csv": (b'question,answer\nA,1\n"B,2\nC,3\n', "line 3: not valid CSV"),
    "commas.csv": (b"question,answer\n\nA, or B,1\n", "line 3: it has 3 cells"),
    "title.csv": (b"My sums\n" + CSV.encode(), "line 2: .*header must come first"),
    "twice.csv": (b"question,answer\nA,1\nquestion,answer\n", "line 3: it repeats the header"),
    "columns.csv": (b"question,answer,answer\nA,1,2\n", "two columns are named 'answer'"),
    "unlabelled.csv": (b"question,answer\nA,\n", "line 2: the math judge needs a label"),
    "cut.json": (b'[\n{"question": "A", "answer": 1},\n{"quest', "line 3: not JSON"),
    "item.json": (b'[{"question": "A", "answer": 1}, 5]', "item 2: each line must hold one"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-12], "ended before"),
    "cut.parquet": (b"PAR1 and no more", "cannot read the dataset"),
    "book.xlsx": (b"PK\x03\x04", "a spreadsheet"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_file_that_cannot_be_read_names_the_cause(draw, tmp_path, name):
    (tmp_path / name).write_bytes(BROKEN[name][0])

    with pytest.raises(SetupError, match=BROKEN[name][1]):
        draw(name)


def test_parquet_with_repeats_row_groups_and_a_null_field_loads_like_its_jsonl_twin(draw, tmp_path):
    rows = [
        {
            "prompt": [{"role": "user", "content": f"Problem {index}"}],
            "reward_model": {"ground_truth": str(index)},
            "extra_info": {"index": index, "tools_kwargs": None},
        }
        for index in range(3)
        for _ in range(32)
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=10)

    twin, groups = draw(write_rows(tmp_path / "a.jsonl", rows)), draw("a.parquet")

    assert described(groups) == described(twin)
    assert len(set(draw.sessions)) == 96 * 8


def test_parquet_values_that_json_lacks_become_text(draw, tmp_path):
    pq.write_table(
        pa.Table.from_pylist([ROWS[1] | {"day": date(2024, 1, 2)}]), tmp_path / "a.parquet"
    )

    assert draw("a.parquet")[0].metadata == {"day": "2024-01-02"}


def test_several_files_and_a_glob_count_their_rows_together(draw, tmp_path):
    write_rows(tmp_path / "part-2.jsonl", questions(2))
    write_rows(tmp_path / "part-1.jsonl", questions(1))
    (tmp_path / "more.csv").write_text(CSV)

    groups = draw(["part-*.jsonl", "more.csv"])

    assert [(group.row, group.label) for group in groups] == list(enumerate("11212"))
    with pytest.raises(SetupError, match="no file matches"):
        draw("*.absent")


@pytest.mark.parametrize(
    ("row", "label"),
    [
        ({"prompt": "Q", "label": "4"}, "4"),
        ({"problem": "Q", "answer": 4, "solution": "Long."}, 4),
        ({"problem": "Q", "solution": "So $\\boxed{\\frac{1}{2}}$."}, "\\frac{1}{2}"),
    ],
)
def test_the_slime_aime_and_math_layouts_need_no_settings(draw, tmp_path, row, label):
    (group,) = draw(write_rows(tmp_path / "a.jsonl", [row]))

    assert (group.messages[0]["content"], group.label) == ("Q", label)


def test_messages_in_a_csv_cell_are_messages(draw, tmp_path):
    (tmp_path / "a.csv").write_text("prompt,label\n\"[{'role': 'user', 'content': 'Q'}]\",4\n")

    assert draw("a.csv")[0].messages == [{"role": "user", "content": "Q"}]


def test_the_template_can_be_left_out(draw, tmp_path, model):
    (group,) = draw(write_rows(tmp_path / "a.jsonl", ROWS[1:]), apply_chat_template=False)

    assert model.decode(group.prompt_ids, special_tokens=True) == "<s>Two"


def test_an_over_long_prompt_is_refused_on_request(draw, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", ROWS[::-1])

    with pytest.raises(SetupError, match=r"line 2: its 4\d tokens exceed the limit of 30"):
        draw(path, max_prompt_tokens=30, overlong="refuse")


def test_a_bad_row_beyond_those_checked_at_the_start_fails_only_its_group(cluster, monkeypatch):
    monkeypatch.setattr(sources, "CHECKED_AT_START", 1)
    buffer = cluster.start(task(rows=[*questions(1), {"text": "?"}, *questions(2)]))

    assert rows_of(cluster.batch(1)) == [0, 2]

    assert "sums.jsonl, line 2: no prompt under" in buffer.status().tasks["sums"].last_error
    edited = cluster.api("POST", "groups/requeue", {"where": {"status": "failed"}, "confirm": True})
    assert (edited["matched"], edited["changed"]) == (1, 0)
