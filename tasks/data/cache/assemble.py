"""From a source's files to its prepared folder: decode, label, group, and count duplicates once."""

from pathlib import Path

import numpy as np

from jepaflow.configs.data import DataConfig
from jepaflow.configs.support.text import counted, listed, printable
from jepaflow.tasks.data.cache.dataset import Dataset, Description, write_dataset
from jepaflow.tasks.data.cache.hashing import name_of
from jepaflow.tasks.data.cache.packs import Decoded, decode_files, index_dtype, joined
from jepaflow.tasks.data.files.arrivals import arrival_notes, parts_of
from jepaflow.tasks.data.files.listing import File
from jepaflow.tasks.data.files.sources import RawSource, paths_of
from jepaflow.tasks.data.labels.annotations import Annotations, annotate
from jepaflow.tasks.data.labels.found import Found
from jepaflow.tasks.data.labels.label_files import STORED_LABELS
from jepaflow.tasks.data.labels.targets import Column, without_unused_classes
from jepaflow.tasks.data.modality import Layout, Modality
from jepaflow.tasks.data.notes import no_usable_record, record_reports, skipped_notes, unread_notes, unreadable_error
from jepaflow.tasks.data.prepared import Target

MAX_REMARKS = 8  # on one topic


def assemble(
    source: RawSource, modality: Modality, layout: Layout, config: DataConfig, cache: Path
) -> tuple[Dataset, list[str]]:
    """The prepared folder, and notes on what was left for next time and what the cache already had."""
    decoding = decode_files(source.files + source.labelled_only, modality, layout, cache / "packs")
    source = source.after_failures(decoding.unreadable, modality)
    unreadable, timed = source.unreadable, layout.spec.rate is not None
    if unreadable and config.on_unreadable == "error":
        raise unreadable_error(unreadable, modality)
    decoded = {item.file: decoding.by_digest[item.digest] for item in source.files + source.labelled_only}
    if not any(result.kept for result in decoded.values()):
        if timed:
            raise no_usable_record(paths_of(source.config), record_reports(decoded, unreadable))
        raise unreadable_error(unreadable, modality, skippable=False)

    usable = {file: result for file, result in decoded.items() if len(result.index)}
    index = joined([result.index for result in usable.values()], index_dtype(modality, layout))
    others = source.others + [file for file, result in decoded.items() if result.skipped]
    found = _found(usable, index, source, others, modality, layout)
    annotations = annotate(found, source.config, modality)
    packs = {pack: place for place, pack in enumerate(sorted({result.pack for result in usable.values()}))}
    table = _table(index, found, annotations, [packs[result.pack] for result in usable.values()])
    table, duplicates = without_duplicates(table, found.names, modality.sample)
    recordings = {file: one for file, one in decoded.items() if file in usable or file.path not in annotations.tables}
    records = record_reports(recordings, unreadable) if timed else ()
    description = Description(
        layout=layout,
        packs={pack.name: pack.stat().st_size for pack in packs},
        targets=_settle_targets(table, annotations),
        grouping=annotations.groups.rule,
        notes=(
            *skipped_notes(records, unreadable | {file: one.skipped for file, one in decoded.items() if one.skipped}),
            *remark_notes(usable, modality.file),
            *duplicates,
            *annotations.notes,
        ),
        records=records,
    )
    folder = cache / "prepared" / name_of(description.model_dump_json(), table, found.names)
    reused = len(decoding.by_digest) - decoding.fresh
    note = f"Cache: {counted(decoding.fresh, 'file')} decoded, {reused:,} reused ({folder})"
    notes = [*unread_notes(_unread(source, annotations, modality)), *arrival_notes(source.unfinished), note]
    if guesses := [f"{path.name} as {name}" for path, name in annotations.guessed.items() if name != "utf_8"]:
        notes.insert(0, f"Encoding: read {listed(guesses)}. If that is wrong, set the table's `encoding`")
    return write_dataset(folder, description, table, found.names, list(packs)), notes


