"""Session ids. They seed sampling, so the same origin must always give the same ones."""

import hashlib


def session_ids(origin: str, count: int) -> list[int]:
    hashes = (
        hashlib.blake2b(f"{origin}:{place}".encode(), digest_size=8) for place in range(count)
    )
    return [int.from_bytes(hashed.digest(), "little") % (2**53 - 1) + 1 for hashed in hashes]
