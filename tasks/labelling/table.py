"""The table to fill in. Nothing that was typed into one is ever overwritten."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.files import write_atomically
from jepaflow.tasks.data.labels.matching import Names, match_rows
from jepaflow.tasks.data.labels.suggested import LABEL, NAME, REASON, TIMES, reason_column
from jepaflow.tasks.data.labels.tables import read_table

# A spreadsheet would run a cell that starts so. As `./=1.png` the name is text, and still names its file.
FORMULA_STARTS = tuple("=+-@\t\r")
WRITTEN = {NAME, REASON, *TIMES}

# By NAME, REASON and for windows TIMES.
Row = Mapping[str, str | float]


def check_replaceable(out: Path) -> None:
    """Only an empty file is, or a table of ours that nobody has typed into."""
    if not out.exists() or not out.stat().st_size:
        return
    try:
        table = read_table(out)
        typed = not reason_column(table) or any(any(table.columns[key]) for key in table.columns.keys() - WRITTEN)
    except InputError:
        typed = True
    if typed:
        raise InputError(
            f"--out {out}: holds labels or other data, which would be lost. "
            f"To add rows to it, also give --labels {out}. Or choose another file."
        )


def write_table(out: Path, rows: Sequence[Row]) -> None:
    check_replaceable(out)
    headings = [NAME, LABEL, REASON, *(key for key in TIMES if rows and key in rows[0])]
    _write(out, {heading: [_cell(row, heading) for row in rows] for heading in headings}, ",")


def extend_table(out: Path, rows: Sequence[Row], names: Names) -> None:
    """Adds rows below the last, in the table's own columns.

    The file as it was stays beside it as `.bak`, since a title above the header is not written again.
    """
    if not rows:
        return
    table = read_table(out, is_name=names.__contains__)
    if table.separator is None:
        raise InputError(f"--out {out}: is a workbook, to which no rows can be added. Save it as CSV.")
    if table.find(REASON) and not reason_column(table):
        raise InputError(f"--out {out}: has a column {REASON!r} of its own. Rename that, or choose another file.")
    id_column = match_rows(table, None, names, "--labels").id_column
    keys = {id_column: NAME} | {table.find(key) or key: key for key in rows[0] if key != NAME}
    before = len(table.columns[id_column])
    columns = {
        heading: table.columns.get(heading, [""] * before) + [_cell(row, keys.get(heading, LABEL)) for row in rows]
        for heading in table.columns | keys
    }
    write_atomically(out.with_name(f"{out.name}.bak"), out.read_bytes())
    _write(out, columns, "," if table.separator == " " else table.separator)


def _cell(row: Row, key: str) -> str:
    if not isinstance(text := row.get(key, ""), str):
        return f"{text:.15g}"
    return f"./{text}" if key == NAME and text.startswith(FORMULA_STARTS) else text


def _write(out: Path, columns: Mapping[str, Sequence[str]], separator: str) -> None:
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator).writerows([columns, *zip(*columns.values(), strict=True)])
    text = buffer.getvalue()
    write_atomically(out, text.encode("ascii" if text.isascii() else "utf-8-sig"))  # Excel needs the mark
