"""Which labelled samples a probe is fitted on, and which it is scored on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from jepaflow.configs.evaluation import VerificationConfig
from jepaflow.tasks.data.prepared import Target
from jepaflow.tasks.evaluation.head import Head, Linear, linear, nearest, scaling
from jepaflow.tasks.evaluation.scores import Scores

KINDS = ("few_label", "linear", "knn")
# With fewer held-out labels, an accuracy's interval is over ±10 points, and cross-validation tells more.
MIN_HELD_OUT = 100
MIN_HELD_OUT_GROUPS = 5
MIN_LABELS = 50
FOLDS = 5
# Averaging over draws of the few labels takes the luck of one draw out of the verdict.
FEW_LABEL_DRAWS = 20
# A measurement has no classes; its few-label probe gets as many labels as this many classes would.
REGRESSION_CLASSES = 20
# Each query is compared with every known sample. This many give an accuracy to ±2.5 points; kNN decides nothing.
MAX_KNN_QUERIES = 1000
MAX_FEATURE = 1e15

Split = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Measured:
    """A probe's result. `head` is the very model that was scored, where that was one linear model."""

    scores: Scores
    truth: np.ndarray
    guesses: np.ndarray
    head: Head | None = None


@dataclass(frozen=True)
class Protocol:
    """`splits` are (rows to fit on, rows to score); no group is in both."""

    target: Target
    name: str
    labels: np.ndarray
    groups: np.ndarray
    splits: tuple[Split, ...]
    labels_per_class: int

    @property
    def classify(self) -> bool:
        return self.target.kind == "classification"

    @property
    def metric(self) -> str:
        return "accuracy" if self.classify else "mae"

    @property
    def few_label_metric(self) -> str:
        few = self.labels_per_class
        labels = f"{few} labels a class" if self.classify else f"{few * REGRESSION_CLASSES} labels"
        return f"{self.metric} on {self.target.name}, from {labels}"

    def scored_only(self, allowed: np.ndarray) -> "Protocol":
        return replace(self, splits=tuple((known, new[allowed[new]]) for known, new in self.splits))

    def scores(self, features: np.ndarray, kind: str) -> Scores:
        """Each sample's accuracy, or absolute error, for a `few_label`, `linear` or `knn` probe."""
        return self.measure(features, (kind,))[kind].scores

    def measure(self, features: np.ndarray, kinds: Sequence[str] = KINDS) -> dict[str, Measured]:
        features = _finite(features)
        found = {kind: Measured(Scores.none(), np.empty(0), np.empty(0)) for kind in kinds}
        for known, new in self.splits:
            if not len(new):
                continue
            fitted, scored = features[known], features[new]
            mean, scale = scaling(fitted)
            for part in (fitted, scored):
                part -= mean
                part /= scale
            labels = self.labels[known]
            for kind in kinds:
                head, asked = None, new[: MAX_KNN_QUERIES if kind == "knn" else None]
                truth = self.labels[asked]
                if kind == "knn":
                    guesses = nearest(fitted, labels, scored[: len(asked)], self.classify)[None]
                elif kind == "linear":
                    head = self._folded(model := linear(fitted, labels, self.classify), mean, scale)
                    guesses = model(scored)[None]
                else:
                    models = [linear(fitted[rows], labels[rows], self.classify) for rows in self._few(labels)]
                    products = np.hsplit(scored @ np.vstack([model.weight for model in models]).T, len(models))
                    guesses = np.array([model.decide(each) for model, each in zip(models, products, strict=True)])
                each_sample = (guesses == truth if self.classify else abs(guesses - truth)).mean(0)
                found[kind] = Measured(
                    scores=found[kind].scores + Scores.of(self.groups[asked], each_sample),
                    truth=np.concatenate([found[kind].truth, truth]),
                    guesses=np.concatenate([found[kind].guesses, guesses[0]]),
                    head=head if len(self.splits) == 1 else None,
                )
        return found

    def head_on_all(self, features: np.ndarray) -> Head:
        """The linear probe fitted on every label, which is what cross-validation gives the score of."""
        rows = np.flatnonzero(~np.isnan(self.labels))
        known = _finite(features)[rows]
        mean, scale = scaling(known)
        return self._folded(linear((known - mean) / scale, self.labels[rows], self.classify), mean, scale)

    def _folded(self, model: Linear, mean: np.ndarray, scale: np.ndarray) -> Head:
        weight = model.weight.astype(np.float64) / scale
        classes = () if model.classes is None else tuple(self.target.classes[int(place)] for place in model.classes)
        return Head(self.target.name, classes, weight, model.bias - weight @ mean)

    def _few(self, labels: np.ndarray) -> Iterator[np.ndarray]:
        generator, rows = np.random.default_rng(0), np.arange(len(labels))
        strata = [rows[labels == label] for label in np.unique(labels)] if self.classify else [rows]
        count = self.labels_per_class * (1 if self.classify else REGRESSION_CLASSES)
        for _ in range(FEW_LABEL_DRAWS // len(self.splits)):
            yield np.concatenate([generator.permutation(stratum)[:count] for stratum in strata])


def _finite(features: np.ndarray) -> np.ndarray:
    """A broken encoder is scored as one that says nothing. The square must be finite too, to be standardised."""
    sound = features.min() > -MAX_FEATURE and features.max() < MAX_FEATURE
    return features if sound else np.zeros_like(features[:, :1])


def choose_protocol(
    target: Target, labels: np.ndarray, groups: np.ndarray, held_out: np.ndarray, config: VerificationConfig
) -> Protocol | None:
    """The hold-out where it has enough labels, else cross-validation by group, else None: too few to probe."""
    labelled = ~np.isnan(labels)
    distinct, place = np.unique(groups[labelled], return_inverse=True)
    if labelled.sum() < MIN_LABELS or len(distinct) < FOLDS or np.ptp(labels[labelled]) == 0:
        return None
    known, new = np.flatnonzero(labelled & ~held_out), np.flatnonzero(labelled & held_out)
    if len(new) >= MIN_HELD_OUT and len(set(groups[new])) >= MIN_HELD_OUT_GROUPS and len(known) >= MIN_LABELS:
        name, splits = "held out", [(known, new)]
    else:
        rows, fold = np.flatnonzero(labelled), place % FOLDS
        name, splits = "cross-validated", [(rows[fold != each], rows[fold == each]) for each in range(FOLDS)]
    return Protocol(target, name, labels, groups, tuple(splits), config.labels_per_class)
