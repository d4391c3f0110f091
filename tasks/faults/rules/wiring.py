"""Parameters that should learn and cannot: no gradient reaches them, or no optimizer holds them."""

from collections.abc import Callable, Iterator

from jepaflow.tasks.faults.finding import COLLAPSED, NOT_LEARNING, Finding, Fix, Rule
from jepaflow.tasks.faults.history import History, listed
from jepaflow.tasks.faults.trace import Layer, Snapshot

# An unused head that runs but is not in the loss, such as BERT's pooler, is far smaller than this share of the model.
MAX_UNUSED_SHARE = 0.25


def _still(history: History, snapshot: Snapshot, holds: Callable[[Layer], bool]) -> list[str]:
    """Those that also do not move: a second optimizer or an EMA may be looking after them."""
    last = history.snapshots[-1].layers
    return [
        name
        for name, layer in snapshot.layers.items()
        if layer.trainable
        and holds(layer)
        and not layer.update_ratio
        and name in last
        and last[name].norm == layer.norm
    ]


def detached_graph(history: History) -> Iterator[Finding]:
    def cut_off(snapshot: Snapshot) -> list[str]:
        return _still(history, snapshot, lambda it: it.optimised and it.order is not None and it.grad_norm is None)

    def matters(snapshot: Snapshot) -> bool | None:
        if not snapshot.updates:
            return None
        layers, names = snapshot.layers, cut_off(snapshot)
        ran = [layer for layer in layers.values() if layer.trainable and layer.optimised and layer.order is not None]
        first = min((layer.order or 0 for layer in ran), default=0)
        large = sum(layers[name].size for name in names) > MAX_UNUSED_SHARE * sum(layer.size for layer in ran)
        return large or any(layers[name].order == first for name in names)

    if run := history.lasting(matters):
        reached = any(layer.grad_norm is not None for layer in run[-1].layers.values())
        yield Finding(
            cause="code_bug",
            kind="detached_graph",
            severity="warning" if reached else "critical",
            step=run[0].step,
            evidence=f"{listed(cut_off(run[-1]))} ran in the forward pass and got no gradient"
            + (", though later layers did." if reached else ", nor did any other parameter."),
            fix=Fix(
                text="Look for .detach(), .item(), .numpy() or no_grad between them and the loss, or a missing "
                "backward(). To freeze them on purpose, set requires_grad to False."
            ),
        )


def left_out_of_optimizer(history: History) -> Iterator[Finding]:
    def left_out(snapshot: Snapshot) -> list[str]:
        return _still(history, snapshot, lambda layer: not layer.optimised and bool(layer.grad_norm))

    if run := history.lasting(lambda snapshot: bool(left_out(snapshot)) if snapshot.updates else None):
        names, layers = left_out(run[-1]), run[-1].layers
        share = sum(layers[name].size for name in names) / sum(it.size for it in layers.values() if it.trainable)
        yield Finding(
            cause="code_bug",
            kind="parameters_not_in_optimizer",
            severity="warning",
            step=run[0].step,
            evidence=f"{listed(names)} ({share:.0%} of the trainable weights) get gradients, are not in the optimizer, "
            "and do not move.",
            fix=Fix(
                text="Build the optimizer once the model is complete, from all of its parameters. "
                "To freeze some on purpose, set requires_grad to False."
            ),
        )


DETACHED = Rule(detached_graph, {"detached_graph": NOT_LEARNING | COLLAPSED | {"ema_misconfigured"}})
NOT_IN_OPTIMIZER = Rule(left_out_of_optimizer, {"parameters_not_in_optimizer": NOT_LEARNING | {"large_gradients"}})
