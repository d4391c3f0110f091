"""Neighbour agreement: do two versions of a sample have the same nearest neighbours in an embedding?

It needs no labels, and nothing but the embedder. The versions follow from the sample alone, so no config can make the
test easier, and any two models take the same one.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from jepaflow.configs.model import ViewsConfig
from jepaflow.models.augmentations import ImageChanges, changed, draw_changes, signal_view
from jepaflow.models.batch import Batch
from jepaflow.models.embedder import Embedder
from jepaflow.models.seeding import seed_for
from jepaflow.tasks.data.prepared import SiteData
from jepaflow.tasks.evaluation.cell_size import as_sent
from jepaflow.tasks.evaluation.head import VARIANCE_FLOOR
from jepaflow.tasks.evaluation.pool import Pool, embedded
from jepaflow.tasks.evaluation.scores import Gain, Scores, paired_gain
from jepaflow.tasks.sharding.tensors import add_prefixes, strip_prefix

AGREEMENT = "neighbour agreement"
MAX_SAMPLES = 512
BATCH_SIZE = 64
# A sample's neighbours are the nearest of every so many others: fewer than a class has, where there are ten.
CANDIDATES_PER_NEIGHBOUR = 25
# Changes that keep the meaning of nearly any sample, so no flips or turns.
IMAGE_VIEWS = ViewsConfig(
    count=2, crop=(0.7, 1.0), aspect=0.29, flip=False, rotate=10, shift=0.05, gamma=0.2, brightness=0.1
)
# An image takes one of so many pairs of changes, by its id: a prime, since pools are sorted by the low bits.
IMAGE_DRAWS = 1021
SIGNAL_VIEWS = ViewsConfig(shift=0.1, echo=0, noise=0.2)
# The eighth between the halves is left out, as resizing, compression and filters spread noise to nearby values.
HALF = 7 / 16


@dataclass(frozen=True)
class Agreement:
    """Between two mildly augmented `views` of a sample, and between its two `halves`, which share no noise."""

    views: Scores
    halves: Scores

    @classmethod
    def merged(cls, sums: Iterable[Mapping[str, Tensor]]) -> "Agreement | None":
        """None unless every site sent these sums, which one of release 0.1.0 does not."""
        views = halves = Scores.none()
        for site in sums:
            if not site:
                return None
            views += _scores(strip_prefix(site, "views"))
            halves += _scores(strip_prefix(site, "halves"))
        return cls(views, halves)

    @property
    def overall(self) -> Scores:
        """The mean of the two. Either alone misses what some encoders learn."""
        return replace(self.views, sums=(self.views.sums + self.halves.sums) / 2)

    def over_chance(self) -> Gain:
        return paired_gain(f"{AGREEMENT} of halves", True, self.halves, replace(self.halves, sums=0 * self.halves.sums))

    def overall_gain(self, theirs: "Agreement") -> Gain:
        return paired_gain(AGREEMENT, True, self.overall, theirs.overall)

    def gain_over_untrained(self, untrained: "Agreement") -> Gain:
        """The clearer of two gains. An encoder that was not trained against shifts may gain in the halves alone."""
        halves = paired_gain(f"{AGREEMENT} of halves", True, self.halves, untrained.halves)
        return max(self.overall_gain(untrained), halves, key=lambda gain: gain.interval[0])

    def gain_over(self, theirs: "Agreement", kind: str = "image") -> Gain:
        """Over a trained model: overall, unless that hides a clear loss in one of the two, and then the loss.

        Signals go by their halves, since an encoder can learn to ignore a shift and noise, and nothing else.
        """
        halves, views = (
            paired_gain(f"{AGREEMENT} of {name}", True, getattr(self, name), getattr(theirs, name))
            for name in ("halves", "views")
        )
        losses = (part for part in (halves, views) if part.interval[1] < 0)
        return next(losses, halves if kind == "signal" else self.overall_gain(theirs))


def agreement_sums(versions: Tensor, groups: np.ndarray, site: SiteData) -> dict[str, Tensor]:
    """What a site sends, from `embed_versions` of its held-out samples."""

    def sent(first: Tensor, second: Tensor) -> dict[str, Tensor]:
        scores = neighbour_agreement(first, second, groups)
        return as_sent({name: torch.from_numpy(column) for name, column in vars(scores).items()}, site)

    return add_prefixes(views=sent(*versions[:2]), halves=sent(*versions[2:]))


@torch.no_grad()
def embed_versions(embedder: Embedder, pool: Pool, rate: float | None) -> Tensor:
    """[4, N, features]: each sample's two views and two halves. `rate` is a signal's, and None for images."""
    device = next(embedder.parameters()).device
    embeddings = torch.empty(4, len(pool), embedder.features)
    for start in range(0, len(pool), BATCH_SIZE):
        places = np.arange(start, min(start + BATCH_SIZE, len(pool)))
        batch = pool.batch(places)
        for rows, version in zip(embeddings, (*_views(batch, rate), *_halves(batch.x)), strict=True):
            rows[places] = embedded(embedder, version.to(device)).cpu().float()
    return embeddings


def neighbour_agreement(first: Tensor, second: Tensor, groups: np.ndarray) -> Scores:
    """The share of a sample's neighbours in `first` [N, D] that are also its neighbours in `second`, less chance.

    Chance follows from how often each sample is anyone's neighbour, so an embedding whose neighbours are the same for
    all, as a constant one's are, scores 0. Neighbours come from other groups, where there are any, so that
    knowing the patient does not count.
    """
    if len(groups) < 2:
        return Scores.none()
    keys = groups if len(np.unique(groups)) > 1 else np.arange(len(groups))
    others = torch.from_numpy(keys[:, None] != keys)
    a, b = (_neighbours(embeddings, others) for embeddings in (first, second))
    chance_a, chance_b = (each.sum(0) / others.sum(0) for each in (a, b))
    pairs = others * (a - chance_a) * (b - chance_b) / a.sum(1, keepdim=True)
    # A sample counts as a query and as a neighbour. With both shares (Hájek's projection) the mean is the same, and the
    # scores vary as independent ones would, which their confidence interval assumes.
    as_query, as_neighbour = pairs.sum(1), pairs.sum(0)
    return Scores.of(groups, (as_query + as_neighbour - as_query.mean()).numpy())


def _neighbours(embeddings: Tensor, candidates: Tensor) -> Tensor:
    """[N, N], with 1 for each row's nearest candidates by the cosine of standardised embeddings.

    A head standardises them too, so two encoders that differ only in their features' scales score alike.
    """
    variance = embeddings.var(0)
    unit = functional.normalize(
        (embeddings - embeddings.mean(0)) / (variance + VARIANCE_FLOOR * variance.mean()).sqrt()
    )
    similarity = (unit @ unit.T).nan_to_num(0).masked_fill(~candidates, -math.inf)
    nearest = torch.arange(len(unit)) < candidates.sum(1, keepdim=True) / CANDIDATES_PER_NEIGHBOUR
    order = similarity.argsort(dim=1, descending=True, stable=True)
    return torch.zeros_like(nearest).scatter_(1, order, nearest).double()


def _views(batch: Batch, rate: float | None) -> Tensor:
    """[2, B, *shape], drawn from each sample's id, which is a hash of its content."""
    if rate is None:
        drawn = draw_changes(2 * IMAGE_DRAWS, batch.x.shape[1], IMAGE_VIEWS, torch.Generator().manual_seed(0))
        rows = torch.cat([batch.ids % IMAGE_DRAWS, batch.ids % IMAGE_DRAWS + IMAGE_DRAWS])
        own = ImageChanges._make(None if part is None else part[rows] for part in drawn)
        return changed(batch.x.repeat(2, 1, 1, 1), own, *batch.x.shape[2:]).clamp_(0, 1).unflatten(0, (2, -1))

    def of_sample(x: Tensor, key: int) -> Tensor:
        generator = torch.Generator().manual_seed(seed_for("agreement", key))
        return signal_view(torch.stack([x, x]), torch.ones(()), SIGNAL_VIEWS, rate, generator, aligned=True)

    return torch.stack([*map(of_sample, batch.x, batch.ids.tolist())], 1)


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    """An image's left and right, or a window's start and end, each mirrored out to the full size."""
    length = x.shape[-1]
    kept = max(1, int(HALF * length))
    places = torch.arange(length) % (2 * kept)
    places = torch.minimum(places, 2 * kept - 1 - places)
    return x[..., places], x[..., (length - 1 - places).flip(0)]


def _scores(sent: Mapping[str, Tensor]) -> Scores:
    return Scores(sent["groups"].numpy(), sent["sums"].numpy(), sent["counts"].numpy())
