"""Training faults that a run can be made to suffer. Each one is the real mistake, not its symptoms."""

from collections.abc import Sequence

from jepaflow.configs.schema import Config
from jepaflow.configs.support.names import resolve
from jepaflow.configs.training import Injection
from jepaflow.tasks.training.batches import SampleSource
from jepaflow.tasks.training.injection.context import FaultContext
from jepaflow.tasks.training.loop import Training

_MISTAKES = "jepaflow.tasks.training.injection"
TRAINING_FAULTS = {
    "lr_too_high": f"{_MISTAKES}.rates:lr_too_high",
    "lr_too_low": f"{_MISTAKES}.rates:lr_too_low",
    "scheduler_misconfigured": f"{_MISTAKES}.rates:hasty_schedule",
    "ema_misconfigured": f"{_MISTAKES}.rates:frozen_target",
    "non_finite_input": f"{_MISTAKES}.samples:non_finite_input",
    "data_leakage": f"{_MISTAKES}.samples:train_on_holdout",
    "overfitting": f"{_MISTAKES}.samples:few_samples",
    "vanishing_gradients": f"{_MISTAKES}.network:saturate",
    "dead_units": f"{_MISTAKES}.network:kill_units",
    "batchnorm_eval_mode": f"{_MISTAKES}.network:batchnorm_eval_mode",
    "collapse": f"{_MISTAKES}.network:agreement_alone",
    "dimensional_collapse": f"{_MISTAKES}.network:bottleneck",
    "code_bug": f"{_MISTAKES}.code:missing_zero_grad",
    "missing_zero_grad": f"{_MISTAKES}.code:missing_zero_grad",
    "missing_step": f"{_MISTAKES}.code:missing_step",
    "detached_graph": f"{_MISTAKES}.code:detached_graph",
    "parameters_not_in_optimizer": f"{_MISTAKES}.code:parameters_not_in_optimizer",
    "inplace_operation": f"{_MISTAKES}.code:inplace_operation",
}


def inject_faults(
    training: Training, faults: Sequence[Injection], config: Config, train: SampleSource, holdout: SampleSource
) -> Training:
    """The training with the faults in it. Its objective and optimizer are changed in place, and stay so."""
    for injection in faults:
        first_step = (injection.from_round - 1) * training.total_steps // config.federation.rounds
        context = FaultContext(training, injection.strength, first_step, config, train, holdout)
        training = resolve(injection.fault, TRAINING_FAULTS, "inject.fault")(context)
    return training
