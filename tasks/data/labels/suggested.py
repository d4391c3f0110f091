"""What a table from `jepaflow suggest` holds besides labels: why each sample was picked, and a window's times."""

from dataclasses import replace
from enum import IntEnum

import numpy as np

from jepaflow.configs.data import LabelsConfig
from jepaflow.tasks.data.labels.found import Found
from jepaflow.tasks.data.labels.matching import Match
from jepaflow.tasks.data.labels.table_labels import table_labels
from jepaflow.tasks.data.labels.tables import FILE_COLUMN, Table

NAME, LABEL, REASON = "name", "label", "reason"
TIMES = ("start_seconds", "end_seconds")
# Stands for the times of a row that gives none.
WHOLE_RECORD = ("0", "1e12")


class Reason(IntEnum):
    """The numbers are stored in the cache. A sample that no row of such a table names is `NOT_LISTED`."""

    NOT_LISTED = 0
    RANDOM = 1
    TYPICAL = 2
    UNSURE = 3
    MAYBE_A_RARE_CLASS = 4
    MAYBE_A_NEW_CLASS = 5

    @property
    def text(self) -> str:
        return self.name.lower().replace("_", " ")


def reason_column(table: Table) -> str | None:
    """Unless it is a label of the user's own, such as the reason for a referral."""
    heading = table.find(REASON)
    is_ours = heading and (table.find(LABEL) or any(map(_reason_in, set(table.columns[heading]))))
    return heading if is_ours else None


def as_one_table(table: Table) -> Table:
    """The `*` of `batch*.csv` stands for no record, even where one is called `1`."""
    if not (reason_column(table) and table.find(NAME)):
        return table
    return replace(table, columns={key: cells for key, cells in table.columns.items() if key != FILE_COLUMN})


def labels_only(table: Table, config: LabelsConfig, found: Found) -> tuple[Table, LabelsConfig]:
    """Without the reasons, unless the config asks for them, and with the times of windows as the labels' span."""
    table, config = _with_span(table, config, found)
    reason = None if config.columns else reason_column(table)
    return replace(table, columns={key: cells for key, cells in table.columns.items() if key != reason}), config


def reasons_of(table: Table, match: Match, config: LabelsConfig, found: Found) -> np.ndarray | None:
    """Each sample's `Reason`, whether or not its label was filled in. None if the table gives none."""
    if not (heading := reason_column(table)):
        return None
    codes = [str(_reason_in(cell) or "") for cell in table.columns[heading]]
    if not any(codes[row] for rows in match.rows.values() for row in rows):
        return None
    table, config = _with_span(replace(table, columns=table.columns | {heading: codes}), config, found)
    as_numbers = config.model_copy(update={"columns": (heading,), "kinds": {heading: "regression"}})
    (column,) = table_labels(table, match, as_numbers, found, None)[0].values()
    return np.nan_to_num(column.values).round().astype(np.int8)


def _reason_in(cell: str) -> int:
    """A remark may follow it."""
    return next((reason.value for reason in Reason if cell.casefold().startswith(reason.text)), 0)


def _with_span(table: Table, config: LabelsConfig, found: Found) -> tuple[Table, LabelsConfig]:
    start, end = map(table.find, TIMES)
    if not (start and end) or found.start_seconds is None or config.time or config.span:
        return table, config
    given = zip(table.columns[start], table.columns[end], strict=True)
    rows = [times if any(times) else WHOLE_RECORD for times in given]
    times = {start: [row[0] for row in rows], end: [row[1] for row in rows]}
    return replace(table, columns=table.columns | times), config.model_copy(update={"span": (start, end)})
