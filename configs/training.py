"""Config: the training loop, faults to inject into it, and the target that makes it a workload."""

from pathlib import Path
from typing import Literal

from pydantic import Field, JsonValue, NonNegativeInt, PositiveFloat, PositiveInt

from jepaflow.configs.section import Section

DEVICES = r"^(auto|cpu|mps|cuda(:\d+)?)$"


class TrainConfig(Section):
    steps: PositiveInt = Field(3000, description="Optimizer steps, counted over all sites.")
    epochs: PositiveFloat | None = Field(None, description="Passes over all sites' samples; replaces `steps` if set.")
    batch_size: int = Field(64, ge=2, description="Samples in a step, at one site.")
    optimizer: str = Field(
        "adamw",
        description="`adamw`, `nadamw`, `nesterov`, `muon`, `schedule_free_adamw`, or a submission's `.py` file.",
    )
    hyperparameters: dict[str, JsonValue] = Field({}, description="What a submission is handed as `hyperparameters`.")
    lr: float = Field(2e-3, ge=0, description="The peak learning rate.")
    weight_decay: float = Field(0.05, ge=0, description="On matrices and kernels only; decoupled, but for `nesterov`.")
    momentum: float | None = Field(None, gt=0, lt=1, description="Adam's β₁; by default 0.9, and 0.95 for `muon`.")
    beta2: float = Field(0.999, ge=0, lt=1, description="Adam's β₂.")
    warmup: float = Field(0.05, ge=0, le=1, description="The share of the run over which the learning rate rises.")
    final_lr_ratio: float = Field(0.01, ge=0, le=1, description="Where the cosine decay ends, as a share of `lr`.")
    clip: PositiveFloat | None = Field(3.0, description="The largest gradient norm; null for no clipping.")
    device: str = Field("auto", pattern=DEVICES, description="`auto`, `cpu`, `mps`, `cuda[:N]`.")
    precision: Literal["auto", "float32", "bfloat16"] = Field(
        "auto", description="`auto` is mixed bfloat16 where the device computes in it."
    )
    ranks: PositiveInt = Field(1, description="Processes or GPUs that share each of a site's batches.")
    threads: PositiveInt | None = Field(None, description="Threads a site; by default the cores are shared out.")


class FinetuneConfig(Section):
    steps: NonNegativeInt = Field(
        0,
        description="Supervised steps after pretraining, over all sites. Labels train the encoder only if this is set.",
    )
    lr: PositiveFloat | None = Field(None, description="Its peak learning rate, for AdamW; by default `train.lr`.")
    rounds: PositiveInt = Field(10, description="The rounds that those steps are divided into.")


class Injection(Section):
    fault: str = Field(description="A site fault or a training fault.")
    site: int | str | None = Field(None, description="A site's name, or its number from 0; every site if not set.")
    from_round: PositiveInt = Field(1, description="The first round with the fault, counted from 1.")
    to_round: PositiveInt | None = Field(None, description="The last round with the fault.")
    strength: PositiveFloat | None = Field(None, description="How severe it is; each fault has its own default.")

    def applies_to(self, site_index: int, site_name: str, round_number: int) -> bool:
        in_time = self.from_round <= round_number <= (self.to_round or round_number)
        return in_time and self.site in (None, site_index, site_name)


WORKLOADS = {path.stem: path for path in sorted((Path(__file__).parent / "workloads").glob("*.yaml"))}
# Small forms of AlgoPerf's large workloads. Each is also the name of its network.
SMALL_WORKLOADS = (
    *("criteo1tb", "criteo1tb_test", "fastmri", "imagenet_resnet", "imagenet_vit"),
    *("librispeech_conformer", "librispeech_deepspeech", "ogbg", "wmt"),
)


class WorkloadConfig(Section):
    target: float | None = Field(None, description="The validation score to reach within `train.steps`.")
    seconds: PositiveFloat | None = Field(None, description="A trial also ends after this much training time.")
    evaluations: PositiveInt = Field(10, description="How often a trial is scored, besides before its first step.")
    network: str | None = Field(
        None,
        pattern=rf"^(mlp|cnn|.+\.py|{'|'.join(SMALL_WORKLOADS)})$",
        description="Train a classifier, not `model.objective`: `mlp`, `cnn`, or a `.py` file with `build_network`.",
    )
    dropout: float | None = Field(None, ge=0, lt=1, description="A classifier's dropout rate; by default its own.")
    label_smoothing: float = Field(0.0, ge=0, lt=1, description="A classifier's, under a built-in optimizer.")
