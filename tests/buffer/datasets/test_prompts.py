"""From dataset rows to prompts."""

import json
import shutil

import pytest
from tokenizers import Tokenizer, normalizers

from rolloutd.buffer.datasets.source import PromptSource
from rolloutd.buffer.state.records import Cursor
from rolloutd.config import Config
from rolloutd.core.group import read_group
from rolloutd.errors import SetupError
from rolloutd.model.files import load_model_files
from rolloutd.v1 import rollout_pb2
from tests.support.cluster import questions, rows_of, task, write_rows
from tests.support.models import BOS, VOCAB_SIZE


@pytest.fixture
def source(tmp_path, model):
    def make(rows, files=model, name="t", **dataset):
        path = tmp_path / "data.jsonl"
        path.write_bytes(rows) if isinstance(rows, bytes) else write_rows(path, rows)
        spec = {"name": name, "dataset": {"path": path, "shuffle": False} | dataset}
        config = Config(model="m", tasks=[spec])
        return PromptSource(config.tasks[0], files, config)

    return make


def groups(source, count=100):
    prompts, _ = source.draw(Cursor(), count)
    return [read_group(rollout_pb2.Group.FromString(prompt.payload)) for prompt in prompts]


def test_the_gsm8k_layout_needs_no_settings(source):
    (group,) = groups(source([{"question": "How many?", "answer": "2 + 2 = 4\n#### 1,250"}]))

    assert (group.messages, group.label) == ([{"role": "user", "content": "How many?"}], "1,250")


def test_the_verl_layout_needs_no_settings(source):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "2 + 2?"}]
    row = {
        "data_source": "made/up",
        "prompt": messages,
        "reward_model": {"ground_truth": "4", "style": "rule"},
        "extra_info": {"index": 0},
    }

    (group,) = groups(source([row], system_prompt="The row's own wins."))

    assert (group.messages, group.label, group.data_source) == (messages, "4", "made/up")
    assert group.metadata["extra_info"] == {"index": 0}


def test_keys_and_a_system_prompt_can_be_set(source, model):
    rows = [{"q": "Hi", "gold": {"value": 27.0}}]

    (group,) = groups(source(rows, prompt_key="q", label_key="gold.value", system_prompt="Sir"))

    assert (model.decode(group.prompt_ids), group.label) == (
        "system: Sir\nuser: Hi\nassistant:",
        27,
    )


def test_a_bom_crlf_blank_lines_and_a_line_separator_change_nothing(source):
    row = json.dumps({"question": "a\u2028b", "answer": 1}, ensure_ascii=False)

    found = groups(source(f"\ufeff{row}\r\n\r\n{row}".encode()))

    assert [(g.row, g.messages[0]["content"]) for g in found] == [(0, "a\u2028b"), (1, "a\u2028b")]


def test_the_engine_sees_one_bos_when_tokenizer_and_template_both_add_it(cluster):
    assert cluster.model.tokenizer.encode("a")[0] == BOS
    cluster.start()

    cluster.batch(1)

    assert {(r["input_ids"][0], r["input_ids"].count(BOS)) for r in cluster.simulator.requests} == {
        (BOS, 1)
    }


def test_a_model_with_no_template_gets_plain_text_and_its_bos(source, model_dir):
    files = load_model_files(str(model_dir))
    files.tokenizer.chat_template = None

    (group,) = groups(source(questions(1), files))

    assert files.decode(group.prompt_ids, special_tokens=True) == "<s>What is 0 + 1?"


def test_text_is_split_as_tokenizer_json_says_whatever_class_the_model_names(model_dir, tmp_path):
    folder = shutil.copytree(model_dir, tmp_path / "model")
    published = Tokenizer.from_file(str(folder / "tokenizer.json"))
    published.normalizer = normalizers.Lowercase()
    published.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')

    assert load_model_files(str(folder)).tokenizer.encode("ABC") == published.encode("abc").ids


def test_a_prompt_of_300_tokens_under_a_limit_of_100_is_skipped_and_counted(cluster):
    rows = questions(4)
    rows[1]["question"] = "x" * 300
    buffer = cluster.start(task(rows=rows, dataset={"max_prompt_tokens": 100}))

    assert rows_of(cluster.batch(1)) == [0, 2]
    assert buffer.status().tasks["sums"].skipped_prompts == 1


@pytest.mark.parametrize("bad_id", [-1, VOCAB_SIZE])
def test_an_id_outside_the_vocabulary_is_refused_with_its_line(source, bad_id):
    with pytest.raises(SetupError, match=f"line 2: token id {bad_id} is outside"):
        source([{"prompt": [5, 6], "label": 1}, {"prompt": [5, bad_id], "label": 1}])


def test_an_id_that_only_the_tokenizer_has_never_reaches_the_engine(cluster, model_dir):
    cluster.model = load_model_files(str(model_dir))
    cluster.model.tokenizer.add_tokens(["<extra>"])
    buffer = cluster.start(task(rows=[{"question": "<extra>"}, {"question": "fine"}]))

    assert rows_of(cluster.batch(1, size=1)) == [1]

    assert "outside the model's vocabulary" in buffer.status().tasks["sums"].last_error
    assert not cluster.simulator.state.crashed.is_set()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b"{oops", "not JSON"),
        (b"[1]", "one JSON object"),
        (b'{"question": "\xff"}', "not UTF-8"),
        (b'{"text": "Hi"}', "no prompt under .* the row has text"),
        (b'{"question": "Hi"}', "needs a label"),
        (b'{"question": "", "answer": 1}', "not empty"),
        (b'{"question": "Hi", "answer": 1, "images": ["a.png"]}', "takes only text"),
        (
            b'{"prompt": [{"role": "user", "content": [{"type": "image"}]}]}',
            "marks 1 images, but it has 0",
        ),
        (b'{"prompt": ["Hi"], "answer": 1}', "role and content"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(source, line, words):
    with pytest.raises(SetupError, match=rf"data\.jsonl, line 3: .*{words}"):
        source(b'{"question": "Hi", "answer": 1}\n\n' + line)


def test_a_dataset_with_no_usable_prompt_is_refused(source):
    with pytest.raises(SetupError, match=r"no usable prompt.*exceed dataset\.max_prompt_tokens"):
        source(questions(3), max_prompt_tokens=5)
    with pytest.raises(SetupError, match="has no rows"):
        source(b"\n")


def test_a_dataset_that_changes_under_the_buffer_is_not_misread(source, tmp_path):
    prompts = source(questions(3))
    write_rows(tmp_path / "data.jsonl", questions(30)[::-1])

    with pytest.raises(SetupError, match="changed while the buffer was running"):
        prompts.draw(Cursor(), 1)


def test_sessions_derive_from_task_seed_epoch_row_and_place(source):
    def sessions(epoch=0, **settings):
        prompts, _ = source(questions(2), **settings).draw(Cursor(epoch), 2)
        return [session for prompt in prompts for session in prompt.session_ids]

    assert sessions() == sessions()
    everything = sessions() + sessions(epoch=1) + sessions(seed=2) + sessions(name="other")
    assert len(set(everything)) == 64
    assert 0 < min(everything) <= max(everything) < 2**53
