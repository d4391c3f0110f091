"""Lion (Chen et al., 2023) as an AlgoPerf submission: step along the sign of a blend of momentum and gradient."""

import math

import torch
from algoperf import spec


def get_batch_size(workload_name):
    return {"mnist": 128}[workload_name]


def init_optimizer_state(workload, model_params, model_state, hyperparameters, rng):
    return {"momenta": [torch.zeros_like(weight) for weight in model_params.parameters()]}


def data_selection(input_queue, **_):
    return next(input_queue)


def update_params(workload, current_param_container, hyperparameters, batch, optimizer_state, global_step, rng, **_):
    model = current_param_container
    model.zero_grad()
    logits, model_state = workload.model_fn(model, batch, None, spec.ForwardPassMode.TRAIN, rng, update_batch_norm=True)
    loss = workload.loss_fn(batch["targets"], logits, batch["weights"])
    (loss["summed"] / loss["n_valid_examples"]).backward()

    progress = (global_step + 1) / workload.step_hint
    rate = getattr(hyperparameters, "learning_rate", 1e-3) * min(20 * progress, math.cos(progress * math.pi / 2))
    with torch.no_grad():
        for weight, momentum in zip(model.parameters(), optimizer_state["momenta"], strict=True):
            weight -= rate * momentum.lerp(weight.grad, 0.1).sign()
            momentum.lerp_(weight.grad, 0.01)
    return optimizer_state, model, model_state
