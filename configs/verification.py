"""Config: what the gate measures."""

from pydantic import Field, PositiveInt

from jepaflow.configs.section import Section


class VerificationConfig(Section):
    target: str | None = Field(None, description="The label that the gate's probe predicts; by default the first.")
    labels_per_class: PositiveInt = Field(5, description="Labels a class in the gate's few-label probe.")
    max_samples: int = Field(10_000, ge=100, description="The most samples that a probe is fitted or scored on.")
    every: PositiveInt = Field(5, description="Rounds between evaluations on the held-out data during training.")
