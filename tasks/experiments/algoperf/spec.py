"""What a submission gets as `algoperf.spec`. The names and numbers are AlgoPerf's."""

from dataclasses import dataclass
from enum import Enum
from typing import Any

LossType = Enum(
    "LossType",
    "SOFTMAX_CROSS_ENTROPY SIGMOID_CROSS_ENTROPY MEAN_SQUARED_ERROR CTC_LOSS MEAN_ABSOLUTE_ERROR",
    start=0,
)
ForwardPassMode = Enum("ForwardPassMode", "TRAIN EVAL", start=0)
ParameterType = Enum(
    "ParameterType",
    "WEIGHT BIAS CONV_WEIGHT BATCH_NORM_SCALE BATCH_NORM_BIAS LAYER_NORM_SCALE LAYER_NORM_BIAS EMBEDDING "
    "ATTENTION_Q ATTENTION_K ATTENTION_V ATTENTION_OUT ATTENTION_QKV ATTENTION_KV ATTENTION_BIAS",
    start=0,
)


@dataclass(frozen=True)
class ShapeTuple:
    shape_tuple: tuple[int, ...]


class Workload:
    """The base of what a submission is handed as `workload`."""


class TrainingCompleteError(Exception):
    """A submission raises it to end its trial, which is then scored once more."""


# Submissions use the rest in annotations only.
Tensor = Shape = RandomState = Hyperparameters = OptimizerState = UpdateReturn = Any
ParameterContainer = ParameterShapeTree = ParameterTypeTree = ModelAuxiliaryState = ModelInitState = Any
InitOptimizerFn = UpdateParamsFn = PrepareForEvalFn = DataSelectionFn = Any
ParameterKey, Timing, Steps = str, int, int
