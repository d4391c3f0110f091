"""From a source's files to its prepared folder: decode, label, group, and count duplicates once."""

from pathlib import Path

import numpy as np

from jepaflow.configs.data import DataConfig
from jepaflow.configs.errors import InputError
from jepaflow.tasks.data.annotations import Found, annotate
from jepaflow.tasks.data.dataset import Dataset, Description, write_dataset
from jepaflow.tasks.data.duplicates import without_duplicates
from jepaflow.tasks.data.hashing import name_of
from jepaflow.tasks.data.listing import File
from jepaflow.tasks.data.modality import Layout, Modality
from jepaflow.tasks.data.packs import Decoded, decode_files, index_dtype, joined
from jepaflow.tasks.data.prepared import RecordReport
from jepaflow.tasks.data.sources import RawSource, paths_of
from jepaflow.tasks.data.targets import Column, without_unused_classes
from jepaflow.tasks.data.wording import counted, listed

MAX_NAMED = 200  # files that one error names


def assemble(
    source: RawSource, modality: Modality, layout: Layout, config: DataConfig, cache: Path
) -> tuple[Dataset, str]:
    """The prepared folder, and a note on how much of it the cache already had."""
    surveyed = source.files + source.labelled_only
    decoding = decode_files(surveyed, modality, layout, cache / "packs")
    unreadable = source.unreadable | decoding.unreadable
    if unreadable and config.on_unreadable == "error":
        raise unreadable_error(unreadable, modality)
    decoded = [(item.file, decoding.by_digest[item.digest]) for item in surveyed if item.file not in unreadable]
    timed = layout.spec.rate is not None
    records = _records(decoded, unreadable) if timed else ()
    if not any((result.index["dropped"] == 0).any() for _, result in decoded):
        raise _nothing_usable(source, records) if timed else unreadable_error(unreadable, modality, skippable=False)

    usable = [(file, result) for file, result in decoded if len(result.index)]
    counts = np.array([len(result.index) for _, result in usable])
    index = joined([result.index for _, result in usable], index_dtype(len(layout.spec.channels)))
    second = {item.file for item in source.labelled_only}
    found = Found(
        files=[file for file, _ in usable],
        counts=counts,
        names=[
            name
            for (file, _), count in zip(usable, counts, strict=True)
            for name in modality.sample_names(file, range(count), alone=count == 1)
        ],
        trainable=np.repeat([file not in second for file, _ in usable], counts),
        origins=index["origin"],
        start_seconds=index["start_seconds"] if timed else None,
        window_seconds=layout.spec.size[0] / (layout.spec.rate or 1),
        others=source.others + [file for file, result in decoded if result.skipped],
    )
    annotations = annotate(found, source.config, modality)
    packs = {pack: place for place, pack in enumerate(sorted({result.pack for _, result in usable}))}
    names = {name: place for place, name in enumerate(dict.fromkeys(found.names))}
    extra = [("pack", "<i4"), ("name", "<i8"), ("group", "<i8"), ("trainable", "?")]
    table = np.zeros(len(index), [*index.dtype.descr, *extra, ("labels", "<f8", (len(annotations.labels),))])
    table[list(index.dtype.names or ())] = index
    table["pack"] = np.repeat([packs[result.pack] for _, result in usable], counts)
    table["name"] = [names[name] for name in found.names]
    table["group"], table["trainable"] = annotations.groups, found.trainable
    for place, column in enumerate(annotations.labels.values()):
        table["labels"][:, place] = np.where(table["dropped"] == 0, column.values, np.nan)
    table, duplicates = without_duplicates(table, list(names), modality.sample)

    targets = []
    for place, (name, column) in enumerate(annotations.labels.items()):
        column = without_unused_classes(Column(table["labels"][:, place], column.classes))
        table["labels"][:, place] = column.values
        targets.append(column.target(name))
    records = tuple(record for record in records if record.name not in annotations.tables)
    notes = [*_losses(records, unreadable), *duplicates, *annotations.notes]
    description = Description(
        layout=layout,
        packs={pack.name: pack.stat().st_size for pack in packs},
        targets=tuple(targets),
        grouping=annotations.grouping,
        notes=tuple(notes),
        records=records,
    )
    folder = cache / "prepared" / name_of(description.model_dump_json(), table, list(names))
    reused = len(decoding.by_digest) - decoding.fresh
    note = f"Cache: {counted(decoding.fresh, 'file')} decoded, {reused:,} reused ({folder})"
    return write_dataset(folder, description, table, list(names), list(packs)), note


def unreadable_error(unreadable: dict[File, str], modality: Modality, *, skippable: bool = True) -> InputError:
    what = "image" if modality.sample == "image" else "recording"
    lines = [f"{file.path}: not a readable {what} ({why})." for file, why in unreadable.items()]
    them = "it" if len(lines) == 1 else "them"
    fix = f"Remove {them}, or set data.on_unreadable: skip." if skippable else "Nothing else is left to read."
    if len(lines) == 1:
        return InputError(f"{lines[0]} {fix}")
    return InputError("\n".join([f"{len(lines):,} files cannot be read. {fix}", *sorted(lines)]))


def _records(decoded: list[tuple[File, Decoded]], unreadable: dict[File, str]) -> tuple[RecordReport, ...]:
    reports = [RecordReport(name=file.name, skipped=f"unreadable ({why})") for file, why in unreadable.items()]
    for file, result in decoded:
        kept = int(np.count_nonzero(result.index["dropped"] == 0))
        reports.append(RecordReport(name=file.name, kept=kept, dropped=result.dropped, skipped=result.skipped))
    return tuple(sorted(reports, key=lambda report: report.name))


def _nothing_usable(source: RawSource, records: tuple[RecordReport, ...]) -> InputError:
    lines = [
        f"{record.name}: {record.skipped or f'every window was dropped ({_reasons([record])})'}" for record in records
    ]
    rest = [f"and {len(lines) - MAX_NAMED:,} more"] if len(lines) > MAX_NAMED else []
    heading = (
        f"{listed(paths_of(source.config))}: no usable recording with both an ECG and a PPG. "
        "If they have other names, set data.signals.ecg and data.signals.ppg."
    )
    return InputError("\n".join([heading, *lines[:MAX_NAMED], *rest]))


def _reasons(records: list[RecordReport] | tuple[RecordReport, ...]) -> str:
    reasons = sorted({reason for record in records for reason in record.dropped})
    return ", ".join(f"{sum(record.dropped.get(reason, 0) for record in records):,} {reason}" for reason in reasons)


def _losses(records: tuple[RecordReport, ...], unreadable: dict[File, str]) -> list[str]:
    notes = []
    if records:
        kept, used = sum(record.kept for record in records), sum(record.kept > 0 for record in records)
        notes.append(
            f"Kept {counted(kept, 'window')} of {counted(used, 'record')}; dropped: {_reasons(records) or 'none'}"
        )
    skipped = {record.name: record.skipped for record in records if record.skipped}
    skipped = skipped or {file.name: why for file, why in unreadable.items()}
    if skipped:
        examples = listed((f"{name} ({why})" for name, why in sorted(skipped.items())), 3 if records else 10)
        notes.append(f"Skipped {counted(len(skipped), 'file')}: {examples}")
    return notes
