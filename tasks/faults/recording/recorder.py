"""Turns a training loop into a trace: a few numbers at each step, and a snapshot of every layer now and then."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parameter import is_lazy

from jepaflow.tasks.faults import trace as limits
from jepaflow.tasks.faults.recording.activity import Activity
from jepaflow.tasks.faults.recording.layers import GradientFlow, LayerProbe, as_floats
from jepaflow.tasks.faults.recording.loop import LoopProbe
from jepaflow.tasks.faults.recording.representation import EmaProbe, describe
from jepaflow.tasks.faults.trace import Break, Crash, Overlap, Point, Snapshot, Trace, Validation, thin

# Most runs that diverge do it in their first steps, and hide it afterwards behind the huge weights that it left.
FIRST_STEPS = frozenset({0, 1, 3, 7})
# A snapshot costs about a third of a small model's step.
PERIOD, LONG_RUN, LONG_RUN_PERIOD = 25, 2000, 100
# A spike is a loss this many mean deviations, and half its own size, above its running mean; or a doubled rate.
DEVIATIONS = 6
MEMORY = 0.8
SPIKES_IN_A_ROW, STEPS_PER_SPIKE = 3, 50


class SnapshotSchedule:
    """By the step's number, so that short rounds are sampled like one long run; and right after a spike."""

    def __init__(self) -> None:
        self._mean = self._lr = math.nan
        self._deviation = 0.0
        self._allowance = float(SPIKES_IN_A_ROW)
        self._extra = -1

    def due(self, step: int) -> bool:
        return (
            step == self._extra or step in FIRST_STEPS or step % (PERIOD if step < LONG_RUN else LONG_RUN_PERIOD) == 0
        )

    def observe(self, step: int, loss: float, lr: float) -> None:
        rise = loss - self._mean
        spiked = rise > max(DEVIATIONS * self._deviation, abs(self._mean) / 2) or lr > 2 * self._lr
        self._allowance = min(SPIKES_IN_A_ROW, self._allowance + 1 / STEPS_PER_SPIKE)
        if spiked and self._allowance >= 1:
            self._allowance -= 1
            self._extra = step + 1
        self._lr = lr
        if math.isfinite(rise):
            self._mean += (1 - MEMORY) * rise
            self._deviation += (1 - MEMORY) * (abs(rise) - self._deviation)
        elif math.isfinite(loss):
            self._mean = loss


# A snapshot waits this many steps for an update, as it must under gradient accumulation.
MAX_WAIT_STEPS = 64
MAX_MESSAGE_LENGTH = 400


class _Unread(NamedTuple):
    """A step, whose loss may still be on a GPU."""

    step: int
    lr: float
    counts: tuple[bool, ...]
    loss: float | Tensor
    inputs: Iterable[Tensor]
    output: Tensor | None


