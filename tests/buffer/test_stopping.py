"""The buffer is stopped while one of its files is being written."""

import os

import psutil

from tests.support.cluster import outside_group
from tests.support.history import writing_processes
from tests.support.loop import until


def test_an_export_that_is_stuck_on_its_disk_ends_with_the_buffer_and_leaves_no_file(cluster):
    (folder := cluster.folder / "out" / cluster.run).mkdir(parents=True)
    os.mkfifo(folder / ".step-000001.parquet.unfinished")  # Opening it waits for a reader.
    cluster.configure({"name": "outside"}, max_staleness=None)
    cluster.start_buffer(export={"dir": "out"})
    cluster.client.put_groups([outside_group()])
    cluster.client.produce_batch(batch_size=1, train_step=1)
    (writer,) = until(writing_processes)

    cluster.buffers.pop().stop()

    assert not psutil.pid_exists(writer.pid)
    assert not list(folder.glob("step-*"))
