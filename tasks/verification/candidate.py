"""A model to be measured, as a reference that any process can load."""

import numpy as np
import torch
from torch import nn

from jepaflow.configs.schema import Config
from jepaflow.configs.section import Value
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.base import Objective
from jepaflow.models.objectives.registry import build_objective
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.sharding.store import Store
from jepaflow.tasks.verification.pool import Pool

CALIBRATION_SAMPLES = 512


class Candidate(Value):
    """Without `weights`, this is the untrained twin: the same encoder with the weights that its training began from."""

    config: Config
    spec: InputSpec
    device: str
    store: str
    weights: str | None

    def twin(self) -> "Candidate":
        return self.model_copy(update={"weights": None})

    def load(self, training_samples: list[Samples]) -> Objective:
        objective = build_objective(self.config, self.spec).to(self.device)
        if self.weights is None:
            _calibrate(objective, Pool.of(training_samples, CALIBRATION_SAMPLES), torch.device(self.device))
        else:
            objective.load_state_dict(Store(self.store).get(self.weights).tensors)
        return objective.eval()


@torch.no_grad()
def _calibrate(objective: Objective, pool: Pool, device: torch.device) -> None:
    """Give BatchNorm the data's statistics. A run that learned nothing else must not beat its twin on those alone."""
    norms = [module for module in objective.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    if not norms or len(pool) < 2:
        return
    for norm in norms:
        norm.momentum = None
    generator = torch.Generator().manual_seed(0)
    for places in np.array_split(np.arange(len(pool)), max(1, len(pool) // 64)):
        objective.train()(pool.batch(places).to(device), generator)
