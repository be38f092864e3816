"""What an SGLang server's `weight_version` says about its adapter.

Loading an adapter leaves that label alone, and a request that names no adapter gets the base model.
So a server with an adapter is labelled with the adapter's name, which begins with the version. The
label alone then tells any service, even one that has restarted, what its requests must name.
"""

import secrets

_MARK = "+lora-"  # No version holds a plus sign.


def new_adapter_name(version: str) -> str:
    """It is new for each load, since SGLang refuses a name that it has."""
    return f"{version}{_MARK}{secrets.token_hex(4)}"


def names_adapter(label: str) -> bool:
    return _MARK in label


def version_of(label: str) -> str:
    return label.partition(_MARK)[0]
