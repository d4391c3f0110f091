"""What the labels can be read from: the trained encoder, or a baseline that costs no training."""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from threading import Event

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch.nn import functional

from jepaflow.configs.evaluation import VerificationConfig
from jepaflow.configs.section import Value
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.names import suggestion
from jepaflow.tasks.data.prepared import PreparedData, Target
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.evaluation.candidate import Candidate
from jepaflow.tasks.evaluation.cross_validation import Validated, cross_validate
from jepaflow.tasks.evaluation.head import Head
from jepaflow.tasks.evaluation.head_scores import (
    PUBLISHED,
    RAW,
    UNTRAINED,
    BaselineScore,
    HeadScore,
    ModelCost,
    beats_beyond_doubt,
    head_findings,
    learning_gain,
    unmeasured,
)
from jepaflow.tasks.evaluation.head_sums import FOLDS, HELD_OUT, Features, Heartbeat, Labelled, feature_sets, finite
from jepaflow.tasks.evaluation.label_sources import InMemory
from jepaflow.tasks.evaluation.pool import Pool
from jepaflow.tasks.evaluation.protocol import MIN_HELD_OUT, MIN_LABELS, Measured, Protocol, choose_protocol
from jepaflow.tasks.evaluation.remote_heads import validate_at_sites
from jepaflow.tasks.evaluation.scores import Gain, Scores
from jepaflow.tasks.evaluation.self_training import Clusters, unlabelled_clusters
from jepaflow.tasks.evaluation.spectral.attributes import MAX_CLASSES
from jepaflow.tasks.faults.finding import Finding
from jepaflow.tasks.run.executor import Executor

# Larger inputs are averaged down to this many values (a 32×32 colour image) for the raw baseline.
MAX_RAW_FEATURES = 3072
# A larger table could be neither read nor drawn.
MAX_CONFUSED_CLASSES = 100


class Probe(Value):
    """`interval` is the 95% interval of `trained`, over `n` scored samples. An accuracy is plain, not balanced.

    A `linear` probe (`ridge`, where the data stays at the sites) is the head that is registered. Its `confusion` has a
    row for each true class of `classes`, and a column for each predicted one.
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
    """`gain` over the untrained encoder is None where labels cannot tell. It and `baselines` are on one target.

    `beaten` says which baseline is better beyond doubt, if one is.
    """

    probes: tuple[Probe, ...] = ()
    gain: Gain | None = None
    heads: tuple[Head, ...] = ()
    head_scores: tuple[HeadScore, ...] = ()
    baselines: tuple[BaselineScore, ...] = ()
    findings: tuple[Finding, ...] = ()
    beaten: str | None = None
    distillation: tuple[ModelCost, ...] = ()
    validated: tuple[Validated, ...] = ()


@dataclass(frozen=True)
class Probed:
    """One model's results, by the target's name and then by kind of probe."""

    heads: Mapping[str, Validated]
    probes: Mapping[str, Mapping[str, Measured]]
    protocols: Mapping[str, str]
    confusions: Mapping[str, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True)
class Embedded:
    """The labelled samples' feature sets. The `unlabelled` ones are embedded only if a head could gain by them."""

    features: Features
    standardise: bool = True
    unlabelled: Callable[[], Mapping[str, Clusters]] = dict

    @classmethod
    def by(cls, embed: Callable[[Pool], Features], pool: Pool, data: PreparedData, standardise: bool) -> "Embedded":
        return cls(embed(pool), standardise, lambda: unlabelled_clusters(data.sites, embed))

    @classmethod
    def of(cls, model: Candidate, pool: Pool, data: PreparedData, go_on: Heartbeat = lambda: None) -> "Embedded":
        return cls.by(lambda some: feature_sets(model, data.sites, some, go_on), pool, data, model.needs_standardising)

    def with_labels(self, labelled: Labelled) -> InMemory:
        return InMemory(labelled, self.features, self.standardise, self.unlabelled)


# By name, the untrained one first. They need no trained weights, so they can be measured while the sites train.
Baselines = dict[str, Probed]


def declared_first(data: PreparedData, config: VerificationConfig) -> list[Target]:
    """The targets, with the gate's first. One that is declared must have enough labels, wherever the data lies."""
    names = [target.name for target in data.targets]
    if config.target is not None and config.target not in names:
        advice = suggestion(config.target, names) if names else "The data has none; remove the key."
        raise InputError(f"verification.target: there is no label {config.target!r}. {advice}")
    targets = sorted(data.targets, key=lambda target: target.name != config.target)
    if config.target and not _has_enough_labels(targets[0]):
        raise _cannot_be_probed(config.target)
    return targets


def _has_enough_labels(target: Target) -> bool:
    return target.labelled >= MIN_LABELS and len(target.classes) != 1


def _cannot_be_probed(target: str) -> InputError:
    return InputError(
        f"verification.target: {target!r} cannot be probed, which takes {MIN_LABELS} labels in {FOLDS} groups, and "
        "two different values. Add labels, or remove the key."
    )


