"""The few-label and kNN probes, which need the samples in one place, and which samples each is scored on."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from jepaflow.configs.evaluation import VerificationConfig
from jepaflow.tasks.data.prepared import Target
from jepaflow.tasks.evaluation.head import HeadFitter, HeadSums, feature_scale
from jepaflow.tasks.evaluation.head_sums import FOLDS, finite
from jepaflow.tasks.evaluation.scores import Scores

MIN_LABELS = 30
# With fewer held-out labels, an accuracy's interval is over ±10 points, and cross-validation tells more.
MIN_HELD_OUT = 100
FEW_LABEL_DRAWS = 20
FEW_LABEL_INVERSE_PENALTY = 0.1
RIDGE_PENALTIES = np.logspace(-1, 4, 11)
# With more classes, logistic regression would take minutes, so a few draws are fitted in closed form.
MAX_LOGISTIC_CLASSES = 50
MANY_CLASS_DRAWS = 4
# A measurement has no classes; its few-label probe gets as many labels as this many classes would.
REGRESSION_CLASSES = 20
NEIGHBOURS = 10
# Each query is compared with every known sample. This many give an accuracy to ±2.5 points; kNN decides nothing.
MAX_KNN_QUERIES = 1000

Split = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Measured:
    """Each sample's accuracy or absolute error. `draw_variance` is what their mean owes to the labels drawn."""

    scores: Scores
    draw_variance: float = 0.0

    def interval(self, classify: bool) -> tuple[float, float]:
        low, high = (self.scores.share_interval if classify else self.scores.interval)(self.draw_variance)
        return max(0.0, low), high


