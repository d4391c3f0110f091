"""How much of the held-out data is in the training data too."""

import hashlib
import math
from collections import Counter

import numpy as np
import torch
from torch import Tensor

from jepaflow.tasks.faults.trace import Overlap

# Near duplicates are sought for this many held-out samples, in a random projection of this width.
MAX_QUERIES, WIDTH, CHUNK = 1024, 128, 4096
# A near duplicate is this much nearer than the tenth neighbour. Under 1% of distinct digits or garments are.
NEAR, NEIGHBOURS = 0.3, 10
# A chance this small stays small even though it was worked out as if the columns were independent.
NEGLIGIBLE_CHANCE = 1e-6


def shared_subjects(train: np.ndarray, held_out: np.ndarray) -> Overlap:
    return Overlap(kind="same_subject", found=int(np.isin(held_out, train).sum()), checked=len(held_out))


def duplicates(train: Tensor, held_out: Tensor) -> list[Overlap]:
    """Exact and near duplicates of the rows of `held_out` [M, D] in `train` [N, D]."""
    digests = [_digest(row) for row in train.numpy()]
    counts = Counter(digests)
    copied = np.array([_digest(row) in counts for row in held_out.numpy()])
    # Where few rows are possible, they recur in any split, as often as they do within the training set (Good, 1953).
    recurring = sum(count for count in counts.values() if count > 1) / len(train) if _few_possible(train) else 0.0
    found = int(copied.sum())
    exact = Overlap(kind="exact_duplicates", found=found, checked=len(copied), by_chance=recurring * len(copied))
    distinct = list({digest: row for row, digest in enumerate(digests)}.values())
    queries = np.flatnonzero(~copied)
    queries = queries[:: max(1, -(-len(queries) // MAX_QUERIES))]
    if len(distinct) < 2 * NEIGHBOURS or not len(queries):
        return [exact]
    return [exact, _near_duplicates(_project(train)[distinct], _project(held_out[queries]))]


def _few_possible(train: Tensor) -> bool:
    """Whether two samples could agree in every column by chance, as two images or measurements cannot."""
    rows = train[:: max(1, len(train) // 256)]
    agreement = torch.stack([(rows == rows.roll(shift, 0)).float().mean(0) for shift in (1, len(rows) // 2)]).mean(0)
    return float(agreement.log().sum()) > math.log(NEGLIGIBLE_CHANCE / len(train))


def _digest(row: np.ndarray) -> bytes:
    return hashlib.blake2b(row.tobytes(), digest_size=12).digest()


def _project(rows: Tensor) -> Tensor:
    """Distances survive adding up randomly signed columns (Charikar, Chen and Farach-Colton, 2002)."""
    if rows.shape[1] <= WIDTH:
        return rows.double().nan_to_num(0, 0, 0)
    generator = torch.Generator().manual_seed(0)
    signs = 2.0 * torch.randint(2, rows.shape[1:], generator=generator) - 1
    bins = torch.randperm(rows.shape[1], generator=generator) % WIDTH
    chunks = (chunk.float().nan_to_num(0, 0, 0) * signs for chunk in rows.split(max(1, 2**22 // rows.shape[1])))
    return torch.cat([torch.zeros(len(chunk), WIDTH).index_add_(1, bins, chunk) for chunk in chunks]).double()


def _near_duplicates(train: Tensor, queries: Tensor) -> Overlap:
    # In a small set the tenth neighbour is of another class, and any similarity would look like a copy.
    neighbours = max(4, min(NEIGHBOURS, len(train) // 40))
    nearest = torch.empty(len(queries), 0, dtype=torch.float64)
    for chunk in train.split(CHUNK):
        nearest = torch.cat([nearest, torch.cdist(queries, chunk)], 1).topk(neighbours, largest=False).values
    ratios = (nearest / nearest[:, -1:]).nan_to_num(1.0)
    # In m dimensions each nearer neighbour is within NEAR by chance NEARᵐ of the time. The far neighbours, which
    # copies do not disturb, give m (Levina and Bickel, 2004).
    half = neighbours // 2
    growth = sum(1 / place for place in range(half, neighbours))
    dimensions = growth / -ratios[:, half - 1].clamp(1e-9, 1 - 1e-9).log().median()
    by_chance = float((1 - (1 - NEAR**dimensions) ** (neighbours - 1)) * len(queries))
    found = int((ratios[:, 0] < NEAR).sum())
    return Overlap(kind="near_duplicates", found=found, checked=len(queries), by_chance=by_chance)
