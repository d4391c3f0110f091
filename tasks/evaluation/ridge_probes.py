"""Probes for data that stays at its sites: ridge read-outs, fitted from their moments and scored where they are."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import special

from jepaflow.models.statistics.moments import Moments
from jepaflow.tasks.data.cache.selections import Samples
from jepaflow.tasks.data.prepared import PreparedData, Target
from jepaflow.tasks.evaluation.candidate import Candidate
from jepaflow.tasks.evaluation.cell_size import as_sent, in_large_cell, whole_cells
from jepaflow.tasks.evaluation.head import Head
from jepaflow.tasks.evaluation.pool import Pool
from jepaflow.tasks.evaluation.probes import Probe, Probing, declared_first
from jepaflow.tasks.evaluation.protocol import MIN_LABELS
from jepaflow.tasks.evaluation.scores import MIN_SAMPLES, Gain, Scores, paired_gain
from jepaflow.tasks.evaluation.site import SCRATCH_LAYOUT, EvaluationRequest, Sums, reporting
from jepaflow.tasks.evaluation.spectral.attributes import MAX_CLASSES, column_names, columns, label_traits
from jepaflow.tasks.evaluation.spectral.readout import Readout
from jepaflow.tasks.federation.update import Tensors
from jepaflow.tasks.run.executor import Executor, ask_each
from jepaflow.tasks.sharding.store import Store
from jepaflow.tasks.sharding.tensors import add_prefixes, strip_prefix

# Least squares on one-hot columns gives scores in about [0, 1]. One of these factors makes logits of them.
SHARPNESS = np.logspace(0, 2, 21)


def probe_site(request: EvaluationRequest, heartbeat: Callable[[], None]) -> Sums:
    """Moments of [embedding, label columns] over the labelled samples that are not held out."""
    pool = _labelled(request, held_out=False)
    sums: Tensors = {}
    labels = [_labels(pool, target) for target in request.targets]
    summable = in_large_cell(np.stack([*map(label_traits, request.targets, labels)], 1), request.site.fewest)
    for form, embeddings in _embeddings(request, pool, heartbeat):
        for place, (target, values) in enumerate(zip(request.targets, labels, strict=True)):
            if (rows := summable & np.isfinite(values)).any():
                joint = np.hstack([embeddings[rows], columns(target, values[rows])])
                sums |= Moments.of(torch.from_numpy(joint)).tensors(f"{form}/{place}")
    return _stored(request, sums)


def score_site(request: EvaluationRequest, heartbeat: Callable[[], None]) -> Sums:
    """Accuracy or absolute error by group, and for classes the log loss at each sharpness."""
    pool, readouts = _labelled(request, held_out=True), Store(request.scratch).get(str(request.readouts)).tensors
    sums: Tensors = {}
    groups = pool.column(lambda samples: samples.groups)
    for form, embeddings in _embeddings(request, pool, heartbeat):
        for place, target in enumerate(request.targets):
            name, values = f"{form}/{place}", _labels(pool, target)
            rows = np.isfinite(values)
            if f"{name}.weight" not in readouts or rows.sum() < request.site.fewest:
                continue
            outputs = embeddings[rows] @ readouts[f"{name}.weight"].numpy().T + readouts[f"{name}.bias"].numpy()
            found = _scored(target, outputs, values[rows], groups[rows])
            tensors = {key: torch.from_numpy(column) for key, column in found.items()}
            sums |= add_prefixes(**{name: as_sent(tensors, request.site)})
    return _stored(request, sums)


def _scored(target: Target, outputs: np.ndarray, truth: np.ndarray, groups: np.ndarray) -> dict[str, np.ndarray]:
    if target.kind == "regression":
        return vars(Scores.of(groups, np.abs(outputs[:, 0] - truth)))
    own = np.arange(len(truth)), truth.astype(np.int64)
    log_loss = np.array([-special.log_softmax(factor * outputs, 1)[own].sum() for factor in SHARPNESS])
    return vars(Scores.of(groups, outputs.argmax(1) == truth)) | {"log_loss": log_loss}


def _labelled(request: EvaluationRequest, *, held_out: bool) -> Pool:
    pool = Pool.of([Samples(request.site.labelled)])
    rows = np.flatnonzero(pool.column(lambda samples: samples.held_out) == held_out)
    return pool.take(rows[: whole_cells(request.samples, len(rows), request.site.fewest)])


def _labels(pool: Pool, target: Target) -> np.ndarray:
    return pool.column(lambda samples: samples.labels(target.name))


def _embeddings(
    request: EvaluationRequest, pool: Pool, heartbeat: Callable[[], None]
) -> Iterator[tuple[str, np.ndarray]]:
    """An untrained baseline has a second form, with the site's BatchNorm statistics."""
    if not len(pool):
        return
    torch.set_num_threads(request.threads)
    candidate = request.candidate
    yield "plain", pool.embed(reporting(candidate.load(), heartbeat).embedder())
    if candidate.weights is None and (calibrated := candidate.calibrated_untrained([Samples(request.site.train)])):
        yield "calibrated", pool.embed(reporting(calibrated, heartbeat).embedder())


