"""Finds the user's own files behind a judge, a filter or an agent, and holds their text.

A service reads them once, as it starts. It compares them with those that the run began with, and
goes on using them if they are edited. No code is run to find them. They are:

- the modules that the plugin and its options name;
- whatever those import from beside the config, from beside a script, or from their own package;
- the scripts and settings that a program's command, a script or a string in the code names.
"""

import ast
import contextlib
import importlib.util
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rolloutd.config.task import Plugin
from rolloutd.core.nesting import texts_in

_LARGEST_FILE_BYTES = 16 << 20
_SCRIPT_SUFFIXES = {".sh", ".bash", ".js", ".cjs", ".mjs", ".ts"}
# Other files, such as logs and results, may be what the code writes.
_SUFFIXES = {".py", *_SCRIPT_SUFFIXES, ".yaml", ".yml", ".toml", ".j2", ".jinja"}
_FUNCTION = re.compile(r"(?P<module>[^:\n]+\.py|[^\W\d][\w.]*):[^\W\d]\w*")
_PATH = re.compile(r"[\w./@+-]+")
_MODULE_FLAG = re.compile(r"(?<!\S)-m\s+([^\W\d][\w.]*)")


@dataclass(frozen=True)
class OwnFile:
    name: str  # From the config's folder, or from where its package is installed.
    path: Path
    text: bytes
    is_opened: bool = False  # The code reads or runs it by its path, so no import can hold it.

    @property
    def has_changed(self) -> bool:
        return _read(self.path) != self.text


def own_files(plugin: Plugin, folder: Path) -> list[OwnFile]:
    search = _Search(folder.absolute())
    texts = list(texts_in(plugin.model_dump()))  # Options name code too, such as an agent's tools.
    for text in texts:
        if function := _FUNCTION.fullmatch(text):
            search.add_named_module(function["module"])
    if plugin.name == "program":
        search.add_command(texts)
    elif plugin.name == "tool":
        for command in _mcp_commands(plugin.options.get("tools")):
            search.add_command(command)
    return list(search.found.values())


def _mcp_commands(tools: object) -> Iterator[list[str]]:
    for tool in tools if isinstance(tools, list) else ():
        match tool:
            case {"mcp": {"command": list(command)}} | {"command": list(command)}:
                yield list(texts_in(command))


class _Search:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.found: dict[Path, OwnFile] = {}
        self._packages: dict[str, Path] = {}  # Where an installed package that is named lies.

    def add_named_module(self, module: str) -> None:
        if module.endswith(".py"):
            self.add_file(self.folder / module)
            return
        package = module.partition(".")[0]
        if not any(_files_of(self.folder, module)) and package != "rolloutd":
            with contextlib.suppress(ValueError):  # Loading the module will say what is wrong.
                spec = importlib.util.find_spec(package)
                if spec and (
                    place := next(iter(spec.submodule_search_locations or ()), spec.origin)
                ):
                    self._packages[package] = Path(place).parent
        self._add_module(module)

    def add_command(self, words: list[str]) -> None:
        for word in words:
            self.add_file(self.folder / word.removeprefix("{config_dir}/"))
        self.add_mentioned(" ".join(words), self.folder)

    def add_mentioned(self, text: str, beside: Path) -> None:
        """For shell text, where a path usually begins with a variable or with `dirname`."""
        for word in dict.fromkeys(_PATH.findall(text)):
            for base in beside, self.folder:
                self.add_file(base / word.lstrip("/"), is_opened=True)
        for module in _MODULE_FLAG.findall(text):
            self._add_module(f"{module}.__main__")

    def add_file(self, path: Path, *, is_opened: bool = False) -> None:
        path = Path(os.path.normpath(path))
        is_code = path.suffix in _SUFFIXES or (not path.suffix and _is_executable(path))
        if not is_code or path in self.found or (text := _read(path)) is None:
            return
        installed = (root for name, root in self._packages.items() if _is_in(path, root / name))
        root = next(installed, self.folder)
        if not path.is_relative_to(root) and path.suffix != ".py":
            return  # Such as /bin/sh, which may differ from node to node.
        self.found[path] = OwnFile(os.path.relpath(path, root), path, text, is_opened)
        if path.suffix == ".py":
            self._follow_python(path, text)
        elif text.startswith(b"#!") or path.suffix in _SCRIPT_SUFFIXES:
            self.add_mentioned(text.decode(errors="replace"), path.parent)

    def _add_module(self, module: str, *beside: Path) -> None:
        installed = self._packages.get(module.partition(".")[0])
        for root in (*beside, self.folder, *filter(None, [installed])):
            for path in _files_of(root, module):
                self.add_file(path)

    def _follow_python(self, path: Path, text: bytes) -> None:
        try:
            tree = ast.parse(text)
        except (SyntaxError, ValueError):  # Loading the module will say why.
            return
        # A script imports from its own folder. A module of a package does not.
        beside = () if path.with_name("__init__.py").exists() else (path.parent,)
        for node in ast.walk(tree):
            match node:
                case ast.Import(names=names):
                    for name in names:
                        self._add_module(name.name, *beside)
                case ast.ImportFrom(module=module, names=names, level=level):
                    for name in names:  # It may be a module, or something in one.
                        dotted = ".".join(filter(None, (module, name.name)))
                        if not level:
                            self._add_module(dotted, *beside)
                        elif level <= len(path.parents):
                            for one in _files_of(path.parents[level - 1], dotted):
                                self.add_file(one)
                case ast.Call(
                    func=ast.Name("import_module" | "__import__")
                    | ast.Attribute(attr="import_module")
                ):
                    self._add_imported_by_name(node.args[:1], path)
                case ast.Constant(value=str(word)) if Path(word).suffix in _SUFFIXES:
                    self.add_file(path.parent / word.lstrip("/"), is_opened=True)

    def _add_imported_by_name(self, arguments: list[ast.expr], importer: Path) -> None:
        match arguments:
            case [ast.Constant(value=str(module))]:
                self._add_module(module)
            case [ast.JoinedStr(values=[ast.Constant(value=str(start)), *_])] if "." in start:
                package = start.rpartition(".")[0].replace(".", "/")  # As in f"graders.{name}".
                self._add_all_in(self.folder / package.lstrip("/"))
            case _ if importer.is_relative_to(self.folder):  # It could be any of them.
                self._add_all_in(self.folder)

    def _add_all_in(self, folder: Path) -> None:
        for path in sorted(folder.glob("*.py")):
            self.add_file(path)


def _files_of(root: Path, module: str) -> Iterator[Path]:
    """The files that importing `module` from `root` would run."""
    for part in filter(None, module.split(".")):
        root /= part
        yield from filter(os.path.isfile, (root / "__init__.py", root.with_name(f"{part}.py")))


def _is_in(path: Path, package: Path) -> bool:
    return path.is_relative_to(package) or path.with_suffix("") == package


def _is_executable(path: Path) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK)  # noqa: PTH113 - it takes any text


def _read(path: Path) -> bytes | None:
    """None for what is no readable file, or is too large to be code."""
    with contextlib.suppress(OSError, ValueError):
        if path.is_file() and path.stat().st_size <= _LARGEST_FILE_BYTES:
            return path.read_bytes()
    return None
