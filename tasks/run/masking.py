"""Secure aggregation by pairwise masks (Bonawitz et al., 2017), without its recovery from dropouts.

Values become fixed-point integers modulo 2⁶⁴. Each pair of sites derives one stream of random integers, which one adds
and the other subtracts, so the masks cancel in the total over all sites and in no other.
"""

import hashlib
import json
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from torch import Tensor

from jepaflow.configs.support.errors import IntegrityError
from jepaflow.tasks.run.key_derivation import derived_key

# A value is rounded to a multiple of 2⁻²⁴. The sites share the range ±2³⁸ equally, so no total can wrap around.
SCALE, RANGE = 2.0**24, 2.0**38
# For each tensor, in the order of their names: whether it was out of range. Last, a zero that shows that masks cancel.
FLAGS = "flags"


class MasksRemain(IntegrityError):
    pass


def new_nonce() -> str:
    return uuid.uuid4().hex


@dataclass(frozen=True)
class Roster:
    """One site's view of all the sites: its own `name` and `key`, and its peers' public keys."""

    name: str
    key: X25519PrivateKey
    peers: Mapping[str, X25519PublicKey]

    @property
    def digest(self) -> str:
        """The same at two sites only if they pin the same names and keys."""
        keys = {self.name: self.key.public_key(), **self.peers}
        pinned = {name: key.public_bytes_raw().hex() for name, key in keys.items()}
        return hashlib.sha256(json.dumps(pinned, sort_keys=True).encode()).hexdigest()

    def masked(self, tensors: Mapping[str, Tensor], context: str) -> dict[str, Tensor]:
        """`context` must be the same at every site, and never be used again. A tensor out of range is sent as zeros."""
        values = {name: tensors[name].double().numpy() for name in sorted(tensors)}
        fits = {name: bool((np.abs(each) < RANGE / (len(self.peers) + 1)).all()) for name, each in values.items()}
        fixed = {name: np.rint(each * SCALE) if fits[name] else np.zeros_like(each) for name, each in values.items()}
        fixed[FLAGS] = np.array([*(not each for each in fits.values()), 0])
        words = {name: np.array(each, np.int64, order="C") for name, each in fixed.items()}
        layout = [(name, each.shape) for name, each in words.items()]
        purpose = hashlib.sha256(json.dumps([self.digest, context, layout]).encode()).hexdigest()
        for peer, public in self.peers.items():
            key = derived_key(self.key.exchange(public), f"mask {purpose}")
            stream = Cipher(algorithms.ChaCha20(key, bytes(16)), None).encryptor()  # the key is used for this alone
            for each in words.values():
                mask = np.frombuffer(stream.update(bytes(each.nbytes)), "<i8").reshape(each.shape)
                (np.add if self.name < peer else np.subtract)(each, mask, out=each)
        return {name: torch.from_numpy(each) for name, each in words.items()}


def unmasked_total(parts: Iterable[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """float64. A tensor that was out of range or not finite at any site is NaN."""
    total: dict[str, np.ndarray] = {}
    for part in parts:
        total = total or {name: np.zeros(tensor.shape, np.int64) for name, tensor in part.items()}
        if {name: (t.shape, t.dtype) for name, t in part.items()} != {
            n: (t.shape, torch.int64) for n, t in total.items()
        }:
            raise MasksRemain("the sites' masked tensors differ in names or shapes. Run one release at every site.")
        for name, each in total.items():
            np.add(each, part[name].numpy(), out=each)
    flags = total.pop(FLAGS, np.ones(1)).ravel()
    if len(flags) != len(total) + 1 or flags[-1]:
        raise MasksRemain("the sites' masks do not cancel. Check that each pins the same secure.peers.")
    return {
        name: torch.from_numpy(np.where(flag, np.nan, total[name] / SCALE))
        for name, flag in zip(sorted(total), flags, strict=False)
    }
