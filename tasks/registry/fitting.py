"""Planning a fit: a run with no rounds, which puts new heads on a registered model's encoder."""

import time
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

from jepaflow.configs.federation import ONE_SITE
from jepaflow.configs.loading import Overrides, load_config, parse_overrides
from jepaflow.configs.schema import Config
from jepaflow.configs.support.errors import InputError
from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.evaluation.head_sums import FOLDS
from jepaflow.tasks.evaluation.head_validation import declared_first, labelled_pool
from jepaflow.tasks.evaluation.protocol import MIN_LABELS
from jepaflow.tasks.evaluation.seen import without_seen
from jepaflow.tasks.registry.card import StoredModel
from jepaflow.tasks.registry.initial_weights import InitialWeights
from jepaflow.tasks.registry.versions import REGISTERED, load_model, pinned
from jepaflow.tasks.run.description import Run, StartingPoint
from jepaflow.tasks.training.environment import current_environment
from jepaflow.tasks.verification.champion import FILTER_KEYS, with_filters

# What made the encoder and its split, by section. A fit takes these from the model, and the rest from its user.
OWN_SECTIONS = ("seed", "model", "views", "adapt", "train", "finetune", "spectral")
OWN_DATA_KEYS = ("kind", "image_size", "channels", "holdout")
# Within those sections, these only say where a fit computes and what it may serve.
FREE_KEYS = {"adapt": ("embedding",), "train": ("device", "threads", "ranks")}
# How the model's run was started and whom it told is no business of a later fit.
AFRESH: dict[str, Any] = {
    "adapt.embedding": "auto",
    "train": {"device": "auto", "ranks": 1},
    "tracking.run_name": None,
    "registry.promote": True,
    "notify.webhook": None,
    "schedule": None,
    "inject": [],
}
HERE: dict[str, Any] = {"federation": ONE_SITE, "runner": "local"}


@dataclass(frozen=True)
class FitBase:
    """The model at `uri`, and the `config` of a fit on it."""

    uri: str
    model: StoredModel
    config: Config


def requested_fit(model: str, source: list[tuple[str, Any]], overrides: Overrides) -> tuple[str, Config]:
    """The pinned model, and its config with the user's changes. `source` sets `data.source`, if any data was given."""
    uri = (
        pinned(model) if REGISTERED.fullmatch(model) else str(Path(model).resolve()) if Path(model).is_dir() else model
    )
    card = load_model(uri).card
    if not card.journal_head:
        raise InputError(
            f"{model}: is not a registered model, and a fit adds a version to one. "
            f"Train with --set model.init={model} first."
        )
    named = {"registry.name": parts[1]} if (parts := REGISTERED.fullmatch(uri)) else {}
    base = fit_config(card.config, load_config(card.config, AFRESH | named))
    if source:
        base = load_config(base, HERE if base.federation.named or base.runner.kind != "local" else {})
        if load_config(base, source).data.source != base.data.source:  # its tables say nothing of other data
            source = [*source, ("data", {"labels": "auto", "group": None})]
    given = load_config(base, [*source, *parse_overrides(overrides)])
    keys = (
        *OWN_SECTIONS,
        "verification.finetuned",
        *(f"data.{key}" for key in OWN_DATA_KEYS),
        *(f"data.signals.{key}" for key in FILTER_KEYS),
    )
    for key in (key for key in keys if attrgetter(key)(given) != attrgetter(key)(fit_config(base, given))):
        raise InputError(
            f"--set {key}: is fixed by the model, as a fit trains no encoder. Use `jepaflow run` for that."
        )
    return uri, given


def fit_config(model: Config, given: Config) -> Config:
    sections = {name: getattr(model, name) for name in OWN_SECTIONS}
    for name, keys in FREE_KEYS.items():
        sections[name] = sections[name].model_copy(update={key: getattr(getattr(given, name), key) for key in keys})
    sections["verification"] = given.verification.model_copy(update={"finetuned": model.verification.finetuned})
    if model.verification.finetuned:  # only that embedding was trained, so a choice by those labels would favour it
        sections["adapt"] = model.adapt
    data = {key: getattr(model.data, key) for key in OWN_DATA_KEYS}
    data["signals"] = with_filters(given.data.signals, model.data.signals)
    return given.model_copy(update=sections | {"data": given.data.model_copy(update=data), "inject": ()})


def load_base(uri: str, given: Config) -> FitBase:
    model = load_model(uri)
    return FitBase(uri, model, fit_config(model.card.config, given))


def plan_fit(base: FitBase, data: PreparedData, preface: str | None) -> tuple[Run, InitialWeights]:
    config, model = base.config, base.model
    data = without_seen(data, model.seen)
    if not has_enough_labels(data, config):
        also = f", and {MIN_LABELS} more held out for a fine-tuned encoder" if config.verification.finetuned else ""
        most = max((target.labelled for target in data.targets), default=0)
        raise InputError(
            f"data.labels: a head takes {MIN_LABELS} labels in {FOLDS} groups, with two different values{also}. "
            f"The data has {most or 'none'}. Set data.labels to a table; `jepaflow suggest` writes one to fill in."
        )
    run = Run(
        started=time.time(),
        config=config,
        data=data,
        environment=current_environment(config, 1),
        active=tuple(range(len(data.sites))),
        local_steps=0,
        parameters=sum(each.numel() for each in model.objective.parameters() if each.requires_grad),
        starting_point=StartingPoint(source=base.uri),
        preface=preface,
    )
    return run, InitialWeights(data, model.objective.weights(), model.seen)


def has_enough_labels(data: PreparedData, config: Config) -> bool:
    if data.readable:
        return bool(labelled_pool(data, config.verification)[1])
    return any(target.labelled >= MIN_LABELS for target in declared_first(data, config.verification))
