"""Training one case round by round, as a site does, with its distraction, and a diagnosis after each round."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch.nn import functional

from jepaflow.configs.schema import Config
from jepaflow.models.batch import Batch
from jepaflow.models.objectives.base import Objective, Outcome
from jepaflow.models.objectives.classifier import Classifier
from jepaflow.models.seeding import seed_for
from jepaflow.tasks.experiments.drill.cases import HEALTHY, Case, CaseResult, Pair, config_of, objective_of, verdict
from jepaflow.tasks.experiments.drill.splits import Split, split_of
from jepaflow.tasks.faults.diagnosis import diagnose_run
from jepaflow.tasks.faults.finding import alarms
from jepaflow.tasks.faults.trace import Trace
from jepaflow.tasks.training.assembly import Seeds, assemble
from jepaflow.tasks.training.injection.registry import is_trained, weight_layers
from jepaflow.tasks.training.loop import Training
from jepaflow.tasks.training.optimizers.base import Optimizer, StepContext
from jepaflow.tasks.training.recorded import train_recorded

SITE = "site-0"
SPIKE, SMALL, ACCUMULATED = 10.0, 0.01, 4


class _Accumulating(Optimizer):
    calls = 0

    def step(self, context: StepContext) -> Outcome:
        self.calls += 1
        outcome = context.backward()
        if self.calls % ACCUMULATED == 0:
            for group in self.inner.param_groups:
                group["lr"] = context.lr
            for parameter in self.parameters.values():
                if parameter.grad is not None:
                    parameter.grad /= ACCUMULATED
            self.inner.step()
            self.inner.zero_grad()
        return outcome


def run_pair(healthy: Case, faulty: Case) -> Pair:
    result = run_case(faulty)[0]
    fix = next((finding.fix.set for finding in alarms(result.findings)), None)
    # The fault stays injected: the fix has to work in spite of it.
    mended = run_case(faulty.model_copy(update={"settings": faulty.settings | fix}))[0] if fix else None
    return Pair(healthy=run_case(healthy)[0], faulty=result, mended=mended)


def run_case(case: Case) -> tuple[CaseResult, Trace]:
    config = config_of(case)
    split = split_of(case, config)
    # The diagnoser is told nothing of what was injected.
    blind = config.model_copy(update={"inject": ()})
    trace, noticed = Trace(), None
    for objective, segment in rounds(case, config, split):  # noqa: B007 (the last objective is scored)
        trace = Trace.join([trace, segment])
        findings = diagnose_run({SITE: trace}, blind)
        if noticed is None and verdict(findings) == case.truth != HEALTHY:
            noticed = trace.steps + (trace.crash is not None)
        if any(finding.severity == "critical" for finding in findings):
            break
    return CaseResult(case=case, findings=tuple(findings), noticed=noticed, accuracy=_accuracy(objective, split)), trace


def rounds(case: Case, config: Config, split: Split) -> Iterator[tuple[Objective, Trace]]:
    """Each round starts from a fresh objective and optimizer that hold the last one's state."""
    length = config.train.steps // config.federation.rounds
    total = length * config.federation.rounds
    last: Training | None = None
    for number in range(1, config.federation.rounds + 1):
        objective = objective_of(case, config, split.spec, split.classes)
        prepare_network(case.distraction, objective)
        seeds = Seeds(order=case.seed, views=seed_for(case.seed, number))
        fresh = assemble(config, objective, split.spec, split.train, total, seeds)
        if case.sgd:
            sgd = torch.optim.SGD(objective.parameters(), config.train.lr, 0.9)
            fresh = replace(fresh, optimizer=Optimizer(objective, sgd, config.train.clip))
        if last:
            objective.load_state_dict(last.objective.state_dict())
            fresh.optimizer.load_state(last.optimizer.state())
        last = fresh
        training, steps = distracted(case.distraction, last, case.seed), range((number - 1) * length, number * length)
        faults = [injection for injection in config.inject if injection.applies_to(0, SITE, number)]
        yield objective, train_recorded(training, steps, config, faults, split.train, split.holdout).trace


@torch.no_grad()
def _accuracy(objective: Objective, split: Split) -> float:
    """A classifier's own; for a JEPA, that of a ridge probe on its features."""
    embedder = objective.eval().embedder()
    features = embedder(split.holdout.x)[0]
    if isinstance(objective, Classifier):
        scores = objective.head(features)
    else:
        known = embedder(split.train.x[:1000])[0].double().nan_to_num(0, 0, 0)
        mean, spread = known.mean(0), known.std(0) + 1e-6
        known, truth = (known - mean) / spread, functional.one_hot(split.train.y[:1000], split.classes).double()
        probe = torch.linalg.solve(known.T @ known + torch.eye(known.shape[1]), known.T @ truth)
        scores = (features - mean) / spread @ probe
    return float((scores.argmax(1) == split.holdout.y).float().mean())


def prepare_network(distraction: str, objective: Objective) -> None:
    first = next(layer for layer in weight_layers(objective) if is_trained(layer))
    if distraction == "frozen_layer":
        first.requires_grad_(False)
    elif distraction == "small_first_layer":
        for parameter in first.parameters():
            parameter.detach().mul_(SMALL)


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
