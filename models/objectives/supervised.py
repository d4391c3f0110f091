"""Fine-tuning: a pretrained objective's encoder learns the labels, each through a linear head that is then dropped."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional

from jepaflow.configs.model import ViewsConfig
from jepaflow.configs.section import Value
from jepaflow.models.augmentations import image_views
from jepaflow.models.batch import Batch
from jepaflow.models.embedder import Embedder
from jepaflow.models.objectives.adapt import Adapt
from jepaflow.models.objectives.base import Objective, Outcome, Role
from jepaflow.models.statistics.distributed import shared

PRETRAINED = "pretrained"
LABEL_SMOOTHING = 0.1


class LabelSpec(Value):
    """A label to learn. With no `classes` it is a number, which its head gives in `unit`s."""

    target: str
    classes: int
    unit: float = 1.0


class Supervised(Objective):
    """A batch's `y` is [B, labels], NaN where a label is missing, and its `weight` says how much each counts."""

    def __init__(self, pretrained: Objective, labels: Sequence[LabelSpec], views: ViewsConfig) -> None:
        super().__init__()
        self.pretrained, self._labels, self._views = pretrained, labels, views.model_copy(update={"count": 1})
        self._view_count = views.count
        # An EMA target, such as I-JEPA's encoder, has not been trained by gradients before.
        own = list(self.embedder().parameters())
        tuned = {id(each) for each in own if each.requires_grad} or set(map(id, own))
        for parameter in self.parameters():
            parameter.requires_grad_(id(parameter) in tuned)
        # From zero, so that the first steps cannot undo the pretraining (Kumar et al., 2022). A fitted classifier
        # leans on faint directions, which augmentations drown: from one, digits lost a point instead of gaining three.
        self.heads = nn.ModuleList(nn.Linear(self.embedder().features, label.classes or 1) for label in labels)
        for parameter in self.heads.parameters():
            nn.init.zeros_(parameter)

    def embedders(self) -> dict[str, Embedder]:
        return self.pretrained.embedders()

    def embedder(self) -> Embedder:
        return self.pretrained.embedder()

    def roles(self) -> dict[str, Role]:
        tuned = set(map(id, self.embedder().state_dict(keep_vars=True).values()))
        before = {f"{PRETRAINED}.{name}": role for name, role in self.pretrained.roles().items()}

        def role(name: str, tensor: Tensor) -> Role:
            if before.get(name) in (Role.FROZEN, Role.LOCAL):
                return before[name]
            if tensor.requires_grad:
                return Role.TRAINABLE
            return Role.BUFFER if id(tensor) in tuned and before[name] == Role.BUFFER else Role.FITTED

        return {name: role(name, tensor) for name, tensor in self.state_dict(keep_vars=True).items()}

    def train(self, mode: bool = True) -> Self:
        """BatchNorm keeps the pretraining's statistics: a site's few labels are no sample of all the data."""
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()
        return self

    def forward(self, batch: Batch, generator: Generator) -> Outcome:
        features, losses, predictions, truths = self._features(batch, generator), [], [], []
        for label, head, y, weight in zip(
            self._labels, self.heads, batch.tensors["y"].T, batch.tensors["weight"].T, strict=True
        ):
            with torch.autocast(features.device.type, enabled=False):
                outputs, y = head(features.float()), y.nan_to_num()
            if label.classes:
                each = functional.cross_entropy(outputs, y.long(), reduction="none", label_smoothing=LABEL_SMOOTHING)
                predictions.append(outputs.softmax(1))
                truths.append(functional.one_hot(y.long(), label.classes).float())
            else:
                predictions.append(outputs)
                truths.append(y[:, None] / label.unit)
                each = functional.smooth_l1_loss(predictions[-1], truths[-1], reduction="none")[:, 0]
            losses.append(each @ weight / weight.sum().clamp(min=1e-12))
        prediction, truth = (torch.cat(parts, 1)[:, None] for parts in (predictions, truths))
        return Outcome(torch.stack(losses).mean(), {}, prediction, truth, features)

    def _features(self, batch: Batch, generator: Generator) -> Tensor:
        pretrained = self.pretrained
        if isinstance(pretrained, Adapt) and not pretrained.encoder.changes:
            view = int(torch.randint(self._view_count, (), generator=generator)) if self.training else 0
            return pretrained.cached_embeddings(batch, view)
        x = batch.x
        if self.training:  # half of the batch stays as it is, since that is what will be served
            images = pretrained.input_kind == "image"  # whole ones, whatever pieces the pretraining took
            half = batch.take(list(range(len(x) // 2)))
            views = image_views(half.x, self._views, generator) if images else pretrained.views(half, generator)
            x = torch.cat([views[0], x[len(half) :]])
        return shared(lambda rows: self.embedder()(rows)[0], x)
