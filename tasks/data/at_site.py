"""Preparing one site's data where it lies, for a coordinator that cannot read it."""

import importlib.metadata
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from jepaflow.configs.data import DataConfig, SourceConfig
from jepaflow.configs.federation import FederationConfig, SiteConfig
from jepaflow.configs.schema import Config
from jepaflow.configs.section import Value
from jepaflow.configs.support.retries import heartbeats
from jepaflow.configs.support.workspace import Workspace
from jepaflow.models.inputs import InputSpec
from jepaflow.tasks.data.cache.selections import Chosen, read_selection, write_selection
from jepaflow.tasks.data.labels.targets import NO_YES, is_finding, merge_targets, shared_labels
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.data.prepared import HoldoutRule, PreparedData, Selection, SiteData, Target
from jepaflow.tasks.data.site_profiles import with_profile


class PrepareRequest(Value):
    """`data` names the site's own source. With `targets`, those of all sites, its labels are numbered as they are.

    With a `nonce`, a secure site sends its sums masked.
    """

    site: str
    seed: int
    data: DataConfig
    spec: InputSpec | None = None
    rule: HoldoutRule | None = None
    targets: tuple[Target, ...] | None = None
    fewest: int = 1
    unattended: bool = False
    nonce: str | None = None


class OwnLabels(Value):
    """All of a site's labels, with the classes that it does not name to the coordinator. They never leave it."""

    labelled: Selection
    targets: tuple[Target, ...]


class PreparedSite(Value):
    """`sums` are of x and of x², by channel, over the training samples; there are none if `spec` needs none.

    `deep` samples have more than 8 bits. A secure site sends the digest of its `roster`, and its sums `masked`.
    """

    format: int = 1
    site: SiteData
    fingerprint: str
    samples_fingerprint: str = ""
    labels_fingerprint: str = ""
    spec: InputSpec
    sums: tuple[tuple[float, ...], ...]
    rule: HoldoutRule
    targets: tuple[Target, ...]
    deep: bool = Field(False, exclude_if=operator.not_)
    own: OwnLabels | None = Field(None, exclude_if=operator.not_)
    roster: str = Field("", exclude_if=operator.not_)
    masked: dict[str, tuple[Annotated[int, Field(ge=-(2**63), lt=2**63)], ...]] = Field({}, exclude_if=operator.not_)


def prepare_site(request: PrepareRequest, heartbeat: Callable[[], None]) -> PreparedSite:
    with heartbeats(heartbeat):
        return described(prepare_alone(request), request)


def prepare_alone(request: PrepareRequest) -> PreparedData:
    """The site's data, as a run with no other site has it."""
    source = SiteConfig(**{key: getattr(request.data, key) for key in SourceConfig.model_fields})
    config = Config(
        seed=request.seed,
        data=request.data.model_copy(update=dict(SourceConfig())),
        federation=FederationConfig(sites={request.site: source}),
    )
    return prepare_data(
        config, Workspace.current().cache, spec=request.spec, rule=request.rule, unattended=request.unattended
    )


def described(data: PreparedData, request: PrepareRequest) -> PreparedSite:
    (site,) = data.sites
    parts = {part: read_selection(getattr(site, part)) for part in ("train", "holdout", "labelled")}
    own = tuple(
        filter(None, (_without_rare_classes(target, parts["labelled"], request.fewest) for target in data.targets))
    )
    if sum(map(is_finding, data.targets)) > 1:  # a finding's name may come from a cell, as a class's does
        present = {target.name for target in data.targets if NO_YES[1] in target.classes}
        own = tuple(target for target in own if target.classes != NO_YES[:1] or target.name not in present)
    shared = own if request.targets is None else request.targets
    folder, everything = Path(site.train.path).parent, parts["labelled"]
    parts = {part: _relabelled(chosen, data.targets, own, shared) for part, chosen in parts.items()}
    parts["labelled"] = parts["labelled"][~np.isnan(parts["labelled"].labels).all(1)]
    selections = {part: write_selection(chosen, folder) for part, chosen in parts.items()}
    layout = parts["train"].dataset.description.layout
    spec = data.spec if request.spec and request.spec.mean else layout.spec
    told = SiteData(name=site.name, fewest=request.fewest, release=importlib.metadata.version("jepaflow"), **selections)
    return PreparedSite(
        site=with_profile(told, shared, data.spec),
        own=_own_labels(everything, data.targets, shared, folder) if own != data.targets else None,
        fingerprint=data.fingerprint,
        samples_fingerprint=data.samples_fingerprint,
        labels_fingerprint=data.labels_fingerprint,
        spec=spec,
        sums=() if spec.mean else parts["train"].column("moments").sum(0).tolist(),
        rule=data.holdout_rule,
        targets=own,
        deep=layout.dtype == "uint16",
    )


def _own_labels(labelled: Chosen, found: Sequence[Target], shared: Sequence[Target], folder: Path) -> OwnLabels:
    kinds = {target.name: target.kind for target in found}
    targets = merge_targets([[each for each in shared if kinds.get(each.name, each.kind) == each.kind], found])
    return OwnLabels(labelled=write_selection(_relabelled(labelled, found, found, targets), folder), targets=targets)


def _without_rare_classes(target: Target, labelled: Chosen, fewest: int) -> Target | None:
    """Without the classes that few samples have, or only one group: such a class may be a patient's name."""
    if fewest == 1:
        return target
    values, groups = labelled.labels[:, labelled.targets.index(target.name)], labelled.column("group")
    if target.kind == "regression":
        return target if target.labelled >= fewest else None
    members = {name: groups[values == place] for place, name in enumerate(target.classes)}
    counts = {name: len(found) for name, found in members.items() if len(found) >= fewest and len(set(found)) > 1}
    return target.model_copy(update={"classes": tuple(counts), "labelled": sum(counts.values())}) if counts else None


def _relabelled(chosen: Chosen, found: Sequence[Target], own: Sequence[Target], shared: Sequence[Target]) -> Chosen:
    """By way of `own`, so that a class that the site does not name stays unlabelled when another site names it."""
    labels, names = chosen.labels, chosen.targets
    for old, new in ((found, own), (own, shared)):
        kept = [target for target in old if (target.name, target.kind) in {(each.name, each.kind) for each in new}]
        labels = shared_labels(labels[:, [names.index(target.name) for target in kept]], kept, new)
        names = tuple(target.name for target in new)
    return replace(chosen, labels=labels, targets=names)
