"""Fills in the reference pages from the code. With --check, it only fails if one is out of date.

Text outside the markers is written by hand. A marker names a model of the config, or one of LISTS.
A key's meaning is the docstring under its field, which only this script reads.
"""

import argparse
import ast
import inspect
import itertools
import json
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, get_args, get_origin

import typer
from prometheus_client.metrics import MetricWrapperBase

from rolloutd.buffer.api.metrics import BufferMetrics
from rolloutd.cli.commands import app
from rolloutd.config import Config
from rolloutd.config.production import Production, TaskProduction
from rolloutd.config.section import Section
from rolloutd.config.task import Plugin
from rolloutd.inference import metrics
from rolloutd.v1.buffer_pb2 import GetStatusResponse

DOCS = Path(__file__).parents[1] / "docs"
BLOCK = re.compile(r"<!--generated:(\w+)-->\n.*?<!--end-->", re.DOTALL)
Row = tuple[str, str, str]


def table(head: Row, rows: Iterable[Row]) -> str:
    return "\n".join(f"|{'|'.join(row)}|" for row in (head, ("-", "-", "-"), *rows))


def code(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def types_in(annotation: Any) -> Iterator[Any]:
    yield annotation
    for inner in get_args(annotation):
        yield from types_in(inner)


def sections_in(annotation: Any) -> list[type[Section]]:
    classes = [one for one in types_in(annotation) if inspect.isclass(one)]
    return [one for one in classes if issubclass(one, Section)]


def sections_from(section: type[Section]) -> Iterator[type[Section]]:
    yield section
    for field in section.model_fields.values():
        for inner in sections_in(field.annotation):
            yield from sections_from(inner)


@cache
def meanings(section: type[Section]) -> dict[str, str]:
    (definition,) = ast.parse(inspect.getsource(section)).body
    assert isinstance(definition, ast.ClassDef)
    found = {}
    for pair in itertools.pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=key)), ast.Expr(ast.Constant(str(text))):
                found[key] = " ".join(text.split())
    return found


def shown(value: Any) -> str:
    if isinstance(value, Plugin):
        value = value.name
    if isinstance(value, Section):
        return ""
    if value is None:
        return "unset"
    return f"`{value if isinstance(value, str | Path) else json.dumps(value)}`"


def default_of(section: type[Section], key: str) -> str:
    field = section.model_fields[key]
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if section is TaskProduction and (own := getattr(Production(strategy="sync"), key)) != value:
        return f"{shown(value)} (`sync`: {shown(own)})"
    return shown(value)


def keys(section: type[Section], tabled: Collection[str], prefix: str = "") -> Iterator[Row]:
    """A section that has no table of its own is listed under its key, with dots."""
    parent = section.__mro__[1]
    assert issubclass(parent, Section)
    for key, field in section.model_fields.items():
        if key in parent.model_fields and parent.__name__ in tabled:
            continue
        if not (meaning := meanings(section).get(key)):
            sys.exit(f"{section.__name__}.{key} needs a docstring that says what it means")
        inner = sections_in(field.annotation)
        literals = [one for one in types_in(field.annotation) if get_origin(one) is Literal]
        if len(choices := [word for one in literals for word in get_args(one)]) > 1:
            meaning += f" Choices: {code(choices)}."
        yield f"`{prefix}{key}`", default_of(section, key), meaning
        for one in inner:
            if one.__name__ not in tabled:
                yield from keys(one, tabled, f"{prefix}{key}.")


def commands() -> str:
    rows = []
    group: Any = typer.main.get_command(app)
    for name, command in group.commands.items():
        usage, options = [name], []
        for param in command.params:
            if param.param_type_name == "argument":
                word = (param.metavar or param.name).strip("[]").upper()
                usage.append(word if param.required else f"[{word}]")
            elif param.required:
                usage.append(f"{param.opts[0]} {param.metavar or param.name.upper()}")
            elif not param.hidden:
                options.append(param.opts[0])
        summary = " ".join(command.help.split("\n\n")[0].split())
        rows.append((f"`{' '.join(usage)}`", summary, code(options)))
    return table(("Command", "Purpose", "Options"), rows)


def metric_table(families: Iterable[tuple[Any, Iterable[str]]]) -> str:
    endings = {"counter": "_total`", "gauge": "`", "histogram": "` (histogram)"}
    rows = (
        (f"`{family.name}{endings[family.type]}", code(labels), family.documentation)
        for family, labels in families
    )
    return table(("Name", "Labels", "Meaning"), rows)


def buffer_metrics() -> str:
    """The collector names every metric even for a run that has no tasks."""
    run = SimpleNamespace(
        status=GetStatusResponse,
        config=SimpleNamespace(task_by_name={}),
        redis_full=False,
        last_batch=None,
        newest_evaluations=list,
    )
    leadership: Any = SimpleNamespace(leading=True, current_run=run)
    families: Iterable[Any] = BufferMetrics(leadership).collect()
    return metric_table((family, family._labelnames) for family in families)


def inference_metrics() -> str:
    own = [one for one in vars(metrics).values() if isinstance(one, MetricWrapperBase)]
    return metric_table((family, one._labelnames) for one in own for family in one.describe())


LISTS = {make.__name__: make for make in (commands, buffer_metrics, inference_metrics)}
SECTIONS = {section.__name__: section for section in sections_from(Config)}


def filled(page: str) -> str:
    tabled = BLOCK.findall(page)

    def block(marker: re.Match[str]) -> str:
        name = marker[1]
        if name in LISTS:
            text = LISTS[name]()
        else:
            text = table(("Key", "Default", "Meaning"), keys(SECTIONS[name], tabled))
        return f"<!--generated:{name}-->\n\n{text}\n\n<!--end-->"

    return BLOCK.sub(block, page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    for name in "configuration.md", "commands.md", "metrics.md":
        old = (DOCS / name).read_text(encoding="utf-8")
        if (new := filled(old)) == old:
            continue
        if check:
            sys.exit(f"docs/{name} does not match the code; run make reference")
        (DOCS / name).write_text(new, encoding="utf-8")


if __name__ == "__main__":
    main()
