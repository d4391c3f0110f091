"""What a site sends for the label-free measures: three sets of moments, of a count sketch where embeddings are wide."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from scipy import linalg
from torch import Tensor
from torch.nn import functional

from jepaflow.configs.schema import Config
from jepaflow.models.objectives.base import Objective
from jepaflow.models.seeding import seed_for
from jepaflow.models.statistics.moments import Moments, outer_products
from jepaflow.tasks.data.cache.selections import Samples

# Enough rows that their outer products cost more than merging them does.
CHUNK = 256


@dataclass(frozen=True)
class FeatureMoments:
    """Of the clean samples' embeddings; of each sample's centre, the mean of its views; of the views about it."""

    clean: Moments
    centres: Moments
    within: Moments

    @classmethod
    def of(cls, clean: Tensor, views: Tensor) -> "FeatureMoments":
        """From embeddings [N, D] and those of the same samples' views, [V, N, D]."""
        views = views.cpu().double()
        count, samples, width = views.shape
        # V views differ from their centre in V − 1 ways, which Helmert's contrasts give with the same scatter.
        contrasts = (torch.from_numpy(linalg.helmert(count)) @ views.flatten(1)).view(-1, width)
        within = Moments(count * samples, views.new_zeros(width), outer_products(contrasts))
        return cls(Moments.of(clean), Moments.of(views.mean(0)), within)

    @classmethod
    def empty(cls, width: int) -> "FeatureMoments":
        return cls(Moments.empty(width), Moments.empty(width), Moments.empty(width))

    def __add__(self, other: "FeatureMoments") -> "FeatureMoments":
        return FeatureMoments(self.clean + other.clean, self.centres + other.centres, self.within + other.within)

    def tensors(self) -> dict[str, Tensor]:
        return self.clean.tensors("clean") | self.centres.tensors("centres") | self.within.tensors("within")

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "FeatureMoments":
        return cls(*(Moments.from_tensors(tensors, name) for name in ("clean", "centres", "within")))


@torch.no_grad()
def spectral_sums(
    objective: Objective, samples: Samples, config: Config, rows: np.ndarray | None = None
) -> dict[str, Tensor]:
    """The same rows get the same views on every call, so that rounds and models differ by their weights alone."""
    embedder = objective.embedder()
    device = next(objective.parameters()).device
    width = min(embedder.features, config.spectral.max_features)
    total = FeatureMoments.empty(width)
    for batch in samples.batches(CHUNK, rows):
        generator = torch.Generator().manual_seed(seed_for(config.seed, "spectral views", int(batch.ids[0])))
        batch = batch.to(device)
        views = torch.stack([embedder(view)[0] for view in objective.views(batch, generator)])
        total += FeatureMoments.of(count_sketch(embedder(batch.x)[0], width), count_sketch(views, width))
    return total.tensors()


def count_sketch(features: Tensor, width: int) -> Tensor:
    """[…, D] → […, min(D, width)]: a count sketch with even buckets. Inner products are kept in expectation."""
    if features.shape[-1] <= width:
        return features
    order, signs = (part.to(features.device) for part in _shuffle(features.shape[-1]))
    mixed = functional.pad((features * signs).index_select(-1, order), (0, -len(order) % width))
    return mixed.unflatten(-1, (-1, width)).sum(-2)


@functools.cache
def _shuffle(features: int) -> tuple[Tensor, Tensor]:
    """Not from the run's seed: every site, round and model is folded alike."""
    generator = torch.Generator().manual_seed(0)
    return torch.randperm(features, generator=generator), torch.randint(2, (features,), generator=generator) * 2.0 - 1
