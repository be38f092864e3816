"""How to reach a buffer: its addresses, the token and TLS."""

import json
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import grpc

from rolloutd.errors import InvalidRequest


@dataclass(frozen=True)
class Target:
    addresses: Sequence[str]
    token: str | None = field(repr=False)
    tls: bool | str | os.PathLike[str]  # A path names the certificates to trust.
    silence_s: float = 20.0  # A peer that answers no ping for this long is given up.
    server_name: str | None = None

    def __post_init__(self) -> None:
        if not self.addresses:
            raise InvalidRequest("the buffer's address is empty")
        if self.token and not is_token(self.token):
            raise InvalidRequest("the token may hold only visible ASCII characters")

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (("authorization", f"Bearer {self.token}"),) if self.token else ()

    def open(self, address: str, *, spread: bool = False) -> grpc.Channel:
        """A name may stand for several buffers, and the channel keeps to one of them, at random.

        So a caller that looks for the leader opens a new channel after UNAVAILABLE. With `spread`,
        the calls go in turn to all that are up.
        """
        if self.tls:
            return grpc.secure_channel(address, self._credentials(), self._options(spread))
        return grpc.insecure_channel(address, self._options(spread))

    def open_async(self, address: str, *, spread: bool = False) -> grpc.aio.Channel:
        if self.tls:
            return grpc.aio.secure_channel(address, self._credentials(), self._options(spread))
        return grpc.aio.insecure_channel(address, self._options(spread))

    def _credentials(self) -> grpc.ChannelCredentials:
        try:
            trusted = None if isinstance(self.tls, bool) else Path(self.tls).read_bytes()
        except OSError as error:
            raise InvalidRequest(f"cannot read {self.tls}: {error.strerror}") from None
        return grpc.ssl_channel_credentials(trusted)

    def _options(self, spread: bool) -> list[tuple[str, int | str]]:
        half_ms = max(500, round(self.silence_s * 500))
        policy = {"round_robin": {}} if spread else {"pick_first": {"shuffleAddressList": True}}
        options: dict[str, int | str] = {
            "grpc.service_config": json.dumps({"loadBalancingConfig": [policy]}),
            # A buffer that comes back may have a new IP address. The default is 30 s.
            "grpc.dns_min_time_between_resolutions_ms": 1_000,
            # Pings find a frozen or vanished peer during a long, quiet call.
            "grpc.keepalive_time_ms": half_ms,
            "grpc.keepalive_timeout_ms": half_ms,
            "grpc.http2.ping_timeout_ms": half_ms,
            "grpc.http2.max_pings_without_data": 0,
            "grpc.min_reconnect_backoff_ms": half_ms,  # Despite its name, the time to connect.
            "grpc.initial_reconnect_backoff_ms": 100,
            "grpc.max_reconnect_backoff_ms": 1_000,
            "grpc.max_receive_message_length": -1,
            # A shell's http_proxy is for the internet, and would take even loopback there.
            "grpc.enable_http_proxy": 0,
            # A forked child must not be handed its parent's connection.
            "grpc.use_local_subchannel_pool": 1,
        }
        if self.server_name:
            options["grpc.ssl_target_name_override"] = self.server_name
        return list(options.items())


def split_addresses(addresses: str | Sequence[str]) -> list[str]:
    listed = addresses.split(",") if isinstance(addresses, str) else addresses
    return [address.strip() for address in listed if address.strip()]


def hosts_behind(address: str) -> frozenset[str]:
    """The IP addresses that a name stands for now, in one family. This waits for DNS."""
    if address.startswith(("ipv4:", "ipv6:")):  # gRPC's form for a fixed list.
        return frozenset(address.split(","))
    if "/" in (name := address.removeprefix("dns:///")):  # A socket, or a DNS server of its own.
        return frozenset()
    try:
        found = socket.getaddrinfo(urlsplit(f"//{name}").hostname, None, type=socket.SOCK_STREAM)
    except (OSError, ValueError):  # gRPC says what is wrong with the address, if anything is.
        return frozenset()
    return frozenset(str(place[0]) for family, *_, place in found if family == found[0][0])


def is_token(text: str) -> bool:
    return text.isascii() and text.isprintable() and " " not in text
