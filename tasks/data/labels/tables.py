"""The one reader of tables: delimited text, `.xlsx`, JSON Lines or Parquet, with every cell as text."""

import csv
import glob
import json
import re
import statistics
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.names import suggestion
from jepaflow.tasks.data.files.dialect import (
    HEAD_BYTES,
    NUMBER,
    clean,
    encoding_of,
    heading_key,
    open_text,
    rows_of,
    separator_of,
    western,
)
from jepaflow.tasks.data.files.listing import as_text, suffix_of
from jepaflow.tasks.data.images.shards import NAME_COLUMN, parquet_columns
from jepaflow.tasks.data.labels.wfdb_labels import is_wfdb, wfdb_columns

MAX_TABLE_BYTES = 512 << 20  # unpacked
MAX_ROWS = 10_000_000
MAX_CELLS = 50_000_000
MAX_COLUMNS = 2_000
# Excel may write empty cells up to its last column.
MAX_SEPARATORS_IN_ROW = 16_384
MAX_JSON_LINE = 16 << 20
TITLE_ROWS = 30  # how far down the header may be
ID_HEADING = re.compile(r"((image|img|file|record|recording|sample|picture|photo) ?)?(id|name|path|file ?name|file)?")
FILE_COLUMN = "(file)"


class DamagedTable(InputError):
    """Not a table at all, as when only part of one has been written."""


@dataclass(frozen=True)
class Table:
    """Columns by heading. Those of a table without a header are `column 1`, `column 2` and so on.

    A workbook has no `separator`. `guessed` holds the encoding of each file for which none was given.
    """

    path: str
    columns: dict[str, list[str]]
    files: tuple[Path, ...]
    separator: str | None = None
    guessed: dict[Path, str] = field(default_factory=dict)

    def find(self, wanted: str) -> str | None:
        alike = (heading for heading in self.columns if heading_key(heading) == heading_key(wanted))
        return wanted if wanted in self.columns else next(alike, None)

    def heading(self, wanted: str, key: str) -> str:
        """The column that the config's `key` names."""
        if (found := self.find(wanted)) is None:
            raise InputError(f"{key}: {self.path} has no column {wanted!r}. {suggestion(wanted, self.columns)}")
        return found


def read_table(
    path: Path,
    header: Sequence[str] | None = None,
    is_name: Callable[[str], bool] = lambda _: False,
    encoding: str | None = None,
) -> Table:
    """`is_name` tells a sample's name from a heading, and so whether the first row is a header."""
    if not path.is_file():
        raise InputError(f"{path}: no such table.")
    try:
        if read_columns := wfdb_columns if is_wfdb(path) else KEYED_FORMATS.get(suffix_of(path)):
            return Table(str(path), as_cells(read_columns(path, encoding)), (path,))
        separator, used, raw = _rows(path, encoding)
        rows = [(line, cells) for line, row in raw if any(cells := [clean(cell) for cell in row])]
    except InputError:
        raise
    except UnicodeError as error:
        problem = f"not {encoding}" if encoding else "neither Unicode nor Western European"
        fix = "Save it as UTF-8, or set `encoding` beside its `path` in data.labels or data.group"
        raise DamagedTable(f"{path}: its text is {problem}. {fix}.") from error
    except Exception as error:  # openpyxl, zipfile and gzip each have their own
        reason = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise DamagedTable(f"{path}: not a readable table ({reason}). Save it as CSV in UTF-8, or .xlsx.") from error
    if not rows:
        raise DamagedTable(f"{path}: the table is empty.")
    start = _first_row([cells for _, cells in rows[:1000]], is_name)
    first, body = rows[start][1], rows[start + 1 :]
    width = max(_width(cells) for _, cells in rows[start:])
    if width * len(rows) > MAX_CELLS:
        raise _too_large(path)
    repeats_header = header is not None and list(map(heading_key, header)) == list(map(heading_key, first))
    is_data = _names_a_sample(first, is_name) or all(NUMBER.fullmatch(cell) for cell in first if cell)
    if not repeats_header and (header is not None or is_data):
        first, body = list(header or (f"column {place + 1}" for place in range(len(first)))), rows[start:]
    guessed = {path: used} if used and not encoding else {}
    return Table(str(path), _columns(path, first, body), (path,), separator, guessed)


def is_pattern(path: str) -> bool:
    return "*" in path and not Path(path).exists()


def files_by_name(pattern: str, without: Collection[Path] = ()) -> dict[str, Path]:
    """The files that a path with a `*` stands for, by the text in the star's place."""
    pieces = pattern.split("*")
    found = sorted(glob.glob("*".join(map(glob.escape, pieces))))  # noqa: PTH207 (the pattern is absolute)
    stars = re.compile("(.*)".join(map(re.escape, pieces)))
    files = {as_text(match.groups()[-1]): Path(path) for path in found if (match := stars.fullmatch(path))}
    files = {name: path for name, path in files.items() if path not in without}
    if not files:
        raise InputError(f"{pattern}: no file matches. The * stands for a record's name.")
    return files


