"""Gathers a run's labelled samples, embeds them, and cross-validates a model's heads, wherever the data lies."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import numpy as np
from threadpoolctl import threadpool_limits

from jepaflow.configs.evaluation import VerificationConfig
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.names import suggestion
from jepaflow.tasks.data.prepared import PreparedData, Target
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.evaluation.candidate import Candidate
from jepaflow.tasks.evaluation.cross_validation import Validated, cross_validate
from jepaflow.tasks.evaluation.head import Head
from jepaflow.tasks.evaluation.head_sums import FOLDS, Features, Heartbeat, Labelled, feature_sets
from jepaflow.tasks.evaluation.label_sources import InMemory
from jepaflow.tasks.evaluation.pool import Pool
from jepaflow.tasks.evaluation.protocol import MIN_LABELS, Protocol, choose_protocol
from jepaflow.tasks.evaluation.remote_heads import validate_at_sites
from jepaflow.tasks.evaluation.self_training import Clusters, unlabelled_clusters
from jepaflow.tasks.evaluation.spectral.attributes import MAX_CLASSES
from jepaflow.tasks.run.executor import Executor


@dataclass(frozen=True)
class Embedded:
    """The labelled samples' feature sets. The `unlabelled` ones are embedded only if a head could gain by them."""

    features: Features
    standardise: bool = True
    unlabelled: Callable[[], Mapping[str, Clusters]] = dict

    @classmethod
    def by(cls, embed: Callable[[Pool], Features], pool: Pool, data: PreparedData, standardise: bool) -> "Embedded":
        return cls(embed(pool), standardise, lambda: unlabelled_clusters(data.sites, embed))

    @classmethod
    def of(cls, model: Candidate, pool: Pool, data: PreparedData, go_on: Heartbeat = lambda: None) -> "Embedded":
        return cls.by(lambda some: feature_sets(model, data.sites, some, go_on), pool, data, model.needs_standardising)

    def with_labels(self, labelled: Labelled) -> InMemory:
        return InMemory(labelled, self.features, self.standardise, self.unlabelled)


def declared_first(data: PreparedData, config: VerificationConfig) -> list[Target]:
    """The targets, with the gate's first. One that is declared must have enough labels, wherever the data lies."""
    names = [target.name for target in data.targets]
    if config.target is not None and config.target not in names:
        advice = suggestion(config.target, names) if names else "The data has none; remove the key."
        raise InputError(f"verification.target: there is no label {config.target!r}. {advice}")
    targets = sorted(data.targets, key=lambda target: target.name != config.target)
    if config.target and not _has_enough_labels(targets[0]):
        raise _cannot_be_probed(config.target)
    return targets


def _has_enough_labels(target: Target) -> bool:
    return target.labelled >= MIN_LABELS and len(target.classes) != 1


def _cannot_be_probed(target: str) -> InputError:
    return InputError(
        f"verification.target: {target!r} cannot be probed, which takes {MIN_LABELS} labels in {FOLDS} groups, and "
        "two different values. Add labels, or remove the key."
    )


def labelled_pool(data: PreparedData, config: VerificationConfig) -> tuple[Pool, list[Protocol]]:
    """The labelled samples, and a protocol for each target that has enough of them; the gate's comes first."""
    pool = Pool.of([Samples(site.labelled) for site in data.sites])
    held_out = pool.column(lambda samples: samples.held_out)
    sides = [np.flatnonzero(held_out == side)[: config.max_samples] for side in (False, True)]
    pool, held_out = pool.take(np.concatenate(sides)), held_out[np.concatenate(sides)]
    groups, targets = pool.column(lambda samples: samples.groups), declared_first(data, config)
    protocols = [
        choose_protocol(target, labels, groups, held_out, config)
        for target, labels in zip(targets, pool.labels(targets), strict=True)
    ]
    if config.target and not protocols[0]:
        raise _cannot_be_probed(config.target)
    return pool, [replace(found, chosen=pool.chosen()) for found in protocols if found]


def as_labelled(protocols: Sequence[Protocol], held_out: np.ndarray) -> Labelled:
    """A hold-out with enough labels to score a head is kept out of every fit."""
    fitted = np.array([~held_out | (protocol.name != "held out") for protocol in protocols])
    labels = np.array([protocol.labels for protocol in protocols])
    targets, first = [protocol.target for protocol in protocols], protocols[0]
    return Labelled(targets, labels, first.groups, held_out, fitted, chosen=first.chosen, finetuned=first.finetuned)


def validate_heads(
    sides: Sequence[tuple[Candidate, PreparedData]],
    scratch: str,
    threads: int,
    executor: Executor,
    given: Head | None = None,
) -> list[Mapping[str, Validated]]:
    """Each model's heads, wherever the data lies. The first's config rules, and the last may be `given` its head."""
    config, data = sides[0][0].config.verification, sides[0][1]
    if not data.readable:
        targets = [t for t in declared_first(data, config) if _has_enough_labels(t) and len(t.classes) <= MAX_CLASSES]
        return [*validate_at_sites(sides, targets, scratch, threads, executor, given)]
    found: list[Mapping[str, Validated]] = []
    for (model, data), head in zip(sides, [None] * (len(sides) - 1) + [given], strict=True):
        pool, protocols = labelled_pool(data, config)
        if not protocols:
            return [{} for _ in sides]
        labelled = as_labelled(protocols, pool.column(lambda samples: samples.held_out))
        groups = {site.name: Samples(site.labelled).groups for site in data.sites}
        samples = replace(Embedded.of(model, pool, data).with_labels(labelled), sites=groups)
        with one_blas_thread():
            found.append(cross_validate(samples, labelled.targets, given=head))
    return found


def one_blas_thread() -> AbstractContextManager[object]:
    """On matrices this small, BLAS threads spend ten times longer waiting for each other than working."""
    return threadpool_limits(1, "blas")
