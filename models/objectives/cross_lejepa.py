"""LeJEPA (Balestriero and LeCun, 2025) with a window's ECG and PPG as its two views."""

from torch import Generator

from jepaflow.models.batch import Batch
from jepaflow.models.objectives.base import Outcome
from jepaflow.models.objectives.lejepa import lejepa_outcome
from jepaflow.models.objectives.two_signals import ProjectedSignals


class CrossLeJepa(ProjectedSignals):
    def forward(self, batch: Batch, generator: Generator) -> Outcome:
        projections, features = self.project(batch, generator)
        return lejepa_outcome(projections, features, self.config.model, generator)
