"""The few numbers that screening keeps of an update, so that it need hold only one update at a time."""

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from jepaflow.tasks.run.description import Run
from jepaflow.tasks.training.schedule import learning_rate

SAMPLED_ROWS = 48  # of a matrix: over a thousand pairs, and cheap however wide the model
SHORTEST_ROW = 16
VARIANCE_FLOOR = 1e-3  # a dead channel's variance is next to 0, and any change of it is a huge ratio


def flat(tensors: Mapping[str, Tensor], names: Sequence[str]) -> Tensor:
    return torch.cat([tensors[name].flatten().float() for name in names]) if names else torch.zeros(1)


def length(vector: Tensor) -> float:
    return float(torch.linalg.vector_norm(vector, dtype=torch.float64))


def unit(vector: Tensor) -> Tensor:
    size = length(vector)
    return vector / size if 0 < size < math.inf else torch.zeros_like(vector)


def rms(vector: Tensor) -> float:
    return length(vector) / math.sqrt(len(vector))


def summed_learning_rate(run: Run, round_number: int) -> float:
    """The sum of the round's learning rates: about as far as Adam can move a weight in it."""
    steps, total = run.local_steps, run.local_steps * run.config.federation.rounds
    return sum(learning_rate(run.config.train, (round_number - 1) * steps + step, total) for step in range(steps))


def structure(deltas: Iterable[Tensor]) -> float:
    """How much more alike the rows of the matrices are than random rows would be: 0 for noise.

    Gradients are sums of few outer products, so training leaves this far above 0.
    """
    excess = pairs = 0.0
    for delta in deltas:
        if delta.ndim > 1 and len(delta) > 1 and delta[0].numel() >= SHORTEST_ROW:
            rows = delta[:: math.ceil(len(delta) / SAMPLED_ROWS)].flatten(1).double()
            rows = functional.normalize(rows[rows.any(1)], eps=1e-300)
            count = len(rows) * (len(rows) - 1)
            excess += (float((rows @ rows.T).square().sum()) - len(rows)) * rows.shape[1] - count
            pairs += count
    return excess / pairs if pairs else 0.0


def buffer_drift(buffers: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> float:
    """The largest change of any buffer: in standard deviations for a mean, as the log of its growth for a variance.

    A variance that shrinks cannot pull a mean far, and at a site with few samples it honestly does.
    """
    drifts = [0.0]
    for name, sent in buffers.items():
        if not sent.is_floating_point() or not sent.numel():
            continue
        old, new = weights[name].double().flatten(), sent.double().flatten()
        variance = weights.get(name.removesuffix("mean") + "var") if name.endswith("running_mean") else None
        if name.endswith("running_var"):
            drifts.append(rms(((new + VARIANCE_FLOOR) / (old + VARIANCE_FLOOR)).clamp(min=1).log()))
        elif variance is not None:
            drifts.append(rms((new - old) / (variance.double().flatten() + VARIANCE_FLOOR).sqrt()))
        else:
            drifts.append(math.log1p(rms(new - old) / (rms(old) + VARIANCE_FLOOR)))
    return max(drifts)
