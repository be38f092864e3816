"""The Lua scripts. Each file opens with its inputs and outputs.

They are sent whole each time, as a Redis that has restarted or taken over knows none of them.
"""

from importlib.resources import files


def _read(name: str) -> str:
    return files(__package__).joinpath(f"{name}.lua").read_text()


COMMIT, LEASE, OVERDRAW = map(_read, ("commit", "lease", "overdraw"))
