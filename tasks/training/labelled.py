"""A site's labelled samples, as fine-tuning takes them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from jepaflow.models.batch import Batch
from jepaflow.models.objectives.supervised import LabelSpec
from jepaflow.tasks.data.prepared import SiteData
from jepaflow.tasks.data.samples import Samples


def weighed_by_labels(site: SiteData) -> SiteData:
    """An update weighs as much as its site has training samples. In fine-tuning those are the labelled ones."""
    return site.model_copy(update={"train": site.labelled})


class LabelledSamples:
    """Those on one side of the split. Each of the site's classes weighs the same in all, as it does in a head."""

    def __init__(self, site: SiteData, labels: Sequence[LabelSpec], *, held_out: bool) -> None:
        self._samples = samples = Samples(site.labelled)
        values = np.stack([samples.labels(label.target) for label in labels], 1)
        self._rows = np.flatnonzero((samples.held_out == held_out) & np.isfinite(values).any(1))
        self.ids, self.groups, values = samples.ids[self._rows], samples.groups[self._rows], values[self._rows]
        weights = np.isfinite(values).astype(float)
        for column in (column for column, label in enumerate(labels) if label.classes):
            _, place, counts = np.unique(values[:, column], return_inverse=True, return_counts=True)
            weights[:, column] /= counts[place]
        self._columns = {"y": torch.from_numpy(values).float(), "weight": torch.from_numpy(weights).float()}

    def __len__(self) -> int:
        return len(self._rows)

    def batch(self, rows: np.ndarray) -> Batch:
        batch = self._samples.batch(self._rows[rows])
        return replace(batch, tensors={**batch.tensors, **{name: each[rows] for name, each in self._columns.items()}})
