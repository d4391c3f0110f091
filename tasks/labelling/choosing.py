"""Active learning on embeddings: which samples to label next, and which given labels to doubt.

Covering the data with typical samples does best while labels are few (Hacohen, Dekel and Weinshall, 2022). Samples of
low margin are clustered too, so that a batch does not ask one question many times (Zhdanov, 2019).
"""

import numpy as np
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd

from jepaflow.tasks.data.labels.suggested import Reason
from jepaflow.tasks.data.prepared import Target
from jepaflow.tasks.evaluation.head import HeadFitter, HeadSums
from jepaflow.tasks.evaluation.head_sums import FOLDS

# The reported accuracy rests on these. In trials on two data sets, a third cost no more accuracy than a fifth.
RANDOM_SHARE = 1 / 3
# Of the others, once there is a head: the share that it is unsure of, and the most that go to rare classes.
UNSURE_SHARE, RARE_SHARE = 0.5, 0.25
# The unsure ones are picked from this share of the data. In those trials, 5% did worse: too many were ambiguous.
LEAST_SURE = 0.15
# A class is rare with under this share of the mean number of labels. Each pick for it is one of so many candidates.
RARE_BELOW, RARE_CANDIDATES = 0.5, 10
# A pick that lies further from every label than this share of the data does is called a possible new class.
FAR_QUANTILE = 0.9
# Distances are taken in so many principal components, which are fitted on so many samples.
COMPONENTS, FITTED_SAMPLES = 128, 4_000
SEEDING_TRIALS, ITERATIONS = 20, 15
# A label is doubted only if under this share of so many nearest labelled samples has it, of those that could.
NEIGHBOURS, MIN_AGREEING = 5, 1 / 3
# A class with fewer labels may well have them far apart.
MIN_LABELS_TO_DOUBT = 4


def placed(embeddings: np.ndarray) -> np.ndarray:
    """Centred, narrow and of unit length. The samples must be in random order."""
    points = embeddings - embeddings.mean(0)
    if points.shape[1] > COMPONENTS:
        points = points @ randomized_svd(points[:FITTED_SAMPLES], COMPONENTS, n_iter=2, random_state=0)[2].T
    return normalize(points).astype(np.float32)


def choose(
    points: np.ndarray, labels: np.ndarray, free: np.ndarray, count: int, *, has_classes: bool
) -> dict[int, Reason]:
    """Up to `count` of the `free` rows, which must be in random order. `labels` is NaN where there is none."""
    free, picked = free.copy(), {}
    count = min(count, int(free.sum()))

    def pick(reason: Reason, rows: np.ndarray) -> None:
        picked.update(dict.fromkeys(rows.tolist(), reason))
        free[rows] = False

    # Before the others, or they would be a sample of what the others leave.
    pick(Reason.RANDOM, np.flatnonzero(free)[: round(RANDOM_SHARE * count)])
    known, rest = np.flatnonzero(~np.isnan(labels)), count - len(picked)
    places, given = np.unique(labels[known], return_inverse=True)
    has_head = has_classes and len(places) > 1
    if has_head and rest:
        scores = _fitter(points[known], given).head().scores(points)
        second, best = np.partition(scores, -2, 1)[:, -2:].T
        margins, predicted = best - second, scores.argmax(1)
        for place, wanted in _rare_classes(np.bincount(given), round(RARE_SHARE * rest)).items():
            likely = _least(-margins, free & (predicted == place), RARE_CANDIDATES * wanted)
            pick(Reason.MAYBE_A_RARE_CLASS, _covering(points, likely, known[:0], wanted))
        wanted = int(UNSURE_SHARE * rest)
        unsure = _least(margins, free, max(wanted, round(LEAST_SURE * free.sum())))
        pick(Reason.UNSURE, _covering(points, unsure, known[:0], wanted))
    covering = _covering(points, np.flatnonzero(free), np.flatnonzero(~free), count - len(picked))
    pick(Reason.TYPICAL, covering)
    if has_head and rest:
        distances = _squared_distances(points, points[known])
        far = distances[covering] > np.quantile(distances[np.isnan(labels)], FAR_QUANTILE)
        pick(Reason.MAYBE_A_NEW_CLASS, covering[far])
    # Mixed, so that a table of which only the top is filled in has some of each kind.
    order = np.random.default_rng(0).permutation(list(picked)).tolist()
    return {row: picked[row] for row in order}


