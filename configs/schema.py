"""A run's whole config. Every key has a default."""

from typing import Any, Self

from pydantic import Field, model_validator

from jepaflow.configs.adapt import AdaptConfig
from jepaflow.configs.data import DataConfig
from jepaflow.configs.evaluation import SpectralConfig, VerificationConfig
from jepaflow.configs.federation import FederationConfig, RunnerConfig
from jepaflow.configs.model import ModelConfig, ViewsConfig
from jepaflow.configs.schedule import NotifyConfig, ScheduleConfig
from jepaflow.configs.section import Section
from jepaflow.configs.sharding import ShardingConfig, check_url
from jepaflow.configs.support.credentials import key_with_credentials
from jepaflow.configs.training import FinetuneConfig, Injection, TrainConfig, WorkloadConfig


class TrackingConfig(Section):
    experiment: str | None = Field(None, min_length=1, description="The MLflow experiment; by default `name`.")
    run_name: str | None = Field(None, description="The MLflow run's name; by default `name`, the id and the verdict.")
    tags: dict[str, str | int | float | bool] = Field({}, description="Further MLflow tags.")
    artifacts: str | None = Field(
        None, description="Where a new experiment keeps models and reports, such as `s3://bucket/prefix`."
    )

    @model_validator(mode="after")
    def _artifacts_is_a_url(self) -> Self:
        check_url("artifacts", self.artifacts)
        return self


class RegistryConfig(Section):
    name: str | None = Field(None, min_length=1, description="The registered model; by default `name`.")
    promote: bool = Field(True, description="Let a model that passes take the `champion` alias.")


class Config(Section):
    name: str = Field("jepaflow", min_length=1, description="The default for the experiment and the registered model.")
    seed: int = Field(0, ge=0, description="Seeds the weights, the partition, the batches and the views.")
    data: DataConfig = DataConfig()
    views: ViewsConfig = ViewsConfig()
    model: ModelConfig = ModelConfig()
    adapt: AdaptConfig = AdaptConfig()
    train: TrainConfig = TrainConfig()
    finetune: FinetuneConfig = FinetuneConfig()
    federation: FederationConfig = FederationConfig()
    sharding: ShardingConfig = ShardingConfig()
    spectral: SpectralConfig = SpectralConfig()
    verification: VerificationConfig = VerificationConfig()
    tracking: TrackingConfig = TrackingConfig()
    registry: RegistryConfig = RegistryConfig()
    inject: tuple[Injection, ...] = Field((), description="Faults to inject.")
    schedule: ScheduleConfig | None = Field(None, description="When `jepaflow up` starts this config.")
    notify: NotifyConfig = NotifyConfig()
    runner: RunnerConfig = RunnerConfig()
    workload: WorkloadConfig = WorkloadConfig()
    gpu: dict[str, int | float | str | None] = Field(
        {},
        description="Dotted keys, and the values that they take in a run from scratch on CUDA. It is emptied by any "
        "later change of one of those keys, or of `model`, `views` or `train`, other than of `train.device`, "
        "`precision`, `ranks` or `threads`.",
    )

    @property
    def experiment(self) -> str:
        return self.tracking.experiment or self.name

    @property
    def model_name(self) -> str:
        return self.registry.name or self.name

    @model_validator(mode="before")
    @classmethod
    def _holds_no_credentials(cls, given: Any) -> Any:
        """A config is copied to MLflow, Prefect, the report and the model. First, since other errors quote values."""
        if key := key_with_credentials(given):
            raise ValueError(f"{key}: holds a password or token, and a config is logged. Keep it in the environment")
        return given

    @model_validator(mode="after")
    def _model_name_fits_a_uri(self) -> Self:
        if self.model_name == "." or self.model_name.startswith(".."):
            raise ValueError(f"registry.name: MLflow takes {self.model_name!r} for a path. Start it with a letter")
        if any(mark in self.model_name for mark in "/:@%#?"):
            raise ValueError(
                f"registry.name: {self.model_name!r} cannot stand in a model URI. Choose one without / : @ % # ?"
            )
        return self

    @model_validator(mode="after")
    def _aggregator_has_enough_sites(self) -> Self:
        federation = self.federation
        drawn = federation.drawn(federation.site_count)
        if drawn < federation.fewest_updates:
            raise ValueError(
                f"federation.aggregator: {federation.aggregator} needs {federation.fewest_updates} sites a round to "
                f"withstand {federation.tolerate} bad, and has {drawn}. Add sites, or lower federation.tolerate"
            )
        if federation.mixing and federation.aggregator == "fedavg":
            raise ValueError("federation.mixing: needs a robust aggregator. Set federation.aggregator, or turn it off")
        if federation.secure and self.runner.kind != "remote":
            raise ValueError("federation.secure: is for remote sites, which hold their own keys. Set runner.store")
        return self

    @model_validator(mode="after")
    def _injections_name_real_sites(self) -> Self:
        sites = self.federation.sites
        names = [f"site-{index}" for index in range(sites)] if isinstance(sites, int) else list(sites)
        for injection in self.inject:
            if injection.site not in (None, *range(len(names)), *names):
                raise ValueError(
                    f"inject: there is no site {injection.site!r}. Give a site's name, or 0 to {len(names) - 1}"
                )
        return self
