"""Recoverability: the share of each label that a linear read-out recovers, at each level of input noise."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jepaflow.configs.schema import Config
from jepaflow.configs.section import Value
from jepaflow.configs.support.text import listed
from jepaflow.models.batch import Batch
from jepaflow.models.diffusion import alpha_bars, diffuse
from jepaflow.models.embedder import Embedder
from jepaflow.models.objectives.base import Objective
from jepaflow.models.seeding import seed_for
from jepaflow.models.statistics.moments import Moments
from jepaflow.tasks.data.prepared import Target
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.evaluation.cell_size import in_large_cell
from jepaflow.tasks.evaluation.pool import embedded, in_parts
from jepaflow.tasks.evaluation.scores import MIN_SAMPLES
from jepaflow.tasks.evaluation.spectral.attributes import (
    MAX_CLASSES,
    chosen_targets,
    column_names,
    columns,
    label_traits,
    measured_targets,
)
from jepaflow.tasks.evaluation.spectral.measures import CHUNK, count_sketch
from jepaflow.tasks.evaluation.spectral.readout import Energy, Readout

FOLDS = 5
# With fewer, a read-out is fitted on next to no example of a class, and recovers nothing of even a good encoder.
MIN_CLASS_SAMPLES = 5

# Moments of rows [features, every attribute's columns] by (noise level, fold). Level 0 is clean input.
Cells = dict[tuple[int, int], Moments]


class Recoverability(Value):
    """`table[attribute][i]` is measured at `timesteps[i]`. The first timestep, None, is clean input.

    `classes` gives, for each label in the table, the attributes that are its one-hot columns.
    """

    schedule: str
    timesteps: tuple[int | None, ...]
    alpha_bars: tuple[float, ...]
    table: dict[str, tuple[Energy, ...]]
    classes: dict[str, tuple[str, ...]]
    warnings: tuple[str, ...]

    def clean(self) -> dict[str, dict[str, Any]]:
        """Each attribute's figures on clean input as plain JSON, with None for those that could not be taken."""
        return {
            attribute: {
                "energy_ratio": clean.energy_ratio if math.isfinite(clean.energy_ratio) else None,
                "interval": list(clean.interval) if math.isfinite(clean.energy_ratio) else None,
                "in_sample": clean.in_sample if math.isfinite(clean.in_sample) else None,
                "samples": clean.samples,
            }
            for attribute, (clean, *_) in self.table.items()
        }


@torch.no_grad()
def recoverability_sums(
    objective: Objective,
    samples: Samples,
    targets: Sequence[Target],
    config: Config,
    rows: np.ndarray | None = None,
    fewest: int = 1,
) -> dict[str, Tensor]:
    """A site's moments for each noise level and fold. Labels that the same samples have share one pattern of them."""
    targets = measured_targets(targets, config.spectral)
    if not targets:
        return {"patterns": torch.empty(0, dtype=torch.int64)}
    labels = np.stack([samples.labels(target.name) for target in targets])
    rows = np.arange(len(samples)) if rows is None else np.asarray(rows, dtype=np.int64)
    labelled = np.isfinite(labels[:, rows]).any(0)
    folds = np.where(labelled, fold_of(np.asarray(samples.groups)[rows]), -1)
    rows = rows[labelled & in_large_cell(np.stack([folds, *map(label_traits, targets, labels[:, rows])], 1), fewest)]
    limit = config.spectral.max_samples if fewest == 1 else None  # leaving a few out would single them out
    rows = np.sort(rows[np.argsort(_hashed(np.asarray(samples.ids)[rows]))[:limit]])
    present, patterns = np.unique(np.isfinite(labels[:, rows]), axis=0, return_inverse=True)
    folds = fold_of(np.asarray(samples.groups)[rows])
    embedder, device = objective.embedder(), next(objective.parameters()).device
    cells: list[Cells] = [{} for _ in present]
    for fold, places in _chunks(folds):
        chunk = rows[places]
        attributes = torch.from_numpy(np.hstack([*map(columns, targets, labels[:, chunk])]))
        for level, features in enumerate(_along_noise(embedder, samples.batch(chunk).to(device), config)):
            joint = torch.cat([count_sketch(features, config.spectral.max_features).cpu().double(), attributes], 1)
            for pattern, has_label in enumerate(present[:, places]):
                if has_label.any():
                    cells[pattern] = _merged(cells[pattern], {(level, fold): Moments.of(joint[has_label])})
    sums = {"patterns": torch.from_numpy(patterns.reshape(-1))}
    for pattern, found in enumerate(cells):
        for (level, fold), moments in found.items():
            sums |= moments.tensors(f"{pattern}/{level}/{fold}")
    return sums


