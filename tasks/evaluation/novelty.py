"""Out-of-distribution detection: how far a sample lies from the training data, by Mahalanobis distance (Lee et al.,
2018). The detector is fitted from the sites' sums, and its threshold is set on their held-out samples."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from scipy import linalg, special
from torch import Tensor
from torch.nn import functional

from jepaflow.models.embedder import Embedder
from jepaflow.models.encoders.adapted import Adapted
from jepaflow.models.inference import inference
from jepaflow.models.statistics.moments import Moments
from jepaflow.tasks.data.prepared import PreparedData, SiteData
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.evaluation.candidate import Candidate
from jepaflow.tasks.evaluation.cell_size import whole_cells
from jepaflow.tasks.evaluation.pool import Pool
from jepaflow.tasks.evaluation.site import SCRATCH_LAYOUT, EvaluationRequest, Sums
from jepaflow.tasks.evaluation.totals import ask_for_sums
from jepaflow.tasks.federation.update import Tensors
from jepaflow.tasks.run.executor import Executor, TooFewAnswers, quorum_for
from jepaflow.tasks.sharding.store import Store

# The share of familiar samples that would be flagged if their log distances were normal. Real ones have a longer
# tail, which stays under the second figure in benchmarks/unfamiliar.py.
NOMINAL_FALSE_ALARMS, MAX_FALSE_ALARMS = 0.01, 0.05
# More training samples than this, of all sites together, hardly change the distances.
MAX_SAMPLES = 2048
# With fewer held-out samples, their distances' spread is not known to within a third.
MIN_HELD_OUT = 5
# Wider features are folded to this many, so that a site's scatter matrix stays at 1 MB. Twice as many told no more.
MAX_FEATURES = 512
# A direction is stored only if it has the variance of this many whole samples, so that none is one sample's.
MIN_SAMPLES_IN_DIRECTION = 3
MAX_DIRECTIONS = 128
# Unfamiliar samples are many from the first share on, or from the second if false alarms cannot explain them.
MOST, MANY, BY_CHANCE = 0.5, 0.1, 0.01

Heartbeat = Callable[[], None]


@dataclass(frozen=True)
class NoveltyDetector:
    """A Gaussian with `variances` [K] along `directions` [K, D], and the variance `rest` along all others.

    A familiar sample's log distance follows Student's t with `location`, `scale` and `freedom`.
    """

    mean: np.ndarray
    directions: np.ndarray
    variances: np.ndarray
    rest: float
    location: float = 0.0
    scale: float = 1.0
    freedom: float = 1.0

    @classmethod
    def of(cls, parts: Sequence[Moments]) -> "NoveltyDetector | None":
        """From each site's `bounded_moments`, and still without a threshold. None if the features do not vary."""
        pooled = functools.reduce(operator.add, parts)
        covariance, width = pooled.covariance().float().numpy(), len(pooled.mean)
        if not 0 < (total := float(covariance.trace())) < math.inf:
            return None
        of_one_sample = max(float(part.covariance().trace()) for part in parts) / pooled.count
        variances, axes = linalg.eigh(covariance, subset_by_index=(max(0, width - MAX_DIRECTIONS), width - 1))
        least = MIN_SAMPLES_IN_DIRECTION * of_one_sample
        kept = variances >= least
        rest = max((total - float(variances[kept].sum())) / max(1, width - kept.sum()), 1e-4 * total / width)
        return cls(pooled.mean.float().numpy(), axes.T[kept], variances[kept], float(rest))

    def log_distances(self, features: np.ndarray) -> np.ndarray:
        gaps = features.astype(np.float64) - self.mean
        along = gaps @ self.directions.T
        across = np.square(gaps - along @ self.directions).sum(1)
        return np.log((np.square(along) / self.variances).sum(1) + across / self.rest + 1e-12) / 2

    def calibrated(self, held_out: Moments, groups: int) -> "NoveltyDetector":
        """As a prediction interval from the held-out log distances. A group counts as one sample."""
        count = max(MIN_HELD_OUT, min(groups, held_out.count))
        scale = math.sqrt(float(held_out.scatter) / (held_out.count - 1) * (1 + 1 / count))
        return replace(self, location=float(held_out.mean), scale=max(scale, 1e-3), freedom=count - 1.0)

    def familiarity(self, features: np.ndarray) -> np.ndarray:
        """1 for most familiar samples, ½ at the threshold, and towards 0 beyond it."""
        further = special.stdtr(self.freedom, (self.location - self.log_distances(features)) / self.scale)
        return np.minimum(1, np.nan_to_num(further) / (2 * NOMINAL_FALSE_ALARMS))

    def unfamiliar(self, features: np.ndarray) -> np.ndarray:
        return self.familiarity(features) < 0.5

    def tensors(self) -> Tensors:
        return {name: torch.from_numpy(np.array(value, order="C")) for name, value in asdict(self).items()}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "NoveltyDetector":
        values: dict[str, Any] = {field.name: tensors[field.name].numpy()[()] for field in fields(cls)}
        return cls(**values)


def is_much(unfamiliar: int, samples: int) -> bool:
    unlikely = unfamiliar > 0 and special.bdtrc(unfamiliar - 1, samples, MAX_FALSE_ALARMS) < BY_CHANCE
    return bool(unfamiliar > 0 and unfamiliar >= (MANY if unlikely else MOST) * samples)


