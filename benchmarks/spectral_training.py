"""What the spectral benchmarks share: the training loop at one site, with nothing recorded or stored."""

import contextlib
import functools
from collections.abc import Callable

from torch import Generator

from jepaflow.configs.schema import Config
from jepaflow.models.batch import Batch
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.base import Objective
from jepaflow.models.objectives.registry import build_objective
from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.training.batches import SampleOrder
from jepaflow.tasks.training.loop import Training, train
from jepaflow.tasks.training.optimizers.base import build_optimizer
from jepaflow.tasks.training.schedule import learning_rate


def fit(config: Config, spec: InputSpec, batch: Callable[[int], Batch]) -> Objective:
    objective, steps = build_objective(config, spec), config.train.steps
    training = Training(
        objective=objective,
        optimizer=build_optimizer(objective, config.train),
        batch=batch,
        learning_rate=functools.partial(learning_rate, config.train, total_steps=steps),
        total_steps=steps,
        generator=Generator().manual_seed(config.seed),
        precision=contextlib.nullcontext,
    )
    for _ in train(training, range(steps)):
        pass
    return objective.eval()


def fit_on(data: PreparedData, config: Config) -> Objective:
    samples = Samples(data.sites[0].train)
    order = SampleOrder(len(samples), config.train.batch_size, config.seed)
    return fit(config, data.spec, lambda step: samples.batch(order.rows(step)))
