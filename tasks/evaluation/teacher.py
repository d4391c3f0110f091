"""A student beside its teacher: what each scores, weighs and costs."""

import functools
import math

import numpy as np
import torch

from jepaflow.models.frozen.model import samples_a_second
from jepaflow.models.objectives.distill import Distill
from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.evaluation.candidate import Candidate
from jepaflow.tasks.evaluation.cross_validation import cross_validate
from jepaflow.tasks.evaluation.head import EMBEDDING
from jepaflow.tasks.evaluation.head_scores import ModelCost
from jepaflow.tasks.evaluation.head_sums import Features
from jepaflow.tasks.evaluation.head_validation import Embedded, as_labelled, labelled_pool
from jepaflow.tasks.evaluation.pool import Pool, embedded
from jepaflow.tasks.evaluation.probes import Probing

BATCH_SIZE = 256


def student_and_teacher(candidate: Candidate, data: PreparedData, probing: Probing) -> tuple[ModelCost, ...]:
    """Empty for any other objective. Speeds are of the networks alone, on this machine."""
    if candidate.config.model.objective != "distill":
        return ()
    objective = candidate.load()
    assert isinstance(objective, Distill)
    student, teacher, device = objective.embedder(), objective.teacher, next(objective.parameters()).device
    served = teacher.load().eval()
    served.encoder.include_frozen()
    head = probing.head_scores[0] if probing.heads else None
    values = (
        head and head.value,
        _teacher_score(objective, candidate, data, head.target) if head and data.readable else None,
    )
    return tuple(
        ModelCost(
            name=name,
            value=value,
            parameters=sum(parameter.numel() for parameter in model.parameters()),
            samples_a_second=samples_a_second(functools.partial(embedded, model), spec, device),
        )
        for name, model, spec, value in zip(
            ("student", "teacher"), (student, served.to(device)), (data.spec, teacher.spec), values, strict=True
        )
    )


def _teacher_score(objective: Distill, candidate: Candidate, data: PreparedData, target: str) -> float:
    def embed(pool: Pool) -> Features:
        batches = map(pool.batch, np.array_split(np.arange(len(pool)), math.ceil(len(pool) / BATCH_SIZE)))
        return {EMBEDDING: torch.cat([objective.teacher.targets(batch) for batch in batches]).numpy()}

    pool, protocols = labelled_pool(data, candidate.config.verification)
    labelled = as_labelled(protocols, pool.column(lambda samples: samples.held_out))
    samples = Embedded.by(embed, pool, data, candidate.needs_standardising).with_labels(labelled)
    return cross_validate(samples, labelled.targets)[target].scores.mean