def _stored(request: EvaluationRequest, sums: Tensors) -> Sums:
    return Sums(site=request.site.name, ref=Store(request.scratch).put(sums, SCRATCH_LAYOUT))


Side = tuple[Candidate, PreparedData]


@dataclass(frozen=True)
class Scored:
    head: Head
    scores: Scores


def ridge_probes(candidate: Candidate, data: PreparedData, scratch: str, threads: int, executor: Executor) -> Probing:
    found = _measure([(candidate, data), (candidate.untrained(), data)], scratch, threads, executor)
    probes, gains = [], []
    for target, (trained, untrained) in found.items():
        classify = target.kind == "classification"
        low, high = trained.scores.share_interval() if classify else trained.scores.interval()
        probe = Probe(
            target=target.name,
            kind="ridge",
            metric=_metric(target),
            higher_is_better=classify,
            n=trained.scores.samples,
            trained=trained.scores.mean,
            untrained=untrained.scores.mean,
            raw=math.nan,  # moments of raw samples would say too much of them
            interval=(max(0.0, low), high),
            protocol="held out",
        )
        probes.append(probe)
        gains.append(_gain(target, trained, untrained))
    return Probing(tuple(probes), next(iter(gains), None), tuple(trained.head for trained, _ in found.values()))


def label_gain(
    ours: Candidate,
    our_data: PreparedData,
    theirs: Candidate,
    their_data: PreparedData,
    scratch: str,
    threads: int,
    executor: Executor,
) -> Gain | None:
    """On the gate's target, over the same held-out samples. None where labels are too few."""
    found = _measure([(ours, our_data), (theirs, their_data)], scratch, threads, executor)
    return next((_gain(target, *sides) for target, sides in found.items()), None)


def _metric(target: Target) -> str:
    return "accuracy" if target.kind == "classification" else "mae"


def _gain(target: Target, ours: Scored, theirs: Scored) -> Gain:
    metric = f"{_metric(target)} on {target.name}, by ridge"
    return paired_gain(metric, target.kind == "classification", ours.scores, theirs.scores)


