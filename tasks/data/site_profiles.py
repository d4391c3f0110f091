"""How named sites differ in their classes and their samples' statistics, and what of that looks like a mistake."""

import difflib
import itertools
from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

import numpy as np

from jepaflow.configs.support.text import counted, listed
from jepaflow.models.inputs import InputSpec
from jepaflow.tasks.data.cache.selections import Chosen, read_selection
from jepaflow.tasks.data.labels.targets import is_finding, spelling_key
from jepaflow.tasks.data.modality import as_float
from jepaflow.tasks.data.prepared import Level, SiteData, SiteProfile, Target

PROFILED_SAMPLES = 64
# A site is far from the others if their means are so many of the samples' standard deviations apart, and also this
# share of the larger mean: a very uniform data set would otherwise be far from its own twin.
FAR_DEVIATIONS, FAR_SHARE = 3.0, 0.15
# `neutrophil` and `neutrophils` reach 0.95, `tumor` and `tumour` 0.91, and `basophil` and `eosinophil` 0.67.
MIN_SIMILARITY = 0.85
MAX_NAMED_SITES, MAX_COMPARED_CLASSES = 20, 300


class Difference(NamedTuple):
    cause: str
    site: str | None
    evidence: str
    fix: str


def with_profile(site: SiteData, targets: Sequence[Target], spec: InputSpec) -> SiteData:
    labelled, classes = read_selection(site.labelled), {}
    for target in (target for target in targets if target.classes):
        places = labelled.labels[:, labelled.targets.index(target.name)]
        counts = np.bincount(places[np.isfinite(places)].astype(np.int64), minlength=len(target.classes))
        classes[target.name] = {name: int(count) for name, count in zip(target.classes, counts, strict=True) if count}
    levels = _levels(read_selection(site.train), spec, max(PROFILED_SAMPLES, site.fewest)) if site.train.count else {}
    return site.model_copy(update={"profile": SiteProfile(classes=classes, levels=levels)})


def _levels(samples: Chosen, spec: InputSpec, count: int) -> dict[str, Level]:
    rows = np.sort(np.argsort(samples.column("id") & 0xFFFFFFFF)[:count])
    parts = (samples[rows[start : start + 4]] for start in range(0, len(rows), 4))  # images may be large
    arrays = (as_float(part.dataset.read(part.column("pack"), part.column("row"))) for part in parts)
    values = np.concatenate([_level(x.reshape(*x.shape[:2], -1), spec.rate) for x in arrays])
    present = (column[np.isfinite(column)] for column in values.T)
    return {
        name: Level(mean=own.mean(), std=own.std())
        for name, own in zip(spec.channels, present, strict=True)
        if 2 * len(own) > len(rows)
    }


def _level(x: np.ndarray, rate: float | None) -> np.ndarray:
    """[N, channels]. Windows are standardised, so their frequencies are what can differ. An absent channel has NaN."""
    with np.errstate(invalid="ignore"):
        return np.diff(x).std(2) / x.std(2) * rate / (2 * np.pi) if rate else x.mean(2)


def class_table(sites: Sequence[SiteData], targets: Sequence[Target]) -> Iterator[str]:
    """A line for each class, with its labels at each site."""

    def cell(count: int | None) -> str:
        return "some" if count is None else f"{count:,}"

    for target in _compared(sites, targets):
        yield f"Classes of {target.name!r} by site:"
        for name, counts in _by_class(sites, target).items():
            cells = (f"{site.name} {cell(counts.get(site.name, 0))}" for site in sites if site.profile)
            yield f"  {name}: {', '.join(cells) if len(sites) <= MAX_NAMED_SITES else counted(len(counts), 'site')}"


def differences(sites: Sequence[SiteData], targets: Sequence[Target], spec: InputSpec) -> Iterator[Difference]:
    for target in _compared(sites, targets):
        yield from _class_differences(_by_class(sites, target))
    yield from _far_levels([site for site in sites if site.profile and site.profile.levels], spec)


def _compared(sites: Sequence[SiteData], targets: Sequence[Target]) -> list[Target]:
    named = sum(bool(site.profile) for site in sites)
    return [target for target in targets if named > 1 and target.classes and not is_finding(target)]


def _by_class(sites: Sequence[SiteData], target: Target) -> dict[str, dict[str, int | None]]:
    found: dict[str, dict[str, int | None]] = {spelling_key(name): {} for name in target.classes}
    for site in sites:
        for name, count in site.profile.classes.get(target.name, {}).items() if site.profile else ():
            found.get(spelling_key(name), {})[site.name] = count
    return {name: found[spelling_key(name)] for name in target.classes}


def _class_differences(by_class: dict[str, dict[str, int | None]]) -> Iterator[Difference]:
    """Two names that one site uses side by side are two classes."""
    pairs = itertools.combinations(by_class, 2) if len(by_class) <= MAX_COMPARED_CLASSES else ()
    alike = [(one, other) for one, other in pairs if by_class[one].keys().isdisjoint(by_class[other])]
    alike = [(one, other) for one, other in alike if _are_alike(one, other)]
    if alike:
        named = listed((" and ".join(f"{name!r} ({listed(by_class[name], 3)})" for name in pair) for pair in alike), 10)
        renaming = ", ".join(f"{other!r}: {one!r}" for one, other in alike[:10])
        evidence = f"These may be one class under two names: {named}."
        yield Difference("similar_classes", None, evidence, f"If so, set data.classes: {{{renaming}}}.")
    twins = {name for pair in alike for name in pair}
    lone = [f"{name!r} ({listed(at)})" for name, at in by_class.items() if len(at) == 1 and name not in twins]
    if lone and len({site for at in by_class.values() for site in at}) > 1:
        evidence = (
            f"One site alone has labels of {listed(lone, 10)}, so a head may learn the site in place of the class."
        )
        fix = "Label it at another site too. If it has another name there, set data.classes."
        yield Difference("class_at_one_site", None, evidence, fix)


def _are_alike(one: str, other: str) -> bool:
    """`grade 1` and `grade 2` are not."""
    one, other = ("".join(filter(str.isalnum, name.casefold())) for name in (one, other))
    same_numbers = [*filter(str.isdecimal, one)] == [*filter(str.isdecimal, other)]
    return same_numbers and difflib.SequenceMatcher(None, one, other).ratio() >= MIN_SIMILARITY


def _far_levels(sites: Sequence[SiteData], spec: InputSpec) -> Iterator[Difference]:
    """From the median site. Of two sites, the smaller is named."""
    far: dict[str, list[str]] = {}
    for channel in spec.channels:
        largest_first = sorted(sites, key=lambda site: -site.train.count)
        levels = {s.name: s.profile.levels[channel] for s in largest_first if s.profile and channel in s.profile.levels}
        usual = list(levels.values())[: None if len(levels) > 2 else 1]
        mean, std = (median([getattr(level, key) for level in usual] or [0]) for key in ("mean", "std"))
        for name, own in levels.items():
            if abs(own.mean - mean) > max(FAR_DEVIATIONS * max(own.std, std), FAR_SHARE * max(own.mean, mean)):
                far.setdefault(name, []).append(f"{channel} {own.mean:.2g} against {mean:.2g}")
    what, causes = (
        ("frequency in Hz", "its channels, sampling rate and filters")
        if spec.rate
        else ("brightness", "its data.range")
    )
    for name, channels in far.items():
        evidence = f"The samples of {name} lie far from the other sites', in mean {what}: {listed(channels, 4)}."
        fix = f"Check {causes}. If its device just differs, it may do best with its personal model."
        yield Difference("site_statistics", name, evidence, fix)
