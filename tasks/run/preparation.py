"""Preparing a run's data: here if the coordinator can read it, and otherwise at the sites."""

from collections.abc import Mapping, Sequence

import numpy as np

from jepaflow.configs.federation import FederationConfig
from jepaflow.configs.schema import Config
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.text import listed
from jepaflow.configs.support.workspace import Workspace
from jepaflow.models.channel_groups import all_channels, with_channels
from jepaflow.models.inputs import InputSpec, ValueRange
from jepaflow.tasks.data.at_site import PreparedSite, PrepareRequest
from jepaflow.tasks.data.cache.hashing import name_of
from jepaflow.tasks.data.files.arrivals import StillArriving
from jepaflow.tasks.data.images.ranges import depth_warnings, level_warnings, merged
from jepaflow.tasks.data.labels.targets import merge_targets
from jepaflow.tasks.data.modality import modality_of
from jepaflow.tasks.data.notes import summary_notes
from jepaflow.tasks.data.partition import GROUP_PREFIX, normalised
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.data.prepared import HoldoutRule, PreparedData, Selection, Target
from jepaflow.tasks.run.executor import Executor, TooFewAnswers, ask_each

NOT_MEASURED = ("few-label probes", "kNN probes", "the raw baseline", "pictures of samples and of their neighbours")
SKIPPED = f"Skipped, since the samples stay at the sites: {'; '.join(NOT_MEASURED)}"


def stays_at_sites(config: Config) -> bool:
    pinned = any(site.node for site in config.federation.named.values())
    return config.runner.kind == "remote" or (config.runner.kind == "ray" and pinned)


def prepare_run(
    config: Config,
    executor: Executor,
    *,
    spec: InputSpec | None = None,
    rule: HoldoutRule | None = None,
    unattended: bool = False,
) -> PreparedData:
    """As `prepare_data`, wherever the data lies."""
    if stays_at_sites(config):
        return _prepare_at_sites(config, executor, spec, rule, unattended)
    if keyed := [name for name, site in config.federation.named.items() if site.key and not site.source]:
        raise InputError(f"federation.sites: {keyed[0]} has a key and no source. Set `runner: remote`, or add one.")
    return prepare_data(config, Workspace.current().cache, spec=spec, rule=rule, unattended=unattended)


def _prepare_at_sites(
    config: Config, executor: Executor, spec: InputSpec | None, rule: HoldoutRule | None, unattended: bool
) -> PreparedData:
    """What `prepare_data` gives for the same named sites, from their sums and counts alone."""
    requests = {
        name: PrepareRequest(
            site=name,
            seed=config.seed,
            data=config.data.at(site),
            spec=spec,
            rule=rule,
            unattended=unattended,
        )
        for name, site in config.federation.named.items()
    }
    found = _ask(executor, requests)
    targets = merge_targets(each.targets for each in found.values())
    spans = {name: each.spec.range for name, each in found.items()}
    span = merged(list(spans.values()), by_type=any(each.deep and not each.spec.range for each in found.values()))
    again: dict[str, dict[str, object]] = {
        name: {"targets": targets} for name in found if _numbering(found[name].targets) != _numbering(targets)
    }
    for name, own in spans.items():
        if own and not own.stated and own != span:  # the same value must mean the same at every site
            again[name] = again.get(name, {}) | {"spec": found[name].spec.model_copy(update={"range": span})}
    channels = all_channels([each.spec.channels for each in found.values()])
    for name, each in found.items():
        if each.spec.kind == "signal" and each.spec.channels != channels:  # it lacks some that others have
            again[name] = again.get(name, {}) | {"spec": with_channels(each.spec, channels)}
    found |= _ask(executor, {name: requests[name].model_copy(update=changes) for name, changes in again.items()})
    spec = spec if spec and rule else _shared_spec(found, span)
    rule = rule or min((each.rule for each in found.values()), key=_groups_first)
    sites = tuple(each.site for each in found.values())
    notes = [*summary_notes(sites, targets, spec, rule, modality_of(spec.kind, config.data).sample, config), SKIPPED]
    levels = {name: np.array(each.sums) / max(1, each.site.train.count) for name, each in found.items() if each.sums}
    notes += [*depth_warnings({name: each.spec.range for name, each in found.items()}), *level_warnings(levels, None)]
    if silent := [site.name for site in sites if 0 < site.holdout.count < site.fewest]:
        notes.append(f"Too few samples are held out at {listed(silent)} for sums over them to leave the site")
    return PreparedData(
        fingerprint=name_of({name: each.fingerprint for name, each in found.items()}),
        # Of a site that runs release 0.1.0, any change counts as one of both.
        samples_fingerprint=name_of(
            {name: each.samples_fingerprint or each.fingerprint for name, each in found.items()}
        ),
        labels_fingerprint=name_of({name: each.labels_fingerprint or each.fingerprint for name, each in found.items()}),
        spec=spec,
        sites=sites,
        reference=_reference(config, spec, rule),
        targets=targets,
        holdout_rule=rule,
        cache_bytes=0,
        notes=tuple(notes),
        readable=False,
    )


def _ask(executor: Executor, requests: Mapping[str, PrepareRequest]) -> dict[str, PreparedSite]:
    try:
        return dict(zip(requests, ask_each(executor, "prepare", requests, PreparedSite), strict=True))
    except TooFewAnswers as error:
        if all(failure.evidence.startswith(StillArriving.__name__) for failure in error.failures.values()):
            raise StillArriving(f"Files are still being written at {listed(error.failures)}.") from None
        if all(failure.reason not in ("crash", "hang") for failure in error.failures.values()):
            raise InputError(f"{error}.") from None
        raise


def _numbering(targets: Sequence[Target]) -> list[tuple[str, tuple[str, ...]]]:
    return [(target.name, target.classes) for target in targets]


def _groups_first(rule: HoldoutRule) -> tuple[bool, str]:
    return not rule.key.startswith(GROUP_PREFIX), rule.key


def _shared_spec(found: Mapping[str, PreparedSite], span: ValueRange | None) -> InputSpec:
    specs = {each.spec.model_copy(update={"range": span}): name for name, each in found.items()}
    if len(specs) > 1:
        shapes = listed(f"{list(spec.shape)} at {name}" for spec, name in specs.items())
        raise InputError(f"The sites' samples differ in shape: {shapes}. Set data.image_size and data.channels.")
    (spec,) = specs
    if spec.mean:
        return spec
    samples = sum(each.site.train.count for each in found.values())
    return normalised(spec, [np.array([each.sums for each in found.values()]).sum(0)[None] / samples])


def _reference(config: Config, spec: InputSpec, rule: HoldoutRule) -> Selection | None:
    """A coordinator that has samples of its own, such as public ones, screens updates on them."""
    if not config.data.source:
        return None
    alone = config.model_copy(update={"federation": FederationConfig(screening=config.federation.screening)})
    return prepare_data(alone, Workspace.current().cache, spec=spec, rule=rule).reference