@dataclass(frozen=True)
class Protocol:
    """`splits` are (rows to fit on, rows to score); no group is in both."""

    target: Target
    name: str
    labels: np.ndarray
    groups: np.ndarray
    splits: tuple[Split, ...]
    labels_per_class: int
    chosen: np.ndarray | None = None
    finetuned: bool = False

    @property
    def classify(self) -> bool:
        return self.target.kind == "classification"

    @property
    def metric(self) -> str:
        return "accuracy" if self.classify else "mae"

    def scores(self, features: np.ndarray, kind: str) -> Scores:
        return self.measure(features, kind).scores

    def measure(self, features: np.ndarray, kind: str, standardise: bool = True) -> Measured:
        """By a `few_label` or a `knn` probe."""
        features, scores, variances = finite(features), Scores.none(), []
        for known, new in self.splits:
            new = new[: MAX_KNN_QUERIES if kind == "knn" else None]
            both = standardised(features[np.append(known, new)], np.arange(len(known)), standardise)
            fitted, scored, labels = both[: len(known)], both[len(known) :], self.labels[known]
            if kind == "knn":
                each = self.correctness(nearest(fitted, labels, scored, self.classify), new)
            else:
                draws = list(self._draws(labels))
                by_draw = self.correctness(np.array([self._guess(fitted[r], labels[r], scored) for r in draws]), new)
                each = by_draw.mean(0)
                # The draws overlap, so they vary less than fresh labels would, and what they share never averages out.
                shared = min(0.9, self._share_drawn(labels))
                fresh = by_draw.mean(1).var(ddof=1) / (1 - shared)
                variances.append(fresh * (shared + (1 - shared) / len(draws) / len(self.splits)))
            scores += Scores.of(self.groups[new], each)
        return Measured(scores, float(np.mean(variances or 0)))

    def correctness(self, guesses: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Whether each guess is right, or its absolute error."""
        return guesses == self.labels[rows] if self.classify else abs(guesses - self.labels[rows])

    @property
    def _drawn(self) -> int:
        return self.labels_per_class * (1 if self.classify else REGRESSION_CLASSES)

    def _strata(self, labels: np.ndarray) -> list[np.ndarray]:
        rows = np.arange(len(labels))
        return [rows[labels == label] for label in np.unique(labels)] if self.classify else [rows]

    def _share_drawn(self, labels: np.ndarray) -> float:
        return float(np.mean([min(1, self._drawn / len(stratum)) for stratum in self._strata(labels)]))

    def _draws(self, labels: np.ndarray) -> Iterator[np.ndarray]:
        generator, strata = np.random.default_rng(0), self._strata(labels)
        draws = FEW_LABEL_DRAWS if len(strata) <= MAX_LOGISTIC_CLASSES else MANY_CLASS_DRAWS
        for _ in range(max(2, draws // len(self.splits))):
            yield np.concatenate([generator.permutation(stratum)[: self._drawn] for stratum in strata])

    def _guess(self, known: np.ndarray, labels: np.ndarray, new: np.ndarray) -> np.ndarray:
        from sklearn.linear_model import LogisticRegression, RidgeCV  # a second to import

        if not self.classify:
            ridge = RidgeCV(RIDGE_PENALTIES).fit(known.astype(np.float64), labels)
            return new @ ridge.coef_.astype(np.float32) + ridge.intercept_
        if not 1 < len(np.unique(labels)) <= MAX_LOGISTIC_CLASSES:
            sums = HeadSums.of(known, labels, np.ones(len(self.target.classes)))
            return HeadFitter(self.target, {0: sums}, standardise=False).head().predictions(new)
        basis = np.linalg.qr(known.T)[0]  # the weights lie in the span of the few samples
        model = LogisticRegression(C=FEW_LABEL_INVERSE_PENALTY, max_iter=1000).fit(known @ basis, labels)
        scores = new @ (basis @ model.coef_.T).astype(np.float32) + model.intercept_
        return model.classes_[scores.argmax(1) if scores.shape[1] > 1 else (scores[:, 0] > 0).astype(int)]


def standardised(features: np.ndarray, known: np.ndarray, each: bool = True) -> np.ndarray:
    """All the features, scaled by the statistics of the rows `known`: `each` by its own, or else all alike."""
    some = features[known]
    centred = features - some.mean(0)
    centred /= feature_scale(some.var(0), each)
    return centred


def nearest(known: np.ndarray, labels: np.ndarray, new: np.ndarray, classify: bool) -> np.ndarray:
    """The nearest known samples vote, each by the inverse of its distance."""
    closeness = new @ known.T
    closeness -= np.einsum("nd,nd->n", known, known) / 2
    closest, rows = (each.numpy() for each in torch.from_numpy(closeness).topk(min(NEIGHBOURS, len(known))))
    votes = np.maximum(np.einsum("nd,nd->n", new, new)[:, None] - 2 * closest, 1e-12) ** -0.5
    if not classify:
        return np.average(labels[rows], 1, votes)
    classes, places = np.unique(labels, return_inverse=True)
    totals = np.zeros((len(new), len(classes)))
    np.add.at(totals, (np.arange(len(new))[:, None], places[rows]), votes)
    return classes[totals.argmax(1)]


def choose_protocol(
    target: Target, labels: np.ndarray, groups: np.ndarray, held_out: np.ndarray, config: VerificationConfig
) -> Protocol | None:
    """The hold-out where it has enough labels, else cross-validation by group, else None: too few to probe.

    A fine-tuned encoder has seen all other labels, so it has only the hold-out.
    """
    labelled = ~np.isnan(labels)
    distinct, place = np.unique(groups[labelled], return_inverse=True)
    if labelled.sum() < MIN_LABELS or len(distinct) < FOLDS or np.ptp(labels[labelled]) == 0:
        return None
    known, new = np.flatnonzero(labelled & ~held_out), np.flatnonzero(labelled & held_out)
    groups_a_side = min(len(set(groups[side])) for side in (known, new))
    needed = MIN_LABELS if config.finetuned else MIN_HELD_OUT
    if len(new) >= needed and groups_a_side >= FOLDS and len(known) >= MIN_LABELS:
        name, splits = "held out", [(known, new)]
    elif config.finetuned:
        return None
    else:
        rows, fold = np.flatnonzero(labelled), place % FOLDS
        name, splits = "cross-validated", [(rows[fold != each], rows[fold == each]) for each in range(FOLDS)]
    return Protocol(target, name, labels, groups, tuple(splits), config.labels_per_class, finetuned=config.finetuned)
