"""What an update must be, whatever its peers sent: readable, of this round, of this model, finite."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from jepaflow.configs.federation import FederationConfig
from jepaflow.models.objectives.base import Role
from jepaflow.tasks.federation.update import Claim, Update, unpack
from jepaflow.tasks.run.journal import Entry, SiteReply, Verdict
from jepaflow.tasks.sharding.store import ShardError, Store

MAX_SAMPLES = 2**53  # what float64, in which FedAvg weighs, counts exactly
# No encoding of an update takes more than this many times the model's bytes, plus a little for a tiny model.
MAX_BYTES_FACTOR, SPARE_BYTES = 2, 1024


def without_update(reply: SiteReply) -> Entry:
    return Entry(reply=reply, rejection=reply.failure or Verdict(reason="error", evidence="no update"))


def unreadable(reply: SiteReply, error: ShardError) -> Entry:
    evidence = f"{', '.join(error.damaged) or 'the update'} cannot be read or rebuilt from parity"
    return Entry(reply=reply, rejection=Verdict(reason="corrupt_shard", evidence=evidence))


@dataclass(frozen=True)
class UpdateReader:
    """Reads updates to these global weights."""

    store: Store
    weights: Mapping[str, Tensor]
    roles: Mapping[str, Role]
    config: FederationConfig

    def read(self, ref: str) -> Update:
        return unpack(self.store.get(ref).tensors, self.weights, self.roles, self.config)

    def receive(self, reply: SiteReply) -> tuple[Entry, tuple[Claim, Update] | None]:
        """The entry is a rejection, and comes alone, if there is nothing that could be aggregated."""
        if reply.update is None:
            return without_update(reply), None
        try:
            return self._open(reply, reply.update)
        except ShardError as error:
            return unreadable(reply, error), None
        except ValueError as error:
            return Entry(reply=reply, rejection=Verdict(reason="malformed", evidence=str(error))), None

    def _open(self, reply: SiteReply, ref: str) -> tuple[Entry, tuple[Claim, Update]]:
        manifest, model_bytes = self.store.manifest(ref), sum(tensor.nbytes for tensor in self.weights.values())
        if manifest.data_bytes > MAX_BYTES_FACTOR * model_bytes + SPARE_BYTES:
            raise ValueError(f"it has {manifest.data_bytes:,} bytes, and the model {model_bytes:,}")
        try:
            claim = Claim.model_validate(manifest.metadata)
        except ValueError:
            raise ValueError("its manifest does not give its run, site, round, attempt, base and samples") from None
        if not 0 < claim.samples <= MAX_SAMPLES:
            raise ValueError(f"it claims {claim.samples!s:.20} samples")
        stored = self.store.get(ref)
        entry = Entry(
            reply=reply,
            samples=claim.samples,
            bytes_up=manifest.data_bytes,
            content=manifest.weights_hash,
            rebuilt=self.store.verify(ref) if stored.rebuilt else (),
        )
        return entry, (claim, unpack(stored.tensors, self.weights, self.roles, self.config))


def false_claim(claim: Claim, expected: Claim) -> Verdict | None:
    """The expected sample count is the one that the site had when the run began."""
    for key in ("run", "site", "round", "base", "attempt"):
        said, true = getattr(claim, key), getattr(expected, key)
        if said != true:
            reason = "malformed" if key in ("run", "site") else "stale"
            return Verdict(
                reason=reason, evidence=f"it is for {key} {said!s:.12}, and {key} {true!s:.12} was asked for"
            )
    if claim.samples != expected.samples:
        evidence = f"it claims {claim.samples:,} samples, and had {expected.samples:,} when the run began"
        return Verdict(reason="inflated_count" if claim.samples > expected.samples else "malformed", evidence=evidence)
    return None


def non_finite(tensors: Mapping[str, Tensor]) -> Verdict | None:
    suspects = (name for name, tensor in tensors.items() if not math.isfinite(tensor.sum()))  # a sum is far cheaper
    name = next((name for name in suspects if not tensors[name].isfinite().all()), None)
    return None if name is None else Verdict(reason="nan", evidence=f"{name} holds NaN or Inf")


def impossible_buffers(update: Update) -> Verdict | None:
    for name, values in update.buffers.items():
        if name.endswith(("running_var", "num_batches_tracked")) and (values < 0).any():
            return Verdict(reason="bad_buffers", evidence=f"{name} is negative")
    return None


def repeat(entry: Entry, update: Update, first_sent: Mapping[str | None, int]) -> Verdict | None:
    """Weights that do not move at all, as at a learning rate of 0, repeat honestly."""
    if entry.content in first_sent and any(delta.any() for delta in update.deltas.values()):
        return Verdict(reason="stale", evidence=f"its tensors are those sent in round {first_sent[entry.content]}")
    return None
