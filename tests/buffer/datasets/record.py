"""Records what the reader makes, in a new folder: python -m tests.buffer.datasets.record FOLDER

Run it for each released `READER_VERSION`, with Redis 7.0 on PATH, as for `tests.formats.record`.
"""

import contextlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import redis

from rolloutd.errors import SetupError
from rolloutd.model.files import load_model_files
from tests.buffer.datasets.layouts import LAYOUTS, TOOL_ROWS, called, tool
from tests.buffer.datasets.reading import groups_of, open_source, reading_of, save
from tests.buffer.datasets.runs import RUNS, configure
from tests.support.cluster import Cluster, free_port
from tests.support.loop import Loop
from tests.support.models import write_model

WORK = Path("/tmp/rolloutd-reader")  # Its name ends up in the files.


def files():
    """Each has a name, its rows and its settings."""
    for name, layout in LAYOUTS.items():
        for suffix in ".jsonl", ".parquet":
            yield name + suffix, [layout.row], layout.settings
    for suffix in ".jsonl", ".parquet":
        yield "tools" + suffix, TOOL_ROWS, {}
        yield "one tool" + suffix, TOOL_ROWS[:1], {}
        yield "arguments as text" + suffix, [{"prompt": called('{"n": 3}')}], {}
    for name, schema in {
        "null parameter": tool("f", n=None),
        "null default": tool("f", n={"default": None}),
        "tool as text": json.dumps(tool("f")),
    }.items():
        yield f"{name}.jsonl", [{"prompt": "Q", "tools": [schema]}], {}
    for name, text in {"own bos": "<s>Q", "no bos": "Q"}.items():
        yield f"{name}.jsonl", [{"prompt": text}], {"apply_chat_template": False}


def record_rows(model, out):
    lines = []
    for name, rows, settings in files():
        try:
            groups = groups_of(open_source(save(WORK / name, rows), model, **settings))
        except (SetupError, ValueError):  # No run can have begun on this file.
            continue
        read = [reading_of(group, model) | {"metadata": group.metadata} for group in groups]
        lines.append(json.dumps({"name": name, "rows": rows, "settings": settings, "read": read}))
    (out / "rows.jsonl").write_text("\n".join(lines) + "\n")


def record_run(cluster, name, out):
    configure(cluster, name)
    cluster.start_buffer()
    cluster.start_inference(cluster.add_simulator())
    cluster.batch(1)
    shutil.copytree(cluster.client.save(name).path, out / "checkpoints" / name)


def main(out):
    WORK.mkdir()
    port, folder = free_port(), write_model(WORK / "model")
    url, model = f"redis://127.0.0.1:{port}", load_model_files(str(folder))
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, cwd=WORK, stdout=subprocess.DEVNULL) as server:
        try:
            record_rows(model, out)
            for name in RUNS:
                with contextlib.closing(Cluster(Loop(), WORK, url, folder, model)) as cluster:
                    record_run(cluster, name, out)
            with redis.Redis.from_url(url) as store:
                store.save()
            shutil.copy(WORK / "dump.rdb", out)
        finally:
            server.terminate()
            shutil.rmtree(WORK)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
