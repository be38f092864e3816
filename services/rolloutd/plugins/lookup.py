"""From a name in the config to the user's function or class."""

import importlib
import importlib.util
import sys
import zlib
from collections.abc import Collection
from pathlib import Path
from types import ModuleType
from typing import Any

from rolloutd.config.section import suggest
from rolloutd.errors import brief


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


def _import(module: str, folder: Path) -> ModuleType:
    path = folder / (module if module.endswith(".py") else f"{module}.py")
    if not (module.endswith(".py") or path.is_file()):
        return importlib.import_module(module)
    # Under a name of its own, so that a file called math.py or tools.py shadows nothing.
    own_name = f"_rolloutd_{path.stem}_{zlib.crc32(bytes(path)):x}"
    if own_name not in sys.modules:
        spec = importlib.util.spec_from_file_location(own_name, path)
        assert spec is not None
        assert spec.loader is not None
        sys.modules[own_name] = loaded = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(loaded)
        except BaseException:
            del sys.modules[own_name]
            raise
    return sys.modules[own_name]
