"""Personalisation: a site's own head, shrunk towards one that all sites fitted on their centred embeddings.

Another camera or stain mostly shifts and scales a site's embeddings, so centring makes the others' labels usable.
With few labels, the two heads' joint guesses then start self-training on the site's unlabelled samples.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch

from jepaflow.tasks.data.prepared import SiteData, Target
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.evaluation.candidate import Candidate
from jepaflow.tasks.evaluation.cross_validation import MIN_REFINED_LABELS, NO_FOLD, class_weights
from jepaflow.tasks.evaluation.head import EMBEDDING, NEVER, Head, HeadFitter
from jepaflow.tasks.evaluation.head_jobs import fold_sums, labelled_at_site
from jepaflow.tasks.evaluation.head_sums import Labelled, finite
from jepaflow.tasks.evaluation.pool import Pool
from jepaflow.tasks.evaluation.self_training import ITERATIONS, MAX_UNLABELLED, Clusters, SelfTrainer
from jepaflow.tasks.evaluation.site import EvaluationRequest, Sums, reporting
from jepaflow.tasks.run.jobs import Heartbeat

# The site's own head weighs as much as the pooled one when it has this many labels, and never more than the share.
EVEN_LABELS, MAX_OWN_SHARE = 60, 0.75
# Unlabelled samples a class. With fewer, self-training forgets what the other sites' labels knew of a rare class.
MIN_UNLABELLED = 20


@dataclass(frozen=True)
class Space:
    """One encoder's embeddings of a site's `labelled` samples, and of its `typical` ones, which may have labels too."""

    labelled: np.ndarray
    typical: np.ndarray
    standardise: bool

    @property
    def centre(self) -> np.ndarray:
        return self.typical.mean(0)

    @property
    def scale(self) -> float:
        return float(np.sqrt(self.typical.var(0).mean())) or 1.0

    @classmethod
    def of(cls, model: Candidate, site: SiteData, pool: Pool, heartbeat: Heartbeat) -> "Space":
        embedder = reporting(model.load(), heartbeat).embedder()
        both = finite(np.concatenate([each.embed(embedder) for each in (pool, typical_samples(site))]))
        return cls(both[: len(pool)], both[len(pool) :], model.needs_standardising)


def for_centring(model: Candidate) -> Candidate:
    """Whichever embedding the pooled labels chose as it is, the network's does best once each site has centred it."""
    return model.with_embedding("network") if model.is_adapted else model


def typical_samples(site: SiteData) -> Pool:
    return Pool.of([Samples(site.train if site.train.count else site.labelled)], MAX_UNLABELLED)


def sum_centred(request: EvaluationRequest, heartbeat: Heartbeat) -> Sums:
    """As `sum_for_heads`, after the site's own centring and scaling."""
    torch.set_num_threads(request.threads)
    pool, labelled = labelled_at_site(request)
    space = Space.of(for_centring(request.candidate), request.site, pool, heartbeat)
    return fold_sums(request, labelled, {EMBEDDING: (space.labelled - space.centre) / space.scale}, heartbeat)


def can_self_train(labelled: Labelled, place: int, unlabelled: np.ndarray) -> bool:
    labels, classes = np.isfinite(labelled.labels[place]).sum(), len(labelled.targets[place].classes)
    return bool(labels < MIN_REFINED_LABELS * classes and max(labels, MIN_UNLABELLED * classes) <= unlabelled.sum())


def personal_heads(
    labelled: Labelled, place: int, pooled: Mapping[int, Head], shared: Space, own: Space, unlabelled: np.ndarray
) -> dict[int, Head]:
    """By the fold that each leaves out, as in `pooled`, whose heads are for `shared` centred. They read `own`.

    `unlabelled` marks those of the typical samples. `own` may be another space only if the head can self-train.
    """
    target, counts = labelled.targets[place], labelled.counts()[str(place)].numpy()
    ((_, _, folds, _),) = labelled.sums({EMBEDDING: own.labelled}, {str(place): class_weights(target, counts)})
    fitter, share = HeadFitter(target, folds, EMBEDDING, own.standardise), _own_share(int(counts.sum()))
    clusters = Clusters.of(own.typical[unlabelled]) if can_self_train(labelled, place, unlabelled) else None
    trainer = SelfTrainer(clusters.spread(), folds, own.standardise) if clusters else None

    def without(fold: int) -> Head:
        head, taught = fitter.head({fold}), None
        if fold in pooled:
            others = _uncentred(pooled[fold].for_classes(target.classes), shared)
            if own is shared:
                rows = np.isfinite(labelled.labels[place]) & (labelled.folds != fold)
                head = _mixed(head, others, share, own, rows, target)
            else:
                parts = ((share, head, own), (1 - share, others, shared))
                scores = sum(w * _evened(each, space)[0].scores(space.typical[unlabelled]) for w, each, space in parts)
                taught = np.where(np.maximum(head.bias, others.bias) > NEVER / 2, scores, NEVER).argmax(1)
        if not (clusters and trainer):
            return head
        for step in range(ITERATIONS):
            places = head.predictions(clusters.means.numpy()) if step or taught is None else taught
            head = trainer.refit(head, *clusters.class_sums(torch.from_numpy(places), len(target.classes)), {fold})
        return head

    return {fold: without(fold) for fold in range(NO_FOLD + 1)}


def _own_share(labels: int) -> float:
    return min(MAX_OWN_SHARE, labels / (labels + EVEN_LABELS))


def _uncentred(head: Head, space: Space) -> Head:
    weight = head.weight / space.scale
    return replace(head, weight=weight, bias=head.bias - weight @ space.centre)


def _evened(head: Head, space: Space) -> tuple[Head, float]:
    """With scores of mean 0 and spread 1 at the site, and 0 for a class that it does not know; and their old spread."""
    known = head.bias > NEVER / 2
    weight, bias = np.zeros_like(head.weight), np.zeros_like(head.bias)
    if known.any():
        weight[known], bias[known] = (each[known] - each[known].mean(0) for each in (head.weight, head.bias))
    spread = float(np.sqrt(np.square(space.typical @ weight.T + bias).sum(1).mean() / max(1, known.sum()))) or 1.0
    return replace(head, weight=weight / spread, bias=bias / spread), spread


def _mixed(own: Head, others: Head, share: float, space: Space, fitted: np.ndarray, target: Target) -> Head:
    """A number keeps the level of the site's own head on the rows that it was `fitted` on, which centring has lost."""
    if not target.classes:
        weight, middle = share * own.weight + (1 - share) * others.weight, space.labelled[fitted].mean(0)
        return replace(own, weight=weight, bias=own.scores(middle) - weight @ middle)
    known = np.maximum(own.bias, others.bias) > NEVER / 2
    (ours, _), (theirs, spread) = _evened(own, space), _evened(others, space)
    weight, bias = (
        spread * (share * getattr(ours, key) + (1 - share) * getattr(theirs, key)) for key in ("weight", "bias")
    )
    return replace(own, weight=weight, bias=np.where(known, bias, NEVER))
