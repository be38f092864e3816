"""`rolloutd generate`: one pass over the datasets, with this command in the trainer's place.

The run and a marker of what is written live in a folder beside the output.
"""

import asyncio
import io
import json
import logging
import os
import shutil
import sys
import warnings
import zlib
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any

import typer

from rolloutd.cli import output
from rolloutd.cli.running import ConfigFile, run_until_signal
from rolloutd.client import Client
from rolloutd.config import Config, load_config
from rolloutd.config.fingerprint import digest
from rolloutd.config.production import OnePassProduction, TaskProduction
from rolloutd.config.services import Buffer, Checkpoints
from rolloutd.config.task import Dataset, Task, UntilPassed
from rolloutd.core import limits, rewards
from rolloutd.core.group import Group
from rolloutd.errors import Conflict, DatasetExhausted, Error, InvalidRequest, SetupError
from rolloutd.model.files import load_model_files
from rolloutd.system.aio import run_together
from rolloutd.system.disk import write_whole

_BATCH_SIZE, _BUFFERED_BATCHES = 16, 256  # Results reach the file soon, and the fleet stays full.


@dataclass
class Marker:
    batches: int = 0
    size: int = 0  # Of the output, in bytes, after those batches.
    counts: dict[str, int] = field(default_factory=dict)
    finished: bool = False
    checksum: int | None = None  # The CRC-32 of those bytes, if it is known.
    inputs: str = ""  # A digest of the tasks and their files, once it has finished.
    goal: str = ""  # The options that ask for passing answers, if any do.
    short_rows: int = 0  # Those that lack them.


def generate(
    path: ConfigFile,
    out: Annotated[Path, typer.Option(help="A .jsonl file, with one line for each rollout.")],
    passes: Annotated[
        int | None,
        typer.Option(min=1, help="Add group_size answers to a row until so many of them pass."),
    ] = None,
    max_rollouts: Annotated[
        int, typer.Option(min=1, max=limits.GROUP_SIZE, help="With --passes: the most for a row.")
    ] = 64,
) -> None:
    """Answer every prompt once, with no trainer. Run it again to go on after an interruption."""
    config, state = load_config(path), out.absolute().with_name(f"{out.name}.state")
    if out.suffix != ".jsonl":
        raise InvalidRequest(f"{out} must end in .jsonl")
    try:
        config = _one_pass(config, state)
        if passes:
            tasks = tuple(_until_passed(task, passes, max_rollouts) for task in config.tasks)
            config = config.replaced(tasks=tasks)
        goal = f"--passes {passes} --max-rollouts {max_rollouts}" if passes else ""
        marker = _open_marker(out, state, goal)
        if not marker.finished:
            run_until_signal(_run(config, out, marker), config.log_format, logging.WARNING)
        if marker.finished:
            _check_inputs(config, out, marker)
    except OSError as error:
        raise Error(f"cannot write {error.filename or out}: {error.strerror}") from None
    counts = ", ".join(f"{count} {status}" for status, count in sorted(marker.counts.items()))
    if not marker.finished:
        raise Error(f"stopped after {counts or 'no'} groups; run the same command to go on")
    shutil.rmtree(state / "redis", ignore_errors=True)
    print(f"{out} is complete. Groups: {counts}")
    if passes:
        print(f"Rows with fewer than {passes} passing answers: {marker.short_rows}")


def _until_passed(task: Task, passes: int, most: int) -> Task:
    if task.judge.is_none:
        raise SetupError(f"--passes needs rewards, and task {task.name} has no judge")
    if passes > most:
        raise InvalidRequest(f"--passes {passes} exceeds --max-rollouts {most}")
    own: dict[str, Any] = {"group_size": most, "round_size": task.group_size, "passes": passes}
    return UntilPassed.model_construct(task.model_fields_set, **dict(task) | own)


def _one_pass(config: Config, state: Path) -> Config:
    """The config without what serves a trainer, and with a run of its own in `state`."""
    every_row = {"epochs": 1, "shuffle": False, "sampler": Dataset().sampler}

    def once(task: Task) -> Task:
        if task.dataset.is_endless:
            raise SetupError(f"the generator of task {task.name} has no end; set dataset.rows")
        own = {"dataset": task.dataset.model_copy(update=every_row), "production": TaskProduction()}
        return task.model_copy(update=own | {"pilot_size": None, "weight": task.weight or 1.0})

    if not (tasks := tuple(once(task) for task in config.tasks if task.has_dataset)):
        raise SetupError("no task has a dataset")
    production = OnePassProduction(
        strategy="continuous",
        over_sample_threshold=0,
        max_staleness=None,
        replay_policy="fifo",
        max_buffered_batches=_BUFFERED_BATCHES,
        **config.production.model_dump(
            include={"stall_timeout_s", "lease_s", "max_rejected_streak"}
        ),
    )
    alone = dict.fromkeys(("redis_url", "tls", "history", "export", "read_token"))
    return config.replaced(
        **alone,
        state_dir=state,
        checkpoints=Checkpoints(),
        buffer=Buffer(grpc_port=0, http_port=0),
        inference=config.inference.model_copy(update={"http_port": None, "start_released": False}),
        production=production,
        tasks=tasks,
        eval_tasks=(),
    )


