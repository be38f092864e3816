"""Rows with images, as people save them."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from rolloutd.buffer.state.records import Cursor
from rolloutd.core import images, limits
from rolloutd.core.group import read_group
from rolloutd.errors import SetupError
from rolloutd.v1.rollout_pb2 import Group
from tests.buffer.datasets.reading import open_source
from tests.support.cluster import write_rows
from tests.support.vision import picture, uri, url_part

WIDE, PHOTO = picture(1, (32, 12)), picture(2, kind="JPEG")
TEXT = {"type": "text", "text": "Same?"}


def user(content, **more):
    return [{"role": "user", "content": content, **more}]


CELLS = [{"bytes": WIDE, "path": "gone.png"}, {"bytes": None, "path": "b.jpg"}]
LAYOUTS = {
    "verl": {"prompt": user("<image><image>Same?"), "images": CELLS},
    "bare bytes": {"problem": "<image><image>Same?", "images": [WIDE, PHOTO]},
    "paths": {"question": "<image><image>Same?", "images": ["pictures/a.png", "b.jpg"]},
    "no marks": {"question": "Same?", "Images": [uri(WIDE), "file://b.jpg"]},
    "OpenAI": {"messages": user([url_part(WIDE), url_part(PHOTO), TEXT])},
    "TRL": {"prompt": user([{"type": "image"}, {"type": "image"}, TEXT]), "images": CELLS},
    "parts with paths": {
        "prompt": user([{"type": "image", "image": "pictures/a.png"}, {"type": "image"}, TEXT]),
        "image": CELLS[1],
    },
    "Ollama": {"messages": user("Same?", images=["pictures/a.png", "b.jpg"])},
}


def first_prompt(folder, model, *rows):
    (folder / "pictures").mkdir()
    (folder / "pictures" / "a.png").write_bytes(WIDE)
    (folder / "b.jpg").write_bytes(PHOTO)
    try:
        path = write_rows(folder / "rows.jsonl", rows)
    except TypeError:  # It has bytes.
        pq.write_table(pa.Table.from_pylist(list(rows)), path := folder / "rows.parquet")
    prompts, _ = open_source(path, model).draw(Cursor(), len(rows))
    return prompts[-1]


@pytest.mark.parametrize("row", LAYOUTS.values(), ids=LAYOUTS)
def test_every_layout_gives_the_processors_own_tokens(tmp_path, seeing, processor, row):
    group = read_group(Group.FromString(first_prompt(tmp_path, seeing, row).payload))

    text = "<s>user: <image><image>Same?\nassistant:"
    pixels = [images.decode(WIDE), images.decode(PHOTO)]
    expected = processor(text=[text], images=[pixels], add_special_tokens=False)["input_ids"][0]
    assert (group.prompt_ids.tolist(), group.images) == (expected, [WIDE, PHOTO])
    named = [{"type": "image", "digest": images.digest_of(one)} for one in (WIDE, PHOTO)]
    assert (group.messages, group.metadata) == (user([*named, TEXT]), {})


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        ("nowhere.png", "there is no image file .*nowhere.png"),
        ("pictures", "there is no image file"),
        ("rows.jsonl", "the image rows.jsonl cannot be used: it is damaged, or none of PNG"),
        (uri(PHOTO[:-300]), "image 1 cannot be used: it is damaged"),
        (uri(picture(3, (60, 60))), "more than 2000 pixels"),
        (uri(PHOTO + bytes(20_000)), "over the limit of 20000 bytes"),
        ("https://127.0.0.1:1/a.png", "no URL is fetched"),
    ],
    ids=lambda value: value[:30],
)
def test_a_picture_that_cannot_be_used_names_its_row(tmp_path, seeing, monkeypatch, image, cause):
    monkeypatch.setattr(limits, "IMAGE_PIXELS", 2000)
    monkeypatch.setattr(limits, "IMAGE_BYTES", 20_000)
    rows = ({"question": "Q", "image": own} for own in ("b.jpg", image))

    with pytest.raises(ValueError, match=f"rows.jsonl, line 2: .*{cause}"):
        raise ValueError(first_prompt(tmp_path, seeing, *rows).error)


def test_too_many_pixels_are_refused_before_any_is_decoded(monkeypatch):
    monkeypatch.setattr(limits, "IMAGE_PIXELS", 100)
    monkeypatch.delattr(Image.Image, "convert")

    with pytest.raises(ValueError, match="more than 100 pixels"):
        images.decode(WIDE)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"question": "<image><image>", "image": "b.jpg"}, "marks 2 images, but it has 1"),
        ({"prompt": user([{"type": "image"}])}, "marks 1 images, but it has 0"),
        ({"prompt": [5, 6], "image": "b.jpg"}, "must be text or messages"),
        ({"question": "Q", "images": ["b.jpg"] * 257}, "over the limit of 256"),
        ({"question": "Q", "videos": ["a.mp4"]}, "the row has 'videos'"),
    ],
    ids=lambda value: json.dumps(value)[:30],
)
def test_a_row_whose_images_do_not_fit_is_refused_at_the_start(tmp_path, seeing, row, cause):
    with pytest.raises(SetupError, match=f"line 1: .*{cause}"):
        first_prompt(tmp_path, seeing, row)


def test_a_model_of_text_refuses_an_image(tmp_path, model):
    with pytest.raises(SetupError, match="the model takes only text"):
        first_prompt(tmp_path, model, LAYOUTS["paths"])
