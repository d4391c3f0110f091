"""From the same weights and batches, every way to execute a step must give the same one."""

import io
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from jepaflow.configs.support.own_code import describe
from jepaflow.configs.support.workspace import Workspace
from jepaflow.models.embedder import exported
from jepaflow.models.encoders.base import Encoder
from jepaflow.models.objectives.base import Objective
from jepaflow.models.statistics.distributed import MIN_ROWS
from jepaflow.tasks.experiments.check.matrix import Comparison, Pair
from jepaflow.tasks.experiments.check.setting import flat, flat_weights, gap, trainable, with_train, workload_of
from jepaflow.tasks.experiments.workloads.small import SmallWorkload
from jepaflow.tasks.experiments.workloads.workload import Workload
from jepaflow.tasks.training.device import choose_device
from jepaflow.tasks.training.distributed.ranks import RankContext, lead
from jepaflow.tasks.training.loop import train

# The largest gaps. Adam's first steps are the gradient's sign, so wherever a gradient is all rounding, an update is
# all noise: its limit is the loosest. docs/optimizers.md has the gaps of the built-in pairs.
FLOAT32 = {"loss": 1e-4, "gradients": 1e-2, "update": 0.1}
BFLOAT16 = {"loss": 0.05, "gradients": 0.5, "update": 0.8}
EXPORTED = {"outputs": 1e-4}
ONE_RANK = RankContext()


@dataclass(frozen=True)
class _PathResult:
    """The losses of all steps, the gradients of the first batch, and what all steps did to the weights."""

    objective: Objective
    loss: Tensor
    gradients: Tensor
    update: Tensor


class _Skipped(Exception):
    pass


def compare_paths(pair: Pair, workload: Workload, steps: int, heartbeat: Callable[[], None]) -> tuple[Comparison, ...]:
    if isinstance(workload, SmallWorkload):
        return (Comparison(path="all", result="skipped", reason="a small form runs in eager float32 only"),)
    plain = _train_path(workload, steps)
    paths: dict[str, tuple[Callable[[], dict[str, float]], dict[str, float]]] = {
        "compiled": (lambda: _gaps(plain, _train_path(workload, steps, _compile)), FLOAT32),
        "bfloat16": (lambda: _gaps(plain, _train_path(workload, steps, precision="bfloat16")), BFLOAT16),
        "two ranks": (lambda: _on_two_ranks(pair, workload, steps, heartbeat), FLOAT32),
        "exported": (lambda: _exported_gaps(plain.objective, workload), EXPORTED),
    }
    return tuple(_compare(path, measure, limits) for path, (measure, limits) in paths.items())


def _compare(path: str, measure: Callable[[], dict[str, float]], limits: dict[str, float]) -> Comparison:
    try:
        gaps = measure()
    except _Skipped as why:
        return Comparison(path=path, result="skipped", reason=str(why))
    except Exception as error:
        return Comparison(path=path, result="fail", reason=" ".join(describe(error).split())[:400])
    over = [
        f"{name} off by {gaps[name]:.2g} (at most {most:g})" for name, most in limits.items() if not gaps[name] <= most
    ]
    return Comparison(path=path, result="fail" if over else "pass", gaps=gaps, reason=", ".join(over))


def _gaps(plain: _PathResult, other: _PathResult) -> dict[str, float]:
    return {name: gap(getattr(plain, name), getattr(other, name)) for name in FLOAT32}


def _train_path(
    workload: Workload,
    steps: int,
    change: Callable[[Objective], None] = lambda objective: None,
    precision: str = "float32",
    rank_context: RankContext = ONE_RANK,
) -> _PathResult:
    device = str(rank_context.device(str(choose_device(workload.config.train.device))))
    training = replace(workload, config=with_train(workload.config, precision=precision, device=device)).training()
    objective, start = training.objective.train(), flat_weights(training.objective)
    _keep_in_eval_mode(objective, _DropoutNd)  # each path would draw its own masks
    change(objective)
    with rank_context.sharing(objective):
        objective.backward(training.batch(0), torch.Generator().manual_seed(0), training.precision)
        gradients = flat([torch.zeros_like(each) if each.grad is None else each.grad for each in trainable(objective)])
        objective.zero_grad()
        losses = flat([step.outcome.loss for step in train(training, range(steps))])
    return _PathResult(objective, losses, gradients, flat_weights(objective) - start)


def _keep_in_eval_mode(model: nn.Module, kind: type[nn.Module]) -> None:
    for layer in model.modules():
        if isinstance(layer, kind):
            vars(layer.eval())["train"] = lambda mode=True: None


def _compile(objective: Objective) -> None:
    """The trained encoders, which is where the time goes."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Workspace.current().path / "compiled")
    from torch._inductor import cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        raise _Skipped("torch.compile needs a C++ compiler") from None
    torch.compiler.reset()  # past a few versions of one function, it would quietly stop compiling
    for encoder in objective.modules():
        innermost = sum(isinstance(inner, Encoder) for inner in encoder.modules()) == 1
        if isinstance(encoder, Encoder) and innermost and trainable(encoder):
            encoder.compile(dynamic=False, options={"compile_threads": 1})


def _without_batch_statistics(objective: Objective) -> None:
    """A rank normalises by its own rows, which is meant to differ."""
    _keep_in_eval_mode(objective, _BatchNorm)


def _on_two_ranks(pair: Pair, workload: Workload, steps: int, heartbeat: Callable[[], None]) -> dict[str, float]:
    if workload.config.train.batch_size < 2 * MIN_ROWS:
        raise _Skipped(f"two ranks need a batch of {2 * MIN_ROWS}")
    if choose_device(workload.config.train.device).type != "cpu" and torch.cuda.device_count() < 2:
        raise _Skipped("two ranks need two GPUs, or --set train.device=cpu")
    rank_context = lead(f"{__name__}:follow", pair.model_copy(update={"steps": steps}).model_dump_json(), 2, heartbeat)
    return _gaps(
        *(
            _train_path(workload, steps, _without_batch_statistics, rank_context=each)
            for each in (ONE_RANK, rank_context)
        )
    )


def follow(message: str, rank_context: RankContext) -> None:
    """The same steps in the second rank."""
    pair = Pair.model_validate_json(message)
    _train_path(workload_of(pair)[0], pair.steps, _without_batch_statistics, rank_context=rank_context)


@torch.no_grad()
def _exported_gaps(objective: Objective, workload: Workload) -> dict[str, float]:
    """Each embedder, saved and loaded as a registered model's is, on a batch and on one sample."""
    spec, split, gaps = workload.splits.spec, workload.splits.validation, []
    samples = split.batch(np.arange(min(len(split), 8))).x
    for embedder in objective.cpu().eval().embedders().values():
        x, archive = samples[:, [spec.channels.index(channel) for channel in embedder.channels]], io.BytesIO()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.export.save(exported(embedder, tuple(x.shape[1:])), archive)
            loaded = torch.export.load(io.BytesIO(archive.getvalue())).module()
        gaps += [gap(embedder(rows)[0], loaded(rows)[0]) for rows in (x, x[:1])]
    return {"outputs": float(np.max(gaps))}
