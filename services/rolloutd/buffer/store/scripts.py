"""The Lua scripts. Each file opens with its inputs and outputs.

They are sent whole each time: a NOSCRIPT error inside MULTI would come after the other writes.
"""

from importlib.resources import files


def _read(name: str) -> str:
    return files(__package__).joinpath(f"{name}.lua").read_text()


COMMIT, LEASE, OVERDRAW, SWEEP = map(_read, ("commit", "lease", "overdraw", "sweep"))
