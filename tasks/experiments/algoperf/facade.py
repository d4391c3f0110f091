"""The `workload` and the model that a submission is handed: AlgoPerf's interface over any objective."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Generator, Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd
from torch.nn.modules.dropout import _DropoutNd

from jepaflow.configs.schema import Config
from jepaflow.models.batch import Batch
from jepaflow.models.encoders.vit import Block
from jepaflow.models.objectives.base import Objective, Outcome
from jepaflow.models.objectives.classifier import Classified, Classifier
from jepaflow.models.objectives.registry import build_objective
from jepaflow.models.seeding import seed_for
from jepaflow.tasks.experiments.algoperf import spec
from jepaflow.tasks.experiments.algoperf.small.forms import Predicted, SmallForm, packed, unpacked
from jepaflow.tasks.experiments.algoperf.spec import ParameterType
from jepaflow.tasks.experiments.algoperf.submission import BrokenSubmission, Unsupported
from jepaflow.tasks.training.assembly import Scoring, SubmissionContext

# Each is a layer's weight's type, and its bias's.
LAYERS = {
    (_BatchNorm,): (ParameterType.BATCH_NORM_SCALE, ParameterType.BATCH_NORM_BIAS),
    (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm): (ParameterType.LAYER_NORM_SCALE, ParameterType.LAYER_NORM_BIAS),
    (_ConvNd,): (ParameterType.CONV_WEIGHT, ParameterType.BIAS),
    (nn.Embedding,): (ParameterType.EMBEDDING, ParameterType.BIAS),
    (nn.MultiheadAttention,): (ParameterType.ATTENTION_QKV, ParameterType.ATTENTION_BIAS),
    (nn.Module,): (ParameterType.WEIGHT, ParameterType.BIAS),
}
LOGGED_PREFIX = "submission_"
# What a submission is told where `workload.seconds` sets no limit.
A_DAY = 86_400.0


class Trainable(nn.Module):
    """The objective without its EMA targets, which a submission that moves every parameter would spoil."""

    objective: Objective

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        vars(self)["objective"] = objective  # set like this, it is no child
        self._parameters, self._buffers = objective._parameters, objective._buffers
        for name, child in objective.named_children():
            if name not in objective.ema_modules:
                self.add_module(name, child)

    def train(self, mode: bool = True) -> Self:
        self.training = self.objective.train(mode).training
        return self

    def forward(self, batch: Batch, generator: Generator) -> Outcome:
        return self.objective(batch, generator)


class MetricsLogger:
    def __init__(self) -> None:
        self.latest: dict[str, Tensor] = {}

    def append_scalar_metrics(self, metrics: Mapping[str, Any], *_: Any, **__: Any) -> None:
        for name, value in metrics.items():
            number = value.item() if isinstance(value, Tensor) else value
            self.latest[LOGGED_PREFIX + re.sub(r"\W", "_", name)] = torch.tensor(float(number))


class Facade(spec.Workload):
    """`outcome` is the step's first forward pass in training mode, for the loop to record."""

    def __init__(self, model: Trainable, config: Config, context: SubmissionContext) -> None:
        self._config, self._context = config, context
        self._supervised = isinstance(model.objective, Classifier | SmallForm)
        self._device = next(model.parameters()).device
        self.outcome: Outcome | None = None
        self.metrics_logger = MetricsLogger()
        self.model_params_types = parameter_types(model)
        self.param_shapes = {name: spec.ShapeTuple(weight.shape) for name, weight in model.named_parameters()}
        self.loss_type = spec.LossType.SOFTMAX_CROSS_ENTROPY if self._supervised else spec.LossType.MEAN_SQUARED_ERROR
        self.step_hint = context.total_steps
        self.max_allowed_runtime_sec = config.workload.seconds or A_DAY
        self.eval_period_time_sec = self.max_allowed_runtime_sec / config.workload.evaluations
        self.eval_batch_size = config.train.batch_size
        self.train_mean, self.train_stddev = context.spec.mean, context.spec.std
        self.target_metric_name = context.scoring.score.partition("/")[2] if context.scoring else "loss"
        self.validation_target_value = self.test_target_value = config.workload.target
        sizes = context.scoring.sizes if context.scoring else {}
        self.num_train_examples, self.num_eval_train_examples = context.samples, sizes.get("train", 0)
        self.num_validation_examples, self.num_test_examples = sizes.get("validation", 0), sizes.get("test", 0)

    def init_model_fn(
        self, rng: Any, dropout_rate: float | None = None, aux_dropout_rate: float | None = None
    ) -> tuple[Trainable, None]:
        """No network here has dropout of a second kind."""
        seed, scoring = _seed(rng), self._context.scoring
        reseeded = self._config.model_copy(update={"seed": seed})
        objective = scoring.untrained(seed) if scoring else build_objective(reseeded, self._context.spec)
        set_dropout(objective, dropout_rate)
        return Trainable(objective.to(self._device)), None

    def model_fn(
        self,
        params: nn.Module,
        augmented_and_preprocessed_input_batch: Mapping[str, Tensor],
        model_state: Any,
        mode: spec.ForwardPassMode,
        rng: Any,
        update_batch_norm: bool,
        dropout_rate: float | None = None,
    ) -> tuple[Tensor, None]:
        """A classifier's logits. A JEPA's loss belongs to the whole batch: it gives that for each unmasked sample.

        Views and masks follow from `rng`, so two passes with the same one see the same.
        """
        batch, training = augmented_and_preprocessed_input_batch, mode == spec.ForwardPassMode.TRAIN
        if not self._supervised:
            kept = batch["weights"] != 0 if "weights" in batch else torch.ones(len(batch["inputs"]), dtype=torch.bool)
            batch = batch if kept.all() else {name: tensor[kept] for name, tensor in batch.items()}
        set_dropout(params.train(training), dropout_rate)
        with (
            self._context.precision(),
            torch.set_grad_enabled(training and torch.is_grad_enabled()),
            contextlib.nullcontext() if update_batch_norm else _frozen_statistics(params),
        ):
            outcome = params(_from_algoperf(batch), torch.Generator().manual_seed(_seed(rng)))
        if training and self.outcome is None:
            self.outcome = outcome
        return outcome.logits if isinstance(outcome, Classified | Predicted) else outcome.loss * kept.to(
            self._device
        ), None

    def loss_fn(
        self, label_batch: Tensor, logits_batch: Tensor, mask_batch: Tensor | None = None, label_smoothing: float = 0.0
    ) -> dict[str, Tensor]:
        mask = logits_batch.new_ones(len(logits_batch)) if mask_batch is None else mask_batch
        if self._supervised:
            losses = functional.cross_entropy(
                logits_batch, label_batch, reduction="none", label_smoothing=label_smoothing
            )
        elif (losses := logits_batch)[mask == 0].nan_to_num().any():
            raise BrokenSubmission("a JEPA cannot mask its loss afterwards. Set batch['weights'] before model_fn.")
        losses = losses * mask
        return {"summed": losses.sum(), "n_valid_examples": mask.sum(), "per_example": losses}

    def output_activation_fn(self, logits_batch: Tensor, framework: str = "pytorch") -> Tensor:
        return logits_batch.softmax(-1) if self._supervised else logits_batch

    def is_output_params(self, param_key: str) -> bool:
        return self._supervised and param_key.startswith("head.")

    def eval_model(self, global_batch_size: int, params: Trainable, *_: Any, **__: Any) -> dict[str, float]:
        return self._scoring().evaluate(params.objective)

    def has_reached_validation_target(self, eval_result: Mapping[str, float]) -> bool:
        return self._scoring().reaches_target(eval_result[f"validation/{self.target_metric_name}"])

    def has_reached_test_target(self, eval_result: Mapping[str, float]) -> bool:
        return self._scoring().reaches_target(eval_result[f"test/{self.target_metric_name}"])

    def _scoring(self) -> Scoring:
        if self._context.scoring is None:
            raise Unsupported("the submission evaluates the model, which it can in a sweep or a check, not in a run.")
        return self._context.scoring


