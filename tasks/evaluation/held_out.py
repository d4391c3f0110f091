"""The objective on held-out samples: sums at a site, and what they add up to."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from jepaflow.configs.section import Value
from jepaflow.models.objectives.base import Objective
from jepaflow.tasks.evaluation.pool import Pool
from jepaflow.tasks.evaluation.scores import Scores

RETRIEVAL = "matching (mean reciprocal rank)"
# Each prediction is ranked against this many targets, whatever the batch size was in training.
CANDIDATES = 64
TOTALS = ("samples", "loss", "cosine", "squared_gap", "target_variance", "target_power")


class HeldOut(Value):
    """`matching` is the stored name of retrieval: the mean reciprocal rank of a prediction's own target."""

    samples: int
    loss: float
    cosine_similarity: float
    embedding_energy: float
    alignment_score: float
    target_spread: float
    matching: float


def alignment_score(cosine: float, threshold: float) -> float:
    return min(100.0, 50 + 50 * cosine) if cosine >= threshold else 100 * cosine


def reciprocal_ranks(prediction: Tensor, target: Tensor) -> Tensor:
    """1 / the rank of each prediction's own target, by cosine after centring. Ties, and NaN, count against it."""
    prediction, target = (functional.normalize((side - side.mean(0)).flatten(1)) for side in (prediction, target))
    similarity = prediction @ target.T
    return 1 / (~(similarity < similarity.diagonal()[:, None])).sum(1).double()


@torch.no_grad()
def held_out_sums(objective: Objective, pool: Pool) -> dict[str, Tensor]:
    """The same samples get the same views and masks, whichever weights are measured."""
    device = next(objective.parameters()).device
    generator = torch.Generator().manual_seed(0)
    totals, retrieval = torch.zeros(len(TOTALS), dtype=torch.float64), Scores.none()
    for places in np.array_split(np.arange(len(pool)), math.ceil(len(pool) / CANDIDATES)) if len(pool) > 1 else ():
        batch = pool.batch(places)
        outcome = objective(batch.to(device), generator)
        prediction, target = outcome.prediction.cpu().double(), outcome.target.cpu().double()
        means = [
            1.0,
            outcome.loss.item(),
            functional.cosine_similarity(prediction.mean(1), target.mean(1)).mean().item(),
            (prediction - target).square().mean().item(),
            target.var(0).mean().item(),
            target.square().mean().item(),
        ]
        totals += len(batch) * torch.tensor(means, dtype=torch.float64)
        retrieval += Scores.of(batch.groups.numpy(), reciprocal_ranks(prediction, target).numpy())
    return {"totals": totals} | {name: torch.from_numpy(column) for name, column in vars(retrieval).items()}


def merge_held_out(sums: Iterable[Mapping[str, Tensor]], alignment_threshold: float) -> tuple[HeldOut, Scores]:
    totals, retrieval = torch.zeros(len(TOTALS), dtype=torch.float64), Scores.none()
    for site in sums:
        totals += site["totals"]
        retrieval += Scores(site["groups"].numpy(), site["sums"].numpy(), site["counts"].numpy())
    mean = dict(zip(TOTALS, (totals / totals[0]).tolist(), strict=True))
    held_out = HeldOut(
        samples=int(totals[0]),
        loss=mean["loss"],
        cosine_similarity=mean["cosine"],
        embedding_energy=math.sqrt(mean["squared_gap"]),
        alignment_score=alignment_score(mean["cosine"], alignment_threshold),
        # Targets are meant to have about unit scale, so they can collapse by shrinking as well as by agreeing.
        target_spread=math.sqrt(mean["target_variance"] / max(mean["target_power"], 1.0)),
        matching=retrieval.mean,
    )
    return held_out, retrieval
