"""The notes that say how the data was normalised, split and shared out."""

from collections.abc import Sequence

from jepaflow.configs.schema import Config
from jepaflow.configs.support.text import counted, listed
from jepaflow.models.inputs import InputSpec
from jepaflow.tasks.data.prepared import HoldoutRule, SiteData, Target
from jepaflow.tasks.data.split import GROUP_PREFIX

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
    return notes + _site_notes(sites, targets, config)


def _site_notes(sites: Sequence[SiteData], targets: Sequence[Target], config: Config) -> list[str]:
    if len(sites) == 1:
        return []
    how = config.federation.partition if isinstance(config.federation.sites, int) else "named"
    note = f"Sites ({how}): {listed((f'{site.name} {site.train.count:,}' for site in sites), 8)}"
    if how == "dirichlet" and not any(target.classes for target in targets):
        note += "; without class labels they differ only in size"
    empty = [site.name for site in sites if site.train.count == 0]
    return [note, f"Nothing to train on at {listed(empty)}"] if empty else [note]
