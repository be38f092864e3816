"""What every reader offers."""

import ast
import json
import re
from typing import Any, Protocol

Columns = dict[str, Any]

_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
_NUMPY_TEXTS = re.compile(rf"\s*\[(?:(?:{_QUOTED.pattern})\s*)++\]\s*")


class Rows(Protocol):
    def __len__(self) -> int: ...

    def where(self, row: int) -> str:
        """Such as "line 7", counted as an editor does."""

    def read(self, row: int) -> Columns:
        """Raises ValueError, with the cause, for a row that cannot be read."""


def from_cell(cell: str) -> Any:
    """A value in JSON, or as Python or numpy prints it. Other text stays as it is."""
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        try:
            if _NUMPY_TEXTS.fullmatch(cell):  # numpy prints no commas; Python would join the texts.
                return list(map(ast.literal_eval, _QUOTED.findall(cell)))
            return ast.literal_eval(cell.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return cell
