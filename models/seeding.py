"""Seeds derived from what a draw is for, so that no draw depends on the order in which others were made."""

import hashlib


def seed_for(*parts: int | str) -> int:
    """A 63-bit seed that is the same in every process and on every machine."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 1
