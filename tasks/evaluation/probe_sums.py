"""A site's part in a ridge probe: moments to fit it from, and then its scores on the held-out samples."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from scipy import special

from jepaflow.models.statistics.moments import Moments
from jepaflow.tasks.data.cache.selections import Samples
from jepaflow.tasks.data.prepared import Target
from jepaflow.tasks.evaluation.cell_size import as_sent, in_large_cell, whole_cells
from jepaflow.tasks.evaluation.pool import Pool
from jepaflow.tasks.evaluation.scores import Scores
from jepaflow.tasks.evaluation.site import SCRATCH_LAYOUT, EvaluationRequest, Sums, reporting
from jepaflow.tasks.evaluation.spectral.attributes import columns, label_traits
from jepaflow.tasks.federation.update import Tensors
from jepaflow.tasks.sharding.store import Store
from jepaflow.tasks.sharding.tensors import add_prefixes

# Least squares on one-hot columns gives scores in about [0, 1]. One of these factors makes logits of them.
SHARPNESS = np.logspace(0, 2, 21)


def probe_site(request: EvaluationRequest, heartbeat: Callable[[], None]) -> Sums:
    """Moments of [embedding, label columns] over the labelled samples that are not held out."""
    pool = _labelled(request, held_out=False)
    sums: Tensors = {}
    labels = [_labels(pool, target) for target in request.targets]
    crowded = in_large_cell(np.stack([*map(label_traits, request.targets, labels)], 1), request.site.fewest)
    for form, embeddings in _embeddings(request, pool, heartbeat):
        for place, (target, values) in enumerate(zip(request.targets, labels, strict=True)):
            if (rows := crowded & np.isfinite(values)).any():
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
    """An untrained twin has a second form, with the site's BatchNorm statistics."""
    if not len(pool):
        return
    torch.set_num_threads(request.threads)
    candidate = request.candidate
    yield "plain", pool.embed(reporting(candidate.load(), heartbeat).embedder())
    if candidate.weights is None and (calibrated := candidate.calibrated_untrained([Samples(request.site.train)])):
        yield "calibrated", pool.embed(reporting(calibrated, heartbeat).embedder())


def _stored(request: EvaluationRequest, sums: Tensors) -> Sums:
    return Sums(site=request.site.name, ref=Store(request.scratch).put(sums, SCRATCH_LAYOUT))
