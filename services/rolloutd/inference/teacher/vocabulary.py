"""Whether a teacher reads each of the student's ids as the student does.

The teacher's own server decodes the ids, so its files need not be on this machine. A teacher may
know more ids than the student.
"""

import asyncio
from collections.abc import Awaitable, Callable

from rolloutd.inference.engines.base import EngineError, Refused
from rolloutd.model.files import ModelFiles

Decode = Callable[[list[list[int]]], Awaitable[list[str]]]

_IDS_PER_TEXT = 256


class OtherVocabulary(EngineError):
    def __init__(self, evidence: str) -> None:
        super().__init__(f"it has another vocabulary than the run's model: {evidence}")


async def check_vocabulary(student: ModelFiles, decode: Decode) -> None:
    """Raises `OtherVocabulary`, or any error of `decode`."""
    try:
        await decode([[student.vocab_size - 1]])  # Scoring an id that it lacks could kill it.
    except Refused as refusal:
        raise OtherVocabulary(str(refusal)) from None
    ids = await asyncio.to_thread(_ids_of, student)
    runs = [ids[start : start + _IDS_PER_TEXT] for start in range(0, len(ids), _IDS_PER_TEXT)]
    if found := await _first_difference(student, decode, runs):
        singles = [[token] for token in found[0]]
        run, ours, theirs = await _first_difference(student, decode, singles) or found
        raise OtherVocabulary(f"id {run[0]} is {theirs!r:.80} there and {ours!r:.80} here")


def _ids_of(student: ModelFiles) -> list[int]:
    return sorted(i for i in student.tokenizer.get_vocab().values() if i < student.vocab_size)


async def _first_difference(
    student: ModelFiles, decode: Decode, runs: list[list[int]]
) -> tuple[list[int], str, str] | None:
    """Spaces do not count, as some tokenizers tidy them up when they decode."""
    texts = await asyncio.to_thread(lambda: [student.decode(r, special_tokens=True) for r in runs])
    for run, ours, theirs in zip(runs, texts, await decode(runs), strict=True):
        if ours.replace(" ", "") != theirs.replace(" ", ""):
            return run, ours, theirs
    return None
