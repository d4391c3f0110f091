"""The keys of a run's config that a site takes from the coordinator: numbers, switches and built-in names."""

import functools
import operator
import typing
from collections.abc import Collection, Iterator
from typing import Any

from pydantic import BaseModel, ValidationError

from jepaflow.configs.adapt import AdaptConfig
from jepaflow.configs.evaluation import SpectralConfig
from jepaflow.configs.explain import explain
from jepaflow.configs.model import ModelConfig, ViewsConfig
from jepaflow.configs.schema import Config
from jepaflow.configs.site import SiteSettings
from jepaflow.configs.training import TrainConfig
from jepaflow.models.encoders.registry import ENCODERS
from jepaflow.models.objectives.registry import OBJECTIVES
from jepaflow.tasks.remote.protocol import Settings
from jepaflow.tasks.training.optimizers.base import OPTIMIZERS

# `hf` builds whatever network a description names, and no description is sent: only `adapt` gets by without one.
NAMES: dict[str, Collection[str]] = {
    "model.objective": OBJECTIVES.keys(),
    "model.encoder": ENCODERS.keys(),
    "train.optimizer": OPTIMIZERS.keys(),
}


class Refusal(Exception):
    """Why a site will not do as it was asked. The text goes back to the coordinator, so it holds nothing private."""


def _takes_text(annotation: Any) -> bool:
    return annotation in (str, Any) or any(map(_takes_text, typing.get_args(annotation)))


def _numbers(name: str, section: type[BaseModel], but: Collection[str] = ()) -> Iterator[str]:
    """A section's keys that take no free text."""
    fields = section.model_fields.items()
    return (f"{name}.{key}" for key, field in fields if key not in but and not _takes_text(field.annotation))


SENSOR_VIEWS = ("nearby", "sensor_dropout", "motion")
KEYS = (
    "seed",
    *NAMES,
    *_numbers("views", ViewsConfig, but=SENSOR_VIEWS),
    *_numbers("model", ModelConfig),
    *_numbers("train", TrainConfig, but=("ranks", "threads")),
    *_numbers("spectral", SpectralConfig),
    "spectral.attributes",  # only compared with the names of the site's labels
    *(f"data.{key}" for key in ("kind", "image_size", "channels", "holdout", "subset_frac", "settle_seconds")),
    *(f"data.signals.{key}" for key in ("rate", "window", "stride", "ecg_band", "ppg_band")),
    *(f"federation.{key}" for key in ("rounds", "proximal", "compression", "topk")),
    *(f"sharding.{key}" for key in ("strategy", "shards", "parity")),
)


# Sent only for a run on a frozen model, which a site of 0.1.0 could not do, and would refuse for these keys.
FROZEN_KEYS = ("model.frozen", *_numbers("adapt", AdaptConfig))
# Sent only when set, for the same reason.
OPTIONAL_KEYS = (
    *("data.range", "data.resize", "data.tile", "data.classes"),
    *(f"views.{key}" for key in SENSOR_VIEWS),
    # The names among these are only compared with those of the site's channels.
    *(f"data.signals.{key}" for key in ("channels", "bands", "incomplete", "defects")),
)


def settings_of(config: Config) -> Settings:
    given = (key for key in OPTIONAL_KEYS if operator.attrgetter(key)(config) != operator.attrgetter(key)(Config()))
    keys = (*KEYS, *given, *(FROZEN_KEYS if config.model.frozen else ()))
    return {key: operator.attrgetter(key)(config) for key in keys}


def check_settings(settings: Settings) -> None:
    for key, value in settings.items():
        if key not in KEYS + FROZEN_KEYS + OPTIONAL_KEYS:
            raise Refusal(f"{key!r:.80} is not a setting that a site takes. Do both ends run the same jepaflow?")
        if key in NAMES and not (isinstance(value, str) and value in NAMES[key]):
            raise Refusal(f"{key}: a remote site runs only these, which are built in: {', '.join(sorted(NAMES[key]))}")
    if settings.get("model.encoder") == "hf" and settings.get("model.objective") != "adapt":
        raise Refusal("model.encoder: a remote site runs a published model only frozen, as the preset `adapt` does")


def config_at_site(settings: Settings, site: SiteSettings) -> Config:
    """The coordinator's settings, once checked, with the site's own data and hardware."""
    check_settings(settings)
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        *sections, last = key.split(".")
        functools.reduce(lambda node, name: node.setdefault(name, {}), sections, tree)[last] = value
    try:
        config = Config.model_validate(tree)
    except ValidationError as error:
        raise Refusal(explain(error)) from None
    if config.data.kind != site.data.kind:
        raise Refusal(f"data.kind: the run is for {config.data.kind}s, and the site's config says {site.data.kind}s")
    signals = config.data.signals.model_copy(update={key: value for key, value in site.data.signals if value})
    data = config.data.model_copy(
        update=dict(site.data)
        | {
            "signals": signals,
            "range": site.data.range or config.data.range,
            "classes": config.data.classes | site.data.classes,
        }
    )
    return config.model_copy(update={"data": data, "train": config.train.model_copy(update=dict(site.train))})
