"""What the labels can be read from: the trained encoder, its untrained baseline, or the raw input."""

import math
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager
from dataclasses import dataclass
from threading import Event

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch.nn import functional

from jepaflow.configs.evaluation import VerificationConfig
from jepaflow.configs.section import Value
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.names import suggestion
from jepaflow.models.objectives.base import Objective
from jepaflow.tasks.data.cache.selections import Samples
from jepaflow.tasks.data.prepared import PreparedData, Target
from jepaflow.tasks.evaluation.candidate import Candidate
from jepaflow.tasks.evaluation.head import Head
from jepaflow.tasks.evaluation.pool import Pool
from jepaflow.tasks.evaluation.protocol import FOLDS, KINDS, MIN_LABELS, Measured, Protocol, choose_protocol
from jepaflow.tasks.evaluation.scores import Gain, Scores, paired_gain

# Larger inputs are averaged down to this many values (a 32×32 colour image) for the raw baseline.
MAX_RAW_FEATURES = 3072
# A larger table could be neither read nor drawn.
MAX_CONFUSED_CLASSES = 100


class Probe(Value):
    """`interval` is the 95% interval of `trained`, over `n` scored samples.

    A `linear` probe is the head that is registered. Its `confusion` has a row for each true class of `classes`, and a
    column for each predicted one.
    """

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
    classes: tuple[str, ...] = ()
    confusion: tuple[tuple[int, ...], ...] = ()


@dataclass(frozen=True)
class Probing:
    """`gain` is the declared probe's, over the untrained baseline; None where labels are too few."""

    probes: tuple[Probe, ...]
    gain: Gain | None
    heads: tuple[Head, ...] = ()


@dataclass(frozen=True)
class Baselines:
    """By target and kind of probe. They need no trained weights, so they can be measured while the sites train."""

    untrained: dict[tuple[str, str], Scores]
    raw: dict[tuple[str, str], Scores]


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
            f"verification.target: {config.target!r} cannot be probed, which takes {MIN_LABELS} labels in {FOLDS} "
            "groups, and two different values. Add labels, or remove the key."
        )
    return pool, [found for found in protocols if found]


def probe_baselines(candidate: Candidate, data: PreparedData, unwanted: Event | None = None) -> Baselines:
    """On one thread, since the sites may be training meanwhile. Setting `unwanted` ends it with CancelledError."""
    pool, protocols = labelled_pool(data, candidate.config.verification)
    baselines = Baselines({}, {})
    if not protocols:
        return baselines

    def go_on(*_: object) -> None:
        if unwanted and unwanted.is_set():
            raise CancelledError

    def measure(untrained: Objective | None) -> list[dict[str, Measured]]:
        go_on()
        if untrained:
            untrained.embedder().register_forward_pre_hook(go_on)
        features = pool.embed(untrained.embedder()) if untrained else np.concatenate(list(_raw_features(pool)))
        return [protocol.measure(features) for protocol in protocols]

    torch.get_num_threads()  # or torch would set this thread's count later, over the limit
    with threadpool_limits(1):
        forms_untrained = (
            candidate.untrained().load(),
            candidate.calibrated_untrained([Samples(site.train) for site in data.sites]),
        )
        results = [measure(untrained) for untrained in (None, *filter(None, forms_untrained))]
    for protocol, raw, *forms in zip(protocols, *results, strict=True):
        better = max if protocol.classify else min
        for kind in KINDS:
            key = protocol.target.name, kind
            baselines.raw[key] = raw[kind].scores
            baselines.untrained[key] = better((form[kind].scores for form in forms), key=lambda scores: scores.mean)
    return baselines


def run_probes(candidate: Candidate, data: PreparedData, baselines: Baselines | None = None) -> Probing:
    pool, protocols = labelled_pool(data, candidate.config.verification)
    if not protocols:
        return Probing((), None)
    baselines = baselines or probe_baselines(candidate, data)
    features = pool.embed(candidate.load().embedder())
    probes, gains, heads = [], [], []
    for protocol in protocols:
        with one_blas_thread():
            measured = protocol.measure(features)
            heads.append(measured["linear"].head or protocol.head_on_all(features))
        probes += [_probe(protocol, kind, measured[kind], baselines) for kind in KINDS]
        few, untrained = measured["few_label"].scores, baselines.untrained[protocol.target.name, "few_label"]
        gains.append(paired_gain(protocol.few_label_metric, protocol.classify, few, untrained))
    return Probing(tuple(probes), gains[0], tuple(heads))


def one_blas_thread() -> AbstractContextManager[object]:
    """On matrices this small, BLAS threads spend ten times longer waiting for each other than working."""
    return threadpool_limits(1, "blas")


def _probe(protocol: Protocol, kind: str, measured: Measured, baselines: Baselines) -> Probe:
    scores, target = measured.scores, protocol.target
    low, high = scores.share_interval() if protocol.classify else scores.interval()
    classes = target.classes if kind == "linear" and len(target.classes) <= MAX_CONFUSED_CLASSES else ()
    confusion = np.zeros((len(classes), len(classes)), int)
    if classes:
        np.add.at(confusion, (measured.truth.astype(int), measured.guesses.astype(int)), 1)
    return Probe(
        target=target.name,
        kind=kind,
        metric=protocol.metric,
        higher_is_better=protocol.classify,
        n=scores.samples,
        trained=scores.mean,
        untrained=baselines.untrained[target.name, kind].mean,
        raw=baselines.raw[target.name, kind].mean,
        interval=(max(0.0, low), high),
        protocol=protocol.name,
        classes=classes,
        confusion=confusion.tolist(),
    )


def _raw_features(pool: Pool) -> Iterator[np.ndarray]:
    for x in pool.inputs():
        axes = x.ndim - 2
        shrink = math.ceil((x[0].numel() / MAX_RAW_FEATURES) ** (1 / axes))
        average = functional.avg_pool2d if axes == 2 else functional.avg_pool1d
        yield average(x, shrink).flatten(1).numpy()
