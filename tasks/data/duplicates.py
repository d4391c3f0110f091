"""Identical samples count once, so that none can be both trained on and held out."""

import numpy as np

from jepaflow.tasks.data.wording import counted, listed


def without_duplicates(table: np.ndarray, names: list[str], noun: str) -> tuple[np.ndarray, list[str]]:
    """The table in an order that depends only on content, and notes.

    Of copies in different groups, the one with the highest group key stays. If any copy is on the training side
    it is that one, so a new copy never moves a sample that was trained on into the hold-out.
    """
    examples, table = table[table["dropped"] != 0], table[table["dropped"] == 0]
    table = table[np.lexsort((~table["group"].astype(np.uint64), ~table["trainable"], table["id"]))]
    starts = np.flatnonzero(np.r_[True, table["id"][1:] != table["id"][:-1]])
    unique, notes = table[starts], []
    if len(unique) < len(table):
        copies = [names[index] for index in np.unique(np.delete(table["name"], starts))]
        notes.append(f"Duplicates: {counted(len(table) - len(unique), noun)} left out as copies ({listed(copies, 3)})")
        low, high = np.fmin.reduceat(table["labels"], starts), np.fmax.reduceat(table["labels"], starts)
        unique["labels"] = np.where(low == high, low, np.nan)
        if disputed := [names[index] for index in np.unique(unique["name"][(low < high).any(1)])]:
            notes.append(f"Labels: copies of the same {noun} disagree, so these have none: {listed(disputed)}")
    unique = unique[np.lexsort((unique["id"], unique["start_seconds"], unique["origin"]))]
    return np.concatenate([unique, examples]), notes
