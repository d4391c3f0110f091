"""Predict the PPG's latents Δt later from the ECG's, knowing Δt, and fill in the masked ECG: L_cross + L_self."""

import math
from dataclasses import replace

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional

from jepaflow.configs.schema import Config
from jepaflow.models.augmentations import retime
from jepaflow.models.batch import Batch
from jepaflow.models.encoders.vit import sinusoids
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.base import Outcome
from jepaflow.models.objectives.cross_jepa import CrossJepa
from jepaflow.models.objectives.latent_prediction import fill_in
from jepaflow.models.upload import upload

# From less than a pulse takes to reach the finger, to most of a beat.
SHORTEST_LAG_MS, LONGEST_LAG_MS = 50.0, 500.0
# The predictor is told the lag in about this unit; finer than a sample would only be noise to it.
LAG_UNIT_MS = 10.0


def draw_lags(ptt_ms: Tensor, log_uniform_frac: float, generator: Generator) -> Tensor:
    """[B] lags in ms: log-uniform for that share of the windows and wherever `ptt_ms` is NaN, else `ptt_ms`."""
    place, choice = torch.rand(2, len(ptt_ms), generator=generator)
    log_uniform = SHORTEST_LAG_MS * (LONGEST_LAG_MS / SHORTEST_LAG_MS) ** place
    return torch.where((choice < log_uniform_frac) | ptt_ms.isnan(), log_uniform, ptt_ms)


class LaggedJepa(CrossJepa):
    def __init__(self, config: Config, spec: InputSpec) -> None:
        super().__init__(config, spec)
        width = config.model.pred_width
        self.masks = self.build_masks()
        self.within_ecg = self.build_predictor()
        self.lag = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))
        # What lies Δt after the last tokens is outside the window, so those of the last 500 ms are not asked for.
        beyond = math.ceil(self.pair.tokens * LONGEST_LAG_MS / 1000 / self.seconds)
        self.asked = slice(max(1, self.pair.tokens - beyond))

    def forward(self, batch: Batch, generator: Generator) -> Outcome:
        windows, speed = self.aligned_windows(batch, generator)
        lags = self._lags(batch.on_cpu("ptt_ms").float() / speed[:, 0], generator)
        later_ppg = retime(windows[:, 1:], torch.ones(()), lags[:, None] / 1000 * self.rate)
        windows = torch.cat([windows[:, :1], later_ppg], 1)
        targets = self.targets(windows)

        condition = self.lag(
            sinusoids(upload(lags[:, None], windows.device) / LAG_UNIT_MS, self.config.model.pred_width)
        )
        cross = self.across(windows, targets, self.asked, condition)
        mask = self.draw_masks(self.masks, windows, generator)
        within = functional.smooth_l1_loss(
            *fill_in(self.context.ecg, self.within_ecg, windows[:, :1], targets[0], mask)
        )
        return replace(cross, loss=cross.loss + within, terms={"cross": cross.loss, "self": within})

    def _lags(self, ptt_ms: Tensor, generator: Generator) -> Tensor:
        if self.training:
            return draw_lags(ptt_ms, self.config.model.log_uniform_frac, generator)
        # In evaluation a batch shares one lag, or a prediction could be matched to its target by the lag alone.
        return draw_lags(ptt_ms[:1], 1.0, generator).expand(len(ptt_ms))
