"""Means and covariances from float64 sums that merge exactly (Chan, Golub and LeVeque, 1979)."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor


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
        centred = rows - mean
        return cls(len(rows), mean, centred.T @ centred)

    def __add__(self, other: "Moments") -> "Moments":
        count = self.count + other.count
        gap, share = other.mean - self.mean, other.count / max(1, count)
        scatter = torch.addr(self.scatter + other.scatter, gap, gap, alpha=self.count * share)
        return Moments(count, self.mean + share * gap, scatter)

    def covariance(self) -> Tensor:
        return self.scatter / max(1, self.count)

    def tensors(self, name: str) -> dict[str, Tensor]:
        return {f"{name}.count": torch.tensor(self.count), f"{name}.mean": self.mean, f"{name}.scatter": self.scatter}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], name: str) -> "Moments":
        return cls(int(tensors[f"{name}.count"]), tensors[f"{name}.mean"], tensors[f"{name}.scatter"])
