"""Reads a history as a user would, and finds the process that writes it."""

import pyarrow.parquet as pq
import redis

from rolloutd.history.reading import Reading
from rolloutd.history.store import Store
from tests.support.loop import until
from tests.support.processes import descendants


def writing_processes(module="process"):
    words = ["-P", "-m", f"rolloutd.buffer.writing.{module}"]
    return descendants(lambda one: one.cmdline()[1:] == words)


def rows_in(location, *columns):
    store = Store(location)
    options = {"columns": list(columns) or None, "filesystem": store.filesystem}
    tables = (pq.read_table(file.path, **options) for file in store.files())
    return [row for table in tables for row in table.to_pylist()]


def settled(cluster):
    """Waits until the run's backlog is written, and gives the history's rows and notes."""
    with redis.Redis.from_url(cluster.redis_url) as client:
        until(lambda: not client.exists(f"rolloutd:{{{cluster.run}}}:backlog"), 60)
    location = cluster.config().history_location
    return rows_in(location), Reading(location).notes()
