"""What keeping the history costs, in speed and on disk."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np
from tokenizers import ByteLevelBPETokenizer

import rolloutd
from benchmarks.report import Row, run
from benchmarks.rig import Layout, open_rig
from rolloutd.core.group import write_group
from rolloutd.history.rows import Stamp
from rolloutd.history.store import Store
from rolloutd.history.writer import write
from rolloutd.v1 import rollout_pb2

_ENGINES, _BATCH_SIZE, _STEPS = 4, 128, 8
_PROMPT_TOKENS, _RESPONSE_TOKENS, _GROUP_SIZE = 150, 1_000, 8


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
        history=history,
    )
    with open_rig(layout) as rig:
        marks = [
            (time.monotonic(), rig.generated_tokens(), rig.cpu_s("buffer") + rig.cpu_s("redis"))
            for _ in rig.buffer.batches(_BATCH_SIZE, last_step=_STEPS)
        ]
        store = Store(rig.folder / ".rolloutd" / "history" / "default")
        rig.until(lambda: not history or len(store.notes().steps) == _STEPS)
        if store.notes().losses:
            raise RuntimeError("the history did not keep up")
    seconds, tokens, cpu_s = np.subtract(marks[-1], marks[1])
    return tokens / seconds, cpu_s / tokens


def disk() -> Iterator[Row]:
    """The simulator's tokens compress far better than a model's, so this uses the manual's text.

    No text comes twice, every logprob has all its bits, and each answer is its whole response.
    """
    manual = "".join(
        p.read_text() for p in sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    )
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([manual], show_progress=False)
    ids, draw = np.array(tokenizer.encode(manual).ids), np.random.default_rng(0)

    def group(own: np.ndarray) -> rollout_pb2.Group:
        prompt, responses = own[:_PROMPT_TOKENS], own[_PROMPT_TOKENS:].reshape(_GROUP_SIZE, -1)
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
        made = rolloutd.Group(prompt_ids=prompt, messages=messages, rollouts=rollouts)
        return rollout_pb2.Group.FromString(b"".join(write_group(made)))

    size = _PROMPT_TOKENS + _GROUP_SIZE * _RESPONSE_TOKENS
    groups = list(map(group, ids[: len(ids) // size * size].reshape(-1, size)))
    with tempfile.TemporaryDirectory() as folder:
        write(folder, [(Stamp(str(n), "branch", 1), one) for n, one in enumerate(groups)])
        stored = sum(file.size for file in Store(folder).files())
    tokens = len(groups) * _GROUP_SIZE * _RESPONSE_TOKENS
    measured = f"{stored:,} bytes for {tokens:,} tokens"
    yield Row("Disk for a response token", measured, "", stored / tokens, 8, " bytes")


if __name__ == "__main__":
    run(speed, disk)
