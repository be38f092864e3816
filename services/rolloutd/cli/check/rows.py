"""A task's rows as each part of `rolloutd check` reads them, and the lines that it prints."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

from rolloutd.buffer.datasets.layout import Row
from rolloutd.buffer.datasets.omissions import omissions
from rolloutd.buffer.datasets.source import PromptSource
from rolloutd.cli import output
from rolloutd.client.progress import printable
from rolloutd.model.files import ModelFiles

_ENDLESS_ROWS = 1_000  # So many of them are checked.


def spread(numbers: Sequence[int], most: int | None) -> list[int]:
    """At most so many of them, evenly over the whole list."""
    count = min(most or len(numbers), len(numbers))
    return [numbers[place * len(numbers) // count] for place in range(count)]


def some(names: Sequence[str], most: int, between: str = ", ") -> str:
    return between.join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


class Rows:
    def __init__(self, source: PromptSource, most: int | None) -> None:
        """`most` is `--rows`."""
        self.source, self.most = source, most
        self.task, self.where = source.maker.task, source.files.where
        is_endless = self.task.dataset.is_endless
        self.numbers = range(most or _ENDLESS_ROWS if is_endless else len(source.files))

    def read(self, number: int) -> Row:
        return self.source.check_row(number, tokenize=False)[0]

    def say(self, text: str) -> None:
        print(printable(f"task {self.task.name}: {text}"))

    def warn(self, text: str, where: str = "", *, kind: str = "warning") -> None:
        place = f" ({where})" if where else ""
        lines = f"{kind}: task {self.task.name}{place}: {text}".strip().split("\n")
        print("\n  | ".join(map(printable, lines)))

    def check_prompts(self, model: ModelFiles, show: int) -> Iterator[tuple[int, Row]]:
        """Gives each row whose prompt fits, and at the end reports on all of them."""
        maker, checked = self.source.maker, self.numbers[: self.most]
        lengths: list[int] = []
        first: list[tuple[int, list[int], object]] = []
        warnings: dict[str, list[int]] = defaultdict(list)  # The rows, by text.
        with output.progress_bar() as bar:
            for number in bar.track(checked, description=f"checking {self.task.name}"):
                row, ids = self.source.check_row(number, tokenize=True)
                for omission in omissions(row, self.task, maker.renderer):
                    warnings[omission].append(number)
                if ids:
                    lengths.append(len(ids))
                    first += [(number, ids, row.label)] * (len(first) < show)
                    yield number, row
        count = len(checked)
        summary = f"{len(self.numbers)} rows" + f" ({count} checked)" * (checked != self.numbers)
        summary += f", {count - len(lengths)} too long"
        if lengths:
            summary += f"; prompts have {min(lengths)} to {max(lengths)} tokens"
            summary += f", {fmean(lengths):.0f} on average"
        self.say(summary)
        for number, ids, label in first:
            print(f"\n  row {number}, {len(ids)} tokens, label {label!r:.200}")
            for line in model.decode(ids, special_tokens=True).split("\n"):
                print(f"  | {printable(line)}")
        print()
        for text, numbers in sorted(warnings.items()):
            self.warn(text, f"{len(numbers)} of {count} rows, first {self.where(numbers[0])}")
