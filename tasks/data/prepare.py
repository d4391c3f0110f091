"""The data stage: a config's sources become selections of the cache, one set for each site."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from jepaflow.configs.data import DataConfig, SourceConfig
from jepaflow.configs.schema import Config
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.files import write_atomically
from jepaflow.configs.support.text import listed
from jepaflow.models.inputs import InputSpec, ValueRange
from jepaflow.tasks.data.cache.assemble import assemble
from jepaflow.tasks.data.cache.dataset import FORMAT, Dataset
from jepaflow.tasks.data.cache.hashing import name_of
from jepaflow.tasks.data.cache.selections import Chosen, write_selection
from jepaflow.tasks.data.files.excluding import mask_warnings
from jepaflow.tasks.data.files.sources import RawSource, already_prepared, paths_of, pointer_of, survey_source
from jepaflow.tasks.data.images.modality import as_configured
from jepaflow.tasks.data.images.ranges import depth_warnings, level_warnings, merged, range_notes, with_range
from jepaflow.tasks.data.images.sources import ranges_of_sites
from jepaflow.tasks.data.images.survey import Survey
from jepaflow.tasks.data.labels.targets import merge_targets, renamed, shared_labels, spelling_key
from jepaflow.tasks.data.modality import Modality, modality_of
from jepaflow.tasks.data.notes import summary_notes, unreadable_error
from jepaflow.tasks.data.partition import GROUP_PREFIX, assign_sites, held_out, normalised
from jepaflow.tasks.data.prepared import HoldoutRule, PreparedData, Selection, SiteData, Target
from jepaflow.tasks.data.site_profiles import with_profile

COORDINATOR = ""  # the name that `data.source` has among the named sites' sources
DROPPED_EXAMPLES = 2  # for each reason


def prepare_data(
    config: Config,
    cache: Path,
    *,
    spec: InputSpec | None = None,
    rule: HoldoutRule | None = None,
    unattended: bool = False,
) -> PreparedData:
    """With `spec` and `rule`, those of a stored model, the samples are sized, normalised and split as its were.

    Without `rule`, `spec` is only where training starts: the config's way of cutting and reading images is added to it.
    An `unattended` run leaves files that are still being written for next time, and may raise StillArriving.
    """
    cache, training = cache.absolute() / f"v{FORMAT}", spec is None
    modality = modality_of(spec.kind if spec else config.data.kind, config.data)
    given = spec = as_configured(spec, config.data) if spec and spec.kind == "image" and not rule else spec
    sources = _sources(config)
    datasets, notes, span = _datasets(sources, config.data, modality, spec, cache, unattended, not rule)
    spec = spec.model_copy(update={"range": span}) if spec and not rule else spec
    owners = [name for name in datasets if name != COORDINATOR] or [COORDINATOR]
    descriptions = [datasets[name].description for name in owners]
    key = min((one.grouping for one in descriptions), key=lambda text: (not text.startswith(GROUP_PREFIX), text))
    if rule and rule.key.startswith(GROUP_PREFIX) and not key.startswith(GROUP_PREFIX):
        notes.append(f"The model was split by {rule.key}, and this data has no groups: set data.group if they overlap")
    rule = rule or HoldoutRule(key=key, share=config.data.holdout)
    names = {name: config.data.at(source).classes for name, source in sources.items()}
    own = {name: renamed(dataset.description.targets, names[name]) for name, dataset in datasets.items()}
    targets = merge_targets(own.values())
    notes += _naming_notes([each.description.targets for each in datasets.values()], names.values(), targets)
    everything = {name: _everything(dataset, rule, own[name], targets) for name, dataset in datasets.items()}
    usable = {name: chosen[chosen.column("dropped") == 0] for name, chosen in everything.items()}
    trained = {name: _trained_on(chosen, config) for name, chosen in usable.items()}
    if training and not any(trained[name].any() for name in owners):
        raise InputError(
            f"data.holdout: every distinct {modality.sample} is held out, and none is left to train on. "
            "Add data, lower data.holdout, or check that data.group gives more than one group."
        )
    spec = spec or descriptions[0].layout.spec.model_copy(update={"range": span})
    if not spec.mean:
        spec = normalised(spec, [usable[name][trained[name]].column("moments") for name in owners])
    if spec.kind == "image":
        notes += level_warnings({name: usable[name].column("moments").mean(0) for name in owners}, given)

    folder = cache / "selections"
    if owners == [COORDINATOR]:
        sites = _simulated_sites(usable[COORDINATOR], trained[COORDINATOR], targets, config, folder)
    else:
        sites = [_site(name, usable[name], trained[name], folder) for name in owners]
    labels = np.concatenate([usable[name].labels for name in owners])
    counts = np.count_nonzero(~np.isnan(labels), axis=0).tolist()
    targets = tuple(t.model_copy(update={"labelled": n}) for t, n in zip(targets, counts, strict=True) if n)
    if config.federation.named:
        sites = [with_profile(site, targets, spec) for site in sites]
    reference = usable[COORDINATOR][trained[COORDINATOR]] if COORDINATOR in usable else None
    return PreparedData(
        fingerprint=_fingerprint({name: usable[name] for name in owners}, targets, rule),
        samples_fingerprint=name_of({name: _samples_fingerprint(usable[name]) for name in owners}),
        labels_fingerprint=name_of({name: _labels_fingerprint(usable[name], targets) for name in owners}),
        spec=spec,
        sites=tuple(sites),
        reference=reference and _reference(reference, config, folder),
        targets=targets,
        holdout_rule=rule,
        cache_bytes=sum({dataset.folder: dataset.size for dataset in datasets.values()}.values()),
        notes=(notes[0], *summary_notes(sites, targets, spec, rule, modality.sample, config), *notes[1:]),
        records=tuple(
            record.model_copy(update={"name": f"{name}/{record.name}" if name else record.name})
            for name in owners
            for record in datasets[name].description.records
        ),
        dropped=_dropped_examples([everything[name] for name in owners], folder),
    )


def _sources(config: Config) -> dict[str, SourceConfig]:
    named = config.federation.sites if isinstance(config.federation.sites, dict) else {}
    for name, source in named.items():
        if not name or not paths_of(source):
            raise InputError(f"federation.sites: the site {name!r} needs a name and a `source`.")
    if not named and not paths_of(config.data):
        raise InputError("data.source: no data was given. Pass --data PATH, or set data.source.")
    return {**named, COORDINATOR: config.data} if paths_of(config.data) else dict(named)


def _datasets(
    sources: dict[str, SourceConfig],
    config: DataConfig,
    modality: Modality,
    spec: InputSpec | None,
    cache: Path,
    unattended: bool,
    training: bool,
) -> tuple[dict[str, Dataset], list[str], ValueRange | None]:
    """Every source's prepared folder, all with samples of one shape; notes, of which the first is that shape; and the
    value range for the model."""
    own_ranges = {name: source.range for name, source in sources.items() if name != COORDINATOR}
    sources = {name: config.at(source) for name, source in sources.items()}
    pointers = {name: pointer_of(source, config, spec, cache) for name, source in sources.items()}
    ready: dict[str, tuple[Dataset, list[str]]] = {}
    for name, source in sources.items():
        pointer = pointers[name] if pointers[name].exists() else pointer_of(source, config, None, cache)
        if found := already_prepared(source, pointer, cache):
            ready[name] = found[0], [found[1]]
    settle = config.settle_seconds if unattended else None
    raw = {
        name: survey_source(source, modality, cache, settle) for name, source in sources.items() if name not in ready
    }
    headers = [item.header for source in raw.values() for item in source.files]
    if raw and not headers:
        unreadable = {file: why for source in raw.values() for file, why in source.unreadable.items()}
        raise unreadable_error(unreadable, modality, skippable=False)
    fixed = spec or next((dataset.description.layout.spec for dataset, _ in ready.values()), None)
    layout = modality.layout(headers, fixed and fixed.model_copy(update={"mean": (), "std": ()}))
    for name, (dataset, _) in ready.items():
        _check_fits(dataset, layout.spec, config.at(sources[name]), stored_model=spec is not None)
    images = {name: _surveys(source) for name, source in raw.items() if layout.spec.kind == "image"}
    of_sites = {name: (own_ranges.get(name), list(files.values())) for name, files in images.items()}
    span, spans = ranges_of_sites(config.range, of_sites, fixed, training=training) if images else (None, {})
    for name, surveyed in raw.items():
        own = with_range(layout, spans[name], own=bool(sources[name].range)) if images else layout
        dataset, cache_notes = assemble(surveyed, modality, own, config, cache)
        if images:
            masks = mask_warnings([item.file for item in (*surveyed.files, *surveyed.labelled_only)])
            cache_notes = [*range_notes(spans[name], images[name]), *masks, *cache_notes]
        ready[name] = dataset, cache_notes
        pointers[name].parent.mkdir(exist_ok=True)
        write_atomically(pointers[name], dataset.folder.name)
    notes = [modality.describe(next(iter(ready.values()))[0].description.layout, headers)]
    for name in sources:
        dataset, cache_notes = ready[name]
        notes += [f"{name}: {note}" if name else note for note in (*dataset.description.notes, *cache_notes)]
    notes += depth_warnings({name: each for name, each in spans.items() if name != COORDINATOR})
    if not raw:
        span = (spec.range if spec else None) or merged(
            [each.description.layout.spec.range for each, _ in ready.values()]
        )
    return {name: ready[name][0] for name in sources}, notes, span


def _surveys(source: RawSource) -> dict[str, Survey]:
    found = ((item.file.name, Survey(*item.header)) for item in source.files)
    return {name: survey for name, survey in found if survey.images}


def _check_fits(dataset: Dataset, wanted: InputSpec, config: DataConfig, *, stored_model: bool) -> None:
    found = dataset.description.layout.spec
    fits = (found.kind, found.shape, found.rate) == (wanted.kind, wanted.shape, wanted.rate)
    if fits and found.rate and found.channels != wanted.channels:
        raise InputError(f"{dataset.folder}: was prepared with other channels than this run's. Give the raw files.")
    if not stored_model:
        fits &= found.kind == config.kind
        fits &= config.image_size in ("auto", found.size[0]) and config.channels in ("auto", len(found.channels))
    if not fits:
        raise InputError(
            f"{dataset.folder}: was prepared as {found.kind}s of shape {list(found.shape)}, which is not what this "
            "run needs. Match data.kind, data.image_size and data.channels to it, or give the raw files."
        )
    wanted = wanted if stored_model or found.kind != "image" else as_configured(wanted, config)
    if (found.resize, found.tile) != (wanted.resize, wanted.tile):
        raise InputError(f"{dataset.folder}: its images were not cropped as this model needs. Give the raw files.")
    if config.range and found.range and found.range.bounds != config.range:
        raise InputError(f"{dataset.folder}: was prepared with another range than data.range. Give the raw files.")


def _naming_notes(
    found: Sequence[Sequence[Target]], renamings: Iterable[Mapping[str, str]], targets: Sequence[Target]
) -> list[str]:
    classes = {name for body in found for target in body for name in target.classes}
    given, present = {old for each in renamings for old in each}, {*map(spelling_key, classes)}
    unused = sorted(old for old in given if spelling_key(old) not in present)
    joined = classes.difference(*(target.classes for target in targets))
    return [
        *[f"Labels: these classes are renamed, or taken for other spellings: {listed(sorted(joined))}"] * bool(joined),
        *[f"Labels: data.classes renames {listed(unused)}, which no sample here has"] * bool(unused),
    ]


def _everything(dataset: Dataset, rule: HoldoutRule, own: Sequence[Target], targets: Sequence[Target]) -> Chosen:
    table, names = dataset.table, tuple(target.name for target in targets)
    labels = shared_labels(table["labels"], own, targets)
    return Chosen(dataset, np.arange(len(table)), held_out(table, rule), labels, names)


def _trained_on(chosen: Chosen, config: Config) -> np.ndarray:
    trained = chosen.column("trainable") & ~chosen.held_out
    rows = np.random.default_rng([config.seed, 1]).permutation(np.flatnonzero(trained))
    trained[rows[max(1, round(config.data.subset_frac * len(rows))) :]] = False
    return trained


def _site(name: str, chosen: Chosen, trained: np.ndarray, folder: Path) -> SiteData:
    return SiteData(
        name=name,
        train=write_selection(chosen[trained], folder),
        holdout=write_selection(chosen[chosen.held_out & chosen.column("trainable")], folder),
        labelled=write_selection(chosen[~np.isnan(chosen.labels).all(1)], folder),
    )


def _simulated_sites(
    chosen: Chosen, trained: np.ndarray, targets: Sequence[Target], config: Config, folder: Path
) -> list[SiteData]:
    place = next((place for place, target in enumerate(targets) if target.classes), None)
    classes = np.full(len(trained), np.nan) if place is None else chosen.labels[:, place]
    sides = 2 * chosen.held_out + chosen.column("trainable")
    site_of = assign_sites(chosen.column("group"), sides, classes, config.federation, config.seed)
    ends = np.cumsum(np.bincount(site_of, minlength=config.federation.site_count))
    shares = np.split(np.argsort(site_of, kind="stable"), ends[:-1])
    return [_site(f"site-{index}", chosen[rows], trained[rows], folder) for index, rows in enumerate(shares)]


def _reference(trained: Chosen, config: Config, folder: Path) -> Selection | None:
    rows = np.random.default_rng([config.seed, 2]).permutation(len(trained.rows))
    rows = np.sort(rows[: config.federation.screening.reference_samples])
    return write_selection(trained[rows], folder) if len(rows) else None


def _dropped_examples(bodies: Sequence[Chosen], folder: Path) -> Selection | None:
    for chosen in bodies:
        reasons = chosen.column("dropped")
        if reasons.any():
            rows = [np.flatnonzero(reasons == reason)[:DROPPED_EXAMPLES] for reason in np.unique(reasons[reasons > 0])]
            return write_selection(chosen[np.concatenate(rows)], folder)
    return None


def _fingerprint(bodies: dict[str, Chosen], targets: Sequence[Target], rule: HoldoutRule) -> str:
    contents = {
        name: name_of(*map(chosen.column, ("id", "group", "trainable")), chosen.held_out, np.nan_to_num(chosen.labels))
        + name_of(np.isnan(chosen.labels))
        for name, chosen in bodies.items()
    }
    return name_of(contents, [target.model_dump() for target in targets], rule.share)


def _samples_fingerprint(chosen: Chosen) -> str:
    trainable = chosen[chosen.column("trainable")]
    return name_of(trainable.column("id"), trainable.column("group"))


def _labels_fingerprint(chosen: Chosen, targets: Sequence[Target]) -> str:
    labelled, names = chosen[~np.isnan(chosen.labels).all(1)], [(target.name, target.classes) for target in targets]
    return name_of(labelled.column("id"), np.nan_to_num(labelled.labels), np.isnan(labelled.labels), names)
