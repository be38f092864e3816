"""The buffer is stopped while a thread writes one of its files."""

import asyncio
import contextlib
import threading

import pytest

from rolloutd.buffer.operations import exporter
from tests.support.cluster import outside_group
from tests.support.loop import until


@pytest.mark.parametrize("closing_fails", [False, True])
def test_an_export_ends_its_write_before_its_file_closes(cluster, monkeypatch, closing_fails):
    events, may_go_on = [], threading.Event()

    def write(_groups):
        events.append("writing")
        may_go_on.wait(20)
        events.append("written")

    @contextlib.contextmanager
    def open_slow_file(_path):
        try:
            yield write
        finally:
            events.append("closed")
            if closing_fails:
                raise OSError("the disk is full")

    def exporter_is_cancelled():
        tasks = asyncio.all_tasks()
        return any(t.cancelling() for t in tasks if t.get_coro().__name__ == "export_batches")

    monkeypatch.setattr(exporter, "open_trajectories", open_slow_file)
    monkeypatch.setattr(exporter, "RETRY_S", 0)
    cluster.configure({"name": "outside"}, max_staleness=None)
    cluster.start_buffer(export={"dir": str(cluster.folder / "out")})
    cluster.client.put_groups([outside_group()])
    cluster.client.produce_batch(batch_size=1, train_step=1)
    until(lambda: events)

    stopping = cluster.threads.submit(cluster.buffers.pop().stop)
    until(lambda: "closed" in events or cluster.loop.call(exporter_is_cancelled))
    may_go_on.set()

    stopping.result()
    assert events == ["writing", "written", "closed"]
