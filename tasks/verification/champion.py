"""Does a model take the champion's place? A new encoder must clearly beat it; new labels must only do no harm."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from jepaflow.configs.section import Value
from jepaflow.configs.signals import SignalsConfig
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.text import listed
from jepaflow.tasks.data.prepared import HoldoutRule, PreparedData
from jepaflow.tasks.evaluation.candidate import Candidate
from jepaflow.tasks.evaluation.head import Head
from jepaflow.tasks.evaluation.head_scores import HeadScore
from jepaflow.tasks.evaluation.label_free import Side
from jepaflow.tasks.evaluation.scores import Gain, measurable
from jepaflow.tasks.evaluation.seen import without_seen
from jepaflow.tasks.run.executor import Executor, TooFewAnswers
from jepaflow.tasks.run.preparation import prepare_run
from jepaflow.tasks.run.summary import METRIC_NAMES
from jepaflow.tasks.verification.checks import gain_check
from jepaflow.tasks.verification.new_labels import (
    MIN_SHARE_OF_LABELS,
    HeadRecord,
    has_dropped,
    has_lost_its_lead,
    is_loss,
    score_on,
    updates_labels,
)
from jepaflow.tasks.verification.paired import PairedComparison

# What shapes a window's values. The other keys of `data.signals` say how this data's files are read.
FILTER_KEYS = ("rate", "window", "ecg_band", "ppg_band", "bands", "incomplete", "defects")
INPUT_KEYS = ("shape", "resize", "tile", "range")


class ChampionComparison(Value):
    """`worse_at` are the sites at which a model that won is significantly worse."""

    won: bool
    reason: str
    against: str | None = None
    gain: Gain | None = None
    cka: float | None = None
    worse_at: dict[str, Gain] = {}


@dataclass(frozen=True)
class ComparedModel:
    """`seen` is what it was trained on; where that is None, all that its `rule` does not hold out may have been.

    Only the challenger has `scores`, which its run measured.
    """

    model: Candidate
    rule: HoldoutRule
    seen: np.ndarray | None
    weights_hash: str | None = None
    heads: Sequence[Head] = ()
    record: HeadRecord = field(default_factory=HeadRecord)
    scores: Sequence[HeadScore] = ()

    def has_encoder_of(self, other: "ComparedModel") -> bool:
        return self.weights_hash is not None and self.weights_hash == other.weights_hash


class NotComparable(Exception):
    pass


def compare_with_champion(
    ours: ComparedModel, theirs: ComparedModel, data: PreparedData, scratch: str, threads: int, executor: Executor
) -> ChampionComparison:
    if theirs.heads and not ours.heads:
        return ChampionComparison(
            won=False, reason="The champion stays: it predicts a label, and this run had too few to."
        )

    def paired(their_head: Head | None) -> PairedComparison:
        return PairedComparison(*_sides(ours, theirs, data, executor), scratch, threads, executor, their_head)

    updated = bool(ours.heads) and updates_labels(data, theirs.record)
    try:
        if ours.has_encoder_of(theirs) and updated:
            return _compare_heads(ours, theirs, paired)
        if ours.has_encoder_of(theirs) and _serves_the_same(ours, theirs):
            reason = "It has the champion's encoder and labels, so the champion stays."
            return ChampionComparison(won=False, reason=reason, cka=1.0)
        return _compare_encoders(ours, theirs, paired(_head_to_keep(ours, theirs)), updated)
    except NotComparable as why:
        return _not_comparable(str(why))
    except InputError as error:
        return _not_comparable(f"this data cannot be read as it needs ({error})")
    except TooFewAnswers as error:
        return ChampionComparison(won=False, reason=f"The champion stays, as too few sites compared the two: {error}.")


def _compare_encoders(
    ours: ComparedModel, theirs: ComparedModel, paired: PairedComparison, updated: bool
) -> ChampionComparison:
    """It must be clearly better; or, if its labels are `updated` and it knows more than the champion, no worse."""
    if (gain := paired.gain()) is None:
        raise NotComparable("it has another objective, and too few samples have labels to compare both by")
    if not gain.samples:
        raise NotComparable("it was trained on all that this run holds out")
    news, won = listed(theirs.record.lacks(ours.record.predicts)), gain_check(gain).result == "pass"
    verdict = "It beats the champion" if won else "It does not clearly beat the champion, which stays"
    if not won and news and updated and measurable(gain) and gain.gain >= 0:
        won, verdict = True, f"It is no worse than the champion, and only it predicts {news}"
    reason = f"{verdict}. {gain.in_words()}."
    if paired.their_head:
        counts = f"{theirs.record.labels:,} labels to this run's {ours.record.labels:,}"
        reason += f" The champion was scored with its own head, from {counts}."
    if not won and news:
        reason += f" Only this version predicts {news}: `jepaflow promote` makes it the champion."
    return ChampionComparison(
        won=won, reason=reason, gain=gain, cka=paired.label_free.cka(), worse_at=paired.losses_by_site() if won else {}
    )


def _compare_heads(
    ours: ComparedModel, theirs: ComparedModel, paired: Callable[[Head], PairedComparison]
) -> ChampionComparison:
    """On the champion's encoder, new labels win unless the head is measurably worse on the champion's classes.

    That takes two signs, as each can mislead: hard labels lower a score, and the champion's head was fitted on many of
    the labels that it is now scored on.
    """
    record, gain = theirs.record, None
    news = record.lacks(ours.record.predicts)
    if not theirs.heads:
        reason = f"It gives the champion's encoder its first head, from {ours.record.labels:,} labels."
        return ChampionComparison(won=True, reason=reason)
    classes, then = record.predicts[record.target], record.score
    if not (head := next((each for each in ours.scores if each.target == record.target), None)):
        return ChampionComparison(won=False, reason=f"The champion stays: only it predicts {record.target!r}.")
    now, known = score_on(head, classes), ours.record.predicts[record.target]
    before = f", where the champion had {then.value:.3f}" if then and then.metric == now.metric else ""
    scored = f"By {METRIC_NAMES.get(now.metric, now.metric)} on {record.target}: {now.value:.3f}{before}."
    new_classes = not set(known) <= set(classes)
    if has_dropped(now, then):
        hopeless = has_lost_its_lead(now, then, len(known))
        gain = None if hopeless else paired(theirs.heads[0]).gain_on(record.target, classes if new_classes else ())
        if hopeless or (gain and is_loss(gain, new_classes=new_classes)):
            advice = "Check the new labels; `jepaflow promote` overrules this."
            reason = f"Its head is measurably worse than the champion's, which stays. {scored} {advice}"
            return ChampionComparison(won=False, reason=reason, gain=gain)
    adds = f", and adds {listed(news)}" if news else ""
    reason = f"It refits the champion's head on new labels, and is not measurably worse{adds}. {scored}"
    return ChampionComparison(won=True, reason=reason, gain=gain)


def _sides(ours: ComparedModel, theirs: ComparedModel, data: PreparedData, executor: Executor) -> tuple[Side, Side]:
    """The data as each model needs it, with a hold-out that neither was trained on."""
    config, rule = ours.model.config, ours.rule
    if ours.model.spec.kind != theirs.model.spec.kind:
        raise NotComparable("it was trained on another kind of data")
    seen = theirs.seen if data.readable else None
    if seen is None:
        if rule.key != theirs.rule.key:
            raise NotComparable("its data was split by another rule")
        rule = min(rule, theirs.rule, key=lambda rule: rule.share)  # the smaller hold-out lies within the larger

    def prepared_for(model: Candidate) -> PreparedData:
        signals = with_filters(config.data.signals, model.config.data.signals)
        same_input = all(getattr(model.spec, key) == getattr(data.spec, key) for key in INPUT_KEYS)
        if same_input and (signals, rule) == (config.data.signals, data.holdout_rule):
            return without_seen(data, seen)
        as_needed = config.model_copy(update={"data": config.data.model_copy(update={"signals": signals})})
        return without_seen(without_seen(prepare_run(as_needed, executor, spec=model.spec, rule=rule), ours.seen), seen)

    if ours.model.spec.rate and ours.model.spec.channels != theirs.model.spec.channels:
        raise NotComparable("it takes other channels")  # and a record's side of the split follows from their values
    # The first model's config says which labels are scored.
    first = ours.model.as_finetuned() if theirs.model.config.verification.finetuned else ours.model
    sides = (first, prepared_for(ours.model)), (theirs.model, prepared_for(theirs.model))
    if len({tuple(site.holdout.count for site in prepared.sites) for _, prepared in sides}) > 1:
        raise NotComparable("it cuts this data into other samples")
    return sides


def with_filters(signals: SignalsConfig, source: SignalsConfig) -> SignalsConfig:
    return signals.model_copy(update={key: getattr(source, key) for key in FILTER_KEYS})


def _serves_the_same(ours: ComparedModel, theirs: ComparedModel) -> bool:
    """Of two models with one encoder."""
    embedding = ours.heads[0].features if ours.heads and ours.model.embedding_choices() else None
    return (
        ours.record.fingerprint == theirs.record.fingerprint
        and ours.record.predicts == theirs.record.predicts
        and (embedding or ours.model.config.adapt.embedding) == theirs.model.config.adapt.embedding
    )


def _head_to_keep(ours: ComparedModel, theirs: ComparedModel) -> Head | None:
    """The champion's own, if this run has fewer labels. It may have been fitted on them, which only favours it."""
    if not (ours.heads and theirs.heads and ours.record.labels < MIN_SHARE_OF_LABELS * theirs.record.labels):
        return None
    mine, head = ours.heads[0], theirs.heads[0]
    return head if (mine.target, bool(mine.classes)) == (head.target, bool(head.classes)) else None


def _not_comparable(why: str) -> ChampionComparison:
    advice = "`jepaflow promote` overrules that, and registry.name keeps the two apart."
    return ChampionComparison(won=False, reason=f"The champion stays, as it cannot be compared: {why}. {advice}")
