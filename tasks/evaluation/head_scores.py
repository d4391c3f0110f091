"""What cross-validated heads show: whether the encoder learned, whether a baseline is better, and what to warn of."""

import math
from collections.abc import Iterator, Mapping, Sequence

from jepaflow.configs.section import Value
from jepaflow.configs.support.text import listed
from jepaflow.tasks.data.labels.targets import is_yes_no
from jepaflow.tasks.evaluation.cross_validation import Validated
from jepaflow.tasks.evaluation.estimate import MIN_RANDOM_IN_CLASS
from jepaflow.tasks.evaluation.scores import Gain, measurable
from jepaflow.tasks.faults.finding import Finding, Fix

UNTRAINED = "untrained encoder"
PUBLISHED = "frozen model as published"
RAW = "raw input"
# With fewer labels, even a gain of five points is often not significant.
MIN_DECISIVE_LABELS = 300
# With fewer, a class's recall is not known to ±30 points.
MIN_LABELS_IN_CLASS = 10
# Under this, the head misses a class clearly more often than it finds it.
MIN_RECALL = 0.4
# A head that is surely this far behind a baseline's is worse to serve, whatever else its encoder is good at.
MAX_EXCUSED_LOSS = 0.05


class HeadScore(Value):
    """The head that is served, scored on `n` labels that it was not fitted on. It was fitted on `labels`.

    Where `suggest` chose some of them, `random` counts the others, on which the interval rests.
    `by_class` is each class's recall. `features` names the feature set that was chosen, and `alternatives` scores the
    others. A yes/no label has a `threshold` for its probability among several findings: its share of the labels.
    """

    target: str
    metric: str
    value: float
    interval: tuple[float, float]
    by_class: dict[str, float]
    n: int
    labels: int
    protocol: str
    features: str
    alternatives: dict[str, float]
    random: int | None = None
    threshold: float | None = None
    self_trained: bool = False

    @classmethod
    def of(cls, head: Validated) -> "HeadScore":
        return cls(
            target=head.target.name,
            metric=head.metric,
            value=head.estimate.value,
            interval=head.estimate.interval,
            by_class={name: recall for name, (recall, _) in head.recalls().items()},
            n=head.estimate.samples,
            labels=int(head.labels.sum()),
            protocol=head.protocol,
            features=head.head.features,
            alternatives=dict(head.alternatives),
            random=head.random.samples if head.random else None,
            threshold=head.labels[1] / head.labels.sum() if is_yes_no(head.target.classes) else None,
            self_trained=head.self_trained,
        )


class BaselineScore(Value):
    """The same kind of head on a free alternative, by the first head's metric."""

    name: str
    value: float
    interval: tuple[float, float]

    @classmethod
    def of(cls, name: str, head: Validated) -> "BaselineScore":
        return cls(name=name, value=head.estimate.value, interval=head.estimate.interval)


def learning_gain(ours: Validated, untrained: Validated, *, declared: bool = False) -> Gain | None:
    """By the head, or else by the nearest class mean: with many labels, a head does well even on random features.

    None if the labels are too few to confirm a gain that they suggest, unless the user has `declared` that they decide.
    """
    gain = ours.gain_over(untrained)
    if not gain.interval[0] > 0 and (by_means := ours.class_means_gain_over(untrained)):
        gain = max(gain, by_means, key=lambda each: each.interval[0])
    undecided = gain.samples < MIN_DECISIVE_LABELS and gain.interval[0] <= 0 < gain.gain
    return None if not declared and (undecided or not measurable(gain)) else gain


def unmeasured(target: str) -> Gain:
    nothing = dict.fromkeys(("ours", "theirs", "gain"), math.nan)
    return Gain(metric=target, higher_is_better=True, interval=(math.nan, math.nan), samples=0, groups=0, **nothing)


def beats_beyond_doubt(name: str, baseline: Validated, ours: Validated) -> str | None:
    """In words, if its head is significantly better, and either by far or with better class means too.

    A narrow embedding may keep the classes as far apart as the raw input, yet lose a little with many labels.
    """
    gain, by_means = ours.gain_over(baseline), ours.class_means_gain_over(baseline)
    excused = by_means and not _is_loss(by_means) and gain.interval[1] > -MAX_EXCUSED_LOSS
    return _loss_in_words(name, gain) if _is_loss(gain) and not excused else None