def remark_notes(usable: dict[File, Decoded], noun: str) -> list[str]:
    """One note for each topic of the files' remarks, with the commonest first."""
    topics: dict[str, dict[str, list[str]]] = {}
    for file, result in usable.items():
        for topic, _, text in (remark.partition(": ") for remark in result.remarks):
            topics.setdefault(topic, {}).setdefault(text, []).append(file.name)

    def where(names: list[str]) -> str:
        return f"every {noun}" if len(names) == len(usable) > 1 else listed(sorted(names), 2)

    notes = []
    for topic, texts in topics.items():
        ranked = sorted(texts, key=lambda text: (-len(texts[text]), text))
        parts = [f"{text} ({where(texts[text])})" for text in ranked[:MAX_REMARKS]]
        rest = [f"and {len(ranked) - MAX_REMARKS:,} more"] * (len(ranked) > MAX_REMARKS)
        notes.append(printable(f"{topic}: {'; '.join(parts + rest)}"))
    return notes


def _unread(source: RawSource, annotations: Annotations, modality: Modality) -> list[File]:
    rest = [file for file in source.others if not STORED_LABELS.fullmatch(file.path.name)]
    tried = (*(item.file for item in source.files), *source.unreadable, *source.unfinished) if rest else ()
    read = {*annotations.tables, *(part for file in tried for part in parts_of(file, modality))}
    return [file for file in rest if file.path not in read]


def _found(
    usable: dict[File, Decoded],
    index: np.ndarray,
    source: RawSource,
    others: list[File],
    modality: Modality,
    layout: Layout,
) -> Found:
    counts, rate = np.array([len(result.index) for result in usable.values()]), layout.spec.rate
    places: dict[str, int] = {}
    name_of_sample = [
        places.setdefault(name, len(places))
        for file, count in zip(usable, counts, strict=True)
        for name in [file.name + part for part in usable[file].names]
        or modality.sample_names(file, range(count), alone=count == 1)
    ]
    second = {item.file for item in source.labelled_only}
    return Found(
        files=list(usable),
        counts=counts,
        names=list(places),
        name_of=np.array(name_of_sample),
        trainable=np.repeat([file not in second for file in usable], counts),
        origins=index["origin"],
        start_seconds=index["start_seconds"] if rate else None,
        window_seconds=layout.spec.size[0] / rate if rate else 0.0,
        others=others,
        unfinished=source.unfinished_paths,
        grouping=modality.grouping(layout, [item.header for item in source.files]),
    )


def _table(index: np.ndarray, found: Found, annotations: Annotations, packs: list[int]) -> np.ndarray:
    extra = [("pack", "<i4"), ("name", "<i8"), ("group", "<i8"), ("trainable", "?")]
    extra += [] if annotations.reasons is None else [("reason", "i1")]
    table = np.zeros(len(index), [*index.dtype.descr, *extra, ("labels", "<f8", (len(annotations.labels),))])
    table[list(index.dtype.names or ())] = index
    table["pack"], table["name"] = np.repeat(packs, found.counts), found.name_of
    table["group"], table["trainable"] = annotations.groups.keys, found.trainable
    if annotations.reasons is not None:
        table["reason"] = annotations.reasons
    for place, column in enumerate(annotations.labels.values()):
        table["labels"][:, place] = np.where(table["dropped"] == 0, column.values, np.nan)
    return table


def _settle_targets(table: np.ndarray, annotations: Annotations) -> tuple[Target, ...]:
    """Renumbers the table's classes, leaving out those that no sample has."""
    targets = []
    for place, (name, given) in enumerate(annotations.labels.items()):
        column = without_unused_classes(Column(table["labels"][:, place], given.classes))
        table["labels"][:, place] = column.values
        targets.append(column.target(name))
    return tuple(targets)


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
        if "reason" in (table.dtype.names or ()):
            unique["reason"] = np.maximum.reduceat(table["reason"], starts)
        if conflicting := [names[index] for index in np.unique(unique["name"][(low < high).any(1)])]:
            notes.append(f"Labels: copies of the same {noun} disagree, so these have none: {listed(conflicting)}")
    unique = unique[np.lexsort((unique["id"], unique["start_seconds"], unique["origin"]))]
    return np.concatenate([unique, examples]), notes
