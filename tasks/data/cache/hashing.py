"""Unseeded hashes: the names of things in the cache, and the keys that decide what is held out."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np


def key_of(*parts: bytes | memoryview) -> int:
    """The first eight bytes of the SHA-256, as an int64."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return int.from_bytes(digest.digest()[:8], "big", signed=True)


def name_of(*parts: Any) -> str:
    """A name for arrays and JSON values that changes when any of them does."""
    digest = hashlib.sha256()
    for part in parts:
        content = part.tobytes() if isinstance(part, np.ndarray) else json.dumps(part, sort_keys=True).encode()
        digest.update(hashlib.sha256(content).digest())
    return digest.hexdigest()[:32]


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def unit_interval(keys: np.ndarray) -> np.ndarray:
    """int64 keys as numbers in [0, 1)."""
    return (keys.astype(np.uint64) >> np.uint64(11)) / 2.0**53
