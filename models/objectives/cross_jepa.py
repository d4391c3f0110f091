"""Predict the PPG's latents from the ECG's at the same time."""

from torch import Generator, Tensor
from torch.nn import functional

from jepaflow.configs.schema import Config
from jepaflow.models.batch import Batch
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.base import Outcome
from jepaflow.models.objectives.latent_prediction import LatentPrediction

EVERY_TOKEN = slice(None)


class CrossJepa(LatentPrediction):
    """The reverse is predicted too: no gradient reaches a target, so the PPG's encoder would stay as it was drawn."""

    def __init__(self, config: Config, spec: InputSpec) -> None:
        super().__init__(config, spec)
        self.ecg_to_ppg, self.ppg_to_ecg = self.build_predictor(), self.build_predictor()

    def forward(self, batch: Batch, generator: Generator) -> Outcome:
        windows, _ = self.aligned_windows(batch, generator)
        return self.across(windows, self.targets(windows))

    def across(
        self,
        windows: Tensor,
        targets: tuple[Tensor, Tensor, Tensor],
        asked: slice = EVERY_TOKEN,
        condition: Tensor | float = 0.0,
    ) -> Outcome:
        ecg_latents, ppg_latents, features = targets
        ecg_tokens, ppg_tokens = self.context(windows).chunk(2, -1)
        ppg = self.ecg_to_ppg(ecg_tokens, EVERY_TOKEN, asked, condition), ppg_latents[:, asked]
        ecg = self.ppg_to_ecg(ppg_tokens, EVERY_TOKEN, asked, condition), ecg_latents[:, asked]
        terms = {"ecg_to_ppg": functional.smooth_l1_loss(*ppg), "ppg_to_ecg": functional.smooth_l1_loss(*ecg)}
        return Outcome((terms["ecg_to_ppg"] + terms["ppg_to_ecg"]) / 2, terms, *ppg, features)
