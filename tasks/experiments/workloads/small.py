"""A small form of one of AlgoPerf's workloads, with its fake samples."""

from typing import Any

import numpy as np
import torch

from jepaflow.configs.schema import Config
from jepaflow.models.batch import Batch
from jepaflow.models.objectives.base import Objective
from jepaflow.models.objectives.registry import drawing_weights
from jepaflow.models.seeding import seed_for
from jepaflow.tasks.evaluation.pool import Pool
from jepaflow.tasks.experiments.algoperf.facade import set_dropout
from jepaflow.tasks.experiments.algoperf.small.forms import SMALL_FORMS, SmallForm
from jepaflow.tasks.experiments.workloads.splits import SCORED, Split, Splits, fake_spec
from jepaflow.tasks.experiments.workloads.workload import Workload


class FakeSamples:
    """A SampleSource whose samples are drawn once, from the seed."""

    def __init__(self, form: SmallForm, count: int, seed: int) -> None:
        self.ids = self.groups = np.arange(count) + (seed << 32)
        with drawing_weights(seed_for("fake samples", seed)):
            self._tensors = torch.utils.data.default_collate([form.sample() for _ in range(count)])

    def __len__(self) -> int:
        return len(self.ids)

    def batch(self, rows: np.ndarray) -> Batch:
        ids = torch.from_numpy(self.ids[rows])
        return Batch({name: tensor[rows] for name, tensor in self._tensors.items()}, ids, ids)


class SmallWorkload(Workload):
    def __init__(self, config: Config) -> None:
        self._form = _build(config, config.seed)

        def split(count: int, seed: int) -> Split:
            samples: Any = FakeSamples(self._form, count, seed)
            return Split(Pool.of([samples]), np.full(count, np.nan), supervised=False)  # the batches have their labels

        scored = (split(SCORED, seed) for seed in (1, 2, 3))
        super().__init__(config, Splits(fake_spec(config), None, split(2 * config.train.batch_size, 0), *scored))

    @property
    def score(self) -> str:
        return f"validation/{self._form.metric_names[0]}"

    @property
    def higher_is_better(self) -> bool:
        return self._form.metric_names[0] not in ("loss", "wer")

    @property
    def metrics(self) -> set[str]:
        return {f"{split}/{name}" for split in self._scored for name in self._form.metric_names}

    def untrained(self, seed: int) -> Objective:
        return _build(self.config, seed)

    def _measure(self, objective: Objective, split: Split) -> dict[str, float]:
        assert isinstance(objective, SmallForm)
        return objective.measure(split.batch(np.arange(len(split))).to(next(objective.parameters()).device))


def _build(config: Config, seed: int) -> SmallForm:
    with drawing_weights(seed):
        form = SMALL_FORMS[str(config.workload.network)]()
    form.label_smoothing = config.workload.label_smoothing
    set_dropout(form, config.workload.dropout)
    return form