def labelled_pool(data: PreparedData, config: VerificationConfig) -> tuple[Pool, list[Protocol]]:
    """The labelled samples, and a protocol for each target that has enough of them; the gate's comes first."""
    pool = Pool.of([Samples(site.labelled) for site in data.sites])
    held_out = pool.column(lambda samples: samples.held_out)
    sides = [np.flatnonzero(held_out == side)[: config.max_samples] for side in (False, True)]
    pool, held_out = pool.take(np.concatenate(sides)), held_out[np.concatenate(sides)]
    groups, targets = pool.column(lambda samples: samples.groups), declared_first(data, config)
    protocols = [
        choose_protocol(target, labels, groups, held_out, config)
        for target, labels in zip(targets, pool.labels(targets), strict=True)
    ]
    if config.target and not protocols[0]:
        raise _cannot_be_probed(config.target)
    return pool, [replace(found, chosen=pool.chosen()) for found in protocols if found]


def as_labelled(protocols: Sequence[Protocol], held_out: np.ndarray) -> Labelled:
    """A hold-out with enough labels to score a head is kept out of every fit."""
    fitted = np.array([~held_out | (protocol.name != "held out") for protocol in protocols])
    labels = np.array([protocol.labels for protocol in protocols])
    targets, first = [protocol.target for protocol in protocols], protocols[0]
    return Labelled(targets, labels, first.groups, held_out, fitted, chosen=first.chosen, finetuned=first.finetuned)


def validate_heads(
    sides: Sequence[tuple[Candidate, PreparedData]],
    scratch: str,
    threads: int,
    executor: Executor,
    given: Head | None = None,
) -> list[Mapping[str, Validated]]:
    """Each model's heads, wherever the data lies. The first's config rules, and the last may be `given` its head."""
    config, data = sides[0][0].config.verification, sides[0][1]
    if not data.readable:
        targets = [t for t in declared_first(data, config) if _has_enough_labels(t) and len(t.classes) <= MAX_CLASSES]
        return [*validate_at_sites(sides, targets, scratch, threads, executor, given)]
    found: list[Mapping[str, Validated]] = []
    for (model, data), head in zip(sides, [None] * (len(sides) - 1) + [given], strict=True):
        pool, protocols = labelled_pool(data, config)
        if not protocols:
            return [{} for _ in sides]
        labelled = as_labelled(protocols, pool.column(lambda samples: samples.held_out))
        groups = {site.name: Samples(site.labelled).groups for site in data.sites}
        samples = replace(Embedded.of(model, pool, data).with_labels(labelled), sites=groups)
        with one_blas_thread():
            found.append(cross_validate(samples, labelled.targets, given=head))
    return found


def probe_baselines(
    candidate: Candidate, data: PreparedData, unwanted: Event | None = None, published: Candidate | None = None
) -> Baselines:
    """On one thread, since the sites may be training meanwhile. Setting `unwanted` ends it with CancelledError.

    The `published` model that a run starts from takes the place of the untrained encoder.
    """
    pool, protocols = labelled_pool(data, candidate.config.verification)
    if not protocols:
        return {}

    def go_on() -> None:
        if unwanted and unwanted.is_set():
            raise CancelledError

    held_out = pool.column(lambda samples: samples.held_out)
    torch.get_num_threads()  # or torch would set this thread's count later, over the limit
    with threadpool_limits(1):
        raw = probe_features(Embedded.by(_raw_features, pool, data, standardise=True), protocols, held_out)
        go_on()
        forms = Embedded.of(published or candidate.untrained(), pool, data, go_on)
        best = probe_features(forms, protocols, held_out, baseline=True)
        return {PUBLISHED if published else untrained_name(candidate): best, RAW: raw}


def run_probes(candidate: Candidate, data: PreparedData, baselines: Baselines | None = None) -> Probing:
    """For data that the coordinator can read."""
    pool, protocols = labelled_pool(data, candidate.config.verification)
    if not protocols:
        return Probing()
    baselines = baselines or probe_baselines(candidate, data)
    embedded = Embedded.of(candidate, pool, data)
    with one_blas_thread():
        ours = probe_features(embedded, protocols, pool.column(lambda samples: samples.held_out))
    return compared(ours, baselines, candidate.config.verification.target, adapted=candidate.is_adapted)


def probe_at_sites(candidate: Candidate, data: PreparedData, scratch: str, threads: int, executor: Executor) -> Probing:
    """The heads alone. The raw input is no baseline here: its sums would say too much of the samples."""

    def probed(heads: Mapping[str, Validated]) -> Probed:
        probes, protocols = {}, {}
        for name, each in heads.items():
            held_out = each.by_class[each.by_class.folds == HELD_OUT]
            enough = held_out.samples >= MIN_HELD_OUT and held_out.by_class().keys() == each.by_class.by_class().keys()
            probes[name] = {"ridge": Measured((held_out if enough else each.by_class).unweighted())}
            protocols[name] = "held out" if enough else each.protocol
        return Probed(heads, probes, protocols)

    sides = [(candidate, data), (candidate.untrained(), data)]
    ours, untrained = map(probed, validate_heads(sides, scratch, threads, executor))
    baselines = {untrained_name(candidate): untrained}
    return compared(ours, baselines, candidate.config.verification.target, adapted=candidate.is_adapted)


