"""What was measured while a model trained. A trace is thinned, and so stays the same size however long the run is."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Protocol, TypeVar

from pydantic import Field, NonNegativeFloat, PositiveInt, ValidationError

from jepaflow.configs.section import Value
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.files import write_atomically


class Dated(Protocol):
    @property
    def step(self) -> int: ...


Item = TypeVar("Item", bound=Dated)


def thin(items: Sequence[Item], limit: int, merge: Callable[[Item, Item], Item] | None = None) -> tuple[Item, ...]:
    """At most `limit` items. Those that share a stretch of steps are merged, or else the first stands for them."""
    if len(items) <= limit:
        return tuple(items)
    # Ending well under the limit makes thinning rare, so that its cost for each step is constant.
    edge, stretches = limit // 6, limit // 2
    middle = items[edge:-edge]
    first = min(item.step for item in middle)
    span = max(item.step for item in middle) - first + 1
    kept: dict[int, Item] = {}
    for item in middle:
        stretch = (item.step - first) * stretches // span
        if stretch not in kept:
            kept[stretch] = item
        elif merge:
            kept[stretch] = merge(kept[stretch], item)
    return (*items[:edge], *kept.values(), *items[-edge:])


FORMAT = 1
MAX_POINTS, MAX_SNAPSHOTS, MAX_VALIDATIONS, MAX_BREAKS = 1024, 64, 256, 8
# 64 snapshots of 10,000 tensors come to about half of this.
MAX_FILE_BYTES = 256 * 2**20

Count = Annotated[int, Field(ge=0, lt=2**53)]


class Point(NamedTuple):
    """`steps` steps from `step` on. `loss` is the mean of their finite losses; the last five fields count steps."""

    step: Count
    steps: Annotated[int, Field(ge=1, lt=2**53)]
    loss: float
    lr: float
    non_finite: int
    updates: int  # the optimizer stepped
    stale: int  # it stepped on a gradient that still held the previous step's
    discarded: int  # a gradient was cleared that no step had used
    eval_mode: int  # a BatchNorm that is being trained was in eval mode

    def merged(self, later: "Point") -> "Point":
        finite = [(point.loss, point.steps - point.non_finite) for point in (self, later) if math.isfinite(point.loss)]
        weight = sum(count for _, count in finite)
        loss = sum(value * (count / weight) for value, count in finite) if weight else math.nan
        steps = self.steps + later.steps
        lr = (self.lr * self.steps + later.lr * later.steps) / steps
        return Point(self.step, steps, loss, lr, *(a + b for a, b in zip(self[4:], later[4:], strict=True)))


class Layer(NamedTuple):
    """One parameter tensor at one step."""

    size: PositiveInt
    matrix: bool  # two dimensions or more: not a bias or a gain
    trainable: bool
    optimised: bool  # the optimizer holds it
    order: int | None  # its module's place in the forward pass; None if that did not run
    grad_norm: float | None
    update_ratio: float | None  # ‖Δw‖ / ‖w‖ over one optimizer step
    dead: float | None  # the share of its units that never fired
    norm: float
    mean: float
    std: float
    min: float
    max: float
    nans: int
    infs: int


class Representation(Value):
    """A batch of features. A spread is the RMS distance from the batch's mean, as a share of the RMS length."""

    variance: float
    spread: float
    effective_rank: float
    used_rank: int  # directions that carry more than rounding noise
    full_rank: int  # the most that a batch of this shape can have
    target_spread: float | None = None
    target_variance: float | None = None
    cosine: float | None = None


class Backward(Value):
    """From the loss to one update. NaN stands for what could not be measured."""

    shrink: float  # a gradient's norm after the backward pass, over its norm in the update
    softmax_twice: bool = False  # the output's gradient is that of a cross-entropy on probabilities
    sensitivity: float = math.nan  # the share of the loss that swapping two samples' outputs changes, to first order
    alignment: float = math.nan  # of that change, the net share: up to 1 if the swap raises the loss
    difference: float = math.nan  # between two samples' outputs


class Tally(Value):
    """Updates of some kind, the first of which began at `step`."""

    step: int
    count: int

    @classmethod
    def after(cls, known: "Tally | None", step: int) -> "Tally":
        return cls(step=known.step, count=known.count + 1) if known else cls(step=step, count=1)


class Loop(Value):
    """What `watch` saw of a user's loop."""

    other_optimizers: bool = False
    lost_batches: Tally | None = None  # used only the last of several batches' gradients
    dropout_off: Tally | None = None
    idle_dropout: tuple[str, ...] = ()


