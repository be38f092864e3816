"""What keeping the history costs, in speed and on disk."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np
import redis
from tokenizers import ByteLevelBPETokenizer

import rolloutd
from benchmarks.report import Row, run
from benchmarks.rig import Layout, open_rig
from rolloutd.core.group import write_group
from rolloutd.history.reading import Reading
from rolloutd.history.rows import Stamp
from rolloutd.history.store import Store
from rolloutd.history.writer import write
from rolloutd.v1 import rollout_pb2

_ENGINES, _BATCH_SIZE, _STEPS = 4, 128, 8
_PROMPT_TOKENS, _RESPONSE_TOKENS, _GROUP_SIZE = 150, 1_000, 8
_LARGE_BATCH, _LARGE_STEPS, _WARM_UP, _PHRASE = 600, 7, 4, 5


def speed() -> Iterator[Row]:
    """The engines set the pace, as in a real run. The runs take turns, and medians count."""
    runs = [(_generate(history=False), _generate(history=True)) for _ in range(3)]
    off, on = (median(pair[side][0] for pair in runs) for side in (0, 1))
    name = "Tokens a second, with the history on"
    yield Row(name, f"{on:,.0f}", f"off: {off:,.0f}", 100 * (1 - on / off), 3, "% fewer")
    off, on = (median(pair[side][1] for pair in runs) * 1e6 for side in (0, 1))
    name = "... the CPU a token of the buffer, its writer and Redis"
    yield Row(name, f"{on:.2f} µs", f"off: {off:.2f} µs", on - off, None, " µs more")


def _generate(*, history: bool) -> tuple[float, float]:
    """Gives the tokens a second and the CPU seconds a token, from the first batch to the last."""
    layout = Layout(
        {"max_staleness": None, "strategy": "continuous"},
        prompt_tokens=_PROMPT_TOKENS,
        engines=_ENGINES,
        simulator="--speedup 4",
        history={} if history else None,
    )
    with open_rig(layout) as rig:
        marks = [
            (time.monotonic(), rig.generated_tokens(), rig.cpu_s("buffer") + rig.cpu_s("redis"))
            for _ in rig.buffer.batches(_BATCH_SIZE, last_step=_STEPS)
        ]
        reading = Reading(str(rig.folder / ".rolloutd" / "history" / "default"))
        rig.until(lambda: not history or len(reading.notes().steps) == _STEPS)
        if reading.notes().losses:
            raise RuntimeError("the history did not keep up")
    seconds, tokens, cpu_s = np.subtract(marks[-1], marks[1])
    return tokens / seconds, cpu_s / tokens


def writing() -> Iterator[Row]:
    """The writers' own CPU, for large batches from a producer. A full history has to shrink too."""
    for state, max_gb in ("with room", 20), ("as it passes max_gb", 0.15), ("far past it", 0.02):
        tokens, first_s, all_s = _write_batches({"max_gb": max_gb, "writers": 2})
        name, alone = f"Tokens a CPU-second of the writers, {state}", f"{tokens / first_s:,.0f}"
        yield Row(
            name, f"{tokens / all_s:,.0f}", f"the first: {alone}", all_s / tokens * 1e6, None, " µs"
        )


def _write_batches(settings: dict[str, float]) -> tuple[int, float, float]:
    """Gives the later steps' tokens, and their CPU seconds in the first process and in all."""
    layout = Layout({"max_staleness": None}, history=settings, redis="--appendonly no")
    tokenizer, ids = _manual()
    size, draw = _PROMPT_TOKENS + _GROUP_SIZE * _RESPONSE_TOKENS, np.random.default_rng(0)
    # The manual's phrases in random order compress about as a model's text does.
    starts = draw.integers(len(ids) - _PHRASE, size=(_LARGE_BATCH, size // _PHRASE, 1))
    phrases = ids[starts + np.arange(_PHRASE)].reshape(_LARGE_BATCH, -1)
    groups, marks = [_group(tokenizer, own, draw) for own in phrases], []
    with open_rig(layout) as rig:
        reading = Reading(str(rig.folder / ".rolloutd" / "history" / "default"))
        for step in range(1, _LARGE_STEPS + 1):
            rig.buffer.put_groups(groups)
            rig.buffer.produce_batch(batch_size=_LARGE_BATCH, train_step=step)
            with redis.Redis("127.0.0.1", rig.redis_port) as client:
                rig.until(lambda: not client.exists("rolloutd:{default}:backlog"))
            writers = [p for p in rig.processes("buffer") if ".writing." in p.cmdline()[-1]]
            spent = {p.cmdline()[-1].rpartition(".")[2]: sum(p.cpu_times()[:2]) for p in writers}
            marks.append((spent["process"], sum(sum(p.cpu_times()[:2]) for p in writers)))
        if reading.notes().losses:
            raise RuntimeError("the history did not keep up")
    first_s, all_s = np.subtract(marks[-1], marks[_WARM_UP - 1])
    return (_LARGE_STEPS - _WARM_UP) * _LARGE_BATCH * _GROUP_SIZE * _RESPONSE_TOKENS, first_s, all_s


def disk() -> Iterator[Row]:
    """The simulator's tokens compress far better than a model's, so this uses the manual's text.

    No text comes twice, every logprob has all its bits, and each answer is its whole response.
    """
    (tokenizer, ids), draw = _manual(), np.random.default_rng(0)
    size = _PROMPT_TOKENS + _GROUP_SIZE * _RESPONSE_TOKENS
    made = (
        _group(tokenizer, own, draw) for own in ids[: len(ids) // size * size].reshape(-1, size)
    )
    groups = [rollout_pb2.Group.FromString(b"".join(write_group(one))) for one in made]
    with tempfile.TemporaryDirectory() as folder:
        write(folder, [(Stamp(str(n), "branch", 1), one) for n, one in enumerate(groups)])
        stored = sum(file.size for file in Store(folder).files())
    tokens = len(groups) * _GROUP_SIZE * _RESPONSE_TOKENS
    measured = f"{stored:,} bytes for {tokens:,} tokens"
    yield Row("Disk for a response token", measured, "", stored / tokens, 8, " bytes")


def _manual() -> tuple[ByteLevelBPETokenizer, np.ndarray]:
    pages = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    manual, tokenizer = "".join(page.read_text() for page in pages), ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([manual], show_progress=False)
    return tokenizer, np.array(tokenizer.encode(manual).ids)


def _group(
    tokenizer: ByteLevelBPETokenizer, ids: np.ndarray, draw: np.random.Generator
) -> rolloutd.Group:
    prompt, responses = ids[:_PROMPT_TOKENS], ids[_PROMPT_TOKENS:].reshape(_GROUP_SIZE, -1)
    rollouts = [
        rolloutd.Rollout(
            response_ids=response,
            response=tokenizer.decode(response.tolist()),
            logprobs=-draw.gamma(0.3, 2, len(response)).astype(np.float32),
            model_step=0,
            reward=draw.random(),
        )
        for response in responses
    ]
    messages = [{"role": "user", "content": tokenizer.decode(prompt.tolist())}]
    return rolloutd.Group(prompt_ids=prompt, messages=messages, rollouts=rollouts)


if __name__ == "__main__":
    run(speed, writing, disk)
