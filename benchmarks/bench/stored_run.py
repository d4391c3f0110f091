"""The Fashion-MNIST probe on a stored run: its rounds, and its untrained baseline."""

import numpy as np
import torch
from fashion_probe import probe_accuracies

from jepaflow.configs.support.workspace import RunFolder
from jepaflow.models.objectives.base import Objective
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.evaluation.candidate import candidate_of
from jepaflow.tasks.run.description import load_run
from jepaflow.tasks.run.journal import read_journal

Accuracies = tuple[float, float]


def accuracies_of(objective: Objective, side: int = 28) -> Accuracies:
    @torch.no_grad()
    def embed(images: np.ndarray) -> np.ndarray:
        batches = (batch[:, None] / 255 for batch in torch.tensor(images).split(250))
        sized = (torch.nn.functional.interpolate(batch, side, mode="bilinear") for batch in batches)
        return torch.cat([objective.embedder()(batch)[0] for batch in sized]).numpy()

    return probe_accuracies(embed)


def after_round(folder: RunFolder, number: int) -> Accuracies:
    run = load_run(folder)
    return accuracies_of(candidate_of(folder, run, read_journal(folder)[number]).load(), run.data.spec.size[0])


def untrained(folder: RunFolder) -> Accuracies:
    """The better of the untrained encoder as drawn and with the data's BatchNorm statistics, as in the gate."""
    run = load_run(folder)
    baseline = candidate_of(folder, run, read_journal(folder)[0])
    forms = baseline.load(), baseline.calibrated_untrained([Samples(site.train) for site in run.data.sites])
    many, few = zip(*(accuracies_of(form, run.data.spec.size[0]) for form in forms if form), strict=True)
    return max(many), max(few)
