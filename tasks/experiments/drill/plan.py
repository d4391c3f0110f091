"""Which runs a drill makes: every fault, on a workload, strength, onset and distraction drawn from the seed."""

import math
import random
from collections.abc import Callable, Sequence
from typing import Any

from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.workspace import Workspace
from jepaflow.models.seeding import seed_for
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.experiments.drill.cases import CLASSIFIERS, DISTRACTIONS, ROUND_STEPS, WORKLOADS, Case, config_of
from jepaflow.tasks.experiments.drill.splits import split_of

MAX_RUNS = 10_000
Changes = dict[str, Any]
Draw = Callable[[Case, random.Random], Changes]


def _between(draw: random.Random, low: float, high: float) -> float:
    return math.exp(draw.uniform(math.log(low), math.log(high)))


def _injected(fault: str, strengths: tuple[float, float] | None = None, latest: float = 0.5) -> Draw:
    """From the start, or from a round in the first `latest` of the run."""

    def changes(case: Case, draw: random.Random) -> Changes:
        rounds_before = draw.choice([0, draw.randint(0, int(latest * config_of(case).federation.rounds))])
        injection = {
            "fault": fault,
            "from_round": rounds_before + 1,
            "strength": strengths and _between(draw, *strengths),
        }
        return {"settings": {"inject": [injection]}, "onset": rounds_before * ROUND_STEPS}

    return changes


def _either(*ways: Draw) -> Draw:
    return lambda case, draw: draw.choice(ways)(case, draw)


def _only(workload: str, way: Draw, otherwise: Draw) -> Draw:
    return lambda case, draw: (_either(way, otherwise) if case.workload == workload else otherwise)(case, draw)


def _rate_times(low: float, high: float) -> Draw:
    return lambda case, draw: {"settings": {"train.lr": config_of(case).train.lr * _between(draw, low, high)}}


def _deep_sigmoids(case: Case, draw: random.Random) -> Changes:
    return {"flaw": "sigmoids", "settings": {"model.depth": draw.randint(8, 16)}}


def _leaky_split(case: Case, draw: random.Random) -> Changes:
    flaw = draw.choice(["exact_duplicates", "near_duplicates", "same_subject"])
    return {"flaw": flaw, "strength": _between(draw, 0.05, 0.5)}


def _too_few_samples(case: Case, draw: random.Random) -> Changes:
    if case.workload not in CLASSIFIERS or draw.random() < 0.25:
        return _injected("overfitting", latest=0.25)(case, draw)
    samples = prepare_data(config_of(case), Workspace.current().cache).sites[0].train.count
    return {"settings": {"data.subset_frac": min(1.0, _between(draw, 16, 48) / samples)}}


def _no_regulariser(case: Case, draw: random.Random) -> Changes:
    return {"settings": {"model.sigreg_weight": 0.0}}


def _wrong_momentum(case: Case, draw: random.Random) -> Changes:
    momentum = draw.choice([0.0, 0.004, 0.99999, 1.0])
    return {"settings": {"model.ema": [momentum, momentum]}}


_ALL, _JEPAS, _NORMALISED = tuple(WORKLOADS), ("lejepa", "ijepa"), ("cnn", "resnet", "lejepa")
# Each fault, the workloads that can have it, and how it is drawn.
FAULTS: dict[str, tuple[Sequence[str], Draw]] = {
    "lr_too_high": (_ALL, _either(_rate_times(100, 1e4), _injected("lr_too_high", (100, 1e4)))),
    "lr_too_low": (_ALL, _either(_rate_times(1e-5, 1e-3), _injected("lr_too_low", (1e3, 1e5), 0.25))),
    "vanishing_gradients": (_ALL, _only("mlp", _deep_sigmoids, _injected("vanishing_gradients", (5, 10)))),
    "data_leakage": (_ALL, _either(_leaky_split, _leaky_split, _injected("data_leakage", (0.05, 0.5)))),
    "overfitting": ((*CLASSIFIERS, "lejepa"), _too_few_samples),
    "batchnorm_eval_mode": (_NORMALISED, _injected("batchnorm_eval_mode")),
    "scheduler_misconfigured": (_ALL, _injected("scheduler_misconfigured", (10, 100), 0.25)),
    "missing_zero_grad": (_ALL, _injected("missing_zero_grad")),
    "missing_step": (_ALL, _injected("missing_step")),
    "detached_graph": (_ALL, _injected("detached_graph")),
    "parameters_not_in_optimizer": (_ALL, _injected("parameters_not_in_optimizer", (0.55, 1.0))),
    "inplace_operation": (_ALL, _injected("inplace_operation")),
    "dead_units": (_ALL, _injected("dead_units", (0.8, 1.0))),
    "non_finite_input": (_ALL, _injected("non_finite_input", (32, 256))),
    "collapse": (_JEPAS, _only("lejepa", _no_regulariser, _injected("collapse", latest=0.25))),
    "dimensional_collapse": (_JEPAS, _injected("dimensional_collapse", (0.7, 3))),
    "ema_misconfigured": (
        ("ijepa",),
        _either(_wrong_momentum, _wrong_momentum, _injected("ema_misconfigured", latest=0.25)),
    ),
}


def plan(runs: int, seed: int, sources: Sequence[str], workloads: Sequence[str] = _ALL) -> list[tuple[Case, Case]]:
    """`runs` pairs of a healthy case and the same case with a fault. A longer plan begins with the shorter one."""
    possible = [
        (fault, fitting) for fault, (able, _) in FAULTS.items() if (fitting := [w for w in able if w in workloads])
    ]
    pairs = []
    for index in range(runs):
        draw = random.Random(seed_for(seed, index))
        fault, fitting = possible[index % len(possible)]
        workload = draw.choice(fitting)
        distraction = draw.choice([name for name in DISTRACTIONS if name != "rising_loss" or workload == "ijepa"])
        healthy = Case(
            workload=workload,
            source=draw.choice(sources),
            seed=draw.randrange(2**31),
            sgd=workload in CLASSIFIERS and draw.random() < 0.5,
            distraction=distraction,
            settings=DISTRACTIONS[distraction],
        )
        changes = FAULTS[fault][1](healthy, draw)
        changes |= {"truth": fault, "settings": healthy.settings | changes.get("settings", {})}
        pairs.append((healthy, healthy.model_copy(update=changes)))
    return pairs


def checked_options(runs: int | None, data: Sequence[str] | None) -> tuple[int, list[str]]:
    """Refuses, before anything starts, data that the drill cannot train on."""
    if runs is not None and not 1 <= runs <= MAX_RUNS:
        raise InputError(f"--runs: {runs} is out of range. Give 1 to {MAX_RUNS}.")
    sources = list(data or ["digits"])
    for source in sources:
        case = Case(workload="mlp", source=source, seed=0)
        split_of(case, config_of(case))
    return runs or len(FAULTS), sources
