"""What did not become a sample, and why: the errors, the notes and each record's report."""

from collections import Counter
from collections.abc import Iterable, Sequence

from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.text import counted, listed, printable
from jepaflow.tasks.data.cache.packs import Decoded
from jepaflow.tasks.data.files.listing import File, suffix_of
from jepaflow.tasks.data.modality import Modality
from jepaflow.tasks.data.prepared import RecordReport

MAX_RECORDS_NAMED = 200


def unreadable_error(unreadable: dict[File, str], modality: Modality, *, skippable: bool = True) -> InputError:
    lines = sorted(f"{file.path}: not a readable {modality.file} ({why})." for file, why in unreadable.items())
    them = "it" if len(lines) == 1 else "them"
    fix = f"Remove {them}, or set data.on_unreadable: skip." if skippable else "Nothing else is left to read."
    if len(lines) == 1:
        return InputError(f"{printable(lines[0])} {fix}")
    return InputError("\n".join([f"{len(lines):,} files cannot be read. {fix}", *map(printable, lines)]))


def record_reports(decoded: dict[File, Decoded], unreadable: dict[File, str]) -> tuple[RecordReport, ...]:
    reports = [RecordReport(name=file.name, skipped=f"unreadable ({why})") for file, why in unreadable.items()]
    reports += [
        RecordReport(name=file.name, kept=result.kept, dropped=result.dropped, skipped=result.skipped)
        for file, result in decoded.items()
    ]
    return tuple(sorted(reports, key=lambda report: report.name))


def no_usable_record(paths: Sequence[str], records: Sequence[RecordReport]) -> InputError:
    lines = [f"{one.name}: {one.skipped or f'every window was dropped ({_reasons([one])})'}" for one in records]
    rest = [f"and {len(lines) - MAX_RECORDS_NAMED:,} more"] if len(lines) > MAX_RECORDS_NAMED else []
    heading = (
        f"{listed(paths)}: no usable recording with both an ECG and a PPG. "
        "If they have other names, set data.signals.ecg and data.signals.ppg."
    )
    return InputError("\n".join([heading, *map(printable, lines[:MAX_RECORDS_NAMED]), *rest]))


def skipped_notes(records: Sequence[RecordReport], unreadable: dict[File, str]) -> list[str]:
    notes = []
    if records:
        kept, used = sum(record.kept for record in records), sum(record.kept > 0 for record in records)
        dropped = _reasons(records) or "none"
        notes.append(f"Kept {counted(kept, 'window')} of {counted(used, 'record')}; dropped: {dropped}")
    skipped = {record.name: record.skipped for record in records if record.skipped}
    skipped = skipped or {file.name: why for file, why in unreadable.items()}
    if skipped:
        examples = listed((f"{name} ({why})" for name, why in sorted(skipped.items())), 2 if records else 10)
        notes.append(f"Skipped {counted(len(skipped), 'file')}: {examples}")
    return notes


def unread_notes(files: Iterable[File]) -> list[str]:
    """So that raw photographs or a `labels.json` are not passed over in silence."""
    kinds = Counter(suffix_of(file.path) or "without extension" for file in files)
    found = listed((f"{count:,} {kind}" for kind, count in kinds.most_common()), 8)
    return [f"Other files, not read: {found}"] if kinds else []


def _reasons(records: Sequence[RecordReport]) -> str:
    reasons = sorted({reason for record in records for reason in record.dropped})
    return ", ".join(f"{sum(record.dropped.get(reason, 0) for record in records):,} {reason}" for reason in reasons)
