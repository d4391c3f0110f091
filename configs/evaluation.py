"""Config: what the gate measures, and the spectral evaluation and objective."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from jepaflow.configs.section import Section


class VerificationConfig(Section):
    target: str | None = Field(
        None, description="The label that decides the gate and the champion; by default the first."
    )
    labels_per_class: PositiveInt = Field(5, description="Labels a class in the few-label probe.")
    max_samples: int = Field(10_000, ge=100, description="The most samples that a probe is fitted or scored on.")
    every: PositiveInt = Field(5, description="Rounds between evaluations on the held-out data during training.")
    finetuned: bool = Field(
        False,
        exclude_if=lambda finetuned: not finetuned,
        description="Labels have trained the encoder, so only held-out labels are scored. A run fills it in.",
    )


# The length of DDPM's chain (Ho et al., 2020). Timesteps count from 0, as in diffusers.
TIMESTEPS = 1000
MAX_TIMESTEPS = 50

Timestep = Annotated[int, Field(ge=0, lt=TIMESTEPS)]


class SpectralConfig(Section):
    schedule: Literal["linear", "cosine"] = Field("linear", description="How noise grows over timesteps 0 to 999.")
    timesteps: tuple[Timestep, ...] = Field(
        (100, 300), max_length=MAX_TIMESTEPS, description="Where recoverability is measured, besides clean input."
    )
    attributes: tuple[str, ...] | None = Field(None, description="The labels to recover; by default all, [] for none.")
    max_samples: int = Field(
        3000, ge=10, description="The most held-out samples that a run's last spectra are taken on."
    )
    max_features: int = Field(512, ge=8, description="A wider embedding is folded to this width for those spectra.")
    outputs: PositiveInt = Field(32, description="K, the singular functions that the `spectral` objective learns.")
    train_timesteps: tuple[Timestep, Timestep] = Field((0, 600), description="The range that it draws each t from.")
    embed_timestep: Timestep = Field(300, description="The t at which it embeds clean samples and is verified.")
    chunk: PositiveInt = Field(256, description="Samples that it holds activations for; sets memory, not the result.")
    ridge: PositiveFloat = Field(1e-4, description="Its whitening's ridge, as a share of the features' mean variance.")

    @model_validator(mode="after")
    def _embeds_where_it_trains(self) -> Self:
        first, last = self.train_timesteps
        if first > last:
            raise ValueError("train_timesteps: the lower value comes first")
        if not first <= self.embed_timestep <= last:
            raise ValueError(
                f"embed_timestep ({self.embed_timestep}) is never trained on. Set it within train_timesteps, "
                f"{first} to {last}"
            )
        return self
