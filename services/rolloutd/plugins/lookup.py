"""From a name in the config to the user's function or class, as it was when the service started."""

import importlib
import importlib.util
import os
import sys
import zlib
from collections.abc import Collection, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from rolloutd.config.own_code import own_files
from rolloutd.config.section import suggest
from rolloutd.config.task import Plugin
from rolloutd.errors import brief

_ENDINGS = ("/__init__.py", ".py")

_held: dict[str, bytes] = {}  # By path.


def hold(sources: Mapping[str, bytes]) -> None:
    """From now on, this process imports these texts in place of the files at their paths."""
    _held.update(sources)
    if _HeldFinder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _HeldFinder)


def find(name: str, folder: Path, built_in: Collection[str] = ()) -> Any:
    """`name` is `module:attribute` or `file.py:attribute`. Raises ValueError with the cause."""
    module, _, attribute = name.rpartition(":")
    if not module:
        hint = f" ({suggest(name, built_in).rstrip('?')})" if built_in else ""
        raise ValueError(f"'{name}' is not built in{hint}, and not of the form module:function")
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # So that the user's files can import each other.
    try:
        found = getattr(_import(module, folder), attribute)
    except (Exception, SystemExit) as error:  # Importing the user's code can raise anything.
        raise ValueError(f"cannot load '{name}': {brief(error)}") from error
    if not callable(found):
        raise ValueError(f"'{name}' is not a function")
    return found


def find_anew(plugin: Plugin, folder: Path, built_in: Collection[str] = ()) -> Any:
    """As `find`, but if the plugin's files have changed since, they are imported again.

    What was found before goes on with its old modules.
    """
    texts = {str(file.path): file.text for file in own_files(plugin, folder)}
    if any(_held.get(path, text) != text for path, text in texts.items()):
        for name, module in list(sys.modules.items()):
            if isinstance(module, ModuleType) and vars(module).get("__file__") in texts:
                del sys.modules[name]
    importlib.invalidate_caches()
    hold(texts)
    return find(plugin.name, folder, built_in)


def _import(module: str, folder: Path) -> ModuleType:
    path = folder / (module if module.endswith(".py") else f"{module}.py")
    path = Path(os.path.normpath(path))
    if not (module.endswith(".py") or str(path) in _held or path.is_file()):
        return importlib.import_module(module)
    # Under a name of its own, so that a file called math.py or tools.py shadows nothing.
    own_name = f"_rolloutd_{path.stem}_{zlib.crc32(bytes(path)):x}"
    if own_name not in sys.modules:
        spec = _spec(own_name, str(path))
        assert spec is not None
        assert spec.loader is not None
        sys.modules[own_name] = loaded = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(loaded)
        except BaseException:
            del sys.modules[own_name]
            raise
    return sys.modules[own_name]


def _spec(name: str, path: str) -> ModuleSpec | None:
    return importlib.util.spec_from_file_location(name, path, loader=_HeldLoader(name, path))


class _HeldLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType | None:
        if self.path in _held:
            return self.source_to_code(_held[self.path], self.path)
        return super().get_code(fullname)


class _HeldFinder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        found = PathFinder.find_spec(name, path, target)
        if found and found.origin:
            origin = os.path.normpath(found.origin)
            return _spec(name, origin) if origin in _held else found
        stem = name.rpartition(".")[2]  # The file may have been removed since.
        files = (f"{folder}/{stem}{end}" for folder in path or sys.path for end in _ENDINGS)
        return next((_spec(name, file) for file in files if file in _held), found)
