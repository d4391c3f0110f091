"""What healthy runs do that looks like a fault."""

from dataclasses import replace

from jepaflow.models.batch import Batch
from jepaflow.models.objectives.base import Objective, Outcome
from jepaflow.tasks.training.injection.context import is_trained, weight_layers
from jepaflow.tasks.training.loop import Training
from jepaflow.tasks.training.optimizers.base import Optimizer, StepContext

# Those that are config alone. An EMA target that follows closely can make I-JEPA's loss rise late in a run.
DISTRACTIONS = {
    "none": {},
    "gradient_spike": {},
    "small_first_layer": {},
    "frozen_layer": {},
    "accumulation": {},
    "ends_at_zero": {"train.final_lr_ratio": 0.0},
    "rising_loss": {"model.ema": [0.98, 1.0]},
}
SPIKE, SMALL, ACCUMULATED = 10.0, 0.01, 4


def prepare_network(distraction: str, objective: Objective) -> None:
    first = next(layer for layer in weight_layers(objective) if is_trained(layer))
    if distraction == "frozen_layer":
        first.requires_grad_(False)
    elif distraction == "small_first_layer":
        for parameter in first.parameters():
            parameter.detach().mul_(SMALL)


class _Accumulating(Optimizer):
    calls = 0

    def step(self, turn: StepContext) -> Outcome:
        self.calls += 1
        outcome = turn.backward()
        if self.calls % ACCUMULATED == 0:
            for group in self.inner.param_groups:
                group["lr"] = turn.lr
            for parameter in self.parameters.values():
                if parameter.grad is not None:
                    parameter.grad /= ACCUMULATED
            self.inner.step()
            self.inner.zero_grad()
        return outcome


def distracted(distraction: str, training: Training, seed: int) -> Training:
    if distraction == "accumulation":
        return replace(training, optimizer=_Accumulating(training.objective, training.optimizer.inner, None))
    if distraction != "gradient_spike":
        return training
    spike_at = training.total_steps // 5 + seed % (training.total_steps // 2)

    spiking = False

    def batch(step: int) -> Batch:
        nonlocal spiking
        spiking = step == spike_at
        return training.batch(step)

    def overweighted(objective: Objective, _inputs: object, outcome: Outcome) -> Outcome:
        return replace(outcome, loss=outcome.loss * SPIKE) if spiking and objective.training else outcome

    training.objective.register_forward_hook(overweighted)
    return replace(training, batch=batch)
