"""The keys whose pieces are written before any record names them."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rolloutd.buffer.state.ledger import Ledger


class Staging:
    """Producers stage pieces under keys that begin with `ticket`.

    Each collection changes the ticket, and spares only the new one's keys. So a put may adopt a key
    for as long as its ticket is current.
    """

    def __init__(self, ledger: Ledger, discard: Callable[[str], None]) -> None:
        self._ledger, self._discard = ledger, discard
        self._own: set[str] = set()  # Those that a commit of this leader is about to adopt.
        self.change_ticket()

    def change_ticket(self) -> None:
        self.ticket = secrets.token_hex(8)

    def spares(self, key: str) -> bool:
        return key.startswith(self.ticket) or key in self._own

    @contextmanager
    def own_keys(self) -> Iterator[set[str]]:
        """Add keys to the set before writing them. After the block, those of no group go."""
        try:
            yield self._own
        finally:
            for key in self._own - {group.key for group in self._ledger.groups.values()}:
                self._discard(key)
            self._own.clear()
