"""Training faults that can be injected into a run. Each one is the real bug, not its symptoms."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from jepaflow.configs.schema import Config
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.names import resolve
from jepaflow.configs.training import Injection
from jepaflow.models.batch import SampleSource
from jepaflow.models.encoders.base import Encoder
from jepaflow.tasks.training.loop import Training

WEIGHT_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d)
_PACKAGE = "jepaflow.tasks.training.injection"
TRAINING_FAULTS = {
    "lr_too_high": f"{_PACKAGE}.code:lr_too_high",
    "lr_too_low": f"{_PACKAGE}.code:lr_too_low",
    "scheduler_misconfigured": f"{_PACKAGE}.code:fast_schedule",
    "ema_misconfigured": f"{_PACKAGE}.code:frozen_target",
    "non_finite_input": f"{_PACKAGE}.samples:non_finite_input",
    "data_leakage": f"{_PACKAGE}.samples:train_on_holdout",
    "overfitting": f"{_PACKAGE}.samples:few_samples",
    "vanishing_gradients": f"{_PACKAGE}.network:saturate",
    "dead_units": f"{_PACKAGE}.network:kill_units",
    "batchnorm_eval_mode": f"{_PACKAGE}.network:batchnorm_eval_mode",
    "collapse": f"{_PACKAGE}.network:agreement_only",
    "dimensional_collapse": f"{_PACKAGE}.network:bottleneck",
    "code_bug": f"{_PACKAGE}.code:missing_zero_grad",
    "missing_zero_grad": f"{_PACKAGE}.code:missing_zero_grad",
    "missing_step": f"{_PACKAGE}.code:missing_step",
    "detached_graph": f"{_PACKAGE}.code:detached_graph",
    "parameters_not_in_optimizer": f"{_PACKAGE}.code:parameters_not_in_optimizer",
    "inplace_operation": f"{_PACKAGE}.code:inplace_operation",
}


@dataclass(frozen=True)
class FaultContext:
    """What a fault is handed; it returns the faulty training. `strength` is None for the fault's own default."""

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


def inject_faults(
    training: Training, faults: Sequence[Injection], config: Config, train: SampleSource, holdout: SampleSource
) -> Training:
    """The training with the faults in it. Its objective and optimizer are changed in place, and stay so."""
    for injection in faults:
        first_step = (injection.from_round - 1) * training.total_steps // config.federation.rounds
        context = FaultContext(training, injection.strength, first_step, config, train, holdout)
        training = resolve(injection.fault, TRAINING_FAULTS, "inject.fault")(context)
    return training
