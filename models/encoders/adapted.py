"""A frozen backbone, a closed-form linear adapter on its features, and a small network on the adapter's."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from jepaflow.configs.adapt import Embedding
from jepaflow.configs.schema import Config
from jepaflow.configs.support.errors import InputError
from jepaflow.models.encoders.base import Encoder
from jepaflow.models.frozen.backbone import Backbone, BlockChanges
from jepaflow.models.inputs import InputSpec
from jepaflow.models.statistics.moments import Moments

# The adapter's leading directions that the second fit works in, and how many of its own it gives the network.
REFINED, INPUTS = 256, 64
# The network's few outputs serve a head with few labels. The adapter's many, beside them at this weight and with
# their variances evened out by this power, serve one with thousands.
ADAPTER_WEIGHT, ADAPTER_POWER = 0.5, -0.25
# With fewer samples than directions, some have no variance; that power must not blow them up.
MIN_VARIANCE = 0.25
# Further directions fit the training samples alone, and a head that leans on them does worse on new ones.
SAMPLES_A_DIRECTION = 5


class LinearAdapter(nn.Module):
    """The linear JEPA: the directions in which samples differ most, relative to how much a sample's views differ.

    It is fitted from sums, in `PASSES` passes over the sites. `inputs_*` are the moments of what the network is fed.
    """

    PASSES = 3
    passes: Tensor
    mean: Tensor
    scale: Tensor
    directions: Tensor
    variances: Tensor
    refined: Tensor
    inputs_count: Tensor
    inputs_mean: Tensor
    inputs_scatter: Tensor

    def __init__(self, parts: list[int], directions: int, shrinkage: float) -> None:
        super().__init__()
        self._parts, self._shrinkage, width = parts, shrinkage, sum(parts)
        self.width = min(directions, width)
        self.leading, self.inputs = min(REFINED, self.width), min(INPUTS, self.width)
        unfitted = {
            "passes": torch.tensor(0),
            "mean": torch.zeros(width),
            "scale": torch.ones(width),
            "directions": torch.eye(width, self.width),
            "variances": torch.ones(self.width),
            "refined": torch.eye(self.leading, self.inputs),
            "inputs_count": torch.tensor(0),
            "inputs_mean": torch.zeros(self.inputs, dtype=torch.float32),
            "inputs_scatter": torch.zeros(self.inputs, self.inputs),
        }
        for name, tensor in unfitted.items():
            self.register_buffer(name, tensor)

    def standardised(self, features: Tensor) -> Tensor:
        """Centred, and each part of unit total variance."""
        return (features - self.mean) * self.scale

    def forward(self, features: Tensor, count: int | None = None) -> Tensor:
        return self.standardised(features) @ self.directions[:, :count]

    def evened(self, features: Tensor) -> Tensor:
        return functional.normalize(self(features) * self.variances.clamp(min=MIN_VARIANCE) ** ADAPTER_POWER)

    def network_inputs(self, features: Tensor) -> Tensor:
        return functional.normalize(self(features, self.leading) @ self.refined) * self.inputs**0.5

    @property
    def input_moments(self) -> Moments:
        return Moments(int(self.inputs_count), self.inputs_mean.cpu().double(), self.inputs_scatter.cpu().double())

    def fit(self, total: Moments, differences: Moments) -> None:
        """The next pass, from the pooled moments of its features and of the differences within its pairs."""
        within = (differences.covariance() + differences.mean.outer(differences.mean)).float() / 2
        covariance = total.covariance().float()
        if self.passes == 0:
            parts = covariance.diagonal().split(self._parts)
            self.mean = total.mean.float()
            self.scale = torch.cat([part.sum().clamp(min=1e-12).rsqrt().expand(len(part)) for part in parts])
            scales = self.scale.outer(self.scale)
            self.directions, self.variances = self._solve(covariance * scales, within * scales, self.width)
            self.directions[:, max(self.inputs, total.count // SAMPLES_A_DIRECTION) :] = 0
        elif self.passes == 1:
            self.refined = self._solve(covariance, within, self.inputs)[0]
        else:
            self.inputs_count = torch.tensor(total.count)
            self.inputs_mean, self.inputs_scatter = total.mean.float(), total.scatter.float()
        self.passes = self.passes + 1

    def _solve(self, covariance: Tensor, within: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The leading eigenvectors and eigenvalues of `covariance`, after whitening by `within` and a ridge."""
        # The second term holds where views change nothing.
        ridge = self._shrinkage * within.diagonal().mean() + 1e-4 * covariance.diagonal().mean() + 1e-12
        root = torch.linalg.cholesky(within + ridge * torch.eye(len(within)))
        half = torch.linalg.solve_triangular(root, covariance, upper=False)
        variances, axes = torch.linalg.eigh(torch.linalg.solve_triangular(root, half.T, upper=False))
        leading = torch.linalg.solve_triangular(root.T, axes[:, -count:].flip(1), upper=True)
        return leading.contiguous(), variances[-count:].flip(0)


class Adapted(Encoder):
    """Its one token is the embedding that `embedding` names."""

    tokens = 1

    def __init__(self, config: Config, spec: InputSpec) -> None:
        super().__init__()
        if not config.model.frozen:
            raise InputError("model.objective: adapt needs a published model. Set model.init: hf:ID.")
        adapt, (hidden, outputs) = config.adapt, config.model.projector
        self.frozen = Backbone(config.model.frozen, spec, adapt.features)
        self.adapter = LinearAdapter(self.frozen.parts, adapt.directions, adapt.shrinkage)
        # No BatchNorm: sites with different classes would each normalise in their own way.
        self.network = nn.Sequential(nn.Linear(self.adapter.inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))
        self.changes = BlockChanges(self.frozen, adapt) if adapt.blocks else None
        self.embedding: Embedding = "network" if adapt.embedding == "auto" else adapt.embedding
        self.width = {
            "published": self.frozen.parts[0],
            "depths": sum(self.frozen.parts),
            "adapter": self.adapter.width,
            "network": outputs + self.adapter.width,
        }[self.embedding]

    def tuned_features(self, x: Tensor) -> Tensor:
        return self.frozen.changed(x, self.changes) if self.changes else self.frozen(x)

    def forward(self, x: Tensor) -> Tensor:
        return self.embedding_of(self.frozen_features(x))[:, None]

    def frozen_features(self, x: Tensor) -> Tensor:
        return self.tuned_features(x) if self.embedding == "network" else self.frozen(x)

    def embedding_of(self, features: Tensor) -> Tensor:
        if self.embedding == "published":
            embedding = features[:, : self.frozen.parts[0]]
        elif self.embedding == "depths":
            embedding = functional.normalize(self.adapter.standardised(features))
        elif self.embedding == "adapter":
            embedding = self.adapter.evened(features)
        else:
            outputs = functional.normalize(self.network(self.adapter.network_inputs(features)))
            embedding = torch.cat([outputs, ADAPTER_WEIGHT * self.adapter.evened(features)], 1)
        return embedding

    def include_frozen(self) -> None:
        """Changes to the blocks are merged into this copy of their weights."""
        self.frozen.include(self.changes if self.embedding == "network" else None)
