"""Who may do what, on every port of both services."""

import hmac
import ssl

from pydantic import SecretStr

from rolloutd.config import Config
from rolloutd.errors import PermissionDenied, SetupError, Unauthenticated, brief
from rolloutd.system.addresses import is_loopback


def check_settings(config: Config, host: str, setting: str) -> None:
    if not (is_loopback(host) or config.token or config.buffer.allow_anonymous):
        raise SetupError(
            f"{setting} {host} is open to other machines, so it needs a token. Set "
            "ROLLOUTD_TOKEN, or set buffer.allow_anonymous to let anyone control the run."
        )
    server_tls(config)


def server_tls(config: Config) -> ssl.SSLContext | None:
    if (tls := config.tls) is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(tls.cert, tls.key, password="")
    except OSError as error:
        raise SetupError(
            f"cannot use tls.cert {tls.cert} with tls.key {tls.key}: {brief(error)}"
        ) from None
    return context


def authorize(config: Config, authorization: str, *, writes: bool) -> None:
    """`authorization` is the header's value, or empty."""
    if config.token is None:
        return
    scheme, _, given = authorization.partition(" ")

    def is_given(token: SecretStr | None) -> bool:
        expected = token.get_secret_value().encode() if token else None
        return expected is not None and hmac.compare_digest(
            given.encode(errors="replace"), expected
        )

    if scheme.lower() != "bearer":
        raise Unauthenticated("this run needs its token, as 'Authorization: Bearer TOKEN'")
    if is_given(config.token):
        return
    if not is_given(config.read_token):
        raise Unauthenticated("the token is wrong")
    if writes:
        raise PermissionDenied("this token may only read")
