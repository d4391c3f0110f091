"""What the labels can be read from: the trained encoder, its untrained twin, or the raw input."""

import math
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from threadpoolctl import threadpool_limits
from torch.nn import functional

from jepaflow.configs.errors import InputError
from jepaflow.configs.names import suggestion
from jepaflow.configs.section import Value
from jepaflow.configs.verification import VerificationConfig
from jepaflow.tasks.data.prepared import PreparedData, Target
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.training.environment import usable_cores
from jepaflow.tasks.verification.candidate import Candidate
from jepaflow.tasks.verification.pool import Pool
from jepaflow.tasks.verification.protocol import FEWEST_LABELS, FOLDS, Protocol, choose_protocol
from jepaflow.tasks.verification.scores import Gain, Scores, paired_gain

KINDS = ("few_label", "linear", "knn")
# Larger inputs are averaged down to this many values (a 32×32 colour image) for the raw baseline.
MOST_RAW_FEATURES = 3072


class Probe(Value):
    """`interval` is the 95% interval of `trained`, over `n` scored samples."""

    target: str
    kind: str
    metric: str
    higher_is_better: bool
    n: int
    trained: float
    untrained: float
    raw: float
    interval: tuple[float, float]
    protocol: str


@dataclass(frozen=True)
class Probing:
    """`gain` is the declared probe's, over the untrained twin; None where labels are too few."""

    probes: tuple[Probe, ...]
    gain: Gain | None


def declared_first(data: PreparedData, config: VerificationConfig) -> list[Target]:
    names = [target.name for target in data.targets]
    if config.target is not None and config.target not in names:
        advice = suggestion(config.target, names) if names else "The data has none; remove the key."
        raise InputError(f"verification.target: there is no label {config.target!r}. {advice}")
    return sorted(data.targets, key=lambda target: target.name != config.target)


def labelled_pool(data: PreparedData, config: VerificationConfig) -> tuple[Pool, list[Protocol]]:
    """The labelled samples, and a protocol for each target that has enough of them; the gate's comes first."""
    pool = Pool.of([Samples(site.labelled) for site in data.sites])
    held_out = pool.column(lambda samples: samples.held_out)
    sides = [np.flatnonzero(held_out == side)[: config.max_samples] for side in (False, True)]
    pool, held_out = pool.take(np.concatenate(sides)), held_out[np.concatenate(sides)]
    groups = pool.column(lambda samples: samples.groups)

    def protocol(target: Target) -> Protocol | None:
        labels = pool.column(lambda samples: samples.labels(target.name))
        return choose_protocol(target, labels, groups, held_out, config)

    protocols = [protocol(target) for target in declared_first(data, config)]
    if config.target and not protocols[0]:
        raise InputError(
            f"verification.target: {config.target!r} cannot be probed, which takes {FEWEST_LABELS} labels in {FOLDS} "
            "groups, and two different values. Add labels, or remove the key."
        )
    return pool, [found for found in protocols if found]


def score_each(protocol: Protocol, features: Sequence[np.ndarray], kind: str) -> list[Scores]:
    # On matrices this small, BLAS threads spend ten times longer waiting for each other than working.
    with threadpool_limits(1, "blas"), warnings.catch_warnings(), ThreadPoolExecutor(usable_cores()) as threads:
        warnings.filterwarnings("ignore", module="sklearn")  # the read-outs stop short of convergence on purpose
        return list(threads.map(lambda each: protocol.scores(each, kind), features))


def run_probes(candidate: Candidate, data: PreparedData) -> Probing:
    pool, protocols = labelled_pool(data, candidate.config.verification)
    if not protocols:
        return Probing((), None)
    calibrated = candidate.calibrated_twin([Samples(site.train) for site in data.sites])
    models = filter(None, (candidate.load(), candidate.twin().load(), calibrated))
    features = [pool.embed(model.embedder()) for model in models]
    features.append(np.concatenate(list(_raw_features(pool))))
    probes, gains = [], []
    for protocol in protocols:
        for kind in KINDS:
            trained, *twins, raw = score_each(protocol, features, kind)
            untrained = (max if protocol.classify else min)(twins, key=lambda scores: scores.mean)
            if kind == "few_label":
                gains.append(paired_gain(protocol.few_label_metric, protocol.classify, trained, untrained))
            low, high = trained.interval()
            probe = Probe(
                target=protocol.target.name,
                kind=kind,
                metric=protocol.metric,
                higher_is_better=protocol.classify,
                n=trained.samples,
                trained=trained.mean,
                untrained=untrained.mean,
                raw=raw.mean,
                interval=(max(0.0, low), min(1.0, high) if protocol.classify else high),
                protocol=protocol.name,
            )
            probes.append(probe)
    return Probing(tuple(probes), gains[0])


def _raw_features(pool: Pool) -> Iterator[np.ndarray]:
    for x in pool.inputs():
        axes = x.ndim - 2
        shrink = math.ceil((x[0].numel() / MOST_RAW_FEATURES) ** (1 / axes))
        average = functional.avg_pool2d if axes == 2 else functional.avg_pool1d
        yield average(x, shrink).flatten(1).numpy()
