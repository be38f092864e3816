"""CSV with a header, and commas, semicolons, tabs or bars between its cells."""

import csv
import io
import re
from array import array
from collections.abc import Iterable
from itertools import islice
from typing import Any

from rolloutd.buffer.datasets.files.base import Columns, from_cell
from rolloutd.buffer.datasets.files.text import Lines

# A table has no nested values, so tools write these columns as JSON, or as Python prints them.
_NESTED_COLUMNS = ("prompt", "messages", "reward_model", "extra_info", "tools")
_LOOKS_NESTED = re.compile(r"""\s*(\[\s*)?\{\s*["']""")

csv.field_size_limit(1 << 30)


class CsvRows:
    def __init__(self, lines: Lines) -> None:
        self._lines = lines
        self._starts, self._ends = array("q"), array("q")
        first, self._delimiter = _delimiter(lines)
        reader = self._reader(islice(lines, first, None))
        start = first
        try:
            for cells in reader:
                if "".join(cells).strip(" \t\x1a"):
                    self._starts.append(start)
                    self._ends.append(first + reader.line_num)
                start = first + reader.line_num
        except csv.Error as error:
            raise ValueError(
                f"line {start + 1}: not valid CSV ({error}); check its quotes"
            ) from None
        self._header = [name.strip() for name in self._cells(0)] if self._starts else []
        for name in filter(None, self._header):
            if self._header.count(name) > 1:
                raise ValueError(f"{self.where(-1)}: two columns are named {name!r}")

    def __len__(self) -> int:
        return max(0, len(self._starts) - 1)

    def where(self, row: int) -> str:
        return f"line {self._starts[row + 1] + 1}"

    def read(self, row: int) -> Columns:
        cells, header = self._cells(row + 1), self._header
        if [cell.strip() for cell in cells] == header:
            raise ValueError("it repeats the header")
        if any(cells[len(header) :]):
            raise ValueError(
                f"it has {len(cells)} cells, but the header ({self.where(-1)}) has {len(header)}. "
                f"The header must come first, and a cell with '{self._delimiter}' needs quotes."
            )
        return {name: _value(name, cell) for name, cell in zip(header, cells, strict=False) if name}

    def _cells(self, record: int) -> list[str]:
        text = self._lines.read(self._starts[record], self._ends[record])
        cells: list[str] = next(self._reader(io.StringIO(text.replace("\r\n", "\n"))))
        return cells

    def _reader(self, lines: Iterable[str]) -> Any:
        return csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True, strict=True)


def _delimiter(lines: Lines) -> tuple[int, str]:
    """Gives the number of the table's first line too, since Excel may put `sep=;` before it.

    `csv.Sniffer` would refuse a single column, and split `question;time (min, s)` at its comma.
    """
    for number, line in enumerate(lines):
        if named := re.fullmatch(r"sep=(.)", line.strip("\r\n")):
            return number + 1, named[1]
        if line.strip():
            return number, max(",;\t|", key=re.sub(r'"[^"]*"', "", line).count)
    return 0, ","


def _value(name: str, cell: str) -> Any:
    if name.lower() not in _NESTED_COLUMNS or not _LOOKS_NESTED.match(cell):
        return cell or None
    if isinstance(value := from_cell(cell), str):
        raise ValueError(f"its {name} starts like JSON, but is not")
    return value
