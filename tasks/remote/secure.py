"""A site's side of secure aggregation: whom it masks for, and that no mask is used twice."""

from collections.abc import Mapping
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey
from torch import Tensor

from jepaflow.configs.site import PEER_KEY_PREFIX, SiteSettings
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.files import write_atomically
from jepaflow.configs.support.text import listed
from jepaflow.tasks.evaluation.head_sums import FOLDS
from jepaflow.tasks.evaluation.totals import additive
from jepaflow.tasks.remote.keys import exchange_key, peer_key_text
from jepaflow.tasks.remote.protocol import Prepare, Request
from jepaflow.tasks.remote.settings import Refusal
from jepaflow.tasks.run.jobs import JOBS
from jepaflow.tasks.run.key_derivation import derived_key
from jepaflow.tasks.run.masking import Roster

# What differs between the sites' requests for one job. All else must be the same, or the masks do not cancel.
OWN_FIELDS = {"data", "samples", "site", "state"}


def roster_of(site: SiteSettings, key: Ed25519PrivateKey) -> Roster | None:
    if not site.secure:
        return None
    peers = site.secure.peers
    if site.name in peers or len({peer_key_text(key), *peers.values()}) <= len(peers):
        raise InputError("secure.peers: must list only the other sites, each with a key of its own.")
    raw = {name: bytes.fromhex(text.removeprefix(PEER_KEY_PREFIX)) for name, text in peers.items()}
    return Roster(site.name, exchange_key(key), {name: X25519PublicKey.from_public_bytes(b) for name, b in raw.items()})


class Masker:
    """`spent` is a folder with a file for each nonce that has been used."""

    def __init__(self, site: SiteSettings, key: Ed25519PrivateKey, spent: Path) -> None:
        self._settings, self._roster, self._spent = site.secure, roster_of(site, key), spent
        self._bucket_secret = derived_key(key.private_bytes_raw(), "buckets")

    @property
    def digest(self) -> str:
        return self._roster.digest if self._roster else ""

    def shares(self, request: Request, what: str) -> bool:
        """Whether that may leave the site unmasked."""
        return not request.secure or bool(self._settings and what in self._settings.share)

    def check(self, request: Request) -> None:
        if not request.secure:
            if self._settings and self._settings.required:
                raise Refusal("it demands secure aggregation. Set federation.secure: true")
            return
        if not self._roster:
            raise Refusal("it pins no peers for secure aggregation. Add secure.peers to its config")
        if sorted(request.secure.roster) != (pinned := sorted([self._roster.name, *self._roster.peers])):
            raise Refusal(f"it masks only for exactly these sites, which its config pins: {listed(pinned, 8)}")
        if not JOBS[request.work.job].maskable:
            raise Refusal("that job's result is no total, so it cannot be masked")

    def masked_sums(self, request: Request, sums: dict[str, Tensor], classes: int) -> dict[str, Tensor]:
        return self.masked(request, additive(sums, (FOLDS + 1, classes), self._bucket_secret))

    def masked(self, request: Request, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Two results under one mask would give away their difference, so the nonce is recorded first."""
        nonce, work = request.secure and request.secure.nonce, request.work
        if not (self._roster and nonce) or (self._spent / nonce).exists():
            raise Refusal("it masks only once with each nonce")
        self._spent.mkdir(parents=True, exist_ok=True)
        write_atomically(self._spent / nonce, b"")
        own = dict.fromkeys(OWN_FIELDS, True) | dict.fromkeys(("ours", "theirs"), OWN_FIELDS)
        job = work.job if isinstance(work, Prepare) else work.model_dump_json(exclude=own)
        return self._roster.masked(tensors, f"{nonce} {job}")
