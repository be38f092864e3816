"""A server's label for its weights: their version, and after a plus sign whatever else must last.

Loading an adapter leaves a server's label alone, and a request that names no adapter gets the base
model. So a server with an adapter is labelled with the adapter's name, which begins with the
version. The label alone then tells any service what its requests must name.
"""

import secrets

_ADAPTER = "+lora-"  # No version holds a plus sign.


def new_adapter_name(version: str) -> str:
    """It is new for each load, since a server refuses a name that it has."""
    return f"{version}{_ADAPTER}{secrets.token_hex(4)}"


def names_adapter(label: str) -> bool:
    return _ADAPTER in label


def version_of(label: str) -> str:
    return label.partition("+")[0]
