"""The commands that read a history. Only `search` can ask a live run; the others read the files."""

import asyncio
import logging
import os
import warnings
from contextlib import aclosing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from pydantic import ValidationError

from rolloutd.cli import history_output, output
from rolloutd.cli.admin import ADDRESS, Address, Tls, TlsCa, connect, read_where
from rolloutd.cli.output import AsJson, Where
from rolloutd.cli.running import ConfigFile, run_until_signal
from rolloutd.config import Config, load_config
from rolloutd.config.loading import describe_problem
from rolloutd.config.task import Judge
from rolloutd.core import limits
from rolloutd.core.results import from_wire
from rolloutd.errors import Error, InvalidRequest, NotFound, SetupError
from rolloutd.system.addresses import is_loopback

if TYPE_CHECKING:
    from rolloutd.history.reading import Condition, Reading

log = logging.getLogger(__name__)

_PLACE = "A history's folder or s3:// URL, or its run's config file."
Place = Annotated[str, typer.Argument(metavar="DIR", help=_PLACE)]
InPlace = Annotated[str | None, typer.Option(metavar="DIR", help=f"Read no live run. {_PLACE}")]
Branch = Annotated[
    str, typer.Option(help="With the steps that lead to it. Unset, the present one.")
]
Model = Annotated[str, typer.Option(help="For its tokenizer, if the run's `model` has moved.")]
Regex = Annotated[str, typer.Option(help="In RE2's syntax. (?i) at its start ignores case.")]
Shown = Annotated[int, typer.Option(min=0, max=limits.PAGE_ROWS, help="The most to show.")]


def open_history(place: str) -> "Reading":
    from rolloutd.history.reading import Reading

    reading = _of_run(load_config(Path(place))) if os.path.isfile(place) else Reading(place)  # noqa: PTH113
    return _checked(reading)


def search(
    text: Annotated[str, typer.Argument(help="Found as it is written.")] = "",
    regex: Regex = "",
    where: Where = "{}",
    branch: Branch = "",
    limit: Shown = 20,
    offset: Annotated[int, typer.Option(min=0, max=2**31, help="Matches to pass over.")] = 0,
    history: InPlace = None,
    as_json: AsJson = False,
    address: Address = ADDRESS,
    tls: Tls = False,
    tls_ca: TlsCa = None,
) -> None:
    """Find rollouts by their text, and count them by step."""
    if history:
        from rolloutd.history import search as files

        with open_history(history) as reading:
            asked = files.Search(text, regex, _condition(where), branch)
            found = from_wire(files.search(reading, asked, limit, offset))
    else:
        with connect(address, tls, tls_ca) as buffer, warnings.catch_warnings(action="ignore"):
            found = buffer.search(
                text,
                regex=regex,
                where=read_where(where),
                branch=branch,
                limit=limit,
                offset=offset,
            )
    (output.print_json if as_json else history_output.print_found)(found)


def rescore(
    path: ConfigFile,
    judge: Annotated[
        str, typer.Option(help="A judge's name, or its section as JSON. Unset, each task's own.")
    ] = "",
    text: Annotated[str, typer.Option(help="Only groups in which a rollout has this.")] = "",
    regex: Regex = "",
    where: Where = "{}",
    branch: Branch = "",
    limit: Shown = 20,
    history: Annotated[str | None, typer.Option(metavar="DIR", help=_PLACE)] = None,
    as_json: AsJson = False,
) -> None:
    """Judge stored rollouts again, and show where the rewards differ from those that were given."""
    from rolloutd.history.rescore import rescore
    from rolloutd.history.search import Search

    config = _with_judge(load_config(path), judge)
    opened = open_history(history) if history else _checked(_of_run(config))
    with opened as reading, output.progress_bar() as bar:
        asked = Search(text, regex, _condition(where), branch)
        parts = reading.locate(asked.where & asked.words(reading), branch)
        progress = bar.add_task("judging groups", total=sum(len(part.entries) for part in parts))
        found = asyncio.run(rescore(reading, parts, config, limit, lambda: bar.advance(progress)))
    (output.print_json if as_json else history_output.print_rescored)(found)
    if not found.judged:
        raise Error("no rollout could be judged" if parts else "no stored rollout matches")


