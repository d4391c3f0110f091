"""Keys from secrets. Apart from masking, so that the commands that only print a key need not import torch."""

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF


def derived_key(secret: bytes, purpose: str) -> bytes:
    return HKDF(hashes.SHA256(), length=32, salt=None, info=f"jepaflow {purpose}".encode()).derive(secret)