class SmallFacade(Facade):
    """A small form of one of AlgoPerf's workloads brings its own loss."""

    def __init__(self, model: Trainable, config: Config, context: SubmissionContext) -> None:
        super().__init__(model, config, context)
        assert isinstance(model.objective, SmallForm)
        self._form, self.loss_type = model.objective, model.objective.loss_type

    def loss_fn(
        self, label_batch: Any, logits_batch: Any, mask_batch: Tensor | None = None, label_smoothing: float = 0.0
    ) -> dict[str, Tensor]:
        return self._form.loss(label_batch, logits_batch, mask_batch, label_smoothing)

    def output_activation_fn(self, logits_batch: Any, framework: str = "pytorch") -> Any:
        return self._form.activation(logits_batch)

    def is_output_params(self, param_key: str) -> bool:
        return param_key.startswith(self._form.output_layer)


def parameter_types(model: nn.Module) -> dict[str, ParameterType]:
    """By the layer that holds each parameter."""
    attention: dict[nn.Module, ParameterType] = {}
    for layer in model.modules():
        if isinstance(layer, Block):
            attention |= {layer.qkv: ParameterType.ATTENTION_QKV, layer.out: ParameterType.ATTENTION_OUT}
        elif isinstance(layer, nn.MultiheadAttention):
            attention[layer.out_proj] = ParameterType.ATTENTION_OUT

    def type_of(name: str) -> ParameterType:
        path, _, own = name.rpartition(".")
        layer = model.get_submodule(path)
        if layer in attention:
            return ParameterType.ATTENTION_BIAS if "bias" in own else attention[layer]
        by_class = next(types for kinds, types in LAYERS.items() if isinstance(layer, kinds))
        return getattr(layer, "parameter_types", by_class)["bias" in own]

    return {name: type_of(name) for name, _ in model.named_parameters()}


