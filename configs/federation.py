"""Config: the sites, where their work runs, and how their updates become one model."""

import math
import operator
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt, model_validator

from jepaflow.configs.data import SourceConfig
from jepaflow.configs.section import Section
from jepaflow.configs.sharding import check_url

MAX_SITES = 10_000
MIN_SECURE_SITES = 3
KEY_PREFIX = "ed25519-"
# What turns a model's own `federation` into one for reading other data here.
ONE_SITE = {"sites": 1, "partition": "iid", "aggregator": "fedavg", "mixing": False, "secure": False}


def _public_key(text: str) -> str:
    if not re.fullmatch(KEY_PREFIX + "[0-9a-f]{64}", text):
        raise ValueError(f"a public key is {KEY_PREFIX} and 64 hexadecimal digits. Copy it whole")
    return text


PublicKey = Annotated[str, AfterValidator(_public_key)]


def at_least(share: float, sites: int) -> int:
    return math.ceil(round(share * sites, 9))  # 0.07 × 100 is a hair over 7


class ScreeningConfig(Section):
    enabled: bool = Field(
        True, description="Screen updates, and roll back harmful rounds. Unreadable ones never count."
    )
    updates: bool | None = Field(
        None,
        exclude_if=lambda updates: updates is None,
        description="Screen each site's update; by default, unless `secure` hides it.",
    )
    reference_samples: int = Field(256, ge=0, description="Training samples that the coordinator tries updates on.")


class SiteConfig(SourceConfig):
    """A named site. A remote one has only its `key`: the rest is in its own config."""

    key: PublicKey | None = Field(None, description="With `runner: remote`: the public key that `site init` printed.")
    node: str | None = Field(
        None,
        min_length=1,
        description="With `runner: ray`: the node that holds the site's data, by host name, address or `site` label. "
        "The coordinator never reads its `source`.",
    )
    gpus: float | None = Field(None, ge=0, description="With `runner: ray`: its GPUs; by default `runner.gpus`.")


