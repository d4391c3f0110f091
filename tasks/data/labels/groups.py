"""Each sample's group, such as its patient or slide: from a table's column, or by a pattern."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jepaflow.configs.data import GroupConfig
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.names import suggestion
from jepaflow.configs.support.text import counted, listed
from jepaflow.tasks.data.cache.hashing import key_of
from jepaflow.tasks.data.files.dialect import MISSING, clean, encoding_of, heading_key, open_text
from jepaflow.tasks.data.labels.found import Found
from jepaflow.tasks.data.labels.matching import Match, match_rows
from jepaflow.tasks.data.labels.tables import FILE_COLUMN, Table, files_by_name
from jepaflow.tasks.data.partition import GROUP_PREFIX

MAX_SEARCHED_CHARACTERS = 1 << 20


@dataclass(frozen=True)
class Groups:
    """`rule` is the hold-out rule's key. `column` is the labels table's column that was used, if one was."""

    keys: np.ndarray
    rule: str
    notes: list[str]
    column: str | None = None
    table: Table | None = None


def groups_of(config: str | GroupConfig, found: Found, labels: tuple[Table, Match] | None) -> Groups:
    if isinstance(config, GroupConfig):
        table = _searched(config.path, config.pattern, config.encoding) if config.pattern else found.table(config)
        match = match_rows(table, config.id, found.index, "data.group")
        heading = config.pattern or table.heading(config.column or "", "data.group.column")
        how = f"by {'a pattern' if config.pattern else repr(heading)} in {Path(table.path).name} ({match.note})"
        keys, notes = _keys(_from_rows(table, match, heading, found), found, how)
        return Groups(keys, GROUP_PREFIX + (config.pattern or heading_key(heading)), notes, table=table)
    if labels and (column := labels[0].find(config)):
        keys, notes = _keys(_from_rows(*labels, column, found), found, f"by the labels table's {column!r}")
        return Groups(keys, GROUP_PREFIX + heading_key(column), notes, column)
    if not re.search(r"[(\[\\.^*+]", config):
        hint = suggestion(config, labels[0].columns) if labels else "There is no labels table."
        raise InputError(
            f"data.group: {config!r} is neither a column of the labels table nor a pattern like '^([^_]+)_'. {hint}"
        )
    pattern = _compiled(config)
    keys, notes = _keys(
        [_search_name(pattern, name) for name in found.names], found, f"by the pattern {config} on names"
    )
    return Groups(keys, GROUP_PREFIX + config, notes)


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern, re.MULTILINE)
    except re.error as error:
        raise InputError(f"data.group: {pattern} is not a regular expression ({error}).") from error


def _search(pattern: re.Pattern[str], text: str) -> str:
    """What the pattern's brackets hold, or else all that it matches."""
    match = pattern.search(text)
    return clean("/".join(part or "" for part in match.groups() or [match[0]])) if match else ""


def _search_name(pattern: re.Pattern[str], name: str) -> str:
    """The file's own name is tried first, so that `^([^_]+)_` does not split a patient by class folder."""
    own = "" if "/" in pattern.pattern else _search(pattern, name.rpartition("/")[2])
    return own or _search(pattern, name)


def _searched(path: str, pattern: str, encoding: str | None) -> Table:
    files, compiled, cells = files_by_name(path), _compiled(pattern), []
    used: dict[Path, str] = {}
    for file in files.values():
        try:
            used[file] = encoding or encoding_of(file)
            with open_text(file, used[file]) as text:
                cells.append(_search(compiled, text.read(MAX_SEARCHED_CHARACTERS)))
        except (OSError, EOFError, UnicodeError) as error:
            raise InputError(f"{file}: cannot be read as text ({error}). Check data.group.path.") from error
    return Table(path, {FILE_COLUMN: list(files), pattern: cells}, tuple(used), guessed={} if encoding else used)


def _canonical(group: str) -> str:
    """Where two spellings may be one patient, they are: joining groups cannot leak, and splitting one can."""
    return (
        "" if group.casefold() in MISSING else re.sub(r"^'?0*(\d+)(\.0+)?$", r"\1", " ".join(group.casefold().split()))
    )


def _from_rows(table: Table, match: Match, heading: str, found: Found) -> list[str]:
    groups = [""] * len(found.names)
    for place, rows in match.rows.items():
        given = {_canonical(table.columns[heading][row]) for row in rows} - {""}
        if len(given) > 1:
            raise InputError(
                f"{table.path}: {found.names[place]} has more than one {heading!r} ({listed(sorted(given))}). Keep one."
            )
        groups[place] = min(given, default="")
    return groups


def _keys(groups: list[str], found: Found, how: str) -> tuple[np.ndarray, list[str]]:
    groups = [_canonical(group) for group in groups]
    keys = {group: key_of(b"group ", group.encode()) for group in set(groups) if group}
    if not keys:
        raise InputError(f"data.group: no {found.named} gets a group {how}. They are called {listed(found.names, 3)}.")
    title = "Groups" if found.start_seconds is None else "Subjects"
    notes = [f"{title}: {len(keys):,} among {counted(len(groups), found.named)}, {how}"]
    if alone := [name for name, group in zip(found.names, groups, strict=True) if not group]:
        notes.append(
            f"{title}: none is given for {counted(len(alone), found.named)}, so each is its own: {listed(alone)}"
        )
    known = np.array([bool(group) for group in groups])[found.name_of]
    return np.where(known, np.array([keys.get(group, 0) for group in groups])[found.name_of], found.origins), notes
