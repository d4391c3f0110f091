"""Scores by group, in the form in which a site may send them."""

import numpy as np
import torch

from jepaflow.tasks.data.hashing import key_of
from jepaflow.tasks.data.prepared import SiteData
from jepaflow.tasks.federation.update import Tensors
from jepaflow.tasks.verification.scores import Scores


def as_sent(tensors: Tensors, site: SiteData) -> Tensors:
    """A group's key is a hash of its name, and a group may be one sample. So a site that withholds small sums joins
    groups into crowds, and numbers those. The same samples give the same crowds, so two models' scores still pair."""
    if site.fewest == 1:
        return tensors
    counts = tensors["counts"].numpy()
    crowds = np.array([key_of(f"{site.name} {crowd}".encode()) for crowd in _crowds(counts, site.fewest)], np.int64)
    scores = Scores.of(crowds, tensors["sums"].numpy(), counts)
    return tensors | {name: torch.from_numpy(column) for name, column in vars(scores).items()}


def _crowds(counts: np.ndarray, fewest: int) -> list[int]:
    crowds, full, size = [], 0, 0
    for count in counts:
        crowds.append(full)
        size += count
        if size >= fewest:
            full, size = full + 1, 0
    return [min(crowd, full - 1) for crowd in crowds]
