"""Which samples a table's rows are about, however the table spells their names."""

import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.text import counted, listed
from jepaflow.tasks.data.files.dialect import heading_key
from jepaflow.tasks.data.files.listing import split_word
from jepaflow.tasks.data.images.formats import PICTURE_READERS
from jepaflow.tasks.data.images.shards import NAME_COLUMN
from jepaflow.tasks.data.labels.tables import FILE_COLUMN, ID_HEADING, Table

EXTENSION = re.compile(rf"({'|'.join(PICTURE_READERS)}|\.(nii|np[yz]|hea|dat|mat|[eb]df|[ct]sv))(\.gz)?$")
ROWS_TRIED = 2_000  # to find the column of names
MAX_CANDIDATES = 8  # arrays in which a bare row number is looked for; in two, it is already ambiguous


def _exact(name: str) -> str:
    return name.replace("\\", "/").removeprefix("./")


def _any_case(name: str) -> str:
    return _exact(name).casefold()


def _no_extension(name: str) -> str:
    return EXTENSION.sub("", _any_case(name))


def _no_zeros(name: str) -> str:
    """A spreadsheet turns 007 into 7 or 7.0, or guards it as '007."""
    return re.sub(r"(?:^'?|(?<=/))0*(\d+)(?:\.0+)?$", r"\1", _no_extension(name))


SPELLINGS: tuple[Callable[[str], str], ...] = (_exact, _any_case, _no_extension, _no_zeros)
PART = re.compile(r"\[([\dxy=,]+)\]$")  # of a file: an image of an array, a slice or a tile
ROW_NUMBER = re.compile(r"'?(\d{1,18})(\.0+)?")
Find = tuple[int, Sequence[int]]  # how loosely a text had to be read, and the names that it then fits
NOTHING: Find = len(SPELLINGS), ()


class Names:
    """An index of names. With `prefixes`, `bidmc_01` also stands for every name like `bidmc_01_Signals`.

    `above` holds what the folders are called in which the names start. Only files are indexed, since an array may
    have millions of images; a file's name stands for all of them, which `find` gives as a range.
    """

    def __init__(self, names: Sequence[str], *, prefixes: bool, above: Iterable[str] = ()) -> None:
        self.names, self.prefixes, self.above = names, prefixes, {folder.casefold() for folder in above}
        self._indexes: dict[int, tuple[dict[str, list[int]], dict[str, list[int]]]] = {}
        self._files, self._firsts = list[str](), list[int]()
        for place, name in enumerate(names):
            file = name if prefixes else PART.sub("", name)
            if file == name or file not in self._files[-1:]:
                self._files.append(file)
                self._firsts.append(place)
        self._firsts.append(len(names))
        self._in_parts = [at for at, file in enumerate(self._files) if file != names[self._firsts[at]]]

    def find(self, text: str) -> Find:
        if text and self._in_parts and (found := self._find_part(text))[1]:
            return found
        level, files = self._find_files(text)
        if len(files) == 1:
            return level, range(self._firsts[files[0]], self._firsts[files[0] + 1])
        if not files and self.prefixes:
            return len(SPELLINGS), self._starts.get(_no_zeros(text), [])
        return level, [self._firsts[file] for file in files]

    def __contains__(self, text: str) -> bool:
        """Whether a text is surely a name: the heading `record` also starts `record_01`."""
        level, places = self.find(text)
        return bool(places) and (level < len(SPELLINGS) or any(map(str.isdigit, text)))

    def by_folder(self) -> "Names":
        """The same, but that a folder's name stands for all that is in it, as a patient's or a series' does."""
        return _Folders(self.names, prefixes=True, above=self.above)

    def _find_part(self, text: str) -> Find:
        """`a.npy[7]`, or the bare 7 unless that is the name of one of several files."""
        if part := PART.search(text):
            (level, files), inside = self._find_files(text[: part.start()]), part[1]
        elif (number := ROW_NUMBER.fullmatch(text)) and not (len(self._files) > 1 and self._find_files(text)[1]):
            files, inside = self._in_parts[:MAX_CANDIDATES], str(int(number[1]))
            level = 0 if inside == text else len(SPELLINGS) - 1
        else:
            return NOTHING
        if not inside.isdecimal():
            return level, [
                self._tiles[name] for file in files if (name := f"{self._files[file]}[{inside}]") in self._tiles
            ]
        places = ((self._firsts[file] + int(inside), self._firsts[file + 1]) for file in files)
        return level, [place for place, end in places if place < end and self.names[place].endswith(f"[{inside}]")]

    def _find_files(self, text: str) -> Find:
        for level, spelling in enumerate(SPELLINGS if text else ()):
            whole, tails = self._index(level)
            key = spelling(text)
            longer = (whole[tail] for tail in _tails(key) if tail in whole)  # the table has more of the path
            if found := whole.get(key) or tails.get(key) or next(longer, None):
                return level, found
        return NOTHING

    def _index(self, level: int) -> tuple[dict[str, list[int]], dict[str, list[int]]]:
        if level not in self._indexes:
            whole, tails = defaultdict(list), defaultdict(list)
            for place, key in enumerate(map(SPELLINGS[level], self._files)):
                whole[key].append(place)
                for tail in _tails(key):
                    tails[tail].append(place)
            self._indexes[level] = whole, tails
        return self._indexes[level]

    @cached_property
    def _tiles(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.names)}

    @cached_property
    def _starts(self) -> dict[str, list[int]]:
        starts = defaultdict(list)
        for place, key in enumerate(map(_no_extension, self.names)):
            heads = {tail[: mark.start()] for tail in (key, *_tails(key)) for mark in re.finditer(r"[-_ ./]", tail)}
            for head in {_no_zeros(head) for head in heads if head}:
                starts[head].append(place)
        return starts


