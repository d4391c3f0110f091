"""One-hot columns become one label, and a column of cells such as `Mass|Effusion` a yes/no label for each finding."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from jepaflow.configs.support.text import listed
from jepaflow.tasks.data.files.dialect import MISSING
from jepaflow.tasks.data.labels.targets import (
    NO_YES,
    NOTHING_FOUND,
    SEPARATOR,
    Column,
    categories,
    one_spelling,
    respelled_note,
    says_yes,
)

# Each finding gets a head and its probes. More different parts than this are tags or free text.
MAX_FINDINGS = 64


def split_findings(heading: str, cells: Sequence[str], taken: Collection[str], notes: list[str]) -> dict[str, Column]:
    """By finding, the commonest first; nothing unless the cells list findings. `taken` are names that are in use.

    Cells such as `animal|cat` name one class each, so some part of a list must also stand alone.
    """
    counts = Counter(cell for cell in cells if cell.casefold() not in MISSING)
    if not any(map(SEPARATOR.search, counts)):
        return {}
    parts = {cell: [part for part in map(str.strip, SEPARATOR.split(cell)) if _names_one(part)] for cell in counts}
    spelling = one_spelling(Counter(part for cell in counts.elements() for part in parts[cell]))
    lists = {cell: {spelling[part] for part in found} for cell, found in parts.items()}
    alone, together = (
        {name for names in lists.values() if (len(names) > 1) == many for name in names} for many in (False, True)
    )
    if not alone & together:
        return {}
    if len(alone | together) > MAX_FINDINGS:
        notes.append(f"Labels: {heading!r} lists over {MAX_FINDINGS} different findings, so each cell is one class")
        return {}
    totals = Counter(name for cell in counts.elements() for name in lists[cell])
    names = sorted(totals, key=lambda name: (-totals[name], name))
    notes += respelled_note(spelling, repr(heading))
    notes.append(
        f"Labels: {heading!r} lists findings, and each is a yes/no label: {listed(names, 8)}. An empty cell is "
        "unlabelled, and `No Finding` is a no to all. To take each cell for one class, name it in data.labels.kinds"
    )
    return {
        f"{heading}: {name}" if name in taken else name: Column(
            np.array([name in lists[cell] if cell in lists else np.nan for cell in cells], np.float64), NO_YES
        )
        for name in names
    }


def _names_one(part: str) -> bool:
    return part.casefold() not in MISSING and not NOTHING_FOUND.fullmatch(part)


def join_one_hot(labels: Mapping[str, Column], kept_apart: Collection[str], notes: list[str]) -> dict[str, Column]:
    """Neighbouring yes/no columns in which every labelled sample has exactly one yes become one label."""
    names, joined, start = list(labels), {}, 0
    while start < len(names):
        run = _one_hot_run(names[start:], labels, kept_apart)
        start += len(run) or 1
        if not run:
            joined[names[start - 1]] = labels[names[start - 1]]
            continue
        name = f"{run[0]} to {run[-1]}" if "label" in labels or "label" in joined else "label"
        texts = np.full(len(labels[run[0]].values), None, object)
        for heading in run:
            texts[_yes(labels[heading])] = heading
        joined[name] = categories(texts.tolist())
        notes.append(
            f"Labels: {listed(run, 8)} are one-hot, and are the classes of {name!r}. "
            "To keep a column apart, name it in data.labels.kinds"
        )
    return joined


def _one_hot_run(names: Sequence[str], labels: Mapping[str, Column], kept_apart: Collection[str]) -> list[str]:
    """The one that starts at the first of `names`, if there is one."""
    run, used = [], 0
    marked, given = np.zeros((2, len(labels[names[0]].values)), bool)
    for name in names:
        column = labels[name]
        if name in kept_apart or not column.classes or None in map(says_yes, column.classes):
            break
        if (marked & (yes := _yes(column))).any():
            break
        run.append(name)
        marked, given, used = marked | yes, given | ~np.isnan(column.values), used + int(yes.any())
    return run if used > 1 and (marked == given).all() else []


def _yes(column: Column) -> np.ndarray:
    return np.isin(column.values, [place for place, name in enumerate(column.classes or ()) if says_yes(name)])
