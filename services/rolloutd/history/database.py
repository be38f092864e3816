"""DuckDB over one history's rollouts. This blocks.

- It can open no other file, writes none, and loads no extension. S3 is read through the store.
- SQL is only ever the program's own text. Whatever a user gave is in the parameters.
"""

import glob
import io
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import duckdb
import fsspec

from rolloutd.errors import InvalidRequest, LimitExceeded, brief
from rolloutd.history.layout import ROLLOUTS
from rolloutd.history.store import File, Store
from rolloutd.system.cores import usable_cores

_SCHEME = "history://"
_THREADS_A_GB = 8


class _Files(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """The files of one query, by name. The newest is a copy, as a run replaces it all the time."""

    protocol, cachable = _SCHEME.removesuffix("://"), False

    def __init__(self, store: Store) -> None:
        super().__init__()
        self._store = store
        self._files: dict[str, File] = {}
        self._newest: tuple[File | None, bytes] = None, b""

    def offer(self, files: Sequence[File]) -> list[str]:
        """Gives their paths for DuckDB, with the newest first."""
        self._files = {file.path.rpartition("/")[2]: file for file in reversed(files)}
        if self._newest[0] != files[-1]:
            self._newest = files[-1], self._store.read(files[-1])
        # DuckDB is quickest with its own reader, but that takes a [ or a * for a pattern.
        is_direct = self._store.is_local and glob.escape(self._store.root) == self._store.root
        return [
            file.path if is_direct and file != files[-1] else _SCHEME + name
            for name, file in self._files.items()
        ]

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        file, (newest, content) = self._files[name := self._strip_protocol(path)], self._newest
        return {"name": name, "type": "file", "size": len(content) if file == newest else file.size}

    def modified(self, path: str) -> datetime:
        return datetime.fromtimestamp(0, UTC)  # Nothing is cached, so nothing depends on it.

    def _open(self, path: str, *_: Any, **__: Any) -> Any:
        file, (newest, content) = self._files[self._strip_protocol(path)], self._newest
        if file == newest:
            return io.BytesIO(content)
        return self._store.filesystem.open_input_file(file.path)


class Database:
    def __init__(self, store: Store, memory_gb: float) -> None:
        self._memory_gb, self._files = memory_gb, _Files(store)
        self._connection = connection = duckdb.connect(
            config={
                "autoinstall_known_extensions": False,
                "autoload_known_extensions": False,
                "python_enable_replacements": False,
                "enable_external_file_cache": False,  # Files change under their names.
                "late_materialization_max_rows": 0,  # It would decode a page's texts twice.
                "temp_directory": "",
                "memory_limit": f"{memory_gb * 1000:.0f}MB",
                "threads": max(1, min(usable_cores(), int(memory_gb * _THREADS_A_GB))),
            }
        )
        connection.register_filesystem(self._files)
        allowed = [_SCHEME, *[f"{store.root}/{ROLLOUTS}"] * store.is_local]
        connection.execute("SET allowed_directories = ?", [allowed])
        connection.execute("SET enable_progress_bar = false")
        connection.execute("SET enable_external_access = false; SET lock_configuration = true")

    def close(self) -> None:
        self._connection.close()

    def check_regex(self, regex: str) -> None:
        if "\\C" in regex.replace("\\\\", ""):
            raise InvalidRequest("the regex has \\C, which may match half of a character")
        try:
            self._connection.execute("SELECT regexp_matches('', ?)", [regex])
        except duckdb.Error as error:
            cause = brief(error).rpartition("Error: ")[2]
            raise InvalidRequest(f"the regex is not one that RE2 takes: {cause}") from None

    def select(
        self, sql: str, parameters: Mapping[str, Any], files: Sequence[File]
    ) -> list[dict[str, Any]]:
        """`sql` reads the table `stored`, which also has each row's `file` and `place` in it.

        Raises OSError if a file cannot be read, as when it was replaced meanwhile.
        """
        if not files:
            return []
        stored = """
            WITH stored AS NOT MATERIALIZED (
                SELECT *, filename[-16:-9]::INTEGER AS file, file_row_number AS place
                FROM read_parquet($files, hive_partitioning = false))"""
        try:
            result = self._connection.execute(
                f"{stored} FROM ({sql})", {**parameters, "files": self._files.offer(files)}
            )
            names = [column[0] for column in result.description]
            return [dict(zip(names, row, strict=True)) for row in result.fetchall()]
        except duckdb.OutOfMemoryException:
            raise LimitExceeded(
                f"the query needs more than {self._memory_gb:g} GB. Narrow it with `where`, or "
                "raise history.search_memory_gb."
            ) from None
        except duckdb.Error as error:
            raise OSError(brief(error)) from None
