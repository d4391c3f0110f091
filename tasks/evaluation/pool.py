"""Samples of several sites read as one set, for what cannot be done from sums."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import methodcaller

import numpy as np
import torch

from jepaflow.models.batch import Batch
from jepaflow.models.embedder import Embedder
from jepaflow.tasks.data.labels.suggested import Reason
from jepaflow.tasks.data.prepared import Target
from jepaflow.tasks.data.samples import Samples

BATCH_SIZE = 128


@dataclass(frozen=True)
class Pool:
    """Sample i is row `rows[i]` of `parts[owners[i]]`."""

    parts: Sequence[Samples]
    owners: np.ndarray
    rows: np.ndarray

    @classmethod
    def of(cls, parts: Sequence[Samples], limit: int | None = None) -> "Pool":
        """In the order of the samples' ids: shuffled, and the same however the samples are spread over sites."""
        owners = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
        pool = cls(parts, owners, np.concatenate([np.arange(len(part)) for part in parts]))
        ids = np.concatenate([part.ids for part in parts])
        # The low bits, because the high ones may have decided which side of the split a sample is on.
        return pool.take(np.lexsort((ids, ids & 0xFFFFFFFF))[:limit])

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, places: np.ndarray) -> "Pool":
        return Pool(self.parts, self.owners[places], self.rows[places])

    def column(self, read: Callable[[Samples], np.ndarray]) -> np.ndarray:
        offsets = np.cumsum([0, *map(len, self.parts)])
        return np.concatenate([read(part) for part in self.parts])[offsets[self.owners] + self.rows]

    def labels(self, targets: Sequence[Target]) -> np.ndarray:
        """[targets, N], NaN where a label is missing."""
        return np.array([self.column(methodcaller("labels", target.name)) for target in targets])

    def chosen(self) -> np.ndarray:
        """Which samples `suggest` picked, other than at random."""
        return self.column(lambda samples: samples.reasons) > Reason.RANDOM

    def names(self) -> list[str]:
        return [self.parts[owner].names(np.array([row]))[0] for owner, row in zip(self.owners, self.rows, strict=True)]

    def batch(self, places: np.ndarray) -> Batch:
        owners, rows = self.owners[places], self.rows[places]
        pieces = [self.parts[owner].batch(rows[owners == owner]) for owner in np.unique(owners)]
        back = torch.from_numpy(np.argsort(np.argsort(owners, kind="stable")))
        tensors = {name: torch.cat([piece.tensors[name] for piece in pieces])[back] for name in pieces[0].tensors}
        ids, groups = torch.cat([piece.ids for piece in pieces]), torch.cat([piece.groups for piece in pieces])
        return Batch(tensors, ids[back], groups[back])

    def inputs(self) -> Iterator[torch.Tensor]:
        for start in range(0, len(self), BATCH_SIZE):
            yield self.batch(np.arange(start, min(start + BATCH_SIZE, len(self)))).x

    @torch.no_grad()
    def embed(self, embedder: Embedder) -> np.ndarray:
        device = next(embedder.parameters()).device
        embeddings = torch.empty(len(self), embedder.features)
        for rows, x in zip(embeddings.split(BATCH_SIZE), self.inputs(), strict=False):
            rows.copy_(embedder(x.to(device))[0])
        return embeddings.numpy()
