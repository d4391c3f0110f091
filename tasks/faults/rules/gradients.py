"""Gradients that vanish on their way back through the layers."""

import itertools
from collections.abc import Iterator

from jepaflow.configs.model import ModelConfig
from jepaflow.configs.schema import Config
from jepaflow.tasks.faults.finding import COLLAPSED, NOT_LEARNING, Changes, Finding, Fix, Rule
from jepaflow.tasks.faults.history import (
    LARGE_GRADIENT,
    SMALL_GRADIENT,
    History,
    gradient_summary,
    learning_matrices,
    listed,
    median,
)
from jepaflow.tasks.faults.trace import Snapshot

# The early layers' ‖g‖ / ‖w‖ as a share of the strongest layer's. A transformer that learns well can reach 1e-5,
# so WEAK counts only with a stalled loss; under float32's precision, the ratio counts alone.
WEAK, BELOW_PRECISION = 1e-4, 1e-7
# A sigmoid passes back a quarter of its gradient at most. A loss of half at every layer is a pattern, at any depth.
DECAYING, EACH_LAYER = 3e-3, 0.5


def _profile(snapshot: Snapshot) -> list[float]:
    return [(layer.grad_norm or 0.0) / layer.norm for layer in learning_matrices(snapshot).values()]


def _share(profile: list[float]) -> float:
    return median(profile[: max(1, len(profile) // 3)]) / max(profile)


def vanishing_gradients(history: History) -> Iterator[Finding]:
    stalled = history.stalled

    def vanishes(snapshot: Snapshot) -> bool | None:
        profile = _profile(snapshot)
        if len(profile) < 2 or not max(profile) > 0:
            return None
        steps = [earlier < EACH_LAYER * later for earlier, later in itertools.pairwise(profile)]
        limit = (DECAYING if sum(steps) >= 0.75 * len(steps) else WEAK) if stalled else BELOW_PRECISION
        # The plain norms must agree: an embedding table is large and mostly idle, which alone makes its ratio small.
        norms = [layer.grad_norm or 0.0 for layer in learning_matrices(snapshot).values()]
        return max(_share(profile), _share(norms)) < limit

    if run := history.lasting(vanishes):
        layers = learning_matrices(run[-1])
        first = next(iter(layers))
        last = max(layers, key=lambda name: (layers[name].grad_norm or 0) / layers[name].norm)
        stall = f", and the loss went from {history.first_loss:.3g} to {history.last_loss:.3g}" if stalled else ""
        yield Finding(
            cause="vanishing_gradients",
            severity="warning",
            step=run[0].step,
            evidence=f"The gradient's norm is {layers[last].grad_norm:.1e} at {last} and {layers[first].grad_norm:.1e} "
            f"at {first}{stall}.",
            fix=Fix(text="Use fewer layers, ReLU or GELU for sigmoid and tanh, or add residuals and normalisation."),
        )


def gradient_symptoms(history: History) -> Iterator[Finding]:
    """Matrices only: a bias before a normalisation rightly has no gradient."""
    matrices = {name for shot in history.trace.snapshots for name, layer in shot.layers.items() if layer.matrix}
    summaries = gradient_summary(history.trace)
    for flag, measure in (("large", f"rose above {LARGE_GRADIENT:g}"), ("small", f"averaged under {SMALL_GRADIENT:g}")):
        if names := [name for name, summary in summaries.items() if summary.flag == flag and name in matrices]:
            yield Finding(
                cause=f"{flag}_gradients",
                severity="info",
                evidence=f"The gradient norm of {listed(names)} {measure}.",
                fix=Fix(text="A symptom, not a fault: nothing needs changing for it alone."),
            )


def _fewer_layers(finding: Finding, history: History, config: Config) -> Changes:
    plain = config.model.encoder == "convnet"
    return {"model.depth": 2} if plain and config.model.depth > ModelConfig().depth else {}


_EXPLAINED = NOT_LEARNING | COLLAPSED | {"dead_units", "never_warms_up"}
VANISHING = Rule(vanishing_gradients, {"vanishing_gradients": _EXPLAINED}, _fewer_layers)
SYMPTOMS = Rule(gradient_symptoms)