def _measure(sides: Sequence[Side], scratch: str, threads: int, executor: Executor) -> dict[Target, list[Scored]]:
    """Each side's result for each target that has enough labels, the gate's first. The first side's config rules."""
    config, store = sides[0][0].config, Store(scratch)
    targets = [each for each in declared_first(sides[0][1], config.verification) if len(each.classes) <= MAX_CLASSES]
    if not targets:
        return {}

    def ask(job: str, asked: Sequence[Mapping[str, EvaluationRequest]]) -> list[list[Sums]]:
        """Only the sites that answer for every side count, so that no side has more to go by."""
        sites, replies = set(asked[0]), []
        for requests in asked:
            wanted = {site: request for site, request in requests.items() if site in sites}
            replies.append(ask_each(executor, job, wanted, Sums, config.federation.quorum))
            sites &= {reply.site for reply in replies[-1]}
        return [[reply for reply in side if reply.site in sites] for side in replies]

    requests = [_requests(*side, targets, config.verification.max_samples, threads, scratch) for side in sides]
    moments = ask("probe", requests)
    readouts = [_fit(store, replies, targets) for replies in moments]
    refs = [store.put(tensors, SCRATCH_LAYOUT) for tensors in readouts]
    scoring = [
        {reply.site: asked[reply.site].model_copy(update={"readouts": ref}) for reply in replies}
        for asked, replies, ref in zip(requests, moments, refs, strict=True)
    ]
    scored = [_merge(store, *side, targets) for side in zip(ask("score", scoring), readouts, strict=True)]
    return {target: [side[target] for side in scored] for target in targets if all(target in side for side in scored)}


def _requests(
    candidate: Candidate, data: PreparedData, targets: Sequence[Target], samples: int, threads: int, scratch: str
) -> dict[str, EvaluationRequest]:
    total = sum(site.labelled.count for site in data.sites)
    return {
        site.name: EvaluationRequest(
            candidate=candidate,
            site=site,
            samples=math.ceil(samples * site.labelled.count / total),
            targets=tuple(targets),
            threads=threads,
            scratch=scratch,
        )
        for site in data.sites
        if site.labelled.count >= site.fewest
    }


def _parts(tensors: Tensors) -> set[str]:
    """Each is `form/place`: a form of the model, and a target's place."""
    return {name.partition(".")[0] for name in tensors}


def _target(part: str, targets: Sequence[Target]) -> Target:
    return targets[int(part.partition("/")[2])]


def _fit(store: Store, replies: Sequence[Sums], targets: Sequence[Target]) -> Tensors:
    pooled: dict[str, Moments] = {}
    for reply in replies:
        tensors = store.get(reply.ref).tensors
        for part in _parts(tensors):
            moments = Moments.from_tensors(tensors, part)
            pooled[part] = pooled[part] + moments if part in pooled else moments
    readouts = {}
    for part, moments in pooled.items():
        width = len(column_names(_target(part, targets)))
        readout = Readout([moments], len(moments.mean) - width)
        if moments.count >= MIN_LABELS and readout.finite and readout.varying(range(width)):
            readouts[f"{part}.weight"], readouts[f"{part}.bias"] = readout.fitted()
    return readouts


def _merge(store: Store, replies: Sequence[Sums], readouts: Tensors, targets: Sequence[Target]) -> dict[Target, Scored]:
    """Of a model's forms, the one that does best on a target."""
    scores: dict[str, Scores] = defaultdict(Scores.none)
    log_loss: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(SHARPNESS)))
    for reply in replies:
        tensors = store.get(reply.ref).tensors
        for part in _parts(tensors) & _parts(readouts):
            own = strip_prefix(tensors, part)
            scores[part] += Scores(own["groups"].numpy(), own["sums"].numpy(), own["counts"].numpy())
            log_loss[part] += own.get("log_loss", torch.zeros(())).numpy()
    forms: dict[Target, list[Scored]] = defaultdict(list)
    for part in sorted(part for part in scores if scores[part].samples >= MIN_SAMPLES):
        target = _target(part, targets)
        factor = SHARPNESS[log_loss[part].argmin()] if target.classes else 1.0
        weight, bias = (factor * readouts[f"{part}.{key}"].numpy() for key in ("weight", "bias"))
        forms[target].append(Scored(Head(target.name, target.classes, weight, bias), scores[part]))
    return {
        target: (max if target.classes else min)(found, key=lambda scored: scored.scores.mean)
        for target, found in forms.items()
    }
