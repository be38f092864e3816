"""Takes the leader's jobs, and writes the files. Its helpers encode those of a large job."""

from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import msgspec

from rolloutd.buffer.rules import history
from rolloutd.buffer.store import codec
from rolloutd.buffer.writing.helpers import Helpers, attempt
from rolloutd.buffer.writing.jobs import Connect, Job, Reply, WriteExport, WriteHistory
from rolloutd.buffer.writing.source import Lost, prepare_part, source_of
from rolloutd.core.group import read_group
from rolloutd.formats.trajectories import open_trajectories
from rolloutd.history.store import Store
from rolloutd.history.writer import Prepared, Writer
from rolloutd.system.helper import serve

_EXPORTED_BYTES, _EXPORTED_GROUPS = 8 << 20, 500  # At a time.

_helpers = cache(Helpers)


class Process:
    def __init__(self, settings: Connect) -> None:
        self._settings, self._source = settings, source_of(settings)
        self._writer: Writer | None = None

    def export(self, job: WriteExport) -> Reply:
        with open_trajectories(Path(job.path)) as write:
            for part in codec.in_parts(job.groups, _EXPORTED_BYTES, _EXPORTED_GROUPS):
                write(
                    read_group(
                        codec.assemble(
                            one, pieces, job.train_step, job.trainable_from.get(one.task_name, 0)
                        )
                    )
                    for one, pieces in zip(part, self._source.pieces(part), strict=True)
                )
            self._source.check_lease()
        return Reply()

    def keep(self, job: WriteHistory) -> Reply:
        helpers, lost = _helpers(job.writers), Lost()
        writer, self._writer = self._writer, None  # After an error, it may have the files wrong.
        writer = writer or Writer(Store(job.location, self._source.check_lease), job.max_bytes)
        entries = self._source.entries(job.entries)
        parts = list(history.in_parts(entries, job.part_bytes))
        size = sum(one.ended.group.size for one in entries if one.ended)
        names = [[one.name for one in part] for part in parts]
        plans = writer.plans(names, large_bytes=size if size >= job.part_bytes else 0)

        def prepared() -> Iterator[Prepared]:
            work = list(zip(parts, plans, strict=True))
            for rows, unread in helpers.map(partial(prepare_part, self._settings), work):
                lost.update(unread)
                yield rows

        writer.add_rows(prepared())
        writer.add_notes([note for one in entries if (note := one.note or lost.get(one.name))])
        writer.keep_within_bound(helpers.map)
        self._writer = writer
        return Reply(
            written=[entry.name for entry in entries],
            lost_rollouts=sum(loss.rollouts for loss in lost.values()),
            why_lost=next((loss.reason for loss in lost.values()), ""),
            growing_bytes=writer.growing_bytes,
        )


_process = cache(Process)


def _do(settings: Connect, encoded: bytes) -> Reply:
    job, process = msgspec.json.Decoder(Job).decode(encoded), _process(settings)
    return process.keep(job) if isinstance(job, WriteHistory) else process.export(job)


if __name__ == "__main__":
    serve(partial(attempt, _do))
