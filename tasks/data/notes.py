"""What the user is told about the data: how it was split and normalised, and which samples were skipped and why."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from jepaflow.configs.schema import Config
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.text import counted, listed, printable
from jepaflow.models.inputs import InputSpec
from jepaflow.tasks.data.cache.packs import Decoded
from jepaflow.tasks.data.files.listing import File, suffix_of
from jepaflow.tasks.data.modality import Modality
from jepaflow.tasks.data.partition import GROUP_PREFIX
from jepaflow.tasks.data.prepared import HoldoutRule, RecordReport, SiteData, Target
from jepaflow.tasks.data.site_profiles import class_table, differences

FEW_HELD_OUT = 10  # a bootstrap over fewer groups than this gives intervals that are too narrow to trust


def summary_notes(
    sites: Sequence[SiteData], targets: Sequence[Target], spec: InputSpec, rule: HoldoutRule, noun: str, config: Config
) -> list[str]:
    trained, held = sum(site.train.count for site in sites), sum(site.holdout.count for site in sites)
    held_groups = sum(site.holdout.groups for site in sites)
    unit = "subject" if spec.rate else "group" if rule.key.startswith(GROUP_PREFIX) else noun
    samples = f"Samples: {counted(trained, noun)} to train on, {held:,} held out"
    if unit != noun:
        samples += f" ({sum(site.train.groups for site in sites):,} and {held_groups:,} {unit}s)"
    if config.data.subset_frac < 1:
        samples += f"; training uses a share of {config.data.subset_frac:g}"
    notes = [samples]
    if held_groups < FEW_HELD_OUT:
        notes.append(
            f"Too few {unit}s are held out ({held_groups}) for held-out figures to be reliable: "
            f"{FEW_HELD_OUT} or more are needed. Add data, or raise data.holdout from {rule.share:g}"
        )
    if spec.bounds:
        mean, std = (listed((f"{value:.3g}" for value in values), 4) for values in (spec.mean, spec.std))
        notes.append(f"Normalisation: mean {mean}; std {std}")
    for target in targets:
        kind = (
            f"{counted(len(target.classes), 'class')}: {listed(target.classes)}" if target.classes else "a measurement"
        )
        alone = ". One class cannot evaluate a model" * (len(target.classes) == 1)
        notes.append(f"Label {target.name!r}: on {counted(target.labelled, noun)}; {kind}{alone}")
    warnings = [f"Warning: {each.evidence} {each.fix}".rstrip(".") for each in differences(sites, targets, spec)]
    return [*notes, *_site_notes(sites, targets, config), *class_table(sites, targets), *warnings]


def _site_notes(sites: Sequence[SiteData], targets: Sequence[Target], config: Config) -> list[str]:
    if len(sites) == 1:
        return []
    how = config.federation.partition if isinstance(config.federation.sites, int) else "named"
    note = f"Sites ({how}): {listed((f'{site.name} {site.train.count:,}' for site in sites), 8)}"
    if how == "dirichlet" and not any(target.classes for target in targets):
        note += "; without class labels they differ only in size"
    empty = [site.name for site in sites if site.train.count == 0 and not site.absent]
    return [note, f"Nothing to train on at {listed(empty)}"] if empty else [note]


MAX_NAMED_ALIKE = 10
MAX_LINES = 50


def unreadable_error(unreadable: dict[File, str], modality: Modality, *, skippable: bool = True) -> InputError:
    lines = by_reason({str(file.path): f"not a readable {modality.file} ({why})." for file, why in unreadable.items()})
    them = "it" if len(unreadable) == 1 else "them"
    fix = f"Remove {them}, or set data.on_unreadable: skip." if skippable else "Nothing else is left to read."
    if not unreadable:
        return InputError(f"data.source: none of its files gives any {modality.sample}s.")
    if len(unreadable) == 1:
        return InputError(f"{lines[0]} {fix}")
    return InputError("\n".join([f"{len(unreadable):,} files cannot be read. {fix}", *lines]))


def by_reason(reasons: Mapping[str, str]) -> list[str]:
    """A line for each file, but one for many whose reasons differ only in their numbers and in the file's name."""
    alike = defaultdict(list)
    for name, why in sorted(reasons.items()):
        general = why.replace(name, "").replace(name.rpartition("/")[2], "")
        alike[re.sub(r"-?(0x[\da-f]+|\d[\d.,]*(e[-+]?\d+)?)|b'.*'|\S+\.\w{3,4}:", "", general)].append(name)
    lines = []
    for names in sorted(alike.values(), key=lambda names: len(names) <= MAX_NAMED_ALIKE):
        if len(names) <= MAX_NAMED_ALIKE:
            lines += [f"{name}: {reasons[name]}" for name in names]
        else:
            lines.append(f"{len(names):,} files fail alike ({listed(names, 3)}). The first: {reasons[names[0]]}")
    rest = [f"and {len(lines) - MAX_LINES:,} more"] * (len(lines) > MAX_LINES)
    return [*map(printable, lines[:MAX_LINES]), *rest]


def record_reports(decoded: dict[File, Decoded], unreadable: dict[File, str]) -> tuple[RecordReport, ...]:
    reports = [RecordReport(name=file.name, skipped=f"unreadable ({why})") for file, why in unreadable.items()]
    reports += [
        RecordReport(name=file.name, kept=result.kept, dropped=result.dropped, skipped=result.skipped)
        for file, result in decoded.items()
    ]
    return tuple(sorted(reports, key=lambda report: report.name))


def no_usable_record(paths: Sequence[str], records: Sequence[RecordReport]) -> InputError:
    reasons = {one.name: one.skipped or f"every window was dropped ({_reasons([one])})" for one in records}
    heading = (
        f"{listed(paths)}: no usable recording. If its channels have other names, set data.signals.channels. "
        "The preset `ecg-ppg` needs both an ECG and a PPG, and `signals` takes any."
    )
    return InputError("\n".join([heading, *by_reason(reasons)]))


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