def joined_tables(path: str, tables: Mapping[str, Table]) -> Table:
    """Several files as one table, whose FILE_COLUMN holds each row's key in `tables`."""
    columns: dict[str, list[str]] = {FILE_COLUMN: []}
    headings: dict[str, str] = {}
    for name, table in tables.items():
        before = len(columns[FILE_COLUMN])
        for heading, cells in table.columns.items():
            column = columns.setdefault(headings.setdefault(heading_key(heading), heading), [])
            column += [""] * (before - len(column)) + cells
        columns[FILE_COLUMN] += [name] * (max(map(len, columns.values())) - before)
    count = len(columns[FILE_COLUMN])
    padded = {heading: cells + [""] * (count - len(cells)) for heading, cells in columns.items()}
    guessed = {file: encoding for table in tables.values() for file, encoding in table.guessed.items()}
    files = tuple(file for table in tables.values() for file in table.files)
    return Table(path, padded, files, [*tables.values()][-1].separator, guessed)


def as_cells(columns: Mapping[str, Sequence[Any]]) -> dict[str, list[str]]:
    """Typed values as text. A list of classes is joined by `|`; boxes and other structures are no labels."""

    def text(value: Any) -> str:
        if isinstance(value, list):
            return "|".join(map(text, value)) if all(isinstance(item, str) for item in value) else ""
        return "" if value is None or isinstance(value, dict | bytes) else clean(str(value))

    cells = {heading: list(map(text, values)) for heading, values in columns.items()}
    return {heading: texts for heading, texts in cells.items() if any(texts)}


def _json_lines(path: Path, encoding: str | None) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = {}
    size = count = 0
    with open_text(path, encoding, "strict") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_JSON_LINE), ""), 1):
            if (size := size + len(line)) > MAX_TABLE_BYTES or number > MAX_ROWS:
                raise _too_large(path)
            if not line.strip():
                continue
            try:
                row = {**json.loads(line)}
            except (ValueError, TypeError):
                raise ValueError(f"line {number} is not one JSON object of up to {MAX_JSON_LINE >> 20} MiB") from None
            for heading, value in row.items():
                cells = columns.setdefault(heading, [])
                cells += [None] * (count - len(cells)) + [None if isinstance(value, dict) else value]
            if len(columns) > MAX_COLUMNS or (count := count + 1) * len(columns) > MAX_CELLS:
                raise _too_large(path)
    return {heading: cells + [None] * (count - len(cells)) for heading, cells in columns.items()}


def _parquet(path: Path, encoding: str | None) -> dict[str, list[Any]]:
    import pyarrow.parquet as parquet

    size = parquet.read_metadata(path)
    if size.num_rows > MAX_ROWS or size.num_columns > MAX_COLUMNS or size.num_rows * size.num_columns > MAX_CELLS:
        raise _too_large(path)
    return {heading: cells for heading, cells in parquet_columns(path).items() if heading != NAME_COLUMN}


KEYED_FORMATS = {".jsonl": _json_lines, ".parquet": _parquet}


def _rows(path: Path, given: str | None) -> tuple[str | None, str | None, Iterator[tuple[int, Sequence[str]]]]:
    """The separator, the encoding and the numbered rows."""
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"\xd0\xcf\x11\xe0":
        raise ValueError("Excel's old .xls format, or a workbook with a password")
    if magic == b"PK\x03\x04":
        return None, None, _sheet_rows(path)
    encoding = given or encoding_of(path)
    by_word = not given and encoding == "cp1252"
    separator = _checked_separator(path, "latin-1" if by_word else encoding)
    return separator, encoding, _text_rows(path, None if by_word else encoding, separator)


def _too_large(path: Path) -> InputError:
    return InputError(
        f"{path}: is past the limit for a table: {MAX_TABLE_BYTES >> 20} MiB unpacked, {MAX_ROWS:,} rows, "
        f"{MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells. Keep only the names and labels."
    )


def _checked_separator(path: Path, encoding: str) -> str:
    """Counts first, since cells take many times the memory of their text."""
    with open_text(path, encoding, "strict") as file:
        text = file.read(HEAD_BYTES)
        if "\0" in text:
            raise ValueError("it is not text")
        separator, size, rows, cells = separator_of(text), 0, 0, 0
        while text:
            lines, separators = text.count("\n"), text.count(separator)
            size, rows, cells = size + len(text), rows + lines, cells + separators
            too_wide = separators > MAX_SEPARATORS_IN_ROW * (lines + 1)
            if too_wide or size > MAX_TABLE_BYTES or rows > MAX_ROWS or rows + cells > MAX_CELLS:
                raise _too_large(path)
            text = file.read(1 << 22)
    return separator


