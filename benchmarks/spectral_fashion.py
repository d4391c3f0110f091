"""Recoverability of the Fashion-MNIST class along the noise: the spectral encoder, its untrained baseline, and PCA."""

import time

import torch
from spectral_training import fit_on
from torch import Tensor, nn

from jepaflow.configs.loading import load_config
from jepaflow.configs.schema import Config
from jepaflow.configs.support.workspace import Workspace
from jepaflow.models.embedder import Embedder
from jepaflow.models.encoders.base import Encoder
from jepaflow.models.objectives.base import Objective
from jepaflow.models.objectives.registry import build_objective
from jepaflow.models.statistics.moments import Moments
from jepaflow.models.statistics.spectrum import principal_axes
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.evaluation.spectral.recoverability import recoverability, recoverability_sums

OVERRIDES = {
    "data.source": "fashion-mnist",
    "data.image_size": 28,
    "data.holdout": 0.1,
    "train.steps": 1500,
    "spectral.outputs": 32,
    "spectral.timesteps": [0, 50, 100, 200, 300, 400, 500, 600, 700, 800, 999],
}


class Projection(Encoder):
    def __init__(self, axes: Tensor) -> None:
        super().__init__()
        self.axes, self.width, self.tokens = nn.Parameter(axes.float()), axes.shape[1], 1

    def forward(self, x: Tensor) -> Tensor:
        return (x.flatten(1) @ self.axes)[:, None]


class PrincipalComponents(Objective):
    """Isotropic noise leaves the principal axes as they are, and clean pixels estimate them best."""

    def __init__(self, data: PreparedData, components: int) -> None:
        super().__init__()
        chunks = (Moments.of(batch.x.flatten(1)) for batch in Samples(data.sites[0].train).batches(2048))
        _, axes = principal_axes(sum(chunks, next(chunks)).covariance())
        self.backbone = Embedder(data.spec, Projection(axes[:, :components]), "mean")

    def embedders(self) -> dict[str, Embedder]:
        return {"image": self.backbone}


def compare(models: dict[str, Objective], data: PreparedData, config: Config) -> None:
    holdout, columns = Samples(data.sites[0].holdout), []
    for model in models.values():
        found = recoverability([recoverability_sums(model, holdout, data.targets, config)], data.targets, config)
        columns.append(found.table[data.targets[0].name])
    print(f"| t | ᾱ | {' | '.join(models)} |   on {columns[0][0].samples} held-out images")
    for timestep, alpha_bar, *row in zip(found.timesteps, found.alpha_bars, *columns, strict=True):
        cells = (f"{cell.energy_ratio:.3f} ({cell.interval[0]:.3f}–{cell.interval[1]:.3f})" for cell in row)
        print(f"| {'clean' if timestep is None else timestep} | {alpha_bar:.2g} | {' | '.join(cells)} |")


def main() -> None:
    torch.set_num_threads(1)
    config = load_config("spectral", OVERRIDES)
    data = prepare_data(config, Workspace.current().cache)
    began = time.process_time()
    models = {"spectral": fit_on(data, config)}
    print(f"Trained in {time.process_time() - began:.0f} CPU-seconds")
    models |= {
        "untrained": build_objective(config, data.spec),
        "PCA": PrincipalComponents(data, config.spectral.outputs),
    }
    compare(models, data, config)


if __name__ == "__main__":
    main()
