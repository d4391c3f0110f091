"""What a source's paths hold: raw files to decode, or a prepared folder."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from jepaflow.configs.data import DataConfig, SourceConfig, is_url
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.text import listed
from jepaflow.models.inputs import InputSpec
from jepaflow.tasks.data.cache.dataset import MARKER, Dataset, is_prepared, open_dataset
from jepaflow.tasks.data.cache.hashing import name_of
from jepaflow.tasks.data.cache.packs import Surveyed, survey_files
from jepaflow.tasks.data.files.arrivals import StillArriving, is_fresh, is_temporary, parts_of, unfinished_files
from jepaflow.tasks.data.files.excluding import without_excluded
from jepaflow.tasks.data.files.listing import File, as_text, list_files, suffix_of
from jepaflow.tasks.data.files.named import NAMED
from jepaflow.tasks.data.files.urls import with_local_paths
from jepaflow.tasks.data.labels.label_files import labels_of
from jepaflow.tasks.data.modality import Modality

MIRRORS = "mirrors"
SURVEY_FORMAT = 2


@dataclass(frozen=True)
class RawSource:
    """`labelled_only` are the files of a second folder. `others` hold no samples, but may be tables.

    `unfinished` files are still being written. In an `unattended` run, so are fresh ones that cannot be read.
    """

    config: SourceConfig
    files: list[Surveyed]
    labelled_only: list[Surveyed]
    others: list[File]
    unreadable: dict[File, str]
    unfinished: frozenset[File]
    unattended: bool

    @cached_property
    def unfinished_paths(self) -> frozenset[Path]:
        return frozenset(file.path for file in self.unfinished)

    def after_failures(self, failed: dict[File, str], modality: Modality) -> "RawSource":
        """The source without some more files that could not be read."""
        failed = self.unreadable | failed
        fresh = {file for file in failed if self.unattended and is_fresh(parts_of(file, modality))}
        source = replace(
            self,
            files=[item for item in self.files if item.file not in failed],
            labelled_only=[item for item in self.labelled_only if item.file not in failed],
            unreadable={file: why for file, why in failed.items() if file not in fresh},
            unfinished=self.unfinished | fresh,
        )
        if self.unattended and source.unfinished and not source.files and not source.unreadable:
            names = listed(sorted(file.name for file in source.unfinished))
            raise StillArriving(f"{listed(paths_of(self.config))}: every file is still being written ({names}).")
        return source


def paths_of(config: SourceConfig) -> tuple[str, ...]:
    return (config.source,) if isinstance(config.source, str) else config.source or ()


def list_source(
    source: str, modality: Modality, named: Path, prefix: str = "", exclude: Sequence[str] = ()
) -> tuple[list[File], list[File]]:
    """The files that hold samples, and the others. A file that is named outright is always tried."""
    if source in NAMED:
        if modality.sample != "image":
            raise InputError(f"{source} is a set of images. Give recordings with --data, or choose another preset.")
        return [File(NAMED[source](named), source)], []
    everything = list_files(Path(source), prefix)
    if everything and Path(source).is_dir() and not (everything := without_excluded(everything, exclude)):
        raise InputError(f"{source}: data.exclude ({listed(exclude)}) leaves none of its files. Narrow it.")
    files = modality.select(everything)
    if not files and Path(source).is_file():
        return everything, []
    if not files:
        endings = sorted({suffix_of(file.path) or "no extension" for file in everything})
        found = f"only files with {listed(endings, 8)}" if endings else "no files at all"
        raise InputError(
            f"{source}: no {modality.file}s can be read from it: it has {found}. Check the path, and that the "
            "preset suits the data (`images` for images, `signals` for recordings)."
        )
    chosen = {file.path for file in files}
    return files, [file for file in everything if file.path not in chosen]


def survey_source(
    config: SourceConfig, modality: Modality, cache: Path, settle_seconds: float | None = None
) -> RawSource:
    """With `settle_seconds`, files that are still being written are left out."""
    config = with_local_paths(config, cache / MIRRORS)
    paths, labels = paths_of(config), labels_of(config)
    list_path = partial(list_source, modality=modality, named=cache / "named", exclude=config.exclude)
    prefixes = {path: _prefix(path, paths) if len(paths) > 1 else "" for path in paths}
    listings = {path: list_path(path, prefix=prefix) for path, prefix in prefixes.items()}
    others = [file for _, beside in listings.values() for file in beside]
    folder = labels.path if labels and Path(labels.path).is_dir() else None
    if folder in paths:  # the second folder is the source itself
        config, folder = config.model_copy(update={"labels": "folders"}), None
    elif folder:
        listings[folder] = list_path(folder, prefix=_prefix(folder, paths))

    unfinished = {file for file in others if is_temporary(file)}
    if settle_seconds is not None:
        given = [file for path, (files, _) in listings.items() if path not in NAMED for file in files]
        unfinished |= unfinished_files(config, given, others, modality, settle_seconds)
    readable, unreadable = {}, dict[File, str]()
    for path, (files, _) in listings.items():
        memo = cache / "surveys" / f"{name_of(modality.sample, path, SURVEY_FORMAT)}.json"
        readable[path], failed = survey_files([file for file in files if file not in unfinished], modality, memo)
        unreadable |= failed
    second = readable.pop(folder) if folder else []
    apart = {item.file.path for item in second}  # the second folder may lie inside the source
    surveyed = [item for items in readable.values() for item in items if item.file.path not in apart]
    if second and not surveyed and not unreadable:  # and be all of it
        surveyed, second = [item for items in readable.values() for item in items], []
        config = config.model_copy(update={"labels": "folders"})
    source = RawSource(config, surveyed, second, others, unreadable, frozenset(unfinished), settle_seconds is not None)
    return source.after_failures({}, modality)


def _prefix(path: str, beside: Sequence[str]) -> str:
    """The folders that tell one of several paths from the others."""
    if path in NAMED:
        return ""
    folder = Path(path).absolute()
    above = os.path.commonpath([Path(other).absolute().parent for other in (path, *beside) if other not in NAMED])
    parts = (folder if folder.is_dir() else folder.parent).relative_to(above).parts
    return "".join(f"{as_text(part)}/" for part in parts)


def pointer_of(source: SourceConfig, data: DataConfig, spec: InputSpec | None, cache: Path) -> Path:
    """The file that names the folder last prepared from this source with these settings."""
    where = source.model_dump(mode="json", include=SourceConfig.model_fields.keys() - {"classes"})
    how = data.model_dump(mode="json", include={"kind", "image_size", "channels", "signals", "resize", "tile"})
    resized = [spec.resize.model_dump()] if spec and spec.resize else []
    resized += [spec.model_dump(include={"tile", "range"})] if spec and (spec.tile or spec.range) else []
    return cache / "sources" / name_of(where, how, spec and spec.shape, *resized)


def already_prepared(source: SourceConfig, pointer: Path, cache: Path) -> tuple[Dataset, str] | None:
    """The prepared folder that stands for a source, with a note: the source is one, or its files are gone."""
    if any(map(is_url, paths_of(source))):
        return None
    paths = [Path(path) for path in paths_of(source) if path not in NAMED]
    folders = [folder for path in paths for folder in _prepared_within(path)]
    if folders:
        if len(folders) > 1 or len(paths_of(source)) > 1:
            raise InputError(f"data.source: give one prepared folder and nothing else. Found {listed(folders, 10)}.")
        if source.labels != "auto" or source.group is not None:
            note = "A prepared folder keeps its own labels and groups; those in the config were not used"
            return open_dataset(folders[0]), note
        return open_dataset(folders[0]), f"Cache: read from the prepared folder {folders[0]}"
    missing = [path for path in paths if not path.exists()]
    if missing and len(missing) == len(paths) and pointer.exists():
        folder = cache / "prepared" / pointer.read_text()
        if is_prepared(folder):
            return open_dataset(folder), f"Cache: {listed(missing)} is gone, so its prepared copy is used ({folder})"
    return None


def _prepared_within(path: Path) -> Sequence[Path]:
    """A prepared folder itself, or those in a whole cache."""
    if not path.is_dir():
        return []
    markers = (marker for above in ("", "prepared/*/", "v*/prepared/*/") for marker in path.glob(above + MARKER))
    return sorted(marker.parent for marker in markers if not marker.parent.name.startswith(".partial"))
