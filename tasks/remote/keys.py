"""Ed25519 keys: a private one is a PEM file that only its owner can read, and a public one is a line of text."""

import os
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from jepaflow.configs.federation import KEY_PREFIX
from jepaflow.configs.site import PEER_KEY_PREFIX
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.workspace import Workspace
from jepaflow.tasks.run.key_derivation import derived_key


def coordinator_key_path() -> Path:
    return Workspace.current().place("coordinator.key")


def create_key(path: Path) -> Ed25519PrivateKey:
    """Raises FileExistsError rather than replace one."""
    key = Ed25519PrivateKey.generate()
    pem = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.parent.mkdir(parents=True, exist_ok=True)
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(pem)
        file.flush()
        os.fsync(file.fileno())
    return key


def read_key(path: Path, if_absent: str) -> Ed25519PrivateKey:
    if not path.is_file():
        raise InputError(f"{path}: there is no private key here. {if_absent}")
    if path.stat().st_mode & 0o007:
        raise InputError(f"{path}: any user of this machine can read or change this private key. Run chmod 600 on it.")
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise InputError(f"{path}: is not an Ed25519 private key in unencrypted PEM. Restore it from a copy.")
    return key


def public_text(key: Ed25519PrivateKey) -> str:
    return KEY_PREFIX + key.public_key().public_bytes_raw().hex()


def exchange_key(key: Ed25519PrivateKey) -> X25519PrivateKey:
    """For secure aggregation. It follows from the signing key, so a site has one file to keep."""
    return X25519PrivateKey.from_private_bytes(derived_key(key.private_bytes_raw(), "exchange key"))


def peer_key_text(key: Ed25519PrivateKey) -> str:
    return PEER_KEY_PREFIX + exchange_key(key).public_key().public_bytes_raw().hex()


def is_signed(content: bytes, signature: bytes, public: str) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(bytes.fromhex(public.removeprefix(KEY_PREFIX))).verify(signature, content)
    except (InvalidSignature, ValueError):
        return False
    return True
