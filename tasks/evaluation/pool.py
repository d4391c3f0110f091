"""Samples of several sites read as one set, for what cannot be done from sums."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import methodcaller

import numpy as np
import torch

from jepaflow.models.batch import Batch
from jepaflow.models.embedder import Embedder
from jepaflow.models.inference import inference
from jepaflow.tasks.data.labels.suggested import Reason
from jepaflow.tasks.data.prepared import Target
from jepaflow.tasks.data.samples import Samples

# A batch has at most so many samples and values. That is 16 images of 224 pixels, whose activations fit a small GPU.
MAX_BATCH_SIZE, MAX_BATCH_VALUES = 128, 2_500_000


def in_parts(network: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    return torch.cat([network(part) for part in x.split(max(1, MAX_BATCH_VALUES // math.prod(x.shape[1:])))])


def embedded(embedder: Embedder, x: torch.Tensor) -> torch.Tensor:
    """Of any number of samples, within the memory of one batch."""
    return in_parts(lambda part: embedder(part)[0], x)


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

    @property
    def batch_size(self) -> int:
        values = self.batch(np.arange(1)).x.numel() if len(self) else 1
        return max(1, min(MAX_BATCH_SIZE, MAX_BATCH_VALUES // values))

    def inputs(self) -> Iterator[torch.Tensor]:
        size = self.batch_size
        for start in range(0, len(self), size):
            yield self.batch(np.arange(start, min(start + size, len(self)))).x

    def embed(self, embedder: Embedder) -> np.ndarray:
        device = next(embedder.parameters()).device
        embeddings, done = torch.empty(len(self), embedder.features), 0
        for x in self.inputs():
            with inference():
                embeddings[done : done + len(x)] = embedder(x.to(device))[0].cpu()
            done += len(x)
        return embeddings.numpy()
