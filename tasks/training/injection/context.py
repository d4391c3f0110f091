"""What a mistake is handed. It returns the training that suffers from it."""

from dataclasses import dataclass

from torch import nn

from jepaflow.configs.schema import Config
from jepaflow.configs.support.errors import InputError
from jepaflow.models.encoders.base import Encoder
from jepaflow.tasks.training.batches import SampleSource
from jepaflow.tasks.training.loop import Training

WEIGHT_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d)


@dataclass(frozen=True)
class FaultContext:
    """`strength` is None for the mistake's own default. `first_step` is where it began."""

    training: Training
    strength: float | None
    first_step: int
    config: Config
    train: SampleSource
    holdout: SampleSource

    def encoders(self) -> list[Encoder]:
        """The innermost ones, EMA targets included."""
        found = [module for module in self.training.objective.modules() if isinstance(module, Encoder)]
        return [encoder for encoder in found if sum(isinstance(inner, Encoder) for inner in encoder.modules()) == 1]

    def trained_encoders(self) -> list[Encoder]:
        return [encoder for encoder in self.encoders() if is_trained(encoder)]

    def refuse(self, fault: str, lacking: str) -> InputError:
        model = self.config.model
        return InputError(
            f"inject: {fault} needs {lacking}, which {model.objective} on {model.encoder} lacks. Remove it."
        )


def is_trained(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def weight_layers(module: nn.Module) -> list[nn.Module]:
    return [layer for layer in module.modules() if isinstance(layer, WEIGHT_LAYERS)]
