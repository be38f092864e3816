"""The command that writes rollouts to files."""

from collections.abc import Callable
from contextlib import ExitStack
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rolloutd.cli import output
from rolloutd.cli.admin import ADDRESS, Address, Tls, TlsCa, connect, read_where
from rolloutd.cli.history import Branch, InPlace, Model, open_history
from rolloutd.cli.output import AsJson, Where
from rolloutd.errors import Error, InvalidRequest

if TYPE_CHECKING:
    from rolloutd.formats.atif import ReadTurns


class Format(StrEnum):
    ROWS = "rows"
    ATIF = "atif"


def export(
    out: Annotated[Path, typer.Option(help="A .jsonl or .parquet file, or a folder for atif.")],
    where: Where = "{}",
    form: Annotated[
        Format, typer.Option("--format", help="A row for each rollout, or Harbor's trajectories.")
    ] = Format.ROWS,
    branch: Branch = "",
    history: InPlace = None,
    checkpoint: Annotated[
        Path | None, typer.Option(help="Read this checkpoint's folder, and not the live run.")
    ] = None,
    model: Model = "",
    replace: Annotated[bool, typer.Option("--replace", help="Overwrite the file.")] = False,
    as_json: AsJson = False,
    address: Address = ADDRESS,
    tls: Tls = False,
    tls_ca: TlsCa = None,
) -> None:
    """Write the rollouts of a run and its history, or of a checkpoint, to files."""
    from rolloutd.cli.held import Holder, InCheckpoint, InHistory, InRun, check_steps
    from rolloutd.formats.atif import open_atif
    from rolloutd.formats.trajectories import open_trajectories

    if out.exists() and not replace:
        raise InvalidRequest(f"{out} exists. Choose another file, or add --replace.")
    if checkpoint and (history or branch):
        raise InvalidRequest("--checkpoint goes with neither --history nor --branch")
    with ExitStack() as stack:
        holder: Holder
        if history:
            holder = InHistory(reading := stack.enter_context(open_history(history)), branch)
            if not branch and (others := list(reading.notes().branches)[:-1]):
                output.errors.print(
                    f"This is the present branch. --branch takes {', '.join(others)}."
                )
        elif checkpoint:
            holder = InCheckpoint(checkpoint)
        else:
            holder = InRun(stack.enter_context(connect(address, tls, tls_ca)), branch)
        matched, parts = holder.matches(read_where(where))
        check_steps(read_where(where), holder)
        bar = stack.enter_context(output.progress_bar())
        written, bare, progress = 0, 0, bar.add_task("exporting groups", total=matched)
        if form is Format.ATIF:
            model = model or holder.model()
        try:
            with (
                open_atif(out, model, _reader(model))
                if form is Format.ATIF
                else open_trajectories(out)
            ) as write:
                for part in parts:
                    write(part)
                    written += len(part)
                    bare += sum(not len(g.prompt_ids) and g.status != "failed" for g in part)
                    bar.update(progress, completed=written)
        except OSError as error:
            raise Error(f"cannot write {out}: {error.strerror or error}") from None
    gone = f"; {matched - written} left {holder.name} meanwhile" if written < matched else ""
    summary = f'{{"matched": {matched}, "written": {written}}}'
    print(summary if as_json else f"wrote {written} groups to {out}{gone}")
    if bare:
        output.errors.print(
            f"{bare} of them have text but no tokens, and their steps may lack other groups: the "
            "history has passed history.max_gb."
        )


def _reader(model: str) -> Callable[[], "ReadTurns"]:
    """A tokenizer takes seconds to load, and only rollouts of several sequences need one."""

    @cache
    def load() -> "ReadTurns":
        from rolloutd.chat.stored import StoredTurns
        from rolloutd.model.files import load_model_files

        if not model:
            raise InvalidRequest("sub-agents are read from their tokens, so give --model")
        return StoredTurns(load_model_files(model)).read_with_prompt

    return load
