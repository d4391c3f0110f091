"""Sites that really misbehave, as `inject` asks. Each trains first, so its metrics and trace look like any other's.

Everything here follows from the seed, the site, the round and the journal. Screening never sees any of it.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import signal
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Generator, Tensor

from jepaflow.configs.support.workspace import RunFolder
from jepaflow.models.seeding import seed_for
from jepaflow.tasks.federation.update import Tensors, Update, pack, sent_layout, unpack
from jepaflow.tasks.run.journal import RoundRecord, SiteReply, SiteRequest
from jepaflow.tasks.sharding.store import ShardError, Store

if TYPE_CHECKING:
    from jepaflow.tasks.run.description import Run

# With their default strengths. `collapse` is a training fault, which one site can suffer as well as all.
SITE_FAULTS = {
    "nan": 1.0,  # entries of each tensor
    "sign_flip": 1.0,  # the factor on the reversed delta
    "scale": 10.0,  # the factor on the delta
    "noise": 3.0,  # the added noise's size over the delta's
    "free_ride": 0.01,  # the size of the noise that hides the idleness, over an honest delta's
    "stale": 1.0,
    "alie": 1.5,  # standard deviations; this and the next are ByzFL's defaults
    "ipm": 2.0,  # the factor on the reversed honest mean
    "inflated_count": 100.0,  # the factor on the sample count
    "crash": math.inf,  # attempts in a round that fail
    "hang": math.inf,
    "corrupt_shard": math.inf,  # shards that are damaged
}
STEPS_BEFORE_GOING_DOWN = 3

Strengths = dict[str, float]


def site_faults(run: Run, site: int, round_number: int) -> Strengths:
    """The site faults of this site in this round."""
    return {
        injection.fault: injection.strength or SITE_FAULTS[injection.fault]
        for injection in run.config.inject
        if injection.fault in SITE_FAULTS and injection.applies_to(site, run.data.sites[site].name, round_number)
    }


def failing(heartbeat: Callable[[], None], faults: Strengths, attempt: int, steps: int) -> Callable[[], None]:
    """The heartbeat, which in mid-round kills this process (`crash`) or never returns (`hang`)."""
    beats = itertools.count(1)

    def beat() -> None:
        heartbeat()
        if next(beats) == min(steps, STEPS_BEFORE_GOING_DOWN):
            if attempt <= faults.get("crash", 0):
                os.kill(os.getpid(), signal.SIGKILL)
            if attempt <= faults.get("hang", 0):
                threading.Event().wait()

    return beat


def _noise_like(delta: Tensor, generator: Generator) -> Tensor:
    return torch.randn(delta.shape, generator=generator) * delta.square().mean().sqrt()


def _with_nan(delta: Tensor, strength: float, generator: Generator) -> Tensor:
    places = torch.randint(delta.numel(), (min(delta.numel(), math.ceil(strength)),), generator=generator)
    return delta.flatten().index_fill(0, places, math.nan).view(delta.shape)


_DISTORTIONS: dict[str, Callable[[Tensor, float, Generator], Tensor]] = {
    "nan": _with_nan,
    "sign_flip": lambda delta, strength, _: -strength * delta,
    "scale": lambda delta, strength, _: strength * delta,
    "noise": lambda delta, strength, generator: delta + strength * _noise_like(delta, generator),
    "free_ride": lambda delta, strength, generator: strength * _noise_like(delta, generator),
}


def distorted(update: Update, faults: Strengths, seed: int, request: SiteRequest) -> Update:
    # The label is hashed into the seed, so renaming it would change what a resumed run injects.
    generator = Generator().manual_seed(seed_for(seed, "rehearsal", request.site, request.round))
    deltas = update.deltas
    for fault, strength in faults.items():
        if distort := _DISTORTIONS.get(fault):
            deltas = {name: distort(delta, strength, generator) for name, delta in deltas.items()}
    return Update(deltas, update.buffers)


def repeated(sent: Tensors, faults: Strengths, store: Store, request: SiteRequest) -> Tensors:
    """`stale`: the tensors of the site's last update, which go out again under this round's claim."""
    if "stale" in faults and request.last_update:
        with contextlib.suppress(ShardError):
            return store.get(request.last_update).tensors
    return sent


def claimed_samples(samples: int, faults: Strengths) -> int:
    return math.ceil(samples * faults.get("inflated_count", 1))


def corrupt(store: Store, ref: str, faults: Strengths) -> None:
    """`corrupt_shard`: turn a byte over in the middle of each stored shard."""
    shards = len(store.manifest(ref).names) if "corrupt_shard" in faults else 0
    for place in range(math.ceil(min(shards, faults.get("corrupt_shard", 0)))):
        content = bytearray(store.read_shard(ref, place))
        content[len(content) // 2] ^= 0xFF
        store.write_shard(ref, place, bytes(content))


def collude(
    folder: RunFolder, run: Run, history: Sequence[RoundRecord], replies: Sequence[SiteReply]
) -> list[SiteReply]:
    """The replies, once the sites that attack have seen the honest updates and replaced their own.

    `alie` sends μ − z·σ of the honest deltas, entry by entry (Baruch et al., 2019: A Little Is Enough), and `ipm`
    sends −ε·μ (Xie et al., 2020: Fall of Empires).
    """
    faults = {reply.site: site_faults(run, reply.site, len(history)) for reply in replies}
    sent = {reply.site: reply.update for reply in sorted(replies, key=lambda reply: reply.site) if reply.update}
    attackers = [site for site in sent if faults[site].keys() & {"alie", "ipm"} and "corrupt_shard" not in faults[site]]
    if not attackers:
        return list(replies)
    store, config = Store(str(folder.store)), run.config
    weights, roles = store.get(history[-1].result).tensors, run.untrained().roles()

    def read(site: int) -> Update:
        return unpack(store.get(sent[site]).tensors, weights, roles, config.federation)

    seen = [site for site in sent if not faults[site]] or attackers
    mean, deviation = _mean_and_deviation(read(site).deltas for site in seen)
    for site in attackers:
        if "alie" in faults[site]:
            deltas = {name: mean[name] - faults[site]["alie"] * deviation[name] for name in mean}
        else:
            deltas = {name: -faults[site]["ipm"] * mean[name] for name in mean}
        tensors, _ = pack(Update(deltas, read(site).buffers), {}, config.federation)
        sent[site] = store.put(tensors, sent_layout(config), store.manifest(sent[site]).metadata)
    return [reply.model_copy(update={"update": sent.get(reply.site)}) for reply in replies]


def _mean_and_deviation(deltas: Iterable[Tensors]) -> tuple[Tensors, Tensors]:
    sums: Tensors = {}
    squares: Tensors = {}
    count = 0
    for delta in deltas:
        count += 1
        for name, tensor in delta.items():
            sums[name] = tensor.double() + sums.get(name, 0.0)
            squares[name] = tensor.double().square() + squares.get(name, 0.0)
    variances = {name: (squares[name] - sums[name].square() / count) / max(1, count - 1) for name in sums}
    return (
        {name: (total / count).float() for name, total in sums.items()},
        {name: variance.clamp(min=0).sqrt().float() for name, variance in variances.items()},
    )