def _text_rows(path: Path, encoding: str | None, separator: str) -> Iterator[tuple[int, Sequence[str]]]:
    with open_text(path, encoding or "latin-1") as file:
        line = 0
        try:
            for line, row in enumerate(rows_of(file if encoding else map(western, file), separator, strict=False), 1):
                if any(row[MAX_COLUMNS:]):
                    raise _too_large(path)
                del row[MAX_COLUMNS:]
                if sum(cell.count("\n") for cell in row) > TITLE_ROWS or (row and row[-1].endswith("\n")):
                    raise csv.Error("a quote is never closed")
                if line > 1 or not "".join(row).startswith("sep="):
                    yield line, row
        except csv.Error as error:
            raise ValueError(f"near row {line}, {error}") from error


def _sheet_rows(path: Path) -> Iterator[tuple[int, Sequence[str]]]:
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_TABLE_BYTES:
            raise _too_large(path)
        if not any(name.startswith("xl/") for name in archive.namelist()):
            raise ValueError("an archive, or a workbook in another format than Excel's")
    with path.open("rb") as file:
        sheets: dict[str, list[list[str]]] = {}
        cells = 0
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            if sheet.sheet_state == "visible":
                sheet.reset_dimensions()
                rows = sheets[sheet.title] = []
                for row in sheet.iter_rows():
                    cells += len(row) or 1
                    if cells > MAX_CELLS or any(cell.value is not None for cell in row[MAX_COLUMNS:]):
                        raise _too_large(path)
                    rows.append([_cell_text(cell) for cell in row[:MAX_COLUMNS]])
    tables = [title for title, rows in sheets.items() if sum(sum(map(bool, row)) > 1 for row in rows) > 1]
    if len(tables) > 1:
        raise InputError(f"{path}: has tables on several sheets ({', '.join(tables)}). Save the right one on its own.")
    return enumerate(sheets[tables[0]] if tables else next(iter(sheets.values()), []), 1)


def _cell_text(cell: Any) -> str:
    """What the cell shows: a whole number has no `.0`, and keeps the zeros of a format like `0000`."""
    value = cell.value
    if isinstance(value, int | float) and not isinstance(value, bool) and float(value).is_integer():
        return str(int(value)).zfill(len(cell.number_format) if set(cell.number_format) == {"0"} else 0)
    return "" if value is None else str(value)


def _width(cells: list[str]) -> int:
    return max(place for place, cell in enumerate(cells) if cell) + 1


def _is_id_heading(cell: str) -> bool:
    return bool(cell and ID_HEADING.fullmatch(heading_key(cell)))


def _names_a_sample(cells: list[str], is_name: Callable[[str], bool]) -> bool:
    """A header like `file,0,1` does not, even where there is a `0.png` or a `file.png`."""
    if any(map(_is_id_heading, cells)):
        cells = [cell for cell in cells if not _is_id_heading(cell) and not cell.isdecimal()]
    return any(map(is_name, cells))


def _first_row(rows: list[list[str]], is_name: Callable[[str], bool]) -> int:
    """The header, or the first row of data: past titles and comments, which do not span the table."""
    several = [place for place, cells in enumerate(rows) if sum(map(bool, cells)) > 1]
    if not several:
        return 0
    typical = statistics.median_high(_width(rows[place]) for place in several)
    wide = [place for place in several if _width(rows[place]) >= typical]
    data = next((place for place, cells in enumerate(rows[:TITLE_ROWS]) if _names_a_sample(cells, is_name)), TITLE_ROWS)
    above = [place for place in several if place < data]
    headers = [place for place in above if any(map(_is_id_heading, rows[place]))]
    spanning = [place for place in headers if place in wide]
    uncommented = (place for place in wide if not rows[place][0].startswith("# ") or place + 1 == data)
    return (spanning or headers or [min(next(uncommented, wide[0]), data)])[0]


def _columns(path: Path, headings: list[str], body: list[tuple[int, list[str]]]) -> dict[str, list[str]]:
    for line, cells in body:
        if _width(cells) > len(headings) and not cells[0].startswith("#"):
            raise InputError(
                f"{path}: row {line} has {_width(cells)} cells where the table has {len(headings)} columns. "
                "Put quotes around a value that holds the separator, or mend the header."
            )
    columns: dict[str, list[str]] = {}
    for place, heading in enumerate(headings):
        cells = [cells[place] if place < len(cells) else "" for _, cells in body]
        heading = " ".join(heading.split()) or f"unnamed {place + 1}"
        if columns.get(heading, cells) != cells:
            raise InputError(f"{path}: two columns are called {heading!r}. Rename one.")
        if any(cells) or headings[place]:
            columns[heading] = cells
    return columns
