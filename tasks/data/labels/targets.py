"""Labels as numbers: classes in a natural order, and one class list for all sites."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.text import listed
from jepaflow.tasks.data.prepared import Target

# A finding is a yes/no label. In a cell, several stand between separators.
NO_YES = ("0", "1")
ANSWERS = {"0": False, "no": False, "false": False, "1": True, "yes": True, "true": True}
SEPARATOR = re.compile("[|;]")
NO_FINDING = "No Finding"
NOTHING_FOUND = re.compile(r"no[ _]findings?|none", re.IGNORECASE)


@dataclass(frozen=True)
class Column:
    """A label for each sample: float64, NaN where missing. With `classes`, a value is a place among them."""

    values: np.ndarray
    classes: tuple[str, ...] | None = None

    def target(self, name: str) -> Target:
        labelled = int(np.count_nonzero(~np.isnan(self.values)))
        if self.classes is None:
            return Target(name=name, kind="regression", labelled=labelled)
        return Target(name=name, kind="classification", classes=self.classes, labelled=labelled)


def says_yes(name: str) -> bool | None:
    """None for a class that is neither a yes nor a no."""
    return ANSWERS.get(name.casefold())


def is_yes_no(classes: Sequence[str]) -> bool:
    return [says_yes(name) for name in classes] == [False, True]


def in_natural_order(classes: Iterable[str]) -> tuple[str, ...]:
    """`2` comes before `10`."""

    def key(text: str) -> tuple[list[str], str]:
        return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", text.casefold())], text

    return tuple(sorted(set(classes), key=key))


def categories(texts: Sequence[str | None]) -> Column:
    classes = in_natural_order(text for text in texts if text is not None)
    places: dict[str | None, float] = {None: np.nan} | {text: place for place, text in enumerate(classes)}
    return Column(np.array([places[text] for text in texts], np.float64), classes)


def spelling_key(text: str) -> str:
    """The same for a class whatever its case, width, spaces or final stop. `a` and `A` stay apart."""
    plain = " ".join(unicodedata.normalize("NFKC", text).split())
    return plain if len(plain) == 1 else plain.casefold().removesuffix(".")


def one_spelling(counts: Counter[str]) -> dict[str, str]:
    """The commonest spelling of each class."""
    commonest: dict[str, str] = {}
    for text in sorted(counts, key=lambda text: (-counts[text], len(text), text)):
        commonest.setdefault(spelling_key(text), text)
    return {text: commonest[spelling_key(text)] for text in counts}


def spelled_as(shared: Sequence[Target], own: Sequence[Target]) -> tuple[Target, ...]:
    """The shared targets, with a site's own spelling of each class that it has."""
    spelling = {(target.name, spelling_key(name)): name for target in own for name in target.classes}

    def respelled(target: Target) -> tuple[str, ...]:
        return tuple(spelling.get((target.name, spelling_key(name)), name) for name in target.classes)

    return tuple(target.model_copy(update={"classes": respelled(target)}) for target in shared)


def renamed(targets: Sequence[Target], names: Mapping[str, str]) -> tuple[Target, ...]:
    """By `data.classes`. Each class keeps its place, so a name may now stand twice."""
    new = {spelling_key(old): name for old, name in names.items()}
    return tuple(
        target.model_copy(update={"classes": tuple(new.get(spelling_key(name), name) for name in target.classes)})
        for target in targets
    )


def respelled_note(spelling: dict[str, str], where: str) -> list[str]:
    joined = sorted(text for text, name in spelling.items() if name != text)
    return [f"Labels: in {where}, these are taken for other spellings of a class: {listed(joined)}"] * bool(joined)


def recoded(values: np.ndarray, old: Sequence[str], new: Sequence[str]) -> np.ndarray:
    places = {text: place for place, text in enumerate(new)}
    lookup = np.array([*(places.get(text, np.nan) for text in old), np.nan], np.float64)
    return lookup[np.nan_to_num(values, nan=-1).astype(np.int64)]


def without_unused_classes(column: Column) -> Column:
    if column.classes is None:
        return column
    used = tuple(column.classes[int(place)] for place in np.unique(column.values[~np.isnan(column.values)]))
    return Column(recoded(column.values, column.classes, used), used)


def merge_targets(bodies: Iterable[Sequence[Target]]) -> tuple[Target, ...]:
    """A class keeps its first spelling. Where a site's classes are another's findings, as if no cell there listed two,
    they become findings too."""
    merged: dict[str, Target] = {}
    bodies = list(bodies)
    findings = {target.name for body in bodies for target in body if is_finding(target)}
    for target in (target for body in bodies for target in body):
        known = merged.get(target.name, target.model_copy(update={"labelled": 0}))
        if known.kind != target.kind:
            raise InputError(
                f"labels: {target.name!r} holds classes at one site and measurements at another. "
                f"Say which it is in each site's labels.kinds."
            )
        classes = in_natural_order({spelling_key(n): n for n in reversed(known.classes + target.classes)}.values())
        merged[target.name] = known.model_copy(
            update={"classes": classes, "labelled": known.labelled + target.labelled}
        )
    for body in bodies:
        elsewhere = findings - {target.name for target in body}
        for target in (target for target in body if _may_name_findings(target) and elsewhere & {*target.classes}):
            for name in (name for name in target.classes if not NOTHING_FOUND.fullmatch(name)):
                known = merged.setdefault(name, Target(name=name, kind="classification", classes=NO_YES, labelled=0))
                if is_finding(known) and name not in {each.name for each in body}:
                    merged[name] = known.model_copy(
                        update={"classes": NO_YES, "labelled": known.labelled + target.labelled}
                    )
            merged[target.name] = merged.pop(target.name)  # last, so that it does not decide the gate
    return tuple(merged.values())


def is_finding(target: Target) -> bool:
    return bool(target.classes) and {*target.classes} <= {*NO_YES}


def _may_name_findings(target: Target) -> bool:
    """A site of release 0.1.0 takes a cell that lists several for a class."""
    return not is_finding(target) and not any(map(SEPARATOR.search, target.classes))


def shared_labels(labels: np.ndarray, own: Sequence[Target], shared: Sequence[Target]) -> np.ndarray:
    """One site's labels [n, len(own)] as [n, len(shared)], with the shared classes."""
    result, names = np.full((len(labels), len(shared)), np.nan), [target.name for target in shared]
    for values, target in zip(labels.T, own, strict=True):
        place = names.index(target.name)
        old, new = ([*map(spelling_key, each.classes)] for each in (target, shared[place]))
        result[:, place] = recoded(values, old, new) if target.classes else values
    lacking = {target.name for target in shared if target.classes == NO_YES} - {target.name for target in own}
    for values, target in zip(labels.T, own, strict=True):
        for name in lacking.intersection(target.classes) if _may_name_findings(target) else ():
            result[:, names.index(name)] = np.where(np.isnan(values), np.nan, values == target.classes.index(name))
    return result
