"""Predict the PPG's latents from the ECG's at the same time."""

from torch import Generator, Tensor
from torch.nn import functional

from jepaflow.configs.schema import Config
from jepaflow.models.batch import Batch
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.base import Outcome
from jepaflow.models.objectives.latent_prediction import LatentPrediction
from jepaflow.models.statistics.distributed import shared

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
        condition: Tensor | None = None,
    ) -> Outcome:
        def predict(rows: Tensor, told: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
            ecg, ppg = self.context(rows).chunk(2, -1)
            return self.ecg_to_ppg(ecg, EVERY_TOKEN, asked, told), self.ppg_to_ecg(ppg, EVERY_TOKEN, asked, told)

        ecg_latents, ppg_latents, features = targets
        of_ppg, of_ecg = shared(predict, windows) if condition is None else shared(predict, windows, condition)
        ppg, ecg = (of_ppg, ppg_latents[:, asked]), (of_ecg, ecg_latents[:, asked])
        terms = {"ecg_to_ppg": functional.smooth_l1_loss(*ppg), "ppg_to_ecg": functional.smooth_l1_loss(*ecg)}
        return Outcome((terms["ecg_to_ppg"] + terms["ppg_to_ecg"]) / 2, terms, *ppg, features)
