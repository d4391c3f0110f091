"""Preparing a run's data: here if the coordinator can read it, and otherwise at the sites."""

import importlib.metadata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch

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
from jepaflow.tasks.data.labels.targets import merge_targets, spelled_as
from jepaflow.tasks.data.modality import modality_of
from jepaflow.tasks.data.notes import summary_notes
from jepaflow.tasks.data.partition import GROUP_PREFIX, normalised
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.data.prepared import HoldoutRule, PreparedData, Selection, SiteData, SiteProfile, Target
from jepaflow.tasks.run.executor import Executor, SiteFailure, TooFewAnswers, answers, outcomes_of
from jepaflow.tasks.run.masking import new_nonce, unmasked_total

NOT_MEASURED = ("few-label probes", "kNN probes", "the raw baseline", "pictures of samples and of their neighbours")
SKIPPED = f"Skipped, since the samples stay at the sites: {'; '.join(NOT_MEASURED)}"
SECURE = (
    "Secure aggregation: only totals over all sites are seen, so single updates are not screened, and there is no "
    "recoverability"
)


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
    secure = config.federation.secure
    found = _ask(executor, requests, config.federation.needed_share if config.runner.kind == "remote" else 1.0)
    if secure:
        _check_secure(found)
    targets = merge_targets(each.targets for each in found.values())
    spans = {name: each.spec.range for name, each in found.items()}
    span = merged(list(spans.values()), by_type=any(each.deep and not each.spec.range for each in found.values()))
    again: dict[str, dict[str, object]] = {
        name: {"targets": spelled}
        for name, each in found.items()
        if _numbering(spelled := spelled_as(targets, each.targets)) != _numbering(each.targets)
    }
    for name, own in spans.items():
        if own and not own.stated and own != span:  # the same value must mean the same at every site
            again[name] = again.get(name, {}) | {"spec": found[name].spec.model_copy(update={"range": span})}
    channels = all_channels([each.spec.channels for each in found.values()])
    for name, each in found.items():
        if each.spec.kind == "signal" and each.spec.channels != channels:  # it lacks some that others have
            again[name] = again.get(name, {}) | {"spec": with_channels(each.spec, channels)}
    if secure and not all(each.spec.mean for each in found.values()):
        nonce = new_nonce()
        again = {name: again.get(name, {}) | {"nonce": nonce} for name in found}
    found |= _ask(executor, {name: requests[name].model_copy(update=changes) for name, changes in again.items()})
    spec = spec if spec and rule else _shared_spec(found, span)
    rule = rule or min((each.rule for each in found.values()), key=_groups_first)
    sites = tuple(_site(name, found.get(name), secure) for name in requests)
    notes = [*summary_notes(sites, targets, spec, rule, modality_of(spec.kind, config.data).sample, config), SKIPPED]
    levels = {name: np.array(each.sums) / max(1, each.site.train.count) for name, each in found.items() if each.sums}
    notes += [*depth_warnings({name: each.spec.range for name, each in found.items()}), *level_warnings(levels, None)]
    notes += _site_warnings(sites) if config.runner.kind == "remote" else []
    notes += [SECURE] * secure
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


def _ask(executor: Executor, requests: Mapping[str, PrepareRequest], quorum: float = 1.0) -> dict[str, PreparedSite]:
    """Sites that do not answer at all are left out, if the share `quorum` does. One that has an error never is."""
    outcomes = outcomes_of(executor, "prepare", requests, PreparedSite)
    silent = all(each.reason == "hang" for each in outcomes.values() if isinstance(each, SiteFailure))
    try:
        return {each.site.name: each for each in answers("prepare", outcomes, quorum if silent else 1.0)}
    except TooFewAnswers as error:
        if all(failure.evidence.startswith(StillArriving.__name__) for failure in error.failures.values()):
            raise StillArriving(f"Files are still being written at {listed(error.failures)}.") from None
        if all(failure.reason not in ("crash", "hang") for failure in error.failures.values()):
            raise InputError(f"{error}.") from None
        raise


def _site(name: str, prepared: PreparedSite | None, secure: bool) -> SiteData:
    """An absent site keeps its place, which seeds the others' batches."""
    if prepared is None:
        nothing = Selection(path="", count=0, groups=0)
        return SiteData(name=name, train=nothing, holdout=nothing, labelled=nothing, absent=True)
    named = SiteProfile(classes={target.name: dict.fromkeys(target.classes) for target in prepared.targets})
    return prepared.site.model_copy(update={"profile": prepared.site.profile or named, "secure": secure})


def _site_warnings(sites: Sequence[SiteData]) -> Iterator[str]:
    if absent := [site.name for site in sites if site.absent]:
        yield f"Warning: no answer came from {listed(absent)}. The other sites make a quorum, so the run goes on"
    ours, releases = importlib.metadata.version("jepaflow"), defaultdict(list)
    for site in (site for site in sites if not site.absent and site.release != ours):
        releases[site.release].append(site.name)
    for release, names in releases.items():
        lacking = "" if release else " That release has no cross-validated heads, and is sent no model."
        yield (
            f"Warning: the coordinator runs jepaflow {ours}, and {listed(names)} {release or '0.1.0'}.{lacking} "
            "Install one release everywhere"
        )


def _check_secure(found: Mapping[str, PreparedSite]) -> None:
    rosters = defaultdict(list)
    for name, each in found.items():
        rosters[each.roster].append(name)
    if len(rosters) > 1:
        sides = " against ".join(map(listed, rosters.values()))
        raise InputError(
            f"federation.secure: the sites pin different keys in secure.peers ({sides}). "
            "Have each compare its list with the peer keys that the others' `jepaflow site check` prints."
        )
    if few := [name for name, each in found.items() if each.site.holdout.count < each.site.fewest]:
        raise InputError(
            f"federation.secure: every site must add to every total, and {listed(few)} hold out fewer samples than "
            "their limits.fewest_samples. Raise data.holdout."
        )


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
    if any(each.masked for each in found.values()):
        parts = ({name: torch.tensor(words) for name, words in each.masked.items()} for each in found.values())
        total = unmasked_total(parts)["sums"].numpy().reshape(2, -1)
    else:
        total = np.array([each.sums for each in found.values()]).sum(0)
    return normalised(spec, [total[None] / samples])


def _reference(config: Config, spec: InputSpec, rule: HoldoutRule) -> Selection | None:
    """A coordinator that has samples of its own, such as public ones, screens updates on them."""
    if not config.data.source:
        return None
    alone = config.model_copy(update={"federation": FederationConfig(screening=config.federation.screening)})
    return prepare_data(alone, Workspace.current().cache, spec=spec, rule=rule).reference