def rng_for(*parts: int | str) -> np.ndarray:
    """A random state as AlgoPerf has it under PyTorch: two 32-bit numbers."""
    return np.array(divmod(seed_for(*parts) >> 1, 2**31), np.uint32)


def to_algoperf(batch: Batch) -> dict[str, Any]:
    """A batch under AlgoPerf's names. A JEPA's targets are zeros."""
    ones = torch.ones(len(batch), device=batch.x.device)
    tensors = {"y": torch.zeros_like(ones, dtype=torch.int64), "weights": ones, **batch.tensors}
    others = {name: tensor for name, tensor in tensors.items() if name.partition("/")[0] not in ("x", "y")}
    return {"inputs": packed(tensors, "x"), "targets": packed(tensors, "y"), **others, **_identities(batch)}


def _identities(batch: Batch) -> dict[str, Tensor]:
    return {"ids": batch.ids.to(batch.x.device), "groups": batch.groups.to(batch.x.device)}


def _from_algoperf(batch: Mapping[str, Any]) -> Batch:
    rest = dict(batch)
    inputs = unpacked(rest.pop("inputs"), "x")
    zeros = torch.zeros(len(inputs["x"]), dtype=torch.int64, device=inputs["x"].device)
    y, ids, groups = (rest.pop(name, zeros) for name in ("targets", "ids", "groups"))
    return Batch({**inputs, **unpacked(y, "y"), **rest}, ids.cpu(), groups.cpu())


def set_dropout(model: nn.Module, rate: float | None) -> None:
    for layer in model.modules():
        if isinstance(layer, _DropoutNd) and rate is not None:
            layer.p = rate


def _seed(rng: Any) -> int:
    return seed_for(*map(repr, np.ravel(rng).tolist()))


@contextlib.contextmanager
def _frozen_statistics(model: nn.Module) -> Iterator[None]:
    norms = [layer for layer in model.modules() if isinstance(layer, _BatchNorm) and layer.track_running_stats]
    for norm in norms:
        norm.track_running_stats = False
    try:
        yield
    finally:
        for norm in norms:
            norm.track_running_stats = True