def _is_loss(gain: Gain) -> bool:
    return measurable(gain) and gain.interval[1] < 0


def _loss_in_words(name: str, gain: Gain) -> str:
    low, high = gain.interval
    return f"A head on the {name} is better. {gain.in_words()} (gain {low:+.3f} to {high:+.3f}, 95%)."


def head_findings(
    heads: Sequence[Validated], baselines: Mapping[str, Validated], *, labels_decide: bool
) -> Iterator[Finding]:
    """`baselines` are for the first head's target."""
    for name, baseline in baselines.items():
        if _is_loss(gain := heads[0].gain_over(baseline)):
            yield Finding(
                cause="beaten_by_baseline",
                kind=name,
                severity="warning",
                evidence=_loss_in_words(name, gain),
                fix=Fix(
                    text="Train for longer, widen the embedding, or choose `views` that keep what the label needs."
                ),
            )
    for head in heads:
        yield from _class_findings(head)
    if heads[0].random:
        yield _on_chosen_labels(heads[0], heads[0].random.samples)
    if not labels_decide:
        yield Finding(
            cause="labels_inconclusive",
            severity="info",
            evidence=f"{heads[0].scores.samples} labels are too few to tell whether the encoder learned, so the gate "
            "measured that without them.",
            fix=Fix(text=f"Label about {MIN_DECISIVE_LABELS} samples."),
        )
    if not heads[0].fold_heads:
        yield Finding(
            cause="not_cross_validated",
            severity="info",
            evidence="A site runs release 0.1.0, or the sites have too few labels of each class to send sums by fold. "
            "So heads were scored on the hold-out only, by plain accuracy or error, and with no recall by class.",
            fix=Fix(text="Upgrade jepaflow at every site, or add labels."),
        )


def _on_chosen_labels(head: Validated, random: int) -> Finding:
    if mixed_in := head.estimate.chosen:
        rests = f"They are too few, so the score also counts {mixed_in:,} chosen ones, and its interval is widened to "
        rests += "what the random ones allow"
    else:
        rests = "The score and its interval rest on those alone"
    return Finding(
        cause="chosen_labels",
        kind=head.target.name,
        severity="info",
        evidence=f"Samples that `suggest` chose are easier or harder than most. {random:,} of the "
        f"{head.scores.samples:,} labels could be scored as drawn at random. {rests}. Recalls, probes and comparisons "
        "count every label.",
        fix=Fix(text=f"The interval narrows once every class has {MIN_RANDOM_IN_CLASS} random labels or more."),
    )


def _class_findings(head: Validated) -> Iterator[Finding]:
    target, counts = head.target.name, zip(head.target.classes, head.labels, strict=False)
    if missed := [f"{name!r} (0 of {count})" for name, (recall, count) in head.recalls().items() if not recall]:
        yield Finding(
            cause="class_never_found",
            kind=target,
            severity="warning",
            evidence=f"In cross-validation, the head found no sample of {listed(missed)}.",
            fix=Fix(text="Check these labels, and add more of them."),
        )
    recalls = {name: each for name, each in head.recalls().items() if 0 < each[0] < MIN_RECALL}
    if weak := [f"{name!r} ({round(recall * count)} of {count})" for name, (recall, count) in recalls.items()]:
        yield Finding(
            cause="class_rarely_found",
            kind=target,
            severity="warning",
            evidence=f"In cross-validation, the head found few samples of {listed(weak)}.",
            fix=Fix(text="Check these labels and those that they are taken for, and add more of both."),
        )
    if rare := [f"{name!r} ({count})" for name, count in counts if count < MIN_LABELS_IN_CLASS]:
        yield Finding(
            cause="too_few_labels",
            kind=target,
            severity="warning",
            evidence=f"The head was fitted on few labels of {listed(rare)}, so its recall there is uncertain.",
            fix=Fix(text=f"Label at least {MIN_LABELS_IN_CLASS} samples of every class."),
        )


class ModelCost(Value):
    """`value` is the first head's score; None without labels, and for a teacher where the data stays at its sites."""

    name: str
    value: float | None
    parameters: int
    samples_a_second: float
