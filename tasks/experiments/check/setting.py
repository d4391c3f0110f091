"""A pair made ready to run, and the measures that its runs are compared by."""

import torch
from torch import Tensor, nn

from jepaflow.configs.schema import Config
from jepaflow.configs.training import SMALL_WORKLOADS
from jepaflow.tasks.experiments.algoperf.planning import with_batch_size
from jepaflow.tasks.experiments.algoperf.submission import Unsupported
from jepaflow.tasks.experiments.check.matrix import Pair
from jepaflow.tasks.experiments.check.plan import MAX_BATCH_SIZE
from jepaflow.tasks.experiments.workloads.small import SmallWorkload
from jepaflow.tasks.experiments.workloads.splits import fake_splits
from jepaflow.tasks.experiments.workloads.workload import Workload


def workload_of(pair: Pair) -> tuple[Workload, tuple[str, ...]]:
    """With notes on what was chosen."""
    torch.set_num_threads(pair.config.train.threads or 1)
    torch.backends.cudnn.deterministic = True
    config, notes = (
        (with_train(pair.config, batch_size=pair.batch_size), ()) if pair.batch_size else with_batch_size(pair.config)
    )
    if config.train.batch_size > MAX_BATCH_SIZE:
        raise Unsupported(f"a batch of {config.train.batch_size:,} is too large for a check. Give --batch-size.")
    if config.model.objective == "spectral" and config.train.batch_size <= config.spectral.outputs:
        raise Unsupported(f"spectral needs a batch of more than its {config.spectral.outputs} outputs.")
    if config.workload.network in SMALL_WORKLOADS and not pair.data:
        return SmallWorkload(config), notes
    workload = Workload.of(config, pair.data) if pair.data else Workload(config, fake_splits(config))
    if workload.splits.target is None:
        notes = (*notes, "The data has no labels, so only losses were measured")
    return workload, notes


def with_train(config: Config, **changes: object) -> Config:
    return config.model_copy(update={"train": config.train.model_copy(update=changes)})


def trainable(model: nn.Module) -> list[Tensor]:
    return [weight for weight in model.parameters() if weight.requires_grad]


def flat_weights(model: nn.Module) -> Tensor:
    return flat(trainable(model))


def flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().cpu().flatten() for tensor in tensors]).double()


def gap(plain: Tensor, other: Tensor) -> float:
    """‖other − plain‖ / ‖plain‖"""
    return float((other - plain).norm() / plain.norm().clamp(min=torch.finfo(plain.dtype).tiny))