class Snapshot(Value):
    """The costly measurements, taken at some steps only. `ema_rate` is the share of its gap that the target closed."""

    step: int
    lr: float
    updates: int
    layers: dict[str, Layer]
    eval_modules: tuple[str, ...] = ()
    idle_norms: tuple[str, ...] = ()  # the BatchNorms among `eval_modules` that are being trained
    representation: Representation | None = None
    ema_rate: float | None = None
    backward: Backward | None = None


class Validation(Value):
    step: int
    loss: float | None = None
    accuracy: float | None = None


class Break(Value):
    """The loss stopped being finite. `largest_output` is the model's, where it was seen."""

    step: int
    bad_inputs: int
    largest_output: float | None = None


class Crash(Value):
    step: int
    message: str


class Overlap(Value):
    """Of `checked` held-out samples, `found` are in the training data too; `by_chance` would be in a clean split."""

    kind: Literal["same_sample", "same_subject", "exact_duplicates", "near_duplicates"]
    step: int | None = None
    found: int
    checked: int
    by_chance: NonNegativeFloat = 0.0


class Coverage(Value):
    """In the last round, `drawn` samples were trained on: `distinct` different ones, of the site's `available`."""

    drawn: int
    distinct: int
    available: int


class Trace(Value):
    """`base_lr` is the rate that a schedule scales; `lr_gain` is the rate in force over the rate that it asked for."""

    format: int = FORMAT
    planned_steps: int | None = None
    adaptive: bool = True  # the optimizer divides by the gradient's size, as Adam does
    base_lr: float | None = None
    lr_gain: float = 1.0
    points: tuple[Point, ...] = ()
    snapshots: tuple[Snapshot, ...] = ()
    validations: tuple[Validation, ...] = ()
    breaks: tuple[Break, ...] = ()
    overlaps: tuple[Overlap, ...] = ()
    coverage: Coverage | None = None
    crash: Crash | None = None
    loop: Loop | None = None

    @property
    def steps(self) -> int:
        return sum(point.steps for point in self.points)

    def save(self, path: str | Path) -> None:
        write_atomically(Path(path), self.model_dump_json())

    @classmethod
    def load(cls, path: str | Path) -> "Trace":
        path, advice = Path(path), "Give a file that watch.save() or a run wrote."
        if not path.is_file():
            raise InputError(f"{path}: no such file. {advice}")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path}: over {MAX_FILE_BYTES >> 20} MiB, which no trace is. {advice}")
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}: not JSON ({error}). {advice}") from None
        if not isinstance(content, dict) or not {"format", "points"} <= content.keys():
            raise InputError(f"{path}: not a trace. {advice}")
        if content["format"] != FORMAT:
            raise InputError(
                f"{path}: trace format {content['format']!r}, but this jepaflow reads {FORMAT}. Upgrade it."
            )
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            raise InputError(f"{path}: a damaged trace ({place}: {first['msg']}). {advice}") from None

    @classmethod
    def join(cls, segments: Sequence["Trace"]) -> "Trace":
        """One site's rounds, in order, as one trace."""
        if not segments:
            return cls()
        joined = {
            "lr_gain": next((part.lr_gain for part in reversed(segments) if part.lr_gain != 1), 1.0),
            "points": thin([p for part in segments for p in part.points], MAX_POINTS, Point.merged),
            "snapshots": thin([s for part in segments for s in part.snapshots], MAX_SNAPSHOTS),
            "validations": thin([v for part in segments for v in part.validations], MAX_VALIDATIONS),
            "breaks": first_and_last([b for part in segments for b in part.breaks]),
            "overlaps": worst_overlaps(o for part in segments for o in part.overlaps),
            "crash": next((part.crash for part in segments if part.crash), None),
        }
        return segments[-1].model_copy(update=joined)


def first_and_last(breaks: Sequence[Break]) -> tuple[Break, ...]:
    return tuple(breaks) if len(breaks) <= MAX_BREAKS else (*breaks[: MAX_BREAKS - 1], breaks[-1])


def worst_overlaps(overlaps: Iterable[Overlap]) -> tuple[Overlap, ...]:
    """For each kind, the largest overlap, dated by the first."""
    worst: dict[str, Overlap] = {}
    for overlap in overlaps:
        known = worst.get(overlap.kind)
        if known is None or not known.found:
            worst[overlap.kind] = overlap
        elif overlap.found * known.checked > known.found * overlap.checked:
            worst[overlap.kind] = overlap.model_copy(update={"step": known.step})
    return tuple(worst.values())
