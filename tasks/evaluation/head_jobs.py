"""The site jobs that count labels, sum embeddings for heads, and score heads."""

import numpy as np
import torch
from scipy import special

from jepaflow.models.statistics.moments import Moments
from jepaflow.tasks.data.prepared import Target
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.evaluation.cell_size import as_sent, whole_cells
from jepaflow.tasks.evaluation.head import EMBEDDING, HeadSums
from jepaflow.tasks.evaluation.head_sums import CALIBRATED, FOLDS, Features, Heartbeat, Labelled, Part, feature_sets
from jepaflow.tasks.evaluation.pool import Pool
from jepaflow.tasks.evaluation.scores import Scores
from jepaflow.tasks.evaluation.site import SCRATCH_LAYOUT, EvaluationRequest, Sums
from jepaflow.tasks.evaluation.spectral.attributes import columns
from jepaflow.tasks.federation.update import Tensors
from jepaflow.tasks.sharding.store import Store
from jepaflow.tasks.sharding.tensors import add_prefixes


def count_labels(request: EvaluationRequest, heartbeat: Heartbeat) -> Sums:
    return _stored(request, labelled_at_site(request)[1].counts())


def sum_for_heads(request: EvaluationRequest, heartbeat: Heartbeat) -> Sums:
    """`readouts` are the class weights."""
    pool, labelled = labelled_at_site(request)
    return fold_sums(request, labelled, _embedded(request, pool, heartbeat), heartbeat)


def fold_sums(request: EvaluationRequest, labelled: Labelled, features: Features, heartbeat: Heartbeat) -> Sums:
    """A secure site sends every fold, so that none shows by its absence."""
    sums: Tensors = {}
    for name, place, folds, _ in labelled.sums(features, _readouts(request)):
        empty = HeadSums.empty(features[name].shape[1], len(request.targets[place].classes))
        folds = dict.fromkeys(range(FOLDS) if request.site.secure else (), empty) | dict(folds)
        sums |= add_prefixes(**{str(Part(name, place, str(fold))): vars(each) for fold, each in folds.items()})
        heartbeat()
    return _stored(request, sums)


def score_heads(request: EvaluationRequest, heartbeat: Heartbeat) -> Sums:
    """`readouts` are the heads."""
    pool, labelled = labelled_at_site(request)
    return _stored(request, labelled.scores(_embedded(request, pool, heartbeat), _readouts(request)))


def labelled_at_site(request: EvaluationRequest) -> tuple[Pool, Labelled]:
    """Held-out samples are only scored: less the sums of the recoverability, theirs could single out a few."""
    site, pool = request.site, Pool.of([Samples(request.site.labelled)])
    held_out = pool.column(lambda samples: samples.held_out)
    sides = [np.flatnonzero(held_out == side) for side in (False, True)]
    rows = np.concatenate([side[: whole_cells(request.samples, len(side), site.fewest)] for side in sides])
    pool, held_out = pool.take(rows), held_out[rows]
    labels, groups = pool.labels(request.targets), pool.column(lambda samples: samples.groups)
    fitted = np.broadcast_to(~held_out, labels.shape)
    return pool, Labelled(request.targets, labels, groups, held_out, fitted, site.fewest, site.name, pool.chosen())


# A model's jobs follow one another, so a worker keeps the last embeddings that it made.
_last_embedded: dict[str, Features] = {}


def _embedded(request: EvaluationRequest, pool: Pool, heartbeat: Heartbeat) -> Features:
    torch.set_num_threads(request.threads)
    key = request.model_dump_json(include={"candidate", "site", "samples"})
    if (features := _last_embedded.get(key)) is None:
        _last_embedded.clear()
        some = pool if len(pool) else Pool.of([Samples(request.site.train)], 1)  # which tells the widths
        found = feature_sets(request.candidate, [request.site], some, heartbeat)
        features = {name: each[: len(pool)] for name, each in found.items()}
        _last_embedded[key] = features
    return features


def _readouts(request: EvaluationRequest) -> Tensors:
    return Store(request.scratch).get(str(request.readouts)).tensors


def _stored(request: EvaluationRequest, sums: Tensors) -> Sums:
    return Sums(site=request.site.name, ref=Store(request.scratch).put(sums, SCRATCH_LAYOUT))


# The two jobs of release 0.1.0, in its wire form. A federation uses them as long as one of its sites knows no others.
OLD_NAMES = {EMBEDDING: "plain", CALIBRATED: "calibrated"}
OLD_SHARPNESS = np.logspace(0, 2, 21)


def probe_site(request: EvaluationRequest, heartbeat: Heartbeat) -> Sums:
    """Moments of [embedding, label columns] over the labelled samples that are not held out."""
    pool, labelled = labelled_at_site(request)
    sums: Tensors = {}
    for name, embeddings in _embedded(request, pool, heartbeat).items():
        for place, (target, values) in enumerate(zip(request.targets, labelled.labels, strict=True)):
            if (rows := np.isfinite(values) & ~labelled.held_out & (labelled.folds >= 0)).any():
                joint = np.hstack([embeddings[rows], columns(target, values[rows])])
                sums |= Moments.of(torch.from_numpy(joint)).tensors(f"{OLD_NAMES.get(name, name)}/{place}")
    return _stored(request, sums)


def score_site(request: EvaluationRequest, heartbeat: Heartbeat) -> Sums:
    """Accuracy or absolute error of the held-out samples by group, and for classes the log loss at each sharpness."""
    (pool, labelled), heads = labelled_at_site(request), _readouts(request)
    sums: Tensors = {}
    for name, embeddings in _embedded(request, pool, heartbeat).items():
        for place, (target, values) in enumerate(zip(request.targets, labelled.labels, strict=True)):
            part, rows = f"{OLD_NAMES.get(name, name)}/{place}", np.isfinite(values) & labelled.held_out
            if f"{part}.weight" not in heads or rows.sum() < request.site.fewest:
                continue
            outputs = embeddings[rows] @ heads[f"{part}.weight"].numpy().T + heads[f"{part}.bias"].numpy()
            found = _held_out_scores(target, outputs, values[rows], labelled.groups[rows])
            tensors = {key: torch.from_numpy(column) for key, column in found.items()}
            sums |= add_prefixes(**{part: as_sent(tensors, request.site)})
    return _stored(request, sums)


def _held_out_scores(
    target: Target, outputs: np.ndarray, truth: np.ndarray, groups: np.ndarray
) -> dict[str, np.ndarray]:
    if target.kind == "regression":
        return vars(Scores.of(groups, np.abs(outputs[:, 0] - truth)))
    own = np.arange(len(truth)), truth.astype(np.int64)
    log_loss = np.array([-special.log_softmax(factor * outputs, 1)[own].sum() for factor in OLD_SHARPNESS])
    return vars(Scores.of(groups, outputs.argmax(1) == truth)) | {"log_loss": log_loss}
