"""What the labels can be read from: the trained encoder, or a baseline that costs no training."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from threading import Event

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch.nn import functional

from jepaflow.configs.section import Value
from jepaflow.tasks.data.prepared import PreparedData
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
from jepaflow.tasks.evaluation.head_sums import HELD_OUT, Features, finite
from jepaflow.tasks.evaluation.head_validation import (
    Embedded,
    as_labelled,
    labelled_pool,
    one_blas_thread,
    validate_heads,
)
from jepaflow.tasks.evaluation.pool import Pool
from jepaflow.tasks.evaluation.protocol import MIN_HELD_OUT, Measured, Protocol
from jepaflow.tasks.evaluation.scores import Gain, Scores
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


# By name, the untrained one first. They need no trained weights, so they can be measured while the sites train.
Baselines = dict[str, Probed]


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
