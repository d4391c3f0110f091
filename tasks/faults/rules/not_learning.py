"""A loop that runs, and moves the weights, and learns nothing; and a loss that cannot fall far."""

import math
from collections.abc import Iterator

import numpy as np

from jepaflow.tasks.faults.finding import DIVERGED, Finding, Fix, Rule
from jepaflow.tasks.faults.history import STALLED, History, fall, median
from jepaflow.tasks.faults.rules.learning_rate import warming_up
from jepaflow.tasks.faults.trace import Backward

# Before so many updates, a slow start looks the same.
MIN_UPDATES = 80
# A loss that moves by less than this share is flat. Memorising wrong labels lowers it by about as much in a few epochs.
FLAT = 0.03
# Outputs that explain 4% of a target's variance have this sensitivity, and so do logits with a spread of 0.4.
INSENSITIVE = 0.35
# A loss also falls while a model learns the targets' mean; but then it may have learned more, so the limit is lower.
INSENSITIVE_AFTER_A_FALL = 0.2
# A model that learns slowly has small outputs too, but they point to their own targets.
ALIGNED = 0.25
# Soft labels put a floor under the loss, which makes a good model insensitive too; but its logits differ by more than
# this. For a regression, the limit is a share of the error, √loss.
CLOSE_LOGITS, CLOSE_SHARE = 0.5, 0.2
# A held-out loss above this multiple of the first training loss may be on another scale.
SAME_SCALE = 1.3
ACCURACY_GAINED = 0.1
MIN_SNAPSHOTS = MIN_VALIDATIONS = 3
_CHECK = Fix(
    text="Check that each input still has its own label after shuffling, sorting and batching, and that the outputs "
    "and the targets have the shapes that the loss expects. Then see that the model can overfit one batch."
)


def softmax_before_cross_entropy(history: History) -> Iterator[Finding]:
    found = [shot for shot in history.snapshots if shot.backward and shot.backward.softmax_twice]
    if len(found) >= MIN_SNAPSHOTS:
        yield Finding(
            cause="code_bug",
            kind="softmax_before_cross_entropy",
            severity="warning",
            evidence="The gradient at the model's output is that of a cross-entropy that was given probabilities, to "
            f"which it applies a second softmax. The loss went from {history.first_loss:.3g} to "
            f"{history.last_loss:.3g}.",
            fix=Fix(text="Remove the softmax: cross_entropy and CrossEntropyLoss take logits."),
        )


def _ignores_input(seen: list[Backward], loss: float, max_sensitivity: float = INSENSITIVE) -> bool:
    close = median(it.difference for it in seen) < max(CLOSE_LOGITS, CLOSE_SHARE * math.sqrt(abs(loss)))
    return close and median(it.sensitivity for it in seen) < max_sensitivity


def _stuck(history: History) -> bool:
    late = history.backwards(history.steps[-1] / 2)
    fell = fall(history.first_loss, history.last_loss) > STALLED
    return (
        _flat(history, since=0.25)
        and _ignores_input(late, history.last_loss, INSENSITIVE_AFTER_A_FALL if fell else INSENSITIVE)
        and not sum(it.alignment for it in late) > ALIGNED * len(late)
    )


def _flat(history: History, since: float) -> bool:
    """From that share of the run on, the two halves' mean losses are the same, but for noise."""
    middle = history.steps[-1] * (1 + since) / 2
    halves = (history.steps >= since * history.steps[-1]) & (history.steps < middle), history.steps >= middle
    if not halves[0].any():
        return False
    early, late = (np.average(history.losses[half], weights=history.weights[half]) for half in halves)
    noise = 2 * median(np.abs(np.diff(history.losses))) / math.sqrt(halves[1].sum())
    return bool(abs(early - late) < FLAT * abs(early) + noise)


def _held_out(history: History) -> tuple[list[float], bool]:
    """The held-out losses, and whether they or the accuracies got better."""
    measured = history.trace.validations
    losses = [it.loss for it in measured if it.loss is not None and math.isfinite(it.loss)]
    scores = [it.accuracy for it in measured if it.accuracy is not None and math.isfinite(it.accuracy)]
    gained = bool(scores) and median(scores[-3:]) - scores[0] > ACCURACY_GAINED * (100 if max(scores) > 1 else 1)
    return losses, gained or (bool(losses) and fall(losses[0], median(losses[-3:])) > FLAT)


def not_learning(history: History) -> Iterator[Finding]:
    """Only under `watch`. A JEPA's loss need not fall, and a run has its gate to say whether it learned."""
    loop, updates = history.trace.loop, sum(point.updates for point in history.points)
    if loop is None or history.fatal or min(updates, len(history.points)) < MIN_UPDATES:
        return
    held_out, improved = _held_out(history)
    if improved or history.fits_already or any(shot.representation or shot.ema_rate for shot in history.snapshots):
        return
    losses = f"The loss went from {history.first_loss:.3g} to {history.last_loss:.3g} in {updates} updates"
    # An adversary's loss and a policy gradient's are not meant to fall.
    should_fall = not loop.other_optimizers and history.losses.min() > 0 and not warming_up(history)
    best = min(held_out) / history.first_loss if should_fall and len(held_out) >= MIN_VALIDATIONS else math.nan
    if should_fall and _stuck(history):
        evidence = f"{losses} and has stopped falling, and the outputs hardly depend on the inputs."
    elif 1 - FLAT < best < SAME_SCALE and _ignores_input(history.backwards(0)[:MIN_SNAPSHOTS], history.first_loss):
        evidence = f"{losses}, but the held-out loss, {min(held_out):.3g} at best, is still an untrained model's."
    else:
        if history.stalled and _flat(history, since=0):
            fix = Fix(text=f"That is normal for a GAN, in reinforcement learning, or once converged. If not: {_CHECK}")
            yield Finding(cause="flat_loss", severity="info", evidence=f"{losses}.", fix=fix)
        return
    yield Finding(
        cause="not_learning", severity="warning", evidence=f"Nothing is being learned. {evidence}", fix=_CHECK
    )


SOFTMAX = Rule(softmax_before_cross_entropy, {"softmax_before_cross_entropy": DIVERGED})
RULE = Rule(not_learning, {"not_learning": {"overfitting", "small_gradients"}})
