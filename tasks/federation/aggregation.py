"""From a round's accepted updates to the next global weights. The audit recomputes a round with this.

The mean delta Δ is a step, so for a server optimizer −Δ plays the part of a gradient. Only correctly rounded
operations are used, one at a time, so the bits do not depend on the thread count.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from jepaflow.configs.federation import FederationConfig
from jepaflow.models.objectives.base import Role, names_with_role
from jepaflow.tasks.federation.aggregators.registry import aggregate
from jepaflow.tasks.federation.secure import mean_update
from jepaflow.tasks.federation.update import unpack
from jepaflow.tasks.run.journal import Entry
from jepaflow.tasks.sharding.store import Store

Tensors = Mapping[str, Tensor]
Direction = tuple[dict[str, Tensor], dict[str, Tensor]]  # the step at a learning rate of 1, and the new state

ADAM_BETA2 = 0.99  # as in FedAdam
ADAM_EPSILON = 1e-3  # FedAdam's τ: entries that sites barely move are not blown up to a full step


def sgd(delta: Tensors, state: Tensors, momentum: float) -> Direction:
    """Δ. At a learning rate of 1 this is plain federated averaging."""
    return dict(delta), {}


def nesterov(delta: Tensors, state: Tensors, momentum: float) -> Direction:
    """v ← μv + Δ, then Δ + μv. Douillard et al., 2023: DiLoCo."""
    direction, after = {}, {}
    for name, step in delta.items():
        velocity = after[f"velocity/{name}"] = momentum * state.get(f"velocity/{name}", 0.0) + step
        direction[name] = step + momentum * velocity
    return direction, after


def adam(delta: Tensors, state: Tensors, momentum: float) -> Direction:
    """m̂ / (√v̂ + ε). Reddi et al., 2021: Adaptive Federated Optimization; with Adam's bias correction."""
    steps = int(state.get("steps", 0)) + 1
    direction, after = {}, {"steps": torch.tensor(steps)}
    for name, step in delta.items():
        mean = momentum * state.get(f"mean/{name}", 0.0) + (1 - momentum) * step
        square = ADAM_BETA2 * state.get(f"square/{name}", 0.0) + (1 - ADAM_BETA2) * (step * step)
        after[f"mean/{name}"], after[f"square/{name}"] = mean, square
        # NumPy's root is correctly rounded; torch may hand it to MKL, whose root is not.
        root = torch.as_tensor(np.sqrt((square / (1 - ADAM_BETA2**steps)).numpy()))
        direction[name] = mean / (1 - momentum**steps) / (root + ADAM_EPSILON)
    return direction, after


# With their default learning rates. Adam's is a distance: of the order of what a round of AdamW at 2e-3 moves a weight.
SERVER_OPTIMIZERS: dict[str, tuple[Callable[[Tensors, Tensors, float], Direction], float]] = {
    "sgd": (sgd, 1.0),
    "nesterov": (nesterov, 0.7),
    "adam": (adam, 0.01),
}


def server_step(
    weights: Tensors, delta: Tensors, state: Tensors, config: FederationConfig
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """New weights and state; the state is {} at first. Pass trainable tensors only: momentum overshoots a variance."""
    if {name: tensor.shape for name, tensor in weights.items()} != {name: step.shape for name, step in delta.items()}:
        raise ValueError("the delta does not have the names and shapes of the weights")
    optimizer, default_lr = SERVER_OPTIMIZERS[config.server_optimizer]
    lr = config.server_lr or default_lr
    wide = {name: step.detach().to(torch.promote_types(step.dtype, torch.float32)) for name, step in delta.items()}
    direction, after = optimizer(wide, state, config.server_momentum)
    return {name: (old.detach() + lr * direction[name]).to(old.dtype) for name, old in weights.items()}, after


def fitted_to(config: FederationConfig, updates: int) -> FederationConfig | None:
    """The config with `tolerate` lowered to what so many updates allow, or None if the rule cannot work on them."""
    candidates = (config.model_copy(update={"tolerate": tolerate}) for tolerate in range(config.tolerate, -1, -1))
    return next((candidate for candidate in candidates if candidate.fewest_updates <= updates), None)


def combine(
    store: Store,
    entries: Sequence[Entry],
    weights: Mapping[str, Tensor],
    server_state: Mapping[str, Tensor],
    roles: Mapping[str, Role],
    config: FederationConfig,
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The new weights and server state. Updates are read one at a time, in site order, whenever they arrived."""
    buffers = names_with_role(roles, Role.BUFFER)
    if config.secure:
        merged = mean_update(store, entries, weights)
    else:
        sent = sorted((entry.site, entry.reply.update, entry.samples) for entry in entries if entry.accepted)
        updates = ((unpack(store.get(str(ref)).tensors, weights, roles, config), samples) for _, ref, samples in sent)
        merged = aggregate(
            ((update.deltas | update.buffers, samples) for update, samples in updates),
            fitted_to(config, len(sent)) or config,
            buffers,
        )
    trainable = names_with_role(roles, Role.TRAINABLE)
    stepped, server_state = server_step(
        {name: weights[name] for name in trainable}, {name: merged[name] for name in trainable}, server_state, config
    )
    followed = {name: weights[name] + merged[name] for name in names_with_role(roles, Role.EMA)}
    return {**weights, **stepped, **followed, **{name: merged[name] for name in buffers}}, dict(server_state)
