"""One cell: a few steps, twice. It runs in a worker process, so that nothing a submission does can stop the rest."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.own_code import describe
from jepaflow.tasks.experiments.algoperf.submission import BrokenImport, BrokenSubmission, Unsupported
from jepaflow.tasks.experiments.check.identical import compare_paths
from jepaflow.tasks.experiments.check.matrix import Cause, Cell, Pair
from jepaflow.tasks.experiments.check.setting import flat_weights, gap, workload_of
from jepaflow.tasks.experiments.trial import Evaluation, evaluations
from jepaflow.tasks.experiments.workloads.workload import Workload

# A warm-up may start at zero, and gradients may be gathered over several steps. So a cell whose weights have moved by
# less than rounding could, as a share of their norm, takes up to this many more.
ROUNDING, EXTRA_STEPS = 1e-6, 10
# Off the CPU, some kernels add in whatever order their threads finish.
DEVICE_NOISE = 0.02
MAX_REASON_LENGTH = 600


@dataclass(frozen=True)
class _Attempt:
    """`update` is what the steps did to the trainable weights, as one vector."""

    evaluations: list[Evaluation]
    update: Tensor
    on_cpu: bool


def examine(request: Pair, heartbeat: Callable[[], None]) -> Cell:
    try:
        workload, notes = workload_of(request)
        # A submission's torch.compile would take a minute or more for each workload's shapes.
        with torch.compiler.set_stance("default" if request.identical else "force_eager"):
            return _examine(request, workload, heartbeat).model_copy(update={"notes": notes})
    except Unsupported as error:
        return Cell.unsupported(request, str(error))
    except BrokenSubmission as error:
        return Cell.failed(request, "import" if isinstance(error, BrokenImport) else "interface", str(error))
    except (Exception, SystemExit) as error:
        reason = str(error) if isinstance(error, InputError) else describe(error)
        return Cell.failed(request, "exception", _shortened(reason))


def _examine(pair: Pair, workload: Workload, heartbeat: Callable[[], None]) -> Cell:
    first = _attempt(workload, pair.steps, heartbeat)
    last = first.evaluations[-1]
    found = _failure(first, workload) or _disagreement(first, _attempt(workload, pair.steps, heartbeat))
    comparisons = compare_paths(pair, workload, last.step, heartbeat) if pair.identical and not found else ()
    if differing := [f"{each.path}: {each.reason}" for each in comparisons if each.result == "fail"]:
        found = "paths_differ", "; ".join(differing)
    cell = Cell.failed(pair, *found) if found else Cell(workload=pair.workload, optimizer=pair.optimizer, result="pass")
    return cell.model_copy(update={"metrics": last.metrics, "comparisons": comparisons})


def _attempt(workload: Workload, steps: int, heartbeat: Callable[[], None]) -> _Attempt:
    start = flat_weights(workload.untrained(workload.config.seed))
    training, found = workload.training(), []
    for evaluation in evaluations(workload, training, itertools.count(1), heartbeat):
        found.append(evaluation)
        update = flat_weights(training.objective) - start
        if evaluation.step >= steps + EXTRA_STEPS * bool(update.norm() <= ROUNDING * start.norm()):
            break
    return _Attempt(found, update, next(training.objective.parameters()).device.type == "cpu")


def _failure(attempt: _Attempt, workload: Workload) -> tuple[Cause, str] | None:
    last = attempt.evaluations[-1]
    if broken := int((~attempt.update.isfinite()).sum()):
        return (
            "not_finite",
            f"{'all' if broken == len(attempt.update) else 'some'} weights are NaN or infinite after step {last.step}",
        )
    for name in sorted(workload.metrics):
        if not math.isfinite(last.metrics.get(name, math.nan)):
            return "not_finite", f"{name} is {last.metrics.get(name, 'missing')} after step {last.step}"
    return None if attempt.update.any() else ("no_update", f"no weight moved in {last.step} steps")


def _disagreement(first: _Attempt, second: _Attempt) -> tuple[Cause, str] | None:
    if gap(first.update, second.update) <= (0 if first.on_cpu else DEVICE_NOISE):
        return None
    return "not_repeatable", (
        "a second run with the same seed gave other weights. Draw random numbers from `rng` or from torch's own "
        "generator, which is seeded; numpy's and Python's are not, and neither is the clock"
    )


def _shortened(reason: str) -> str:
    """The end is kept, since it names the line."""
    half, line = MAX_REASON_LENGTH // 2, " ".join(reason.split())
    return line if len(line) <= MAX_REASON_LENGTH else f"{line[:half]} … {line[-half:]}"