class Recorder:
    """Call `begin` before each step and `end` after it. It only reads: no weight, gradient or random state changes."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        first_step: int = 0,
        followers: Sequence[Tensor] = (),
        loop: LoopProbe | None = None,
    ) -> None:
        self.step = first_step
        self.lr = _rate(optimizer)
        self.overlaps: list[Overlap] = []
        self._optimizer, self._followers, self._loop = optimizer, followers, loop
        self._modules = dict(model.named_modules())
        self._norms = {name: module for name, module in self._modules.items() if isinstance(module, _BatchNorm)}
        self._flow = GradientFlow([p for p in self._held() if p.requires_grad and not is_lazy(p)])
        self._activity = Activity(list(self._modules.values()), own_hook=loop is None)
        self._schedule = SnapshotSchedule()
        self._hook = optimizer.register_step_post_hook(self._stepped)
        self._probe: LayerProbe | None = None
        self._ema: EmaProbe | None = None
        self._waited = 0
        self._eval_modules: tuple[str, ...] = ()
        self._idle_norms: tuple[str, ...] = ()
        self._unread: list[_Unread] = []
        self._points: list[Point] = []
        self._snapshots: list[Snapshot] = []
        self._validations: list[Validation] = []
        self._breaks: tuple[Break, ...] = ()
        self._crash: Crash | None = None

    def _held(self) -> list[Tensor]:
        return [parameter for group in self._optimizer.param_groups for parameter in group["params"]]

    def begin(self) -> None:
        if self._probe is None and self._schedule.due(self.step):
            self._probe, self._waited = LayerProbe(self._modules), 0
            self._ema = EmaProbe(self._followers, self._held()) if self._followers else None
            self._activity.listen()
            if self._loop:
                self._loop.listen(self._activity)

    def read_gradients(self) -> None:
        """The optimizer's step does this by itself; call it earlier to see the gradients before they are clipped."""
        if self._probe and not self._probe.has_gradients:
            self._probe.read_gradients(self._activity)
            self._eval_modules = tuple(name for name, module in self._modules.items() if not module.training)

    def _stepped(self, *_: Any) -> None:
        # Read here, since a scheduler or a validation may come between the optimizer's step and `end`.
        self.lr = _rate(self._optimizer)
        self._idle_norms = self._trained_norms_in_eval_mode()
        self._flow.stepped()
        if self._loop:
            self._loop.stepped(self.step)
        self.read_gradients()

    def _trained_norms_in_eval_mode(self) -> tuple[str, ...]:
        resting = {name: norm for name, norm in self._norms.items() if not norm.training and norm.track_running_stats}
        if not resting:
            return ()
        held, whole_model = {id(parameter) for parameter in self._held()}, not self._modules[""].training
        return tuple(
            name
            for name, norm in resting.items()
            if (_learns(norm.weight) and id(norm.weight) in held if norm.affine else whole_model)
        )

    def end(
        self,
        loss: float | Tensor,
        inputs: Iterable[Tensor] = (),
        output: Tensor | None = None,
        features: Tensor | None = None,
        prediction: Tensor | None = None,
        target: Tensor | None = None,
    ) -> None:
        """`inputs` and `output` are read only when the loss stops being finite; the rest only for a snapshot.

        Reading a loss that is on a GPU waits for it. So that is done at snapshots, and every PERIOD steps.
        """
        updates, stale, discarded = self._flow.take()
        counts = updates > 0, stale, discarded, updates > 0 and bool(self._idle_norms)
        self._unread.append(_Unread(self.step, self.lr, counts, loss, inputs, output))
        if self._probe or self.step % PERIOD == 0 or not isinstance(loss, Tensor) or loss.is_cpu:
            self.read_losses()
        self._waited += 1
        if self._probe and (updates or discarded or self.broken or self._waited >= MAX_WAIT_STEPS):
            self._snapshot(self._probe, updates, features, prediction, target)
        self.step += 1

    @property
    def broken(self) -> bool:
        """Whether the last loss that was read is not finite."""
        return bool(self._points and self._points[-1].non_finite)

    def read_losses(self) -> None:
        unread, self._unread = self._unread, []
        for each, loss in zip(unread, as_floats([each.loss for each in unread]), strict=True):
            broken = not math.isfinite(loss)
            if broken and not self.broken:
                self._note_break(each)
            self._points.append(
                Point(each.step, 1, math.nan if broken else loss, each.lr, *map(int, (broken, *each.counts)))
            )
            self._schedule.observe(self.step, loss, each.lr)
        if len(self._points) > limits.MAX_POINTS:
            self._points = list(thin(self._points, limits.MAX_POINTS, Point.merged))

    def _note_break(self, at: _Unread) -> None:
        bad, output = max((int((~tensor.isfinite()).sum()) for tensor in at.inputs), default=0), at.output
        largest = float(output.detach().abs().max()) if output is not None and output.numel() else None
        noted = Break(step=at.step, bad_inputs=bad, largest_output=largest)
        self._breaks = limits.first_and_last([*self._breaks, noted])
        if len(self._breaks) == 1 and self._probe is None:
            # Too late for the update, but not for where the NaNs are.
            probe = LayerProbe(self._modules)
            probe.read_gradients(self._activity)
            self._snapshot(probe, 0, None, None, None)

    def _snapshot(
        self, probe: LayerProbe, updates: int, features: Tensor | None, prediction: Tensor | None, target: Tensor | None
    ) -> None:
        self.read_gradients()
        self._activity.stop()
        snapshot = Snapshot.model_construct(
            step=self.step,
            lr=self.lr,
            updates=updates,
            layers=probe.layers(self._activity, {id(parameter) for parameter in self._held()}, updates),
            eval_modules=self._eval_modules,
            idle_norms=self._idle_norms,
            representation=None if features is None else describe(features, prediction, target),
            ema_rate=self._ema.rate() if self._ema and updates else None,
            backward=self._loop.backward(self._points[-1].loss if updates else math.nan) if self._loop else None,
        )
        self._snapshots = list(thin([*self._snapshots, snapshot], limits.MAX_SNAPSHOTS))
        self._probe = self._ema = None

    def validation(self, loss: float | None, accuracy: float | None = None) -> None:
        measured = Validation(step=max(0, self.step - 1), loss=loss, accuracy=accuracy)
        self._validations = list(thin([*self._validations, measured], limits.MAX_VALIDATIONS))

    def crashed(self, error: BaseException) -> str:
        message = " ".join(f"{type(error).__name__}: {error}".split())[:MAX_MESSAGE_LENGTH]
        self._crash = Crash(step=self.step, message=message)
        return message

    def close(self) -> None:
        self._hook.remove()
        self._flow.close()
        if self._loop:
            self._loop.close()
        self._activity.stop()
        self._probe = self._ema = None

    def trace(self, planned_steps: int | None) -> Trace:
        groups = self._optimizer.param_groups
        scheduled = [float(group.get("max_lr", group["initial_lr"])) for group in groups if "initial_lr" in group]
        return Trace.model_construct(
            planned_steps=planned_steps,
            adaptive=any("eps" in group or "betas" in group for group in groups),
            base_lr=max(scheduled, default=None),
            points=tuple(self._points),
            snapshots=tuple(self._snapshots),
            validations=tuple(self._validations),
            breaks=self._breaks,
            overlaps=limits.worst_overlaps(self.overlaps),
            crash=self._crash,
            loop=self._loop.summary() if self._loop else None,
        )


def _learns(parameter: Tensor) -> bool:
    return parameter.requires_grad and parameter.grad is not None


def _rate(optimizer: torch.optim.Optimizer) -> float:
    """The largest of the groups' rates; NaN for an optimizer that sets its own."""
    return max(
        (float(group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None), default=math.nan
    )
