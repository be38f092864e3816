"""Saves rows in a file, and reads them as the buffer does. It runs on earlier versions too."""

import pyarrow as pa
import pyarrow.parquet as pq

from rolloutd.buffer.datasets.source import PromptSource
from rolloutd.buffer.state.records import Cursor
from rolloutd.config import Config
from rolloutd.core.group import read_group
from rolloutd.v1.rollout_pb2 import Group
from tests.support.cluster import write_rows


def save(path, rows):
    if path.suffix != ".parquet":
        return write_rows(path, rows)
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


def open_source(path, model, judge="none", **settings):
    spec = {"dataset": {"path": path, "shuffle": False} | settings, "judge": judge}
    config = Config(model="m", tasks=[spec])
    return PromptSource(config.tasks[0], model, config)


def groups_of(source):
    prompts, _ = source.draw(Cursor(), 1000)
    assert [prompt.error for prompt in prompts if prompt.error] == []
    return [read_group(Group.FromString(prompt.payload)) for prompt in prompts]


def reading_of(group, model):
    text = model.decode(group.prompt_ids.tolist(), special_tokens=True)
    return {"text": text, "messages": group.messages, "label": group.label}
