"""The one place where a config, an objective and samples become a Training."""

import functools
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import torch

from jepaflow.configs.schema import Config
from jepaflow.models.batch import Batch, SampleSource
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.base import Objective, Precision
from jepaflow.tasks.training.batches import SampleOrder
from jepaflow.tasks.training.device import autocast, choose_precision
from jepaflow.tasks.training.loop import Training
from jepaflow.tasks.training.optimizers.base import SUBMISSION, build_optimizer, is_submission
from jepaflow.tasks.training.schedule import learning_rate


@dataclass(frozen=True)
class Seeds:
    """Of the samples' order, of the views and masks, and of the `rng` that a submission is handed."""

    order: int = 0
    views: int = 0
    submission: int = 0


class Scoring(Protocol):
    """A workload, which a submission may evaluate on. An ordinary run has none."""

    @property
    def score(self) -> str: ...

    @property
    def sizes(self) -> Mapping[str, int]: ...

    def untrained(self, seed: int) -> Objective: ...

    def evaluate(self, objective: Objective) -> dict[str, float]: ...

    def reaches_target(self, score: float) -> bool: ...


@dataclass(frozen=True)
class SubmissionContext:
    """What a submission may ask about its training. `batch` takes any step's number, even one past `total_steps`."""

    spec: InputSpec
    samples: int
    batch: Callable[[int], Batch]
    total_steps: int
    seed: int
    precision: Precision
    scoring: Scoring | None = None


def assemble(
    config: Config,
    objective: Objective,
    spec: InputSpec,
    samples: SampleSource,
    total_steps: int,
    seeds: Seeds,
    *,
    precision: str = "float32",
    batch_size: int | None = None,
    heartbeat: Callable[[], None] = lambda: None,
    scoring: Scoring | None = None,
) -> Training:
    """`objective` is on its device already. `heartbeat` is called before each batch."""
    device = next(objective.parameters()).device
    order = SampleOrder(len(samples), batch_size or config.train.batch_size, seeds.order)
    casting, batches = autocast(choose_precision(precision, device), device), objective.training_batches(samples)

    def batch(step: int) -> Batch:
        heartbeat()
        return batches(order.rows(step)).to(device)

    if is_submission(config.train.optimizer):
        context = SubmissionContext(spec, len(samples), batch, total_steps, seeds.submission, casting, scoring)
        optimizer = pkgutil.resolve_name(SUBMISSION)(objective, config, context)
    else:
        optimizer = build_optimizer(objective, config.train)
    return Training(
        objective=objective,
        optimizer=optimizer,
        batch=batch,
        learning_rate=functools.partial(learning_rate, config.train, total_steps=total_steps),
        total_steps=total_steps,
        generator=torch.Generator().manual_seed(seeds.views),
        precision=casting,
    )