def probe_features(
    embedded: Embedded, protocols: Sequence[Protocol], held_out: np.ndarray, *, baseline: bool = False
) -> Probed:
    """The other probes read the feature set that the head does. A `baseline` gets its best set for each."""
    labelled, features, standardise = as_labelled(protocols, held_out), embedded.features, embedded.standardise
    heads = cross_validate(embedded.with_labels(labelled), labelled.targets, baseline=baseline)
    probes, confusions = {}, {}
    for protocol in (protocol for protocol in protocols if protocol.target.name in heads):
        name, classes = protocol.target.name, len(protocol.target.classes)
        rows = np.concatenate([new for _, new in protocol.splits])
        guesses = np.empty(len(rows))
        for fold, head in heads[name].fold_heads.items():
            own = labelled.folds[rows] == fold
            guesses[own] = head.predictions(features[head.features][rows[own]])
        if 0 < classes <= MAX_CONFUSED_CLASSES:
            cells = (protocol.labels[rows] * classes + guesses).astype(int)
            confusions[name] = np.bincount(cells, minlength=classes**2).reshape(classes, classes)
        sets = features.values() if baseline else [features[heads[name].head.features]]
        best = max if classes else min
        few, knn = (
            best((protocol.measure(each, kind, standardise) for each in sets), key=lambda m: m.scores.mean)
            for kind in ("few_label", "knn")
        )
        linear = Measured(Scores.of(protocol.groups[rows], protocol.correctness(guesses, rows)))
        probes[name] = {"few_label": few, "linear": linear, "knn": knn}
    return Probed(heads, probes, {protocol.target.name: protocol.name for protocol in protocols}, confusions)


def compared(ours: Probed, baselines: Baselines, declared: str | None, *, adapted: bool = False) -> Probing:
    """A target that is `declared` decides even if it could not be measured, and then nothing passes.

    An `adapted` model needs no gain, as the labels choose between it and the frozen one. So few are enough to decide.
    """
    names = [name for name in ours.heads if all(name in each.heads for each in baselines.values())]
    if not names or (declared and declared not in names):
        return Probing(gain=unmeasured(declared) if declared else None)
    heads = [ours.heads[name] for name in names]
    theirs = {baseline: each.heads[names[0]] for baseline, each in baselines.items()}
    gain = learning_gain(heads[0], next(iter(theirs.values())), declared=bool(declared) or adapted)
    return Probing(
        probes=tuple(_probe(ours, baselines, name, kind) for name in names for kind in ours.probes[name]),
        gain=gain,
        heads=tuple(each.head for each in heads),
        head_scores=tuple(map(HeadScore.of, heads)),
        validated=tuple(heads),
        baselines=tuple(BaselineScore.of(*each) for each in theirs.items()),
        findings=tuple(head_findings(heads, theirs, labels_decide=gain is not None)),
        beaten=next(filter(None, (beats_beyond_doubt(*each, heads[0]) for each in theirs.items())), None),
    )


def untrained_name(candidate: Candidate) -> str:
    return PUBLISHED if candidate.is_adapted else UNTRAINED


def one_blas_thread() -> AbstractContextManager[object]:
    """On matrices this small, BLAS threads spend ten times longer waiting for each other than working."""
    return threadpool_limits(1, "blas")


def _probe(ours: Probed, baselines: Baselines, name: str, kind: str) -> Probe:
    measured, target = ours.probes[name][kind], ours.heads[name].target
    theirs = {baseline: each.probes[name][kind].scores.mean for baseline, each in baselines.items()}
    confusion = ours.confusions[name].tolist() if kind == "linear" and name in ours.confusions else ()
    return Probe(
        target=name,
        kind=kind,
        metric="accuracy" if target.classes else "mae",
        higher_is_better=bool(target.classes),
        n=measured.scores.samples,
        trained=measured.scores.mean,
        untrained=next(iter(theirs.values())),
        raw=theirs.get(RAW, math.nan),
        interval=measured.interval(bool(target.classes)),
        protocol=ours.protocols[name],
        classes=target.classes if confusion else (),
        confusion=confusion,
    )


def _raw_features(pool: Pool) -> Features:
    def averaged(x: torch.Tensor) -> np.ndarray:
        axes = x.ndim - 2
        shrink = math.ceil((x[0].numel() / MAX_RAW_FEATURES) ** (1 / axes))
        return (functional.avg_pool2d if axes == 2 else functional.avg_pool1d)(x, shrink).flatten(1).numpy()

    return {RAW: finite(np.concatenate([averaged(x) for x in pool.inputs()]))}