def recoverability(sums: Iterable[Mapping[str, Tensor]], targets: Sequence[Target], config: Config) -> Recoverability:
    """From each site's `recoverability_sums`, read one site at a time."""
    measured, timesteps = measured_targets(targets, config.spectral), _timesteps(config)
    names = [name for target in measured for name in column_names(target)]
    warnings = [
        f"{target.name}: skipped, as it has more than {MAX_CLASSES} classes."
        for target in chosen_targets(targets, config.spectral)
        if target not in measured
    ]
    table: dict[str, tuple[Energy, ...]] = {}
    classes: dict[str, tuple[str, ...]] = {}
    readouts: dict[int, list[Readout]] = {}
    end = 0
    for target, cells in zip(measured, _pooled(sums, len(measured), 1 + len(timesteps)), strict=True):
        own = range(end, end := end + len(column_names(target)))
        if not cells:
            warnings.append(f"{target.name}: skipped, as none of the samples has this label, or too few at any site.")
            continue
        if id(cells) not in readouts:
            readouts[id(cells)] = [_readout(cells, level, len(names)) for level in range(1 + len(timesteps))]
        levels = readouts[id(cells)]
        varying = levels[0].varying(own)
        if not varying:
            warnings.append(f"{target.name}: skipped, as it is constant in these samples.")
            continue
        together, *alone = zip(*(level.energies(varying) for level in levels), strict=True)
        one_hot = {names[column]: row for column, row in zip(varying, alone, strict=True)}
        classes[target.name] = tuple(one_hot) if target.kind == "classification" else ()
        table |= {target.name: together} | one_hot
        if constant := [names[column] for column in own if column not in varying]:
            warnings.append(f"{', '.join(constant)}: skipped, as constant in these samples.")
        if too_few := _too_few(target, levels[0], {names[column]: column for column in varying}):
            unmeasured, reason = too_few
            table |= dict.fromkeys(unmeasured, (Energy(samples=levels[0].whole.count),) * len(levels))
            warnings.append(reason)
        if not all(level.finite for level in levels):
            warnings.append(f"{target.name}: not measured where the features are not finite.")
        elif len(levels[0].folds) < 2:
            warnings.append(f"{target.name}: not cross-fitted, as all its groups fall in one fold. Add groups.")
    return Recoverability(
        schedule=config.spectral.schedule,
        timesteps=(None, *timesteps),
        alpha_bars=(1.0, *(alpha_bars(config.spectral.schedule)[timestep] for timestep in timesteps)),
        table=table,
        classes=classes,
        warnings=tuple(warnings),
    )


def _too_few(target: Target, readout: Readout, varying: Mapping[str, int]) -> tuple[list[str], str] | None:
    """The attributes that have too few samples for a figure, and why."""
    samples, needed = readout.whole.count, max(MIN_SAMPLES, MIN_CLASS_SAMPLES * len(varying))
    if samples < needed:
        reason = f"{samples} held-out samples have this label and {needed} are needed. Add labels or raise data.holdout"
        return [target.name, *varying], f"{target.name}: not measured, as {reason}."
    counts = (samples * readout.whole.mean[readout.features :]).round()
    if rare := [name for name, column in varying.items() if target.classes and counts[column] < MIN_CLASS_SAMPLES]:
        return rare, f"{listed(rare)}: not measured, as a class needs {MIN_CLASS_SAMPLES} held-out samples."
    return None


def fold_of(groups: np.ndarray) -> np.ndarray:
    """A group has the same fold at every site, so no patient is on both sides of a fit."""
    return (_hashed(groups) % FOLDS).astype(np.int64)


def _hashed(keys: np.ndarray) -> np.ndarray:
    return np.array([seed_for("recoverability", key) for key in keys.tolist()], dtype=np.int64)


def _timesteps(config: Config) -> list[int]:
    return sorted(set(config.spectral.timesteps))


def _chunks(folds: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    for fold in np.unique(folds).tolist():
        places = np.flatnonzero(folds == fold)
        for chunk in np.array_split(places, math.ceil(len(places) / CHUNK)):
            yield fold, chunk


def _along_noise(embedder: Embedder, batch: Batch, config: Config) -> Iterator[Tensor]:
    """Features at each level. A sample's ε follows from its id: the same at every level, site and model."""
    yield embedded(embedder, batch.x)
    generator, noise = torch.Generator(), torch.empty(batch.x.shape)
    for sample, key in zip(noise, batch.ids.tolist(), strict=True):
        sample.normal_(generator=generator.manual_seed(seed_for(config.seed, "noise", key)))
    noise = noise.to(batch.x.device)
    for timestep in _timesteps(config):
        alpha_bar = alpha_bars(config.spectral.schedule)[timestep]
        noisy = diffuse(batch.x, noise, alpha_bar, embedder.normalise)
        yield in_parts(functools.partial(embedder.embed_noisy, alpha_bar=alpha_bar), noisy)


def _merged(first: Cells, second: Cells) -> Cells:
    return first | {cell: first[cell] + moments if cell in first else moments for cell, moments in second.items()}


def _pooled(sums: Iterable[Mapping[str, Tensor]], targets: int, levels: int) -> list[Cells]:
    """Each target's cells over all sites. Targets that share a pattern at every site share one object."""
    pooled: list[Cells] = [{}] * targets
    for site in sums:
        patterns = site["patterns"].tolist()
        keys = [(id(cells), pattern) for cells, pattern in zip(pooled, patterns, strict=True)]
        distinct = dict(zip(keys, pooled, strict=True))
        merged = {key: _merged(cells, _site_cells(site, key[1], levels)) for key, cells in distinct.items()}
        pooled = [merged[key] for key in keys]
    return pooled


def _site_cells(site: Mapping[str, Tensor], pattern: int, levels: int) -> Cells:
    names = {(level, fold): f"{pattern}/{level}/{fold}" for level in range(levels) for fold in range(FOLDS)}
    return {cell: Moments.from_tensors(site, name) for cell, name in names.items() if f"{name}.count" in site}


def _readout(cells: Cells, level: int, attribute_columns: int) -> Readout:
    folds = [cells[level, fold] for fold in range(FOLDS) if (level, fold) in cells]
    return Readout(folds, len(folds[0].mean) - attribute_columns)