async def _run(config: Config, out: Path, marker: Marker) -> None:
    from rolloutd.buffer.service import open_buffer
    from rolloutd.inference.service import run_inference

    model = await asyncio.to_thread(load_model_files, config.model, config.trust_remote_code)
    async with open_buffer(config, model) as service:
        token = config.token.get_secret_value() if config.token else ""
        buffer = Client(service.grpc_address, token, progress=False)

        async def write() -> None:
            with buffer:  # Closing it ends the thread's call.
                await asyncio.to_thread(_write, buffer, out, config, marker, service.rows)

        await run_together(
            service.run(), run_inference(config, model, service.grpc_address), write()
        )


def _write(buffer: Client, out: Path, config: Config, marker: Marker, rows: int) -> None:
    from rolloutd.formats.trajectories import write_jsonl

    state = config.state_dir
    warnings.filterwarnings("ignore", "step .* is a replay")  # It was taken, but not yet written.
    warnings.showwarning = lambda text, *_, **__: print(f"warning: {text}", file=sys.stderr)
    with out.open("ab") as file, output.progress_bar() as bar:
        _cut_after(out, marker.size, state)
        progress = bar.add_task(
            "generating groups", total=rows, completed=sum(marker.counts.values())
        )
        while not marker.finished:
            try:
                batch = buffer.produce_batch(batch_size=_BATCH_SIZE, train_step=marker.batches + 1)
            except DatasetExhausted:
                marker.finished = True
            except Conflict as conflict:
                cause = str(conflict).partition(". ")[0]
                raise Conflict(f"{cause}. Put it back, or delete {out} to begin again.") from None
            else:
                statuses = Counter(map(_settle_status, batch.groups))
                write_jsonl(lines := io.BytesIO(), batch.groups)
                file.write(lines.getbuffer())
                file.flush()
                os.fsync(file.fileno())
                marker.batches, marker.size = batch.train_step, os.fstat(file.fileno()).st_size
                marker.checksum = zlib.crc32(lines.getbuffer(), marker.checksum or 0)
                marker.counts = dict(statuses + Counter(marker.counts))
                marker.short_rows += sum(_is_short(group, config) for group in batch.groups)
                bar.advance(progress, len(batch.groups))
            _save_marker(state, marker)


def _settle_status(group: Group) -> str:
    """In this run, batches hold rejected groups too. Only their rollouts tell."""
    own = {rollout.status for rollout in group.rollouts}
    group.status = next((status for status in ("failed", "filtered") if status in own), "completed")
    return group.status


def _is_short(group: Group, config: Config) -> bool:
    task = config.task_by_name[group.task_name]
    scores = ((one.reward, one.reward_parts) for one in group.rollouts if one.reward is not None)
    passed = rewards.count_passes(scores, task.pass_reward)
    return isinstance(task, UntilPassed) and passed < task.passes


def _open_marker(out: Path, state: Path, goal: str) -> Marker:
    saved = state / "marker.json"
    if not out.exists():
        if saved.exists():
            shutil.rmtree(state)
        state.mkdir(exist_ok=True)
        _save_marker(state, Marker(goal=goal))
        out.touch()  # Otherwise a second command would take this one's state for an abandoned one.
    elif not saved.exists():
        raise InvalidRequest(
            f"{out} exists, and no pass into it was begun. Delete it, or choose another."
        )
    marker = Marker(**json.loads(saved.read_text()))
    if marker.goal != goal:
        raise Conflict(f"{out} was begun with {marker.goal or 'no --passes'}. Delete it to change.")
    checksum = _checksum(out, marker.size)
    if out.stat().st_size < marker.size or marker.checksum not in (None, checksum):
        raise InvalidRequest(
            f"{out} has been changed or cut short since it was written. Delete it to begin again."
        )
    marker.checksum = checksum
    return marker


def _checksum(out: Path, size: int) -> int:
    checksum = 0
    with out.open("rb") as file:
        while block := file.read(min(size - file.tell(), 1 << 20)):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _cut_after(out: Path, size: int, state: Path) -> None:
    """What follows is a torn write, unless someone added it. So it is kept in `state`."""
    with out.open("r+b") as file:
        if file.seek(size) < out.stat().st_size:
            with (state / "cut.txt").open("ab") as cut:
                shutil.copyfileobj(file, cut)
            file.truncate(size)


def _check_inputs(config: Config, out: Path, marker: Marker) -> None:
    """A finished pass starts no buffer, which is what notices a change until then."""
    from rolloutd.buffer.datasets.files import open_dataset

    tasks = [
        task.model_dump(mode="json", exclude_defaults=True, exclude={"dataset": {"path"}})
        for task in config.tasks
    ]
    files = [open_dataset(task, config.folder).checksum for task in config.tasks]
    inputs = digest(config.model, tasks, files)
    if marker.inputs not in ("", inputs):
        raise Conflict(
            f"{out} was made with another model, task or dataset. Delete it to begin again, or "
            "choose another."
        )
    marker.inputs = inputs
    _save_marker(config.state_dir, marker)


def _save_marker(state: Path, marker: Marker) -> None:
    write_whole(state / "marker.json", json.dumps(asdict(marker)).encode())
