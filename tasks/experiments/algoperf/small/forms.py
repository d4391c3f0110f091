"""Each small workload: its network, a fake sample, its loss and its metrics, in the shapes that AlgoPerf has them.

In a batch, `x`, `x/1`, … are the parts of AlgoPerf's `inputs`, and `y`, `y/1` those of its `targets`.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional

from jepaflow.models.batch import Batch
from jepaflow.models.objectives.base import Objective, Outcome
from jepaflow.tasks.experiments.algoperf.small import metrics, networks
from jepaflow.tasks.experiments.algoperf.small.networks import VOCABULARY
from jepaflow.tasks.experiments.algoperf.spec import LossType

SIDE, FRAMES, TOKENS, NODES, EDGES = 16, 24, 8, 6, 10
Sample = dict[str, Tensor]


def packed(tensors: Mapping[str, Tensor], name: str) -> Any:
    """One tensor, or a tuple if it has several parts."""
    parts = tuple(tensor for key, tensor in tensors.items() if key.partition("/")[0] == name)
    return parts if len(parts) > 1 else parts[0]


def unpacked(value: Any, name: str) -> dict[str, Tensor]:
    first, *others = value if isinstance(value, tuple | list) else [value]
    return {name: first} | {f"{name}/{place}": part for place, part in enumerate(others, 1)}


@dataclass(frozen=True)
class Predicted(Outcome):
    logits: Any


class SmallForm(Objective):
    """By default a classifier of images. The first of `metric_names` is the workload's target metric."""

    loss_type = LossType.SOFTMAX_CROSS_ENTROPY
    metric_names: tuple[str, ...] = ("accuracy", "loss")
    output_layer = "network.head."
    label_smoothing = 0.0

    def __init__(self, network: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.network = network()

    def sample(self) -> Sample:
        """Drawn from torch's own generator."""
        return {"x": torch.randn(3, SIDE, SIDE), "y": torch.randint(networks.CLASSES, ())}

    def losses(self, targets: Any, logits: Any, smoothing: float) -> Tensor:
        """In the shape of the batch's `weights`."""
        return functional.cross_entropy(logits.movedim(-1, 1), targets, reduction="none", label_smoothing=smoothing)

    def scores(self, targets: Any, logits: Any, weights: Tensor) -> dict[str, float]:
        return {"accuracy": float(((logits.argmax(-1) == targets) * weights).sum() / weights.sum())}

    def activation(self, logits: Any) -> Any:
        return logits.softmax(-1)

    def count(self, targets: Any, mask: Tensor) -> Tensor:
        return mask.sum()

    def loss(self, targets: Any, logits: Any, mask: Tensor | None, smoothing: float) -> dict[str, Tensor]:
        """AlgoPerf's `loss_fn`."""
        losses = self.losses(targets, logits, smoothing)
        mask = torch.ones_like(losses) if mask is None else mask
        losses = losses * mask
        return {"summed": losses.sum(), "n_valid_examples": self.count(targets, mask), "per_example": losses}

    def predict(self, inputs: Any, targets: Any) -> Any:
        return self.network(*unpacked(inputs, "x").values())

    def forward(self, batch: Batch, generator: Generator) -> Predicted:
        targets = packed(batch.tensors, "y")
        logits = self.predict(packed(batch.tensors, "x"), targets)
        loss = self.loss(targets, logits, batch.tensors.get("weights"), self.label_smoothing * self.training)
        rows = unpacked(logits, "x")["x"].flatten(1)
        return Predicted(loss["summed"] / loss["n_valid_examples"], {}, rows[:, None], rows[:, None], rows, logits)

    def measure(self, batch: Batch) -> dict[str, float]:
        outcome, weights = self(batch, Generator()), batch.tensors.get("weights", batch.x.new_ones(len(batch)))
        loss = next(name for name in self.metric_names if name.endswith("loss"))
        return {loss: outcome.loss.item()} | self.scores(packed(batch.tensors, "y"), outcome.logits, weights)


class Criteo(SmallForm):
    loss_type = LossType.SIGMOID_CROSS_ENTROPY
    metric_names = ("loss",)

    def sample(self) -> Sample:
        categories = torch.randint(8 * VOCABULARY, (networks.SPARSE_FEATURES,))
        return {"x": torch.cat([torch.rand(networks.DENSE_FEATURES), categories]), "y": torch.randint(2, ()).float()}

    def losses(self, targets: Tensor, logits: Tensor, smoothing: float) -> Tensor:
        return functional.binary_cross_entropy_with_logits(logits.flatten(), targets.flatten(), reduction="none")

    def scores(self, targets: Tensor, logits: Tensor, weights: Tensor) -> dict[str, float]:
        return {}

    def activation(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()


class FastMri(SmallForm):
    loss_type = LossType.MEAN_ABSOLUTE_ERROR
    metric_names = ("ssim", "loss")

    def sample(self) -> Sample:
        image = torch.rand(SIDE, SIDE)
        return {"x": image + 0.1 * torch.randn(SIDE, SIDE), "y": image}

    def losses(self, targets: Tensor, logits: Tensor, smoothing: float) -> Tensor:
        return (logits - targets).abs().mean((1, 2))

    def scores(self, targets: Tensor, logits: Tensor, weights: Tensor) -> dict[str, float]:
        return {"ssim": metrics.ssim(logits, targets)}

    def activation(self, logits: Tensor) -> Tensor:
        return logits


class LibriSpeech(SmallForm):
    """Inputs, targets and logits each come with their paddings. The loss is for each target token."""

    loss_type = LossType.CTC_LOSS
    metric_names = ("wer", "ctc_loss")

    def sample(self) -> Sample:
        tokens, frames = _sentence(TOKENS // 2), _sentence(FRAMES, shortest=2 * TOKENS)
        x = torch.randn(FRAMES, networks.MEL_BINS)
        return {"x": x, "x/1": (frames == 0).float(), "y": tokens, "y/1": (tokens == 0).float()}

    def losses(self, targets: Any, logits: Any, smoothing: float) -> Tensor:
        frames, tokens = ((1 - paddings).sum(1).long() for _, paddings in (logits, targets))
        return functional.ctc_loss(logits[0].log_softmax(-1).transpose(0, 1), targets[0], frames, tokens, 0, "none")

    def count(self, targets: Any, mask: Tensor) -> Tensor:
        return ((1 - targets[1]).sum(1) * mask).sum()

    def scores(self, targets: Any, logits: Any, weights: Tensor) -> dict[str, float]:
        heard = [metrics.greedy_ctc(row) for row in _unpadded(logits[0].argmax(-1), logits[1] == 0)]
        return {"wer": metrics.word_error_rate(heard, _unpadded(targets[0], targets[1] == 0))}

    def activation(self, logits: Any) -> Any:
        return logits


class Ogbg(SmallForm):
    """`weights` marks the labels that are known. AlgoPerf declares this sigmoid loss as a softmax one."""

    metric_names = ("mean_average_precision", "accuracy", "loss")

    def sample(self) -> Sample:
        nodes, edges = torch.randn(NODES, networks.NODE_FEATURES), torch.randn(EDGES, networks.EDGE_FEATURES)
        labels, known = (torch.rand(2, networks.GRAPH_LABELS) < torch.tensor([[0.5], [0.8]])).float()
        return unpacked((nodes, edges, *torch.randint(NODES, (2, EDGES))), "x") | {"y": labels, "weights": known}

    def losses(self, targets: Tensor, logits: Tensor, smoothing: float) -> Tensor:
        smoothed = targets * (1 - smoothing) + smoothing / 2
        return functional.binary_cross_entropy_with_logits(logits, smoothed, reduction="none")

    def scores(self, targets: Tensor, logits: Tensor, weights: Tensor) -> dict[str, float]:
        return {
            "accuracy": float((((logits > 0) == targets) * weights).sum() / weights.sum()),
            "mean_average_precision": metrics.mean_average_precision(logits.cpu(), targets.cpu(), weights.cpu()),
        }

    def activation(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()


class Wmt(SmallForm):
    """`weights` marks the target's tokens. BLEU is of the tokens predicted from the true ones before them."""

    metric_names = ("bleu", "accuracy", "loss")
    output_layer = "network.shared_embedding."

    def sample(self) -> Sample:
        target = _sentence(TOKENS)
        return {"x": _sentence(TOKENS), "y": target, "weights": (target > 0).float()}

    def predict(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return self.network(inputs, targets)

    def scores(self, targets: Tensor, logits: Tensor, weights: Tensor) -> dict[str, float]:
        bleu = metrics.bleu(_unpadded(logits.argmax(-1), weights > 0), _unpadded(targets, weights > 0))
        return super().scores(targets, logits, weights) | {"bleu": bleu}


def _sentence(length: int, shortest: int | None = None) -> Tensor:
    """Tokens from 1 up, padded with 0."""
    kept = torch.randint(shortest or length // 2, length + 1, ())
    return torch.randint(1, VOCABULARY, (length,)) * (torch.arange(length) < kept)


def _unpadded(tokens: Tensor, kept: Tensor) -> list[list[int]]:
    return [row[mask].tolist() for row, mask in zip(tokens, kept, strict=True)]


SMALL_FORMS: dict[str, Callable[[], SmallForm]] = {
    "criteo1tb": lambda: Criteo(networks.Dlrm),
    "criteo1tb_test": lambda: Criteo(functools.partial(networks.Dlrm, width=4)),
    "fastmri": lambda: FastMri(networks.UNet),
    "imagenet_resnet": lambda: SmallForm(networks.ResNet),
    "imagenet_vit": lambda: SmallForm(networks.Vit),
    "librispeech_conformer": lambda: LibriSpeech(functools.partial(networks.Speech, networks.Conformer)),
    "librispeech_deepspeech": lambda: LibriSpeech(functools.partial(networks.Speech, networks.DeepSpeech)),
    "ogbg": lambda: Ogbg(networks.GraphNetwork),
    "wmt": lambda: Wmt(networks.Translator),
}