class _Folders(Names):
    def find(self, text: str) -> Find:
        return 0, () if EXTENSION.search(text.casefold()) else self._within.get(_no_zeros(text.rstrip("/\\")), ())

    @cached_property
    def _within(self) -> dict[str, "_Folder"]:
        """A name that folders in several places have, such as `series1`, stands for none."""
        places, paths = defaultdict[str, _Folder](_Folder), defaultdict(set)
        for place, name in enumerate(self.names):
            for folder in (name[: mark.start()] for mark in re.finditer("/", name)):
                for key in {_no_zeros(tail) for tail in (folder, *_tails(folder))}:
                    places[key].append(place)
                    paths[key].add(folder)
        return {key: found for key, found in places.items() if len(paths[key]) == 1}


class _Folder(list[int]):
    """Names that belong together."""


def _tails(path: str) -> list[str]:
    return [path[mark.end() :] for mark in re.finditer("/", path)]


class Rows(Mapping[int, Sequence[int]]):
    """A table's rows by the name that they are about, in two arrays: a list for each name takes ten times as much."""

    def __init__(self, places: np.ndarray, rows: np.ndarray) -> None:
        order = np.argsort(places, kind="stable")
        counts = np.bincount(places)
        self._places = np.flatnonzero(counts)
        self._rows, self._bounds = array("q", rows[order]), array("q", np.r_[0, counts.cumsum()])

    def __getitem__(self, place: int) -> Sequence[int]:
        if not 0 <= place < len(self._bounds) - 1 or self._bounds[place] == self._bounds[place + 1]:
            raise KeyError(place)
        return self._rows[self._bounds[place] : self._bounds[place + 1]]

    def __iter__(self) -> Iterator[int]:
        return map(int, self._places)

    def __len__(self) -> int:
        return len(self._places)


@dataclass(frozen=True)
class Match:
    """`rows` gives the table's rows for each name that has any."""

    id_column: str
    rows: Mapping[int, Sequence[int]]
    note: str


def match_rows(table: Table, id_column: str | None, names: Names, key: str) -> Match:
    """`key` is the config's key for this table, for messages. Rows may name folders instead of files."""
    try:
        return _match(table, id_column, names, key)
    except InputError:
        folders = names.by_folder()
        if names.prefixes or not names_folders(table, folders, id_column):
            raise
        return _match(table, id_column, folders, key)


def _match(table: Table, id_column: str | None, names: Names, key: str) -> Match:
    heading = _heading_of_names(table, id_column, names, key)
    texts = table.columns[heading]
    elsewhere = _in_other_folders(texts, names)
    _check_counts_from_zero(table, texts, names)
    places, rows, levels = array("q"), array("q"), array("b")
    for row, text in enumerate(texts):
        level, found = NOTHING if text in elsewhere else names.find(text)
        if len(found) > 1 and level < len(SPELLINGS) and not isinstance(found, range | _Folder):
            raise InputError(
                f"{table.path}: {text!r} could be {listed((names.names[place] for place in found), 3)}. "
                "Give the names in the table with their folder and extension."
            )
        places.extend(found)
        rows.extend([row] * len(found))
        levels.extend([level] * len(found))
    if not places:
        raise _no_match(table, names, key)
    closest = np.full(len(names.names), len(SPELLINGS), np.int8)
    np.minimum.at(closest, places, levels)
    kept = closest[places] == levels
    unmatched = [texts[row] or "(no name)" for row in np.setdiff1d(np.arange(len(texts)), np.array(rows)[kept])]
    note = f"{len(texts) - len(unmatched):,} of {counted(len(texts), 'row')} matched"
    note += " a folder" * isinstance(names, _Folders)
    note += f"; nothing matches {listed(dict.fromkeys(unmatched))}" if unmatched else ""
    return Match(heading, Rows(np.array(places)[kept], np.array(rows)[kept]), note)


