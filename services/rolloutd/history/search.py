"""Finds rollouts by their text. This blocks.

One pass over all the files counts. A second reads only the files that hold the page.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from rolloutd.core import limits
from rolloutd.errors import InvalidRequest, LimitExceeded
from rolloutd.history.reading import TRAIN_STEP, Condition, Reading
from rolloutd.history.store import File
from rolloutd.v1 import buffer_pb2 as pb

_AROUND, _MATCH = 120, 500  # The characters of an excerpt.


@dataclass(frozen=True)
class Search:
    """A rollout matches if its turns have the text and the regex. "" asks for nothing."""

    text: str = ""
    regex: str = ""
    where: Condition = field(default_factory=Condition)
    branch: str = ""

    def __post_init__(self) -> None:
        for name, given in ("text", self.text), ("regex", self.regex), ("branch", self.branch):
            if len(given) > limits.SEARCH_CHARACTERS:
                raise LimitExceeded(f"the {name} is over {limits.SEARCH_CHARACTERS} characters")
            if given.encode(errors="replace").decode() != given:
                raise InvalidRequest(f"the {name} is not valid Unicode")

    def words(self, reading: Reading) -> Condition:
        found = Condition()
        if self.text:
            sql = "contains(response, $text) OR contains(other_turns, $text)"
            found &= Condition(sql, {"text": self.text}, True)
        if self.regex:
            reading.database.check_regex(self.regex)
            sql = "regexp_matches(response, $regex) OR regexp_matches(other_turns, $regex)"
            found &= Condition(sql, {"regex": self.regex}, True)
        return found


def search(reading: Reading, asked: Search, limit: int, offset: int) -> pb.SearchResponse:
    if limit > limits.PAGE_ROWS:
        raise LimitExceeded(f"a page has at most {limits.PAGE_ROWS} rollouts")
    where, words = asked.where & reading.line(asked.branch), asked.words(reading)
    both = where & words

    def read(files: list[File]) -> pb.SearchResponse:
        found, by_file = pb.SearchResponse(), Counter[int]()
        for row in reading.database.select(
            f"""SELECT file, train_step, count(*) AS searched, count_if({words.sql}) AS matches
            FROM stored WHERE {where.sql} GROUP BY ALL""",
            both.parameters,
            files,
        ):
            found.searched_by_step[row["train_step"]] += row["searched"]
            if row["matches"]:
                found.by_step[row["train_step"]] += row["matches"]
                by_file[row["file"]] += row["matches"]
        needed, skipped = [], 0
        for file in files:
            before, found.total = found.total, found.total + by_file[file.number]
            if found.total <= offset:
                skipped = found.total
            elif before < min(found.total, offset + limit) and limit:
                needed.append(file)
        page = {"limit": limit, "offset": offset - skipped}
        for row in _page(reading, asked, both, page, needed):
            found.rollouts.add(**row)
        return found

    found = reading.with_files(read)
    if lost := sum(loss.rollouts for loss in reading.notes().losses):
        found.incomplete = f"{lost} rollouts were lost before they were written"
    return found


def _page(
    reading: Reading, asked: Search, both: Condition, page: dict[str, int], files: list[File]
) -> list[dict[str, Any]]:
    match, start = ("$text", "instr(said, $text)") if asked.text else ("''", "1")
    in_response = f"contains(response, {match})"
    if asked.regex:
        # The matched words may also stand earlier, where an anchor does not let them match.
        match, in_response = "regexp_extract(said, $regex)", "regexp_matches(response, $regex)"
        start = f"if({match} = '', 1, 1 + length(string_split_regex(said, $regex)[1]))"
    return reading.database.select(
        f"""SELECT entry, branch, outcome, train_step AS step, {TRAIN_STEP} AS train_step,
            task_name, "row", group_id, rollout_id, group_status, reward, finish_reason,
            left(response, {limits.FOUND_CHARACTERS}) AS response,
            right(left(said, start - 1), {_AROUND}) AS before,
            left(words, {_MATCH}) AS "match",
            substr(said, start + least(length(words), {_MATCH}), {_AROUND}) AS "after"
        FROM (SELECT *, {match} AS words, {start} AS start FROM (
            SELECT *, if({in_response}, response, other_turns) AS said
            FROM stored WHERE {both.sql} ORDER BY file, place LIMIT $limit OFFSET $offset))
        ORDER BY file, place""",
        {**both.parameters, **page},
        files,
    )