def doubted_labels(points: np.ndarray, labels: np.ndarray) -> dict[int, int]:
    """Rows whose neighbours mostly have other labels, and the class that a head gives them which never saw theirs.

    The most doubtful come first.
    """
    known = np.flatnonzero(~np.isnan(labels))
    places, given = np.unique(labels[known], return_inverse=True)
    if len(places) < 2 or len(known) < FOLDS * 2:
        return {}
    points, rows = points[known], np.arange(len(known))
    fitter, folds = _fitter(points, given), _folds(given)
    scores = np.empty((len(known), len(places)))
    for fold in fitter.folds:
        scores[folds == fold] = fitter.head({fold}).scores(points[folds == fold])
    nearest = NearestNeighbors(n_neighbors=NEIGHBOURS, algorithm="brute").fit(points).kneighbors(return_distance=False)
    agreeing, in_class = (given[nearest] == given[:, None]).sum(1), np.bincount(given)[given]
    alone = (agreeing < MIN_AGREEING * np.minimum(NEIGHBOURS, in_class - 1)) & (in_class >= MIN_LABELS_TO_DOUBT)
    doubt = scores.max(1) - scores[rows, given]
    doubted = _least(-doubt, alone & (doubt > 0), len(rows))
    return {int(known[row]): int(places[scores[row].argmax()]) for row in doubted}


def _folds(labels: np.ndarray) -> np.ndarray:
    """Each class is spread evenly over them."""
    return np.argsort(np.argsort(labels, kind="stable")) % FOLDS


def _fitter(points: np.ndarray, labels: np.ndarray) -> HeadFitter:
    counts, folds = np.bincount(labels), _folds(labels)
    target = Target(name="", kind="classification", classes=tuple(map(str, range(len(counts)))), labelled=len(labels))
    sums = {
        int(fold): HeadSums.of(points[folds == fold], labels[folds == fold], len(labels) / counts)
        for fold in np.unique(folds)
    }
    return HeadFitter(target, sums, standardise=False)


def _rare_classes(counts: np.ndarray, most: int) -> dict[int, int]:
    """How many picks each gets: one at a time, to the class with the fewest labels."""
    raised = counts.copy()
    for _ in range(most):
        raised[raised.argmin()] += raised.min() < RARE_BELOW * counts.mean()
    return {int(place): int(raised[place] - counts[place]) for place in np.flatnonzero(raised > counts)}


def _least(values: np.ndarray, among: np.ndarray, count: int) -> np.ndarray:
    rows = np.flatnonzero(among)
    return rows[np.argsort(values[rows], kind="stable")[:count]]


def _squared_distances(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    """To the nearest of the others; with none, further than any two points of unit length lie."""
    if not len(others):
        return np.full(len(points), 16.0)
    return NearestNeighbors(n_neighbors=1, algorithm="brute").fit(others).kneighbors(points)[0][:, 0] ** 2


def _covering(points: np.ndarray, rows: np.ndarray, taken: np.ndarray, count: int) -> np.ndarray:
    """The `rows` nearest to `count` centres of k-means, in which the rows `taken` are further centres that stay put."""
    if not 0 < count < len(rows):
        return rows[:count]
    x, reach = points[rows], _squared_distances(points[rows], points[taken])
    centres = _seeds(x, reach, count)
    for _ in range(ITERATIONS):
        distances = 1 + np.square(centres).sum(1) - 2 * x @ centres.T
        # A sample's squared distance from another of its cluster is twice that from their mean.
        moved = distances.min(1) < reach / 2
        nearest, sums = distances.argmin(1)[moved], np.zeros_like(centres)
        np.add.at(sums, nearest, x[moved])
        sizes = np.bincount(nearest, minlength=count)
        centres[sizes > 0] = sums[sizes > 0] / sizes[sizes > 0, None]
    places = []
    for column in distances.T:
        places.append(column.argmin())
        distances[places[-1]] = np.inf
    return rows[places]


def _seeds(x: np.ndarray, reach: np.ndarray, count: int) -> np.ndarray:
    """Greedy k-means++: of a few samples that lie far from every centre, the one that brings the rest nearest."""
    generator, seeds = np.random.default_rng(0), []
    for _ in range(count):
        weights = reach.astype(np.float64) + 1e-12
        trials = generator.choice(len(x), SEEDING_TRIALS, p=weights / weights.sum())
        reaches = np.minimum(reach, (2 - 2 * x[trials] @ x.T).clip(0))
        seeds.append(trials[best := reaches.sum(1).argmin()])
        reach = reaches[best]
    return x[seeds]
