"""Whether a config's files have changed, told without decoding them."""

from pathlib import Path

from jepaflow.configs.data import SourceConfig
from jepaflow.configs.own_code import own_code_files
from jepaflow.configs.schema import Config
from jepaflow.tasks.data.dataset import FORMAT
from jepaflow.tasks.data.hashing import digest_of, name_of
from jepaflow.tasks.data.label_files import record_label_files, shared_label_files
from jepaflow.tasks.data.modality import Modality, modality_of
from jepaflow.tasks.data.sources import already_prepared, paths_of, pointer_of, survey_source


def fingerprint_files(config: Config, cache: Path) -> str | None:
    """Follows the names and contents of samples, labels and groups, but for files that are still being written.

    A file is read once, and then known by its size and times. Raises StillArriving as an unattended run would.
    None if some site's data cannot be read from here.
    """
    sites = config.federation.named
    if any((site.node and config.runner.kind == "ray") or not paths_of(site) for site in sites.values()):
        return None
    cache, modality = cache.absolute() / f"v{FORMAT}", modality_of(config.data.kind, config.data)
    sources = [source for source in (config.data, *sites.values()) if paths_of(source)]
    return name_of([_of_source(source, config, modality, cache) for source in sources])


def fingerprint_code(config: Config) -> str:
    """Follows the user's own Python files that the config names."""
    return name_of([digest_of(path) for path in own_code_files(config)])


def _of_source(source: SourceConfig, config: Config, modality: Modality, cache: Path) -> str:
    if prepared := already_prepared(source, pointer_of(source, config.data, None, cache), cache):
        return name_of(prepared[0].description.model_dump_json(), prepared[0].table)
    raw = survey_source(source, modality, cache, config.data.settle_seconds)
    surveyed = raw.files + raw.labelled_only
    tables = shared_label_files(source, (item.file for item in surveyed), raw.others)
    tables += [path for path in record_label_files(source) if path not in raw.unfinished_paths]
    return name_of(
        [(item.file.name, item.digest) for item in surveyed],
        sorted(file.name for file in raw.unreadable),
        [(path.name, digest_of(path)) for path in tables if path.is_file()],
    )