def _heading_of_names(table: Table, id_column: str | None, names: Names, key: str) -> str:
    """Several files are one a record, or else parts of one table, such as `train.csv` and `test.csv`."""
    if NAME_COLUMN in table.columns:
        return NAME_COLUMN
    if FILE_COLUMN in table.columns:
        headings = (heading_key(heading) for heading in table.columns if heading != FILE_COLUMN)
        has_names = id_column or any(map(ID_HEADING.fullmatch, headings))
        if not has_names or any(text in names for text in dict.fromkeys(table.columns[FILE_COLUMN])):
            return FILE_COLUMN
    return table.heading(id_column, f"{key}.id") if id_column else _id_column(table, names, key)


def _in_other_folders(texts: Sequence[str], names: Names) -> set[str]:
    """`test/1.png` is not the `1.png` of a source called `train`, nor `b/1.png` that of `a` if other rows say `a`."""
    folders = {}
    for text in texts:
        given = _any_case(text).split("/")
        places = names.find(text)[1] if len(given) > 1 else ()
        if places and len(given) > (depth := names.names[places[0]].count("/") + 1):
            folders[text] = given[-depth - 1]
    splits = set(map(split_word, names.above)) - {None}
    named = not names.above.isdisjoint(folders.values())

    def is_other(folder: str) -> bool:
        return folder not in names.above and (named or (bool(splits) and split_word(folder) not in (None, *splits)))

    return {text for text, folder in folders.items() if is_other(folder)}


def _check_counts_from_zero(table: Table, texts: Sequence[str], names: Names) -> None:
    """Rows numbered 1 to N would each give their label to the next image of an array."""
    last = str(len(names.names))
    in_array = names.names[-1].endswith(f"[{len(names.names) - 1}]")
    if in_array and "0" not in texts and last in texts and not names.find(last)[1]:
        raise InputError(f"{table.path}: numbers the images up to {last}, but an array's count from 0. Subtract 1.")


def names_found(table: Table, names: Names) -> dict[str, int]:
    """For each column, how many of its different values are names."""
    found = {}
    for heading, cells in table.columns.items():
        distinct = list(dict.fromkeys(cells))
        found[heading] = sum(text in names for text in distinct[:: 1 + len(distinct) // ROWS_TRIED])
    return found


def names_folders(table: Table, folders: Names, id_column: str | None = None) -> bool:
    """Whether a column of names has folders in it. One of classes has too, but repeats each for many files."""
    headings = filter(None, [table.find(id_column)]) if id_column else table.columns
    cells = (table.columns[heading] for heading in headings)
    return any(
        (id_column or 2 * len(set(texts)) > len(texts)) and any(map(folders.__contains__, texts)) for texts in cells
    )


def _id_column(table: Table, names: Names, key: str) -> str:
    found = {heading: count for heading, count in names_found(table, names).items() if count}
    if not found:
        first = next(iter(table.columns), None)  # a long table may be about few of our samples
        if first is None:
            raise _no_match(table, names, key)
        return next((heading for heading in table.columns if ID_HEADING.fullmatch(heading_key(heading))), first)
    best = [heading for heading, count in found.items() if 2 * count > max(found.values())]
    best = [heading for heading in best if ID_HEADING.fullmatch(heading_key(heading))] or best
    best = [heading for heading in best if not all(map(str.isdecimal, table.columns[heading]))] or best
    best = [heading for heading in best if found[heading] == max(found[other] for other in best)]
    if (
        len({str([list(names.find(text)[1][:2]) for text in table.columns[heading][:ROWS_TRIED]]) for heading in best})
        > 1
    ):
        raise InputError(f"{table.path}: the names could be in {listed(best)}. Say which with {key}.id.")
    return best[0]


def _no_match(table: Table, names: Names, key: str) -> InputError:
    first = listed((repr(cells[0]) for cells in table.columns.values() if cells), 4) or "missing"
    return InputError(
        f"{table.path}: no row names any of the samples, which are called {listed(names.names, 3)}. "
        f"Its first row is {first}. Check {key}."
    )
