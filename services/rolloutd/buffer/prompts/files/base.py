"""What every reader offers."""

from typing import Any, Protocol

Columns = dict[str, Any]


class Rows(Protocol):
    def __len__(self) -> int: ...

    def where(self, row: int) -> str:
        """Such as "line 7", counted as an editor does."""

    def read(self, row: int) -> Columns:
        """Raises ValueError, with the cause, for a row that cannot be read."""
