"""Which samples a table's rows are about, however the table spells their names."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.text import counted, listed
from jepaflow.tasks.data.files.dialect import heading_key
from jepaflow.tasks.data.files.listing import split_word
from jepaflow.tasks.data.images.modality import PILLOW_ENDINGS
from jepaflow.tasks.data.labels.tables import FILE_COLUMN, ID_HEADING, Table

EXTENSION = re.compile(rf"\.({PILLOW_ENDINGS}|tiff?|np[yz]|hea|dat|mat|[eb]df|[ct]sv)(\.gz)?$")
ROWS_TRIED = 2_000  # to find the column of names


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
Finds = dict[str, tuple[int, list[int]]]  # what `Names.find` gives, by text


class Names:
    """An index of names. With `prefixes`, `bidmc_01` also stands for every name like `bidmc_01_Signals`.

    `above` holds what the folders are called in which the names start.
    """

    def __init__(self, names: Sequence[str], *, prefixes: bool, above: Iterable[str] = ()) -> None:
        self.names, self.prefixes, self.above = names, prefixes, {folder.casefold() for folder in above}
        self._indexes: dict[int, tuple[dict[str, list[int]], dict[str, list[int]]]] = {}

    def find(self, text: str) -> tuple[int, list[int]]:
        """How loosely the text had to be read, and the names that it then fits."""
        for level, spelling in enumerate(SPELLINGS if text else ()):
            whole, tails = self._index(level)
            key = spelling(text)
            longer = (whole[tail] for tail in _tails(key) if tail in whole)  # the table has more of the path
            if found := whole.get(key) or tails.get(key) or next(longer, None):
                return level, found
        return len(SPELLINGS), self._starts.get(_no_zeros(text), []) if self.prefixes else []

    def __contains__(self, text: str) -> bool:
        """Whether a text is surely a name: the heading `record` also starts `record_01`."""
        level, places = self.find(text)
        return bool(places) and (level < len(SPELLINGS) or any(map(str.isdigit, text)))

    def _index(self, level: int) -> tuple[dict[str, list[int]], dict[str, list[int]]]:
        if level not in self._indexes:
            whole, tails = defaultdict(list), defaultdict(list)
            for place, key in enumerate(map(SPELLINGS[level], self.names)):
                whole[key].append(place)
                row = re.findall(r"\[(\d+)\]$", key)  # an array's images also go by their number
                for tail in (*_tails(key), *row):
                    tails[tail].append(place)
            self._indexes[level] = whole, tails
        return self._indexes[level]

    @cached_property
    def _starts(self) -> dict[str, list[int]]:
        starts = defaultdict(list)
        for place, key in enumerate(map(_no_extension, self.names)):
            heads = {tail[: mark.start()] for tail in (key, *_tails(key)) for mark in re.finditer(r"[-_ ./]", tail)}
            for head in {_no_zeros(head) for head in heads if head}:
                starts[head].append(place)
        return starts


def _tails(path: str) -> list[str]:
    return [path[mark.end() :] for mark in re.finditer("/", path)]


@dataclass(frozen=True)
class Match:
    """`rows` gives the table's rows for each name that has any."""

    id_column: str
    rows: dict[int, list[int]]
    note: str


def match_rows(table: Table, id_column: str | None, names: Names, key: str) -> Match:
    """`key` is the config's key for this table, for messages."""
    heading = _heading_of_names(table, id_column, names, key)
    texts = table.columns[heading]
    found = _without_other_folders({text: names.find(text) for text in dict.fromkeys(texts)}, names)
    _check_counts_from_zero(table, found, names)
    closest: dict[int, int] = {}
    for text, (level, places) in found.items():
        if len(places) > 1 and level < len(SPELLINGS):
            raise InputError(
                f"{table.path}: {text!r} could be {listed((names.names[place] for place in places), 3)}. "
                "Give the names in the table with their folder and extension."
            )
        for place in places:
            closest[place] = min(level, closest.get(place, level))
    rows, unmatched = defaultdict(list), []
    for row, text in enumerate(texts):
        level, places = found[text]
        places = [place for place in places if closest[place] == level]
        for place in places:
            rows[place].append(row)
        if not places:
            unmatched.append(text or "(no name)")
    if not rows:
        raise _no_match(table, names, key)
    note = f"{len(texts) - len(unmatched):,} of {counted(len(texts), 'row')} matched"
    note += f"; nothing matches {listed(dict.fromkeys(unmatched))}" if unmatched else ""
    return Match(heading, dict(rows), note)


def _heading_of_names(table: Table, id_column: str | None, names: Names, key: str) -> str:
    """Several files are one a record, or else parts of one table, such as `train.csv` and `test.csv`."""
    if FILE_COLUMN in table.columns:
        headings = (heading_key(heading) for heading in table.columns if heading != FILE_COLUMN)
        has_names = id_column or any(map(ID_HEADING.fullmatch, headings))
        if not has_names or any(text in names for text in dict.fromkeys(table.columns[FILE_COLUMN])):
            return FILE_COLUMN
    return table.heading(id_column, f"{key}.id") if id_column else _id_column(table, names, key)


def _without_other_folders(found: Finds, names: Names) -> Finds:
    """`test/1.png` is not the `1.png` of a source called `train`, nor `b/1.png` that of `a` if other rows say `a`."""
    folders = {}
    for text, (_, places) in found.items():
        given = _any_case(text).split("/")
        if places and len(given) > (depth := names.names[places[0]].count("/") + 1):
            folders[text] = given[-depth - 1]
    splits = set(map(split_word, names.above)) - {None}
    named = not names.above.isdisjoint(folders.values())

    def is_other(folder: str) -> bool:
        return folder not in names.above and (named or (bool(splits) and split_word(folder) not in (None, *splits)))

    return found | {text: (found[text][0], []) for text, folder in folders.items() if is_other(folder)}


def _check_counts_from_zero(table: Table, found: Finds, names: Names) -> None:
    """Rows numbered 1 to N would each give their label to the next image of an array."""
    last = str(len(names.names))
    in_array = names.names[-1].endswith(f"[{len(names.names) - 1}]")
    if in_array and "0" not in found and last in found and not found[last][1]:
        raise InputError(f"{table.path}: numbers the images up to {last}, but an array's count from 0. Subtract 1.")


def names_found(table: Table, names: Names) -> dict[str, int]:
    """For each column, how many of its different values are names."""
    found = {}
    for heading, cells in table.columns.items():
        distinct = list(dict.fromkeys(cells))
        found[heading] = sum(text in names for text in distinct[:: 1 + len(distinct) // ROWS_TRIED])
    return found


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
    if len({str([names.find(text)[1] for text in table.columns[heading][:ROWS_TRIED]]) for heading in best}) > 1:
        raise InputError(f"{table.path}: the names could be in {listed(best)}. Say which with {key}.id.")
    return best[0]


def _no_match(table: Table, names: Names, key: str) -> InputError:
    first = listed((repr(cells[0]) for cells in table.columns.values() if cells), 4) or "missing"
    return InputError(
        f"{table.path}: no row names any of the samples, which are called {listed(names.names, 3)}. "
        f"Its first row is {first}. Check {key}."
    )
