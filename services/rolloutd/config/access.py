"""Who may call the buffer."""

from typing import Annotated

from pydantic import AfterValidator, SecretStr

from rolloutd.config.section import ConfigPath, Section
from rolloutd.system.channels import is_token


def _fits_a_header(token: SecretStr) -> SecretStr:
    if not token or not is_token(token.get_secret_value()):
        raise ValueError("must be visible ASCII characters, with no spaces")
    return token


Token = Annotated[SecretStr, AfterValidator(_fits_a_header)]


class Tls(Section):
    """PEM files. Whatever listens reads `cert` and `key`, and inference services read `ca`."""

    cert: ConfigPath
    key: ConfigPath
    ca: ConfigPath | None = None
    server_name: str | None = None
