"""Masked latent prediction within each signal, as I-JEPA (Assran et al., 2023) does within an image."""

import torch
from torch import Generator
from torch.nn import functional

from jepaflow.configs.schema import Config
from jepaflow.models.batch import Batch
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.base import Outcome
from jepaflow.models.objectives.latent_prediction import LatentPrediction, fill_in


class SignalJepa(LatentPrediction):
    def __init__(self, config: Config, spec: InputSpec) -> None:
        super().__init__(config, spec)
        self.masks = self.build_masks()
        self.within_ecg, self.within_ppg = self.build_predictor(), self.build_predictor()

    def forward(self, batch: Batch, generator: Generator) -> Outcome:
        windows, _ = self.aligned_windows(batch, generator)
        ecg_latents, ppg_latents, features = self.targets(windows)
        mask = self.draw_masks(self.masks, windows, generator)
        ecg = fill_in(self.context.ecg, self.within_ecg, windows[:, :1], ecg_latents, mask)
        ppg = fill_in(self.context.ppg, self.within_ppg, windows[:, 1:], ppg_latents, mask)
        terms = {"self_ecg": functional.smooth_l1_loss(*ecg), "self_ppg": functional.smooth_l1_loss(*ppg)}
        prediction, target = (torch.cat(both, 1) for both in zip(ecg, ppg, strict=True))
        return Outcome((terms["self_ecg"] + terms["self_ppg"]) / 2, terms, prediction, target, features)
