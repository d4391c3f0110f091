"""Means and covariances from float64 sums that merge exactly (Chan, Golub and LeVeque, 1979)."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

# Columns in a band of a symmetric product: wide enough for a fast matmul, narrow enough to skip most of one triangle.
BAND = 128


def outer_products(rows: Tensor) -> Tensor:
    """rowsᵀ·rows. torch has no symmetric product, so bands above the diagonal are computed and mirrored."""
    width = rows.shape[1]
    total = rows.new_empty(width, width)
    for start in range(0, width, BAND):
        band = rows[:, start : start + BAND].T @ rows[:, start:]
        total[start:, start : start + BAND] = band.T
        total[start : start + BAND, start:] = band
    return total


@dataclass(frozen=True)
class Moments:
    """`mean` is [D]; `scatter` is the [D, D] sum of outer products about that mean."""

    count: int
    mean: Tensor
    scatter: Tensor

    @classmethod
    def of(cls, rows: Tensor) -> "Moments":
        rows = rows.detach().cpu().double()
        mean = rows.sum(0) / max(1, len(rows))
        return cls(len(rows), mean, outer_products(rows - mean))

    @classmethod
    def empty(cls, width: int) -> "Moments":
        return cls.of(torch.empty(0, width))

    def __add__(self, other: "Moments") -> "Moments":
        count = self.count + other.count
        gap, share = other.mean - self.mean, other.count / max(1, count)
        scatter = (self.scatter + other.scatter).addr_(gap, gap, alpha=self.count * share)
        return Moments(count, self.mean + share * gap, scatter)

    def __sub__(self, part: "Moments") -> "Moments":
        """The moments of the rows that are left without `part`."""
        count = self.count - part.count
        gap, share = part.mean - self.mean, part.count / max(1, count)
        scatter = (self.scatter - part.scatter).addr_(gap, gap, alpha=-self.count * share)
        return Moments(count, self.mean - share * gap, scatter)

    def covariance(self) -> Tensor:
        return self.scatter / max(1, self.count)

    def is_finite(self) -> bool:
        """A value that is not finite always reaches its column's variance."""
        return bool(self.scatter.diagonal().isfinite().all())

    def tensors(self, name: str) -> dict[str, Tensor]:
        """The form that travels. The scatter is symmetric, so only its upper triangle does."""
        triangle = self.scatter.take(_upper_triangle(len(self.mean)))
        return {f"{name}.count": torch.tensor(self.count), f"{name}.mean": self.mean, f"{name}.scatter": triangle}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], name: str) -> "Moments":
        mean = tensors[f"{name}.mean"]
        return cls(int(tensors[f"{name}.count"]), mean, tensors[f"{name}.scatter"].take(_mirrored(len(mean))))


@functools.lru_cache(maxsize=2)
def _upper_triangle(width: int) -> Tensor:
    """The flat places of a square matrix's upper triangle."""
    rows, columns = torch.triu_indices(width, width)
    return rows * width + columns


@functools.lru_cache(maxsize=2)
def _mirrored(width: int) -> Tensor:
    """[width, width]: where each entry of a symmetric matrix is found in its upper triangle."""
    rows, columns = torch.triu_indices(width, width)
    places = torch.empty(width, width, dtype=torch.int64)
    places[rows, columns] = places[columns, rows] = torch.arange(len(rows))
    return places