@inference()
def embed_with_features(embedder: Embedder, x: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The embeddings, and what the detector reads.

    For an adapted model that is the frozen model's features, since adapting learns to discard colour and the like.
    """
    encoder, x = embedder.encoder, x.to(next(embedder.parameters()).device)
    if isinstance(encoder, Adapted):
        frozen = encoder.frozen_features(embedder.normalise(x))
        embeddings, features = encoder.embedding_of(frozen), encoder.adapter.standardised(frozen)
    else:
        embeddings = features = embedder(x)[0]
    folds = math.ceil(features.shape[1] / MAX_FEATURES)
    folded = functional.pad(features, (0, -features.shape[1] % folds)).unflatten(1, (folds, -1)).sum(1)
    return embeddings.cpu().numpy(), folded.cpu().numpy()


def features_of(embedder: Embedder, pool: Pool, heartbeat: Heartbeat = lambda: None) -> np.ndarray:
    parts = []
    for x in pool.inputs():
        parts.append(embed_with_features(embedder, x)[1])
        heartbeat()
    return np.concatenate(parts)


def bounded_moments(features: np.ndarray) -> Moments:
    """Every sample is first moved to the median distance from the median (a spatial sign covariance), so that an odd
    one neither stands out in the sums nor makes its like familiar."""
    centre = np.median(features, 0)
    lengths = np.linalg.norm(features - centre, axis=1, keepdims=True)
    return Moments.of(torch.from_numpy(centre + (features - centre) * (np.median(lengths) / lengths.clip(1e-20))))


def fit_detector(
    candidate: Candidate, data: PreparedData, scratch: str, threads: int, executor: Executor
) -> NoveltyDetector | None:
    """None if too few samples are held out, or if the sites cannot help, as those of release 0.1.0 cannot."""
    sites = _Sites(candidate, data, scratch, threads, executor)
    with contextlib.suppress(TooFewAnswers):
        parts = [Moments.from_tensors(sums, "features") for _, sums in sites.ask()]
        if parts and (detector := NoveltyDetector.of(parts)):
            replies = list(sites.ask(detector))
            distances = sum((Moments.from_tensors(sums, "distances") for _, sums in replies), Moments.empty(1))
            if distances.count >= MIN_HELD_OUT and distances.is_finite():
                return detector.calibrated(distances, sum(site.holdout.groups for site in data.sites))
    return None


def unfamiliar_at_sites(
    detector: NoveltyDetector, candidate: Candidate, data: PreparedData, scratch: str, threads: int, executor: Executor
) -> dict[str, tuple[int, int]]:
    """By site: how many of its held-out samples are unfamiliar, and how many were looked at."""
    replies = _Sites(candidate, data, scratch, threads, executor).ask(detector)
    return {site: (int(sums["unfamiliar"]), int(sums["distances.count"])) for site, sums in replies}


@dataclass(frozen=True)
class _Sites:
    """Samples that the coordinator can read act as one site."""

    candidate: Candidate
    data: PreparedData
    scratch: str
    threads: int
    executor: Executor

    def ask(self, detector: NoveltyDetector | None = None) -> Iterator[tuple[str, Tensors]]:
        part = "holdout" if detector else "train"
        sites = [site for site in self.data.sites if getattr(site, part).count >= site.fewest]
        if sites and self.data.readable:
            pool = Pool.of([Samples(getattr(site, part)) for site in sites], MAX_SAMPLES)
            yield "", _sums(features_of(self.candidate.load().embedder(), pool), detector)
        elif sites:
            store, total = Store(self.scratch), sum(getattr(site, part).count for site in sites)
            readouts = store.put(detector.tensors(), SCRATCH_LAYOUT) if detector else None
            requests = {
                site.name: self._request(site, math.ceil(MAX_SAMPLES * getattr(site, part).count / total), readouts)
                for site in sites
            }
            # Without the sums of a site of release 0.1.0, all its samples would be unfamiliar. So every site counts.
            quorum = quorum_for(self.candidate.config, self.data) if detector and not self.data.secure else 1.0
            for reply in ask_for_sums(self.executor, "novelty", requests, quorum):
                yield reply.site, store.get(reply.ref).tensors

    def _request(self, site: SiteData, samples: int, readouts: str | None) -> EvaluationRequest:
        return EvaluationRequest(
            candidate=self.candidate,
            site=site,
            samples=samples,
            threads=self.threads,
            scratch=self.scratch,
            readouts=readouts,
        )


def novelty_at_site(request: EvaluationRequest, heartbeat: Heartbeat) -> Sums:
    """The moments of the training samples; or, with a detector as `readouts`, of the held-out samples' distances."""
    torch.set_num_threads(request.threads)
    site, store = request.site, Store(request.scratch)
    detector = NoveltyDetector.from_tensors(store.get(request.readouts).tensors) if request.readouts else None
    selection = site.holdout if detector else site.train
    pool = Pool.of([Samples(selection)], whole_cells(request.samples, selection.count, site.fewest))
    sums = _sums(features_of(request.candidate.load().embedder(), pool, heartbeat), detector)
    return Sums(site=site.name, ref=store.put(sums, SCRATCH_LAYOUT))


def _sums(features: np.ndarray, detector: NoveltyDetector | None) -> Tensors:
    if detector is None:
        return bounded_moments(features).tensors("features")
    distances = Moments.of(torch.from_numpy(detector.log_distances(features)[:, None]))
    return distances.tensors("distances") | {"unfamiliar": torch.tensor(detector.unfamiliar(features).sum())}
