"""Which samples a model was trained on, as the hashes of their contents and of their groups.

The hold-out rule alone does not tell: its share may grow, and a sample may be moved to another group.
"""

from dataclasses import replace

import numpy as np

from jepaflow.configs.support.workspace import RunFolder
from jepaflow.tasks.data.cache.selections import path_of, read_selection, write_selection
from jepaflow.tasks.data.prepared import PreparedData, Selection, SiteData
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.run.description import Run

NOTHING = np.empty(0, np.int64)


def trained_on(data: PreparedData) -> np.ndarray:
    parts = [Samples(site.train) for site in data.sites]
    return np.unique(np.concatenate([keys for part in parts for keys in (part.ids, part.groups)]))


def seen_by(folder: RunFolder, run: Run) -> np.ndarray | None:
    """By the run and by all that it descends from; None if some of that stayed at the sites, or was not passed on."""
    inherited = run.starting_point.seen(folder) if run.starting_point else NOTHING
    if run.is_fit:
        return inherited
    return np.union1d(trained_on(run.data), inherited) if run.data.readable and inherited is not None else None


def touched(ids: np.ndarray, groups: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """The samples that were seen, and all others of their groups."""
    return np.isin(groups, seen) | np.isin(groups, groups[np.isin(ids, seen)])


def without_seen(data: PreparedData, seen: np.ndarray | None) -> PreparedData:
    """The same data, but that nothing seen counts as held out."""
    if seen is None or not data.readable:
        return data

    def narrowed(selection: Selection, *, drop: bool) -> Selection:
        chosen = read_selection(selection)
        held_out = chosen.held_out & ~touched(chosen.column("id"), chosen.column("group"), seen)
        kept = chosen[held_out] if drop else replace(chosen, held_out=held_out)
        return write_selection(kept, path_of(selection).parent)

    def of_site(site: SiteData) -> SiteData:
        holdout, labelled = narrowed(site.holdout, drop=True), narrowed(site.labelled, drop=False)
        return site.model_copy(update={"holdout": holdout, "labelled": labelled})

    return data.model_copy(update={"sites": tuple(map(of_site, data.sites))})
