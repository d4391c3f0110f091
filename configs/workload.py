"""Config: what makes a config a workload, for `jepaflow check` and `jepaflow sweep`."""

from pathlib import Path

from pydantic import Field, PositiveFloat, PositiveInt

from jepaflow.configs.section import Section

WORKLOADS = {path.stem: path for path in sorted((Path(__file__).parent / "workloads").glob("*.yaml"))}


class WorkloadConfig(Section):
    target: float | None = Field(None, description="The validation score to reach within `train.steps`.")
    seconds: PositiveFloat | None = Field(None, description="A trial also ends after this much training time.")
    evaluations: PositiveInt = Field(10, description="How often a trial is scored, besides before its first step.")
    network: str | None = Field(
        None,
        pattern=r"^(mlp|cnn|.+\.py)$",
        description="Train a classifier, not `model.objective`: `mlp`, `cnn`, or a `.py` file with `build_network`.",
    )
    dropout: float | None = Field(None, ge=0, lt=1, description="A classifier's dropout rate; by default its own.")
    label_smoothing: float = Field(0.0, ge=0, lt=1, description="A classifier's, under a built-in optimizer.")
