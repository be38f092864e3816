"""Lists the public surface as facts, one to a line, so that two versions compare as sets.

A fact `OWNER > NAME required` is the only kind that may go away, and the only kind that an owner
may not gain.
"""

import dataclasses
import importlib
import inspect
import json
import os
import re
import subprocess
import sys

from prometheus_client.parser import text_string_to_metric_families

REQUIRED = " required"
MODULES = ("rolloutd", "rolloutd.advantages", "rolloutd.training", "rolloutd.trl")
PROTOCOLS = ("__call__", "__enter__", "__aenter__", "__iter__", "__len__", "__getitem__")
BY_POSITION = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def broken(released, today):
    """What stops a program that was written against the released facts."""
    lost = {f"lost: {fact}" for fact in released - today if not fact.endswith(REQUIRED)}
    demanded = {
        f"newly {fact}"
        for fact in today - released
        if fact.endswith(REQUIRED) and fact.rpartition(" > ")[0] in released
    }
    return sorted(lost | demanded)


def python():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield from _of_object(f"{module.__name__}.{name}", getattr(module, name))


def _of_object(name, value):
    yield name
    if inspect.isclass(value):
        yield from _of_class(name, value)
    elif inspect.isfunction(value):
        awaited = inspect.iscoroutinefunction(value) or inspect.isasyncgenfunction(value)
        yield f"{name} is {'async' if awaited else 'sync'}"
        yield from _of_arguments(name, value)


def _of_class(name, cls):
    if issubclass(cls, Exception):
        yield from (f"{name} is caught as {base.__name__}" for base in cls.__mro__[1:-2])
        return
    yield from _of_arguments(name, cls)
    fields = (
        [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    )
    for member in {*dir(cls), *fields, *inspect.get_annotations(cls)}:
        if member in PROTOCOLS or not member.startswith("_"):
            yield from _of_object(f"{name}.{member}", getattr(cls, member, None))


def _of_arguments(name, function):
    for place, argument in enumerate(inspect.signature(function).parameters.values()):
        fact = f"{name} > {argument.name}"
        is_variadic = argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
        if is_variadic or argument.name.startswith("_") or argument.name == "self":
            continue
        yield fact
        if argument.kind in BY_POSITION:
            yield f"{fact} at {place}"
        if argument.default is not argument.empty:
            yield f"{fact} = {argument.default!r}"
        else:
            yield fact + REQUIRED


def flags():
    for command in re.findall(r"^│ ([a-z]+) ", _help(), re.M):
        yield command
        positions = iter(range(100))
        for star, flag, rest in re.findall(r"^│ ([* ] +)?([-\w]+) +(.*)", _help(command), re.M):
            names = [flag, *re.findall(r"^(?:-[-\w]+)", rest)]
            for name in names if flag.startswith("-") else [f"argument {next(positions)}"]:
                yield (fact := f"{command} > {name}")
                yield from (f"{fact} = {text}" for text in re.findall(r"\[default: (.*?)\]", rest))
                yield from [fact + REQUIRED] * ("*" in star)


def _help(*words):
    command = [sys.executable, "-m", "rolloutd", *words, "--help"]
    plain = {"COLUMNS": "400", "TERM": "dumb", "PYTHONUTF8": "1"}
    return subprocess.check_output(command, env=os.environ | plain, encoding="utf-8")


def routes(openapi):
    schemas = openapi["components"]["schemas"]
    for path, methods in openapi["paths"].items():
        for method, operation in methods.items():
            yield (route := f"{method.upper()} {path}")
            for parameter in operation.get("parameters", []):
                fact = f"{route} > {parameter['name']}"
                yield from _of_schema(fact, parameter["schema"], schemas, is_input=True)
                yield from [fact + REQUIRED] * parameter["required"]
            parts = {
                "body": operation.get("requestBody", {}),
                "reply": operation["responses"]["200"],
            }
            for part, described in parts.items():
                for content in described.get("content", {}).values():
                    fact, is_input = f"{route} > {part}", part == "body"
                    yield from _of_schema(fact, content["schema"], schemas, is_input)
                yield from [f"{route} > {part}{REQUIRED}"] * described.get("required", False)


def _of_schema(fact, schema, schemas, is_input, seen=()):
    yield fact
    if reference := schema.get("$ref"):
        if reference not in seen:
            named = schemas[reference.rpartition("/")[2]]
            yield from _of_schema(fact, named, schemas, is_input, (*seen, reference))
        return
    if schema.get("type") not in (None, "null"):
        yield f"{fact} is {schema['type']}"
    yield from (f"{fact} may be {value}" for value in schema.get("enum", []))
    if is_input and "default" in schema:
        yield f"{fact} = {json.dumps(schema['default'])}"
    for option in schema.get("anyOf", []):
        yield from _of_schema(fact, option, schemas, is_input, seen)
    items = schema.get("items") or schema.get("additionalProperties")
    inner = schema.get("properties", {}) | ({"*": items} if isinstance(items, dict) else {})
    for name, own in inner.items():
        yield from _of_schema(f"{fact} > {name}", own, schemas, is_input, seen)
    yield from (f"{fact} > {name}{REQUIRED}" for name in schema.get("required", []) if is_input)


def config(shown, given, key="config"):
    """The keys of `GET /v1/config`, with the value of each that the file has not `given`."""
    yield key
    if isinstance(shown, dict) and shown:
        for name, value in shown.items():
            own = given.get(name) if isinstance(given, dict) else None
            yield from config(value, own, f"{key} > {name}")
    elif isinstance(shown, list) and shown and isinstance(shown[0], dict):
        yield from config(shown[0], given[0], key)
    elif given is None:
        yield f"{key} = {json.dumps(shown)}"


def metrics(service, text):
    for family in text_string_to_metric_families(text):
        if family.name.startswith("rolloutd_") and not family.name.endswith("_created"):
            yield f"{service}: {family.name} is a {family.type}"
            labels = {label for sample in family.samples for label in sample.labels}
            yield from (f"{service}: {family.name} by {label}" for label in labels)
