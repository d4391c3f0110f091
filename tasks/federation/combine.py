"""From a round's accepted updates to the next global weights. The audit recomputes a round with this."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from jepaflow.configs.federation import FederationConfig
from jepaflow.models.objectives.base import Role, names_with_role
from jepaflow.tasks.federation.aggregators.registry import aggregate
from jepaflow.tasks.federation.server_optimizers import server_step
from jepaflow.tasks.federation.update import Tensors, unpack
from jepaflow.tasks.run.journal import Entry
from jepaflow.tasks.sharding.store import Store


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
) -> tuple[Tensors, Tensors]:
    """The new weights and server state. Updates are read one at a time, in site order, whenever they arrived."""
    sent = sorted((entry.site, entry.reply.update, entry.samples) for entry in entries if entry.accepted)
    updates = ((unpack(store.get(str(ref)).tensors, weights, roles, config), samples) for _, ref, samples in sent)
    buffers = names_with_role(roles, Role.BUFFER)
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
