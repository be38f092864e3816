"""What a check finds."""

from dataclasses import dataclass
from typing import Literal

Result = Literal["ok", "failed", "skipped"]


@dataclass(frozen=True)
class Finding:
    check: str
    result: Result
    detail: str
    remedy: str = ""
    seconds: float = 0.0


class Failed(Exception):
    """A check has seen something wrong."""

    def __init__(self, detail: str, remedy: str = "") -> None:
        """Without a `remedy`, the check's usual one applies."""
        super().__init__(detail)
        self.remedy = remedy


class Skipped(Exception):
    """A check cannot run here."""
