"""A draw gives the same prompts, errors and warnings with the second process as without it."""

import psutil

from rolloutd.buffer.datasets import maker_process, source
from rolloutd.buffer.state.records import Cursor
from tests.buffer.datasets.reading import open_source, save
from tests.support.cluster import questions
from tests.support.loop import until


def test_the_process_changes_no_draw_and_may_die(tmp_path, model, monkeypatch, caplog):
    monkeypatch.setattr(source, "CHECKED_AT_START", 1)
    rows = questions(300)
    rows[210] = {"question": "long " * 100}
    rows[211] = {"no": "prompt"}
    rows[212] |= {"context": "It is left out of the prompt."}
    path, start = save(tmp_path / "rows.jsonl", rows), Cursor(position=200)
    alone = open_source(path, model, max_prompt_tokens=200)
    expected, warnings = alone.draw(start, 20), list(caplog.messages)
    later = alone.draw(expected[1], 20)
    assert (expected[1].skipped, len(warnings)) == (1, 3)

    monkeypatch.setattr(maker_process, "_BUSY_S", 0)
    helped = open_source(path, model, max_prompt_tokens=200)

    def is_ready():
        with helped.process.making([((0, 0), rows[0], None)]):
            return helped.process.made

    until(is_ready, timeout=100)
    made_here, make = [], helped.maker.read
    monkeypatch.setattr(helped.maker, "read", lambda *row: made_here.append(row[0]) or make(*row))
    caplog.clear()

    assert (helped.draw(start, 20), caplog.messages) == (expected, warnings)
    assert made_here == [*rows[210:213], rows[220]]  # The last takes the skipped row's place.

    (child,) = (p for p in psutil.Process().children() if maker_process.__name__ in p.cmdline())
    child.kill()

    assert helped.draw(expected[1], 20) == later
    assert "the leader alone makes the prompts" in caplog.messages[-1]
    assert not child.is_running()
