"""Symmetric InfoNCE (as in CLIP, Radford et al., 2021): each signal picks out its window's other one in the batch."""

import torch
from torch import Generator, Tensor
from torch.nn import functional

from jepaflow.models.batch import Batch
from jepaflow.models.objectives.base import Outcome
from jepaflow.models.objectives.two_signals import ProjectedSignals


def info_nce(queries: Tensor, keys: Tensor, temperature: float) -> Tensor:
    """meanᵢ −log softmaxⱼ(cos(qᵢ, kⱼ) / τ)ᵢ for queries and keys [B, D]."""
    with torch.autocast(queries.device.type, enabled=False):
        cosines = functional.normalize(queries) @ functional.normalize(keys).T
        return functional.cross_entropy(cosines / temperature, torch.arange(len(queries), device=queries.device))


class CrossContrastive(ProjectedSignals):
    def forward(self, batch: Batch, generator: Generator) -> Outcome:
        (ecg, ppg), features = self.project(batch, generator)
        temperature = self.config.model.temperature
        terms = {"ecg_to_ppg": info_nce(ecg, ppg, temperature), "ppg_to_ecg": info_nce(ppg, ecg, temperature)}
        return Outcome((terms["ecg_to_ppg"] + terms["ppg_to_ecg"]) / 2, terms, ecg[:, None], ppg[:, None], features)
