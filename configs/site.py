"""A remote site's own config. Nothing in it is the coordinator's to change."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt, ValidationError, model_validator

from jepaflow.configs.data import SourceConfig
from jepaflow.configs.explain import explain
from jepaflow.configs.federation import MIN_SECURE_SITES, PublicKey
from jepaflow.configs.paths import anchor_paths
from jepaflow.configs.section import Encoding, Section
from jepaflow.configs.sharding import check_url
from jepaflow.configs.signals import Channels, Polarity, TimeColumn, TimeUnit
from jepaflow.configs.support.errors import LATER, InputError
from jepaflow.configs.training import DEVICES
from jepaflow.configs.yaml_reader import read_yaml

# A site's name is a folder in the bucket, and stands in its access policy.
SITE_NAME = r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}"
PEER_KEY_PREFIX = "x25519-"


def _site_name(name: str) -> str:
    if not re.fullmatch(SITE_NAME, name):
        raise ValueError("a site's name is up to 63 ASCII letters, digits, - and _")
    return name


def _peer_key(text: str) -> str:
    if not re.fullmatch(PEER_KEY_PREFIX + "[0-9a-f]{64}", text):
        raise ValueError(
            f"a peer key is {PEER_KEY_PREFIX} and 64 hexadecimal digits. That site's `site check` prints it"
        )
    return text


class SiteSignals(Section):
    channels: Channels = None
    ecg: str | tuple[str, ...] | None = None
    ppg: str | tuple[str, ...] | None = None
    polarity: Polarity = {}
    time: TimeColumn = None
    time_unit: TimeUnit = None
    csv_rate: PositiveFloat | None = None
    encoding: Encoding = None


class SiteSource(SourceConfig):
    """Each key means what it does in a run's `data`."""

    source: str | tuple[str, ...]
    kind: Literal["image", "signal"] = "image"
    signals: SiteSignals = SiteSignals()
    on_unreadable: Literal["error", "skip"] = "error"


class SiteTraining(Section):
    device: str = Field("auto", pattern=DEVICES)
    ranks: PositiveInt = 1


class Limits(Section):
    fewest_samples: int = Field(10, ge=1)
    model_megabytes: PositiveFloat = 4000
    seconds: PositiveFloat | None = None
    threads: PositiveInt | None = None


class SecureSettings(Section):
    """`peers` are all the other sites, each with its `peer_key`. `share` is what may leave this site unmasked."""

    peers: dict[Annotated[str, AfterValidator(_site_name)], Annotated[str, AfterValidator(_peer_key)]] = Field(
        min_length=MIN_SECURE_SITES - 1
    )
    required: bool = True
    share: tuple[Literal["statistics", "traces", "scores"], ...] = ()


class SiteSettings(Section):
    format: Literal[1] = 1
    name: Annotated[str, AfterValidator(_site_name)]
    store: str
    coordinator: PublicKey
    private_key: str
    data: SiteSource
    train: SiteTraining = SiteTraining()
    limits: Limits = Limits()
    frozen_models: tuple[Annotated[str, Field(pattern="^[0-9a-f]{64}$")], ...] = ()
    secure: SecureSettings | None = Field(None, exclude_if=lambda secure: secure is None)

    @model_validator(mode="after")
    def _store_is_a_url(self) -> Self:
        check_url("store", self.store)
        return self


def load_site(path: Path) -> SiteSettings:
    if not path.is_file():
        raise InputError(f"{path}: there is no such file. `jepaflow site init` writes one.")
    tree = read_yaml(path)
    if not isinstance(tree, dict):
        raise InputError(f"{path}: a site's config is a mapping of keys to values. `jepaflow site init` writes one.")
    if isinstance(tree.get("format"), int) and tree["format"] > SiteSettings.model_fields["format"].default:
        raise InputError(f"{path}: {LATER}.")
    return site_settings(tree, path.resolve().parent, f"{path}: ")


def site_settings(tree: dict[str, Any], folder: Path, origin: str = "") -> SiteSettings:
    """Paths are relative to `folder`. A section whose keys are all commented out is absent."""
    tree = {key: value for key, value in tree.items() if value is not None}
    anchor_paths(tree, folder)
    try:
        settings = SiteSettings.model_validate(tree)
    except ValidationError as error:
        raise InputError(origin + explain(error, SiteSettings)) from None
    return settings.model_copy(update={"private_key": str(folder / Path(settings.private_key).expanduser())})
