"""A site's part in fitting and scoring heads. Only sums leave it, and each is over at least its minimum cell size."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from jepaflow.tasks.data.cache.hashing import key_of
from jepaflow.tasks.data.prepared import SiteData, Target
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.evaluation.candidate import Candidate
from jepaflow.tasks.evaluation.cell_size import buckets_of, in_large_cell
from jepaflow.tasks.evaluation.head import EMBEDDING, HeadSums
from jepaflow.tasks.evaluation.pool import Pool
from jepaflow.tasks.evaluation.site import reporting
from jepaflow.tasks.evaluation.spectral.attributes import label_traits
from jepaflow.tasks.federation.update import Tensors
from jepaflow.tasks.sharding.tensors import strip_prefix

FOLDS = 5
# The held-out samples are a fold of their own.
HELD_OUT = FOLDS
# The feature set of an untrained encoder whose BatchNorm statistics were fitted to the data.
CALIBRATED = "calibrated"
# As a `Part.use`: the heads that would be served, and heads whose outputs' moments are wanted in place of scores.
HEAD = "head"
OUTPUTS = "outputs"
# The heads that would be served again, to be scored only on the labels that were not chosen.
RANDOM = "random"
# After the name of a feature set: its head was fitted to the unlabelled samples too.
SELF_TRAINED = ", self-trained"
# One of these factors turns a head's scores into logits with the least Brier score. By log loss, a single wrong
# label would flatten every probability.
SHARPNESS = np.logspace(-2.5, 0.5, 13)
# AUROC is counted in bins of a score, which are even in its inverse hyperbolic sine.
BIN_EDGES = np.sinh(np.linspace(-9, 9, 4095))
MAX_FEATURE = 1e12

Features = Mapping[str, np.ndarray]
Heartbeat = Callable[[], None]


class Part(NamedTuple):
    """What some tensors are of: a feature set, a target's place, and a fold of sums or the use of some heads."""

    features: str
    place: int
    use: str

    def __str__(self) -> str:
        return f"{self.place}/{self.use}/{self.features}"

    @property
    def feature_set(self) -> str:
        return self.features.removesuffix(SELF_TRAINED)

    @classmethod
    def all_in(cls, tensors: Tensors) -> list["Part"]:
        names = {name.rpartition(".")[0] for name in tensors}
        return [cls(features, int(place), use) for place, use, features in (n.split("/", 2) for n in sorted(names))]


class FoldSums(NamedTuple):
    """Each fold's sums, for one target and for one feature set `among` so many."""

    features: str
    place: int
    folds: Mapping[int, HeadSums]
    among: int


def feature_sets(candidate: Candidate, sites: Sequence[SiteData], pool: Pool, heartbeat: Heartbeat) -> Features:
    """Each way in which a model embeds the samples, by name."""
    forms = {name: each.load() for name, each in (candidate.embedding_choices() or {EMBEDDING: candidate}).items()}
    if candidate.weights is None and (calibrated := candidate.calibrated_untrained([Samples(s.train) for s in sites])):
        forms[CALIBRATED] = calibrated
    return {name: finite(pool.embed(reporting(form, heartbeat).embedder())) for name, form in forms.items()}


def finite(features: np.ndarray) -> np.ndarray:
    """A broken encoder is scored as one that says nothing. The sums of squares must be finite too."""
    return features if features.min() > -MAX_FEATURE and features.max() < MAX_FEATURE else np.zeros_like(features)


