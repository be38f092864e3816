"""Each package that the source imports is declared, by the install that runs that source."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import rolloutd

SOURCE, ROOT = Path(rolloutd.__file__).parent, Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

# By the start of a file's path. The longest match counts, and any other file needs `server`.
EXTRA_OF = {
    **dict.fromkeys(["__", "advantages", "errors", "losses/", "training", "trl"], ""),
    **dict.fromkeys(["cli/__init__", "client/", "core/", "system/channels", "v1/"], ""),
    **dict.fromkeys(["doctor/broadcast", "inference/engines/transformers/"], "cpu"),
    **dict.fromkeys(["model/pixels", "model/scores", "system/process_group"], "cpu"),
    "inference/engines/vllm/extension": "vllm",
    "trainer/": "train",
    "sandbox/harbor_provider/worker": "harbor",
}
# These files work on the trainer's own objects, so the trainer has the packages that made them.
OF_THE_TRAINER = {
    "client/tensors": {"torch"},
    "client/weights/": {"torch", "transformers", "safetensors"},
    "core/images": {"pillow"},
    "inference/engines/vllm/extension": {"torch"},  # Here it is the server that has it.
    "losses/": {"torch"},
    "training": {"torch", "transformers", "safetensors"},
    "trl": {"accelerate", "torch", "transformers", "trl"},
}


def declared(extra):
    lines = PROJECT["dependencies"] + (PROJECT["optional-dependencies"][extra] if extra else [])
    names = set()
    for requirement in map(Requirement, lines):
        if requirement.name == "rolloutd":
            names.update(*map(declared, requirement.extras))
        names.add(canonicalize_name(requirement.name))
    return names


def imported(path):
    """Also inside functions."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def look_up(table, file, default):
    return table.get(max(filter(file.startswith, table), key=len, default=None), default)


def test_every_import_is_a_dependency_of_the_extra_that_needs_it():
    providers, undeclared = packages_distributions(), []

    for path in SOURCE.rglob("*.py"):
        file = path.relative_to(SOURCE).as_posix()
        allowed = declared(look_up(EXTRA_OF, file, "server")) | look_up(OF_THE_TRAINER, file, set())
        for module in set(imported(path)) - sys.stdlib_module_names - {"rolloutd"}:
            if allowed.isdisjoint(map(canonicalize_name, providers.get(module, [module]))):
                undeclared.append(f"{file} imports {module}")

    assert undeclared == []


def test_the_images_lock_has_every_dependency_of_the_server_extra():
    lines = (ROOT / "requirements" / "server.txt").read_text().splitlines()

    assert declared("server") - {Requirement(line).name for line in lines} == set()