class FederationConfig(Section):
    sites: (
        Annotated[int, Field(ge=1, le=MAX_SITES)]
        | Annotated[dict[str, SiteConfig], Field(min_length=1, max_length=MAX_SITES)]
    ) = Field(1, description="How many sites to simulate, or named sites with their own `source`, `labels`, `group`.")
    partition: Literal["iid", "dirichlet", "by_class"] = Field("iid", description="How simulated sites share the data.")
    alpha: PositiveFloat = Field(0.5, description="The Dirichlet concentration: smaller is more skewed.")
    rounds: PositiveInt = Field(25, description="Rounds. Each ends in a checkpoint.")
    fraction: float = Field(1.0, gt=0, le=1, description="The share of the sites that is drawn for each round.")
    aggregator: str = Field(
        "fedavg", description="`fedavg`, `median`, `trimmed_mean`, `multi_krum` or `module:attribute`."
    )
    tolerate: int = Field(1, ge=0, description="The number of bad sites that a robust aggregator withstands.")
    mixing: bool = Field(False, description="Nearest-neighbour mixing before a robust aggregator, for skewed sites.")
    server_optimizer: Literal["sgd", "nesterov", "adam"] = Field("sgd", description="What applies the aggregate.")
    server_lr: PositiveFloat | None = Field(None, description="Its learning rate; by default the optimizer's own.")
    server_momentum: float = Field(0.7, ge=0, lt=1, description="Nesterov's momentum, or Adam's β₁.")
    proximal: float = Field(0.0, ge=0, description="FedProx's μ: the pull towards the round's global weights.")
    compression: Literal["none", "int8", "topk"] = Field("none", description="How updates are shrunk.")
    topk: float = Field(0.2, gt=0, le=1, description="The share of an update's entries that `topk` sends.")
    screening: ScreeningConfig = ScreeningConfig()
    quorum: float = Field(0.5, gt=0, le=1, description="The share of a round's sites whose updates must be accepted.")
    deadline: PositiveFloat | None = Field(
        None, description="Seconds that a site has for a round; by default, set from how long its peers take."
    )
    retries: int = Field(1, ge=0, description="Further attempts in a round for a site that died or hung.")
    workers: PositiveInt | None = Field(None, description="Sites that train at once; by default they fill the cores.")
    secure: bool = Field(
        False,
        exclude_if=operator.not_,
        description="Secure aggregation: the coordinator sees only totals over all remote sites.",
    )
    alone: bool = Field(
        False,
        exclude_if=operator.not_,
        description="Also train a model at each site alone, to compare. `adapt` always does.",
    )

    @model_validator(mode="after")
    def _totals_are_enough(self) -> Self:
        if not self.secure:
            return self
        if self.site_count < MIN_SECURE_SITES:
            raise ValueError(
                f"secure: takes {MIN_SECURE_SITES} sites or more, or each could subtract its own part. Add sites"
            )
        single = {
            "screening.updates": self.screening.updates,
            "aggregator": self.aggregator != "fedavg",
            "compression": self.compression != "none",
            "fraction": self.fraction < 1,
        }
        for key in (key for key, wanted in single.items() if wanted):
            raise ValueError(
                f"{key}: {operator.attrgetter(key)(self)} cannot work with federation.secure, which shows only the "
                "total over all sites. Remove one of the two"
            )
        return self

    @property
    def needed_share(self) -> float:
        """Of the sites that are asked. Masks cancel only in the total over all."""
        return 1.0 if self.secure else self.quorum

    @property
    def site_count(self) -> int:
        return self.sites if isinstance(self.sites, int) else len(self.sites)

    @property
    def named(self) -> dict[str, SiteConfig]:
        return self.sites if isinstance(self.sites, dict) else {}

    def drawn(self, sites: int) -> int:
        """How many of so many sites train in each round."""
        return max(1, at_least(self.fraction, sites))

    @property
    def fewest_updates(self) -> int:
        """The fewest updates for which the aggregator keeps its guarantee."""
        robust = {"median": 2 * self.tolerate + 1, "trimmed_mean": 2 * self.tolerate + 1}
        return (robust | {"multi_krum": 2 * self.tolerate + 3}).get(self.aggregator, 1)


# The keys that only one kind has.
OWN_KEYS = {"ray": ("address", "gpus"), "remote": ("store",)}


class RunnerConfig(Section):
    kind: Literal["local", "ray", "remote"] = Field(
        "local", description="`local` processes, a `ray` cluster or `remote` sites. `runner: ray` is short for it."
    )
    address: str | None = Field(
        None, min_length=1, description="The Ray cluster: `HOST:PORT` or `auto`. By default one is started on loopback."
    )
    gpus: float = Field(0.0, ge=0, description="GPUs that Ray reserves for each site or trial; may be a fraction.")
    store: str | None = Field(
        None, min_length=1, description="Remote sites: the bucket shared with them, such as `s3://bucket/study`."
    )
    patience: PositiveFloat = Field(
        120.0, description="Seconds after which a silent remote site, or a job that Ray cannot start, counts as down."
    )

    @model_validator(mode="before")
    @classmethod
    def _from_a_word(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return {"kind": given} if isinstance(given, str) else given
        # `--set runner.address=…` replaces the word `ray` with a mapping, and still means Ray.
        implied = [kind for kind, keys in OWN_KEYS.items() if any(given.get(key) for key in keys)]
        return {"kind": implied[0]} | given if implied else given

    @model_validator(mode="after")
    def _keys_fit_the_kind(self) -> Self:
        for kind, keys in OWN_KEYS.items():
            for key in keys:
                if getattr(self, key) and self.kind != kind:
                    raise ValueError(f"`{key}` is not for a {self.kind} runner. Remove it, or set runner.kind={kind}")
        check_url("store", self.store)
        return self