def compare(
    first: Place,
    second: Annotated[str | None, typer.Argument(metavar="[DIR]", help="Another run's.")] = None,
    branch: Annotated[
        list[str] | None, typer.Option(help="Give it twice, or once to set it against the present.")
    ] = None,
    where: Where = "{}",
    limit: Shown = 20,
    as_json: AsJson = False,
) -> None:
    """Set two runs side by side, or two branches of one: by default its last two."""
    from rolloutd.history.compare import Side, compare

    if len(names := list(branch or ())) > 2:
        raise InvalidRequest("give --branch at most twice")
    with open_history(first) as a, open_history(second or first) as b:
        if not (second or names):
            if len(made := a.outline()["branches"]) < 2:
                raise InvalidRequest("this history has one branch, so name another run's too")
            others = [one["name"] for one in made[:-1] if one["last_step"]]
            names = others[-1:] or [made[-2]["name"]]
        sides = [
            Side(reading, found)
            for reading, name in zip((a, b), [*names, "", ""], strict=False)
            if (found := reading.branch(name))
        ]
        compared = compare(sides[0], sides[1], _condition(where), limit)
    (output.print_json if as_json else history_output.print_comparison)(compared)


def dashboard(
    place: Place,
    host: Annotated[str, typer.Option(help="Beyond loopback, set ROLLOUTD_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535)] = 8000,
    model: Model = "",
) -> None:
    """Serve the dashboard and the history's REST routes, with no run."""
    from rolloutd.serving import access

    with open_history(place) as reading:
        present = reading.branch("")
    tokens = {key: os.getenv(f"ROLLOUTD_{key.upper()}") or None for key in ("token", "read_token")}
    # The server takes its address, its tokens and its limits from a config, as a buffer does.
    settings: dict[str, Any] = {"model": "none", "tasks": [{}], **tokens}
    if os.path.isfile(place):  # noqa: PTH113
        of_run = load_config(Path(place))
        settings |= {key: getattr(of_run, key) for key in ("token", "read_token", "tls", "history")}
    try:
        config = Config.model_validate(settings | {"buffer": {"host": host, "http_port": port}})
    except ValidationError as error:
        raise SetupError("; ".join(map(describe_problem, error.errors()))) from None
    if not (is_loopback(host) or config.token):
        raise SetupError(f"--host {host} is open to other machines, so set ROLLOUTD_TOKEN")
    access.server_tls(config)
    run_until_signal(
        _serve(config, reading.store.location, model, present.model if present else "")
    )


async def _serve(config: Config, location: str, given: str, noted: str) -> None:
    from rolloutd.buffer.api.rest.app import http_server
    from rolloutd.buffer.query.past import Past
    from rolloutd.history.readers import Readers
    from rolloutd.model.files import load_model_files

    model = None
    try:
        model = (
            await asyncio.to_thread(load_model_files, given or noted) if given or noted else None
        )
    except SetupError as error:
        if given:
            raise
        log.warning("%s Text is shown, but not token by token, unless you give --model.", error)
    async with (
        aclosing(Readers(location, config.history)) as readers,
        http_server(config, None, Past(readers), model) as port,
    ):
        scheme = "https" if config.tls else "http"
        log.info("the dashboard is at %s://%s", scheme, config.buffer.local_address(port))
        await asyncio.Future()


def _of_run(config: Config) -> "Reading":
    from rolloutd.history.reading import Reading

    if config.history_location is None:
        raise NotFound("this run keeps no history: its config has `history: null`")
    return Reading(config.history_location, config.history)


def _checked(reading: "Reading") -> "Reading":
    from rolloutd.history.layout import NOTES

    if not reading.branch(""):
        place = reading.store.location
        runs = sorted(str(notes.parent) for notes in Path(place).glob(f"*/{NOTES}"))
        usual = "history.dir/RUN, which by default is .rolloutd/history/default beside its config"
        hint = f"Name one of {', '.join(runs)}" if runs else f"A run's is in {usual}"
        raise NotFound(f"{place} holds no history. {hint}.")
    return reading


def _condition(where: str) -> "Condition":
    from rolloutd.buffer.query.sql import as_condition
    from rolloutd.buffer.query.syntax import parse

    return as_condition(parse(read_where(where), of_history=True))


def _with_judge(config: Config, text: str) -> Config:
    if not text:
        return config
    try:
        is_json = text.lstrip().startswith("{")
        judge = Judge.model_validate_json(text) if is_json else Judge.model_validate(text)
    except ValidationError as error:
        problems = "; ".join(map(describe_problem, error.errors()))
        raise InvalidRequest(f"--judge: {problems}") from None
    tasks, eval_tasks = (
        tuple(task.model_copy(update={"judge": judge}) for task in own)
        for own in (config.tasks, config.eval_tasks)
    )
    return config.replaced(tasks=tasks, eval_tasks=eval_tasks)
