"""Measuring a round's updates as they are read, one at a time."""

import contextlib
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from jepaflow.models.objectives.base import Role, names_with_role
from jepaflow.tasks.federation.screening.admission import UpdateReader
from jepaflow.tasks.federation.screening.direction import OPPOSED, SUPPORT_THRESHOLD, Reputation, support
from jepaflow.tasks.federation.screening.measures import buffer_drift, flat, rms, structure, summed_learning_rate, unit
from jepaflow.tasks.federation.screening.reference import Reference
from jepaflow.tasks.federation.update import Update
from jepaflow.tasks.run.description import Run
from jepaflow.tasks.run.journal import RoundRecord
from jepaflow.tasks.sharding.store import ShardError

MIN_PEERS = 2  # between just two sites, a cosine does not say which one is wrong


class UpdateMeasurer:
    """Holds three vectors of the model's size, however many sites there are.

    It reads only what retention always keeps, so that verdicts do not depend on `sharding.keep_rounds`.
    """

    def __init__(self, run: Run, history: Sequence[RoundRecord], reader: UpdateReader) -> None:
        self._reader, self._summed_lr = reader, summed_learning_rate(run, len(history))
        self._trained, self._followers = (
            names_with_role(reader.roles, Role.TRAINABLE),
            names_with_role(reader.roles, Role.EMA),
        )
        weights = flat(reader.weights, self._trained)
        directions: dict[str, Tensor] = {}
        self._reference = Reference.of(run)
        if self._reference:
            self._before = self._reference.score(reader.weights)
            directions["reference"] = self._reference.descent_direction(reader.weights, self._trained, len(history))
        if parent := history[-1].parent:
            with contextlib.suppress(ShardError):
                directions["course"] = weights - flat(reader.store.get(parent).tensors, self._trained)
        self._directions = {name: found for name, vector in directions.items() if (found := unit(vector)).any()}
        self._sum = torch.zeros_like(weights)
        self._summed: set[int] = set()

    def measure(self, site: int, update: Update, reputation: Reputation) -> dict[str, float]:
        delta = flat(update.deltas, self._trained)
        direction = unit(delta)
        found = {
            "pace": rms(delta) / (self._summed_lr or 1.0),
            "target_size": rms(flat(update.deltas, self._followers)),
            "lean": float(direction.sum()) / math.sqrt(len(direction)),
            "structure": structure(update.deltas[name] for name in self._trained),
            "drift": buffer_drift(update.buffers, self._reader.weights),
            **{name: float(direction @ other) for name, other in self._directions.items()},
            **self._against_its_last(direction, reputation),
            **self._effect(update),
        }
        # Sites that look reversed already stay out of the peers' sum, or a few of them could cancel it.
        if not reputation.flagged and support(found, {}) > -SUPPORT_THRESHOLD:
            self._sum += direction
            self._summed.add(site)
        return found

    def against_peers(self, site: int, ref: str) -> dict[str, float]:
        """Call once every update has been measured."""
        if len(self._summed - {site}) < MIN_PEERS:
            return {}
        direction = self._direction(ref)
        return {"peers": float(direction @ unit(self._sum - direction if site in self._summed else self._sum))}

    def _direction(self, ref: str) -> Tensor:
        return unit(flat(self._reader.read(ref).deltas, self._trained))

    def _against_its_last(self, direction: Tensor, reputation: Reputation) -> Mapping[str, float]:
        last = reputation.last
        if last and last.reply.update and (last.rejection is None or last.rejection.reason in OPPOSED):
            with contextlib.suppress(ShardError):
                return {"own" if last.accepted else "turn": float(direction @ self._direction(last.reply.update))}
        return {}

    def _effect(self, update: Update) -> Mapping[str, float]:
        if not self._reference or not self._before.finite:
            return {}
        after = self._reference.score(update.applied_to(self._reader.weights))
        if not after.finite:
            return {"mismatch": math.inf}
        return {"mismatch": after.mismatch - self._before.mismatch, "spread": after.spread - self._before.spread}
