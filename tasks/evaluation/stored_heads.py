"""A stored model's own heads, scored as they are against labels that they were not fitted on."""

from collections.abc import Sequence

import numpy as np

from jepaflow.configs.evaluation import VerificationConfig
from jepaflow.configs.section import Value
from jepaflow.models.embedder import Embedder
from jepaflow.tasks.data.labels.targets import is_yes_no, merge_targets, shared_labels
from jepaflow.tasks.data.prepared import PreparedData, Target
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.evaluation.head import Head
from jepaflow.tasks.evaluation.head_validation import labelled_pool
from jepaflow.tasks.evaluation.pool import Pool
from jepaflow.tasks.evaluation.scores import ClassScores
from jepaflow.tasks.evaluation.seen import touched

CALIBRATION_BINS = 15  # as in Guo et al., 2017


class StoredHeadScore(Value):
    """`by_class` is each class's recall, which is 0 for the `unknown_classes` that the head was never fitted on."""

    target: str
    metric: str
    value: float
    interval: tuple[float, float]
    by_class: dict[str, float]
    n: int
    calibration_error: float | None
    unknown_classes: tuple[str, ...]


def fitted_on(data: PreparedData, config: VerificationConfig) -> np.ndarray | None:
    """The keys of the samples whose labels a run's heads may have been fitted on; None if they stay at the sites."""
    if not data.readable:
        return None
    pool = Pool.of([Samples(site.labelled) for site in data.sites])
    if all(protocol.name == "held out" for protocol in labelled_pool(data, config)[1]):
        pool = pool.take(np.flatnonzero(~pool.column(lambda samples: samples.held_out)))
    return np.union1d(pool.column(lambda samples: samples.ids), pool.column(lambda samples: samples.groups))


def score_stored_heads(
    heads: Sequence[Head], embedder: Embedder, data: PreparedData, excluded: np.ndarray | None, limit: int
) -> list[StoredHeadScore]:
    """On up to `limit` labelled samples. `excluded` are the keys of samples and groups that do not count."""
    pool = Pool.of([Samples(site.labelled) for site in data.sites])
    ids, groups = pool.column(lambda samples: samples.ids), pool.column(lambda samples: samples.groups)
    rows = np.arange(len(pool)) if excluded is None else np.flatnonzero(~touched(ids, groups, excluded))
    pool, groups = pool.take(rows[:limit]), groups[rows[:limit]]
    if not (heads and len(pool)):
        return []
    given = [_named_as_in(heads, target, data.targets) for target in data.targets]
    known = [
        Target(name=head.target, kind=_kind(head), classes=head.classes, labelled=0)
        for head in heads
        if all(target.kind == _kind(head) for target in given if target.name == head.target)
    ]
    shared = merge_targets([known, given])
    labels, embeddings = shared_labels(pool.labels(data.targets).T, given, shared), pool.embed(embedder)
    columns = {target.name: (target, values) for target, values in zip(shared, labels.T, strict=True)}
    scores = []
    for head in heads:
        target, values = columns[head.target]
        if target.kind == _kind(head) and (rows := np.flatnonzero(np.isfinite(values))).size:
            scores.append(_score(head, target, embeddings[rows], values[rows], groups[rows]))
    return scores


def _kind(head: Head) -> str:
    return "classification" if head.classes else "regression"


def _named_as_in(heads: Sequence[Head], target: Target, targets: Sequence[Target]) -> Target:
    """A head may be fitted on folders and scored on a table, so a column under another name is known by its classes."""
    unmatched = [head for head in heads if head.target not in {each.name for each in targets}]
    if target.name not in {head.target for head in heads}:
        for head in (head for head in unmatched if not is_yes_no(head.classes) or len(heads) == len(targets) == 1):
            if [each for each in targets if {*each.classes} & {*head.classes}] == [target]:
                return target.model_copy(update={"name": head.target})
    return target


def _score(
    head: Head, target: Target, embeddings: np.ndarray, truth: np.ndarray, groups: np.ndarray
) -> StoredHeadScore:
    places = (truth * bool(target.classes)).astype(np.int64)

    def by_class(each: np.ndarray) -> ClassScores:
        return ClassScores(0 * places, groups, places, each.astype(float), np.ones_like(places), bool(target.classes))

    guesses = head.for_classes(target.classes).predictions(embeddings)
    scores = recalls = by_class(guesses == places if target.classes else np.abs(guesses - truth))
    metric, error = "mae", None
    if target.classes:
        metric = "balanced_accuracy"
        error = calibration_error(head.outputs(embeddings)["probabilities"].max(1), guesses == places)
    if len(target.classes) == len(set(places)) == 2:
        margins = np.diff(head.for_classes(target.classes).scores(embeddings))[:, 0]
        placements = _placements(margins, places == 1)
        metric, scores = "auroc", by_class(2 * placements - placements.mean())  # as DeLong's variance needs
    return StoredHeadScore(
        target=head.target,
        metric=metric,
        value=scores.mean,
        interval=scores.interval(),
        by_class={target.classes[place]: mean for place, (mean, _) in recalls.by_class().items() if target.classes},
        n=len(truth),
        calibration_error=error,
        unknown_classes=tuple(name for name in target.classes if name not in head.classes),
    )


def _placements(margins: np.ndarray, positive: np.ndarray) -> np.ndarray:
    """The share of the other class that each sample is on the right side of. Ties count half."""

    def above(others: np.ndarray) -> np.ndarray:
        return np.mean([np.searchsorted(np.sort(others), margins, side) for side in ("left", "right")], 0) / len(others)

    return np.where(positive, above(margins[~positive]), 1 - above(margins[positive]))


def calibration_error(confidence: np.ndarray, right: np.ndarray) -> float:
    """The expected calibration error (ECE): the mean gap between confidence and accuracy, in bins of confidence."""
    bins = np.minimum(confidence * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(np.int64)
    return float(np.abs(np.bincount(bins, confidence - right)).sum() / len(right))
