"""What test_ranks.py has every rank do. The other ranks import it by name."""

import contextlib
import os
import time

import torch

from jepaflow.configs.schema import Config
from jepaflow.configs.support.names import resolve
from jepaflow.models.batch import Batch
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.registry import OBJECTIVES, build_objective
from jepaflow.models.statistics.distributed import shared

SPECS = {
    "image": InputSpec(kind="image", channels=("grey",), size=(16, 16), mean=(0.4,), std=(0.3,), bounds=(0, 1)),
    "signal": InputSpec(kind="signal", channels=("ecg", "ppg"), size=(200,), mean=(0.1, 0), std=(1, 2), rate=50),
}
TINY = {"width": 16, "depth": 2, "heads": 2, "pred_width": 8, "pred_depth": 1, "projector": (16, 8), "norm": "group"}
SAMPLES = 23


def gradients(name, rank_context):
    """One backward pass of an objective: its outcome, its gradients, and the rows that its convolutions were given."""
    spec = SPECS[resolve(name, OBJECTIVES, "model.objective").input_kind]
    encoder, patch = "vit" if name == "ijepa" else "convnet", 4 if spec.kind == "image" else 20
    model = TINY | {"objective": name, "encoder": encoder, "patch": patch}
    config = Config(model=model, views={"noise": 0.05}, spectral={"outputs": 4, "chunk": 8})
    objective, generator, rows = build_objective(config, spec), torch.Generator().manual_seed(0), []
    for layer in objective.modules():
        if isinstance(layer, torch.nn.Conv1d | torch.nn.Conv2d):
            layer.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    tensors = {"x": torch.rand(SAMPLES, *spec.shape, generator=generator), "ptt_ms": torch.linspace(200, 400, SAMPLES)}
    batch = Batch(tensors, torch.arange(SAMPLES), torch.arange(SAMPLES))
    with rank_context.sharing(objective):
        outcome = objective.backward(batch, generator, contextlib.nullcontext)
    gradient = torch.cat([each.grad.flatten() for each in objective.parameters() if each.grad is not None])
    return vars(outcome), gradient, sum(rows)


def follow_gradients(name, rank_context):
    gradients(name, rank_context)


def dropped(request, rank_context):
    """Two backward passes through dropout. `request` may name a rank that fails between them."""
    model = torch.nn.Sequential(torch.nn.Linear(1, 64), torch.nn.Dropout())
    torch.manual_seed(0)
    with rank_context.sharing(model):
        outputs = shared(model, torch.ones(6, 1))
        outputs.sum().backward()
        if str(rank_context.local) == request:
            raise MemoryError("no room")
        shared(model, torch.ones(6, 1)).sum().backward()
        draws = shared(torch.clone, torch.rand(()).expand(6))
    return outputs, model[0].bias.grad, draws


def follow_dropped(request, rank_context):
    dropped(request, rank_context)


def unnoticed(request, rank_context):
    """Rank 1 dies, and no exchange tells rank 0."""
    with rank_context.sharing(torch.nn.Linear(1, 1)):
        shared(torch.clone, torch.ones(4))
        if rank_context.local:
            time.sleep(0.2)
            os._exit(9)


follow_unnoticed = unnoticed
