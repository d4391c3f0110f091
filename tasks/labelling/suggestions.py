"""`jepaflow.suggest`: from a model and some files to a table to fill in, and a page of its pictures."""

import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import track

from jepaflow.configs.federation import ONE_SITE
from jepaflow.configs.loading import load_config
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.text import counted
from jepaflow.configs.support.workspace import Workspace
from jepaflow.tasks.data.labels.matching import Names
from jepaflow.tasks.data.labels.suggested import LABEL, NAME, REASON, TIMES
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.evaluation.pool import Pool
from jepaflow.tasks.labelling.choosing import choose, doubted_labels, placed
from jepaflow.tasks.labelling.page import Gallery, check_page, write_page
from jepaflow.tasks.labelling.table import check_replaceable, extend_table, write_table
from jepaflow.tasks.registry.card import StoredModel
from jepaflow.tasks.registry.versions import load_model
from jepaflow.tasks.training.device import choose_device

# More than anyone labels at a sitting, and a page that a browser still opens.
MAX_COUNT = 2_000
# So many unlabelled samples are embedded, and as many labelled ones. A class of one in a thousand has 20 among them.
MAX_CONSIDERED = 20_000
MAX_DOUBTED = 50
# What preparing the data says about training on it.
UNRELATED_NOTES = ("Samples:", "Too few", "Normalisation:", "Subjects:", "Cache:", "Labels: none")
StrPath = str | os.PathLike[str]


def suggest(
    model: StrPath, source: StrPath, *, count: int, out: StrPath, labels: StrPath | None = None, seed: int = 0
) -> dict[str, Any]:
    """Write a table of the `count` samples to label next, as `jepaflow suggest` does, and return its JSON output.

    `labels` is a table of those that are labelled already. If it is also `out`, the new rows are added to it.
    """
    table = Path(out)
    extend = labels is not None and table.is_file() and Path(labels).is_file() and table.samefile(labels)
    _check_arguments(count, seed, table, extend)
    stored = load_model(os.fspath(model))
    data = _prepared(stored, source, labels)
    notes = [note for note in data.notes if not note.startswith(UNRELATED_NOTES)]
    everything = _shuffled(data, seed)
    pool, given, free = _considered(everything, data, count, notes)

    points, classes = placed(_embedded(stored, pool)), _classes(data)
    picked = choose(points, given, free, count, has_classes=bool(classes))
    doubted = dict(list(doubted_labels(points, given).items())[:MAX_DOUBTED]) if classes else {}
    new = _gallery(pool, data, {row: {REASON: reason.text} for row, reason in picked.items()})
    wrong = _gallery(
        pool, data, {row: {LABEL: classes[int(given[row])], "looks_like": classes[to]} for row, to in doubted.items()}
    )
    blank = _gallery(pool, data, {row: {} for row in np.flatnonzero(~free & np.isnan(given))[:MAX_COUNT]})

    if extend:
        extend_table(table, new.rows, _names(everything.parts, data))
    else:
        write_table(table, new.rows)
    page = write_page(table, Path(source), data.spec, classes, new=new, wrong=wrong, blank=blank)
    return {"out": str(table), "page": str(page), "suggestions": new.rows, "doubted": wrong.rows, "notes": notes}


def _check_arguments(count: int, seed: int, out: Path, extend: bool) -> None:
    if not 1 <= count <= MAX_COUNT:
        raise InputError(f"--count {count}: must be 1 to {MAX_COUNT:,}. Label in batches: each is chosen better.")
    if seed < 0:
        raise InputError(f"--seed {seed}: must be 0 or more.")
    if out.is_dir() or not out.parent.is_dir() or out.suffix.lower() != ".csv":
        raise InputError(f"--out {out}: must be a .csv file in a folder that exists.")
    if not extend:
        check_replaceable(out)
    check_page(out)


def _prepared(stored: StoredModel, source: StrPath, labels: StrPath | None) -> PreparedData:
    """As a run prepares it, so that both find the same samples in the same caches."""
    card = stored.card
    data = {"source": source, "labels": "none" if labels is None else labels, "group": None, "subset_frac": 1.0}
    config = load_config(card.config, {"federation": ONE_SITE, "inject": [], "runner": "local", "data": data})
    return prepare_data(config, Workspace.current().cache, spec=card.spec)


def _shuffled(data: PreparedData, seed: int) -> Pool:
    """Every sample once."""
    (site,) = data.sites
    pool = Pool.of([Samples(part) for part in (site.train, site.holdout, site.labelled)])
    distinct = np.unique(pool.column(lambda samples: samples.ids), return_index=True)[1]
    return pool.take(np.random.default_rng(seed).permutation(distinct))


def _considered(pool: Pool, data: PreparedData, count: int, notes: list[str]) -> tuple[Pool, np.ndarray, np.ndarray]:
    """The samples, their labels, and which are free: without a label, and in no row that was left blank."""
    given = pool.labels(data.targets[:1])[0] if data.targets else np.full(len(pool), np.nan)
    free = np.isnan(given) & (pool.column(lambda samples: samples.reasons) == 0)
    left, taken = int(free.sum()), int((~free).sum())
    if left < count:
        notes.append(f"Left to suggest: only {counted(left, 'sample')}")
    if taken > MAX_CONSIDERED:
        notes.append(f"A random {MAX_CONSIDERED:,} of the {taken:,} labels were checked; another --seed draws others")
    rows = np.concatenate([np.flatnonzero(side)[:MAX_CONSIDERED] for side in (free, ~free)])
    return pool.take(rows), given[rows], free[rows]


def _classes(data: PreparedData) -> list[str]:
    """Those of the first label. Among several, such as findings, a bare `1` would not say of which."""
    target = data.targets[0] if data.targets else None
    return [f"{target.name}: " * (len(data.targets) > 1) + name for name in target.classes] if target else []


def _embedded(stored: StoredModel, pool: Pool) -> np.ndarray:
    """Through the objective's own embedder, which reads a frozen model's features from the cache."""
    embedder, console = stored.objective.to(choose_device("auto")).embedder(), Console(stderr=True)
    batches = np.array_split(np.arange(len(pool)), math.ceil(len(pool) / pool.batch_size))
    shown = track(batches, "Embedding…", console=console, transient=True, disable=not console.is_terminal)
    embeddings = np.concatenate([pool.take(rows).embed(embedder) for rows in shown])
    if not np.isfinite(embeddings).all():
        raise InputError("The model's embeddings of these samples are not finite. Choose another model.")
    return embeddings


def _gallery(pool: Pool, data: PreparedData, cells: dict[int, dict[str, str]]) -> Gallery:
    """Each row gets its sample's name and, for a window, its times."""
    some = pool.take(np.array(list(cells), np.int64))
    rows: list[dict[str, Any]] = [{NAME: name} | more for name, more in zip(some.names(), cells.values(), strict=True)]
    if data.spec.rate:
        for row, start in zip(rows, some.column(lambda samples: np.asarray(samples.start_seconds)), strict=True):
            edges = start, start + data.spec.size[0] / data.spec.rate
            row |= {key: round(float(edge), 7) for key, edge in zip(TIMES, edges, strict=True)}
    return Gallery(some, rows)


def _names(parts: Iterable[Samples], data: PreparedData) -> Names:
    names = dict.fromkeys(name for part in parts for name in part.names(np.arange(len(part))))
    return Names(list(names), prefixes=data.spec.rate is not None)