@dataclass(frozen=True)
class Labelled:
    """The labelled samples of a site, or of all the sites that the coordinator can read.

    `labels` and `fitted` have a row for each target. No head is fitted on a label that is not `fitted`.
    `chosen` marks the samples that `suggest` did not draw at random. If the encoder was `finetuned`, it was trained on
    the labels that are not held out.
    """

    targets: Sequence[Target]
    labels: np.ndarray
    groups: np.ndarray
    held_out: np.ndarray
    fitted: np.ndarray
    fewest: int = 1
    site: str = ""
    chosen: np.ndarray | None = None
    finetuned: bool = False
    given_folds: np.ndarray | None = None

    @functools.cached_property
    def folds(self) -> np.ndarray:
        """By group. Where a class's cells would be too small, it has fewer folds; -1 marks what is never summed."""
        if self.given_folds is not None:
            return self.given_folds
        folds = np.where(self.held_out, HELD_OUT, self.groups % FOLDS)
        if self.fewest == 1:
            return folds
        traits = np.stack([*map(label_traits, self.targets, self.labels)], 1)
        training = np.flatnonzero(~self.held_out)
        summed = in_large_cell(traits[training], self.fewest)
        folds[training[~summed]], training = -1, training[summed]
        kinds = np.unique(traits[training], axis=0, return_inverse=True)[1].reshape(-1)
        for kind in np.unique(kinds):
            rows = training[kinds == kind]
            # Each site and class starts at another fold, so that the joined cells spread over all of them.
            order = np.roll(np.arange(FOLDS), key_of(f"{self.site} {kind}".encode()) % FOLDS)
            buckets = np.array(buckets_of(np.bincount(folds[rows], minlength=FOLDS)[order], self.fewest))
            moved = np.empty(FOLDS, np.int64)
            moved[order] = order[np.searchsorted(buckets, buckets)]
            folds[rows] = moved[folds[rows]]
        return folds

    def counts(self) -> Tensors:
        """For each target, the labels that heads are fitted on, as [folds, classes]; and whether any was chosen."""
        found = {}
        for place, target in enumerate(self.targets):
            rows, counts = self._fitted(place), np.zeros((FOLDS + 1, len(target.classes) or 1), np.int64)
            np.add.at(counts, (self.folds[rows], self._classes(place)[rows]), 1)
            found[str(place)] = torch.from_numpy(counts)
            chosen = self.chosen is not None and self.chosen[np.isfinite(self.labels[place])].any()
            found[f"{place}/chosen"] = torch.tensor(bool(chosen))
        return found

    def sums(self, features: Features, class_weights: Tensors) -> Iterator[FoldSums]:
        """For the targets that have weights; one at a time, as they are large."""
        for name, values in features.items():
            for place, weights in ((int(key), weights.numpy()) for key, weights in class_weights.items()):
                rows = self._fitted(place)
                folds = {int(fold): rows[self.folds[rows] == fold] for fold in np.unique(self.folds[rows])}
                labels = self.labels[place]
                sums = {fold: HeadSums.of(values[own], labels[own], weights) for fold, own in folds.items()}
                yield FoldSums(name, place, sums, len(features))

    def scores(self, features: Features, heads: Tensors) -> Tensors:
        """Each part of `heads` has `folds` [F], and for each of those a `weight` [K, D] and a `bias` [K]."""
        found: Tensors = {}
        for part in Part.all_in(heads):
            if part.feature_set in features:
                given = {name: tensor.numpy() for name, tensor in strip_prefix(heads, str(part)).items()}
                score = self._outputs if part.use == OUTPUTS else self._scores
                scored = score(part, features[part.feature_set], given)
                found |= {f"{part}.{name}": torch.from_numpy(column) for name, column in scored.items()}
        return found

    def _outputs(self, part: Part, features: np.ndarray, given: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """What `Head.refined` takes, for each head over the samples that it was fitted on."""
        rows, (heads, classes, _) = self._fitted(part.place), given["weight"].shape
        moments = np.zeros((heads, classes, classes + 1, classes + 1))
        for place in range(classes):
            own = rows[self._classes(part.place)[rows] == place]
            outputs = np.ones((heads, len(own), classes + 1))
            outputs[..., :-1] = features[own] @ given["weight"].transpose(0, 2, 1)
            outputs *= (self.folds[own] != given["folds"][:, None])[..., None]
            moments[:, place] = outputs.transpose(0, 2, 1) @ outputs
        return {"sums": moments}

    def _scores(self, part: Part, features: np.ndarray, given: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        classes = len(self.targets[part.place].classes)
        rows, keys = self._cells[part.place]
        asked = np.isin(self.folds[rows], given["folds"])
        if self.fewest > 1 and classes:  # a class that withholding put into one fold cannot be cross-validated
            known = np.zeros((FOLDS + 1, classes), bool)
            known[given["folds"]] = given["known"]
            asked &= known[self.folds[rows], self._classes(part.place)[rows]]
        if part.use == RANDOM:
            asked &= self._random(part.place)
        rows, keys = rows[asked], keys[asked]
        folds, places = self.folds[rows], self._classes(part.place)[rows]
        outputs = np.empty((len(rows), classes or 1), np.float32)
        for fold, weight, bias in zip(given["folds"], given["weight"], given["bias"], strict=True):
            outputs[folds == fold] = features[rows[folds == fold]] @ weight.T + bias
        found = {}
        each = outputs.argmax(1) == places if classes else np.abs(outputs[:, 0] - self.labels[part.place, rows])
        if classes == 2:
            bins = np.searchsorted(BIN_EDGES, outputs[:, 1] - outputs[:, 0])
            if "placements" in given:
                each = given["placements"][places, bins]
            else:
                found["histograms"] = np.stack([self._histogram(bins[places == place]) for place in (0, 1)])
        if classes and part.use in (HEAD, RANDOM):
            tried = ((factor * torch.from_numpy(outputs)).softmax(1).numpy() for factor in SHARPNESS)
            losses = (np.square(each).sum(1) - 2 * each[np.arange(len(rows)), places] + 1 for each in tried)
            found["brier"] = np.stack([np.bincount(places, loss, classes) for loss in losses]).astype(float)
        cells, cell = np.unique(np.stack([folds, keys, places]), axis=1, return_inverse=True)
        found |= dict(zip(("folds", "groups", "classes"), map(np.ascontiguousarray, cells), strict=True))
        return found | {"sums": np.bincount(cell.ravel(), each).astype(float), "counts": np.bincount(cell.ravel())}

    @functools.cached_property
    def _cells(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each target, the rows that are scored and the key of the group that each is summed in."""
        return [self._cells_of(place) for place in range(len(self.targets))]

    def _cells_of(self, place: int) -> tuple[np.ndarray, np.ndarray]:
        scored = np.isfinite(self.labels[place]) & (self.folds >= 0)
        # A group with samples in two folds would be scored by a head that was fitted on some of it.
        groups, group = np.unique(self.groups, return_inverse=True)
        in_fold = np.zeros((len(groups), FOLDS + 1), bool)
        in_fold[group[self._fitted(place)], self.folds[self._fitted(place)]] = True
        rows = np.flatnonzero(scored & (in_fold.sum(1)[group] == in_fold[group, self.folds]))
        if self.fewest == 1:
            return rows, self.groups[rows]
        # A group's key is a hash of its name. So groups are joined into buckets, each named by a number.
        cells, firsts = self._classes(place)[rows] * (FOLDS + 1) + self.folds[rows], np.full(len(rows), -1)
        for cell in np.unique(cells):
            members, member, counts = np.unique(group[rows[cells == cell]], return_inverse=True, return_counts=True)
            if counts.sum() >= self.fewest:
                buckets = np.array(buckets_of(counts, self.fewest))
                firsts[cells == cell] = members[np.searchsorted(buckets, buckets)][member]
        keys = [key_of(f"{self.site} {first}".encode()) for first in firsts[firsts >= 0]]
        return rows[firsts >= 0], np.array(keys, np.int64)

    def _random(self, place: int) -> np.ndarray:
        """Which of the scored rows were not chosen. No cell is split into parts that are too small to be sent."""
        rows, keys = self._cells[place]
        chosen = np.zeros(len(rows), bool) if self.chosen is None else self.chosen[rows]
        cells = np.stack([self.folds[rows], keys, self._classes(place)[rows]])
        cell = np.unique(cells, axis=1, return_inverse=True)[1].ravel()
        others, own = (np.bincount(cell, side)[cell] for side in (chosen, ~chosen))
        return ~chosen & ((others == 0) | (np.minimum(others, own) >= self.fewest))

    def _histogram(self, bins: np.ndarray) -> np.ndarray:
        """Neighbouring bins are joined until they hold a whole cell, which is then put in the middle one of them."""
        if self.fewest > 1 and len(bins):
            distinct, place, counts = np.unique(bins, return_inverse=True, return_counts=True)
            buckets = np.array(buckets_of(counts, self.fewest))[place]
            bins = (np.bincount(buckets, distinct[place]) / np.bincount(buckets)).round().astype(np.int64)[buckets]
        return np.bincount(bins, minlength=len(BIN_EDGES) + 1)

    def _fitted(self, place: int) -> np.ndarray:
        return np.flatnonzero(self.fitted[place] & np.isfinite(self.labels[place]) & (self.folds >= 0))

    def _classes(self, place: int) -> np.ndarray:
        return (np.nan_to_num(self.labels[place]) * bool(self.targets[place].classes)).astype(np.int64)
