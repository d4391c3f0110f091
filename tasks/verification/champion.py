"""Does a model that passed the gate clearly beat the champion? Anything less leaves the champion where it is."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jepaflow.configs.section import Value
from jepaflow.configs.signals import SignalsConfig
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.text import listed
from jepaflow.tasks.data.prepared import HoldoutRule, PreparedData
from jepaflow.tasks.evaluation.candidate import Candidate
from jepaflow.tasks.evaluation.head import Head
from jepaflow.tasks.evaluation.scores import Gain
from jepaflow.tasks.evaluation.seen import without_seen
from jepaflow.tasks.run.executor import Executor, TooFewAnswers
from jepaflow.tasks.run.preparation import prepare_run
from jepaflow.tasks.verification.checks import gain_check
from jepaflow.tasks.verification.paired import PairedComparison

# What shapes a window's values. The other keys of `data.signals` say how this data's files are read.
FILTER_KEYS = ("rate", "window", "ecg_band", "ppg_band")
# With a smaller share of the champion's labels, a new head on its encoder would be worse than the one that it serves.
MIN_SHARE_OF_LABELS = 0.8


class ChampionComparison(Value):
    won: bool
    reason: str
    against: str | None = None
    gain: Gain | None = None
    cka: float | None = None


@dataclass(frozen=True)
class ComparedModel:
    """`seen` is what it was trained on; where that is None, all that its `rule` does not hold out may have been.

    `labels` is how many its first head was fitted on, or 0 if that is not known.
    """

    model: Candidate
    rule: HoldoutRule
    seen: np.ndarray | None
    heads: Sequence[Head] = ()
    labels: int = 0

    @property
    def predicts(self) -> dict[str, tuple[str, ...]]:
        return {head.target: head.classes for head in self.heads}


def compare_with_champion(
    ours: ComparedModel, theirs: ComparedModel, data: PreparedData, scratch: str, threads: int, executor: Executor
) -> ChampionComparison:
    config, rule = ours.model.config, ours.rule
    if theirs.predicts and not ours.predicts:
        return ChampionComparison(
            won=False, reason="The champion stays: it predicts a label, and this run had too few to."
        )
    if ours.model.spec.kind != theirs.model.spec.kind:
        return _not_comparable("it was trained on another kind of data")
    seen = theirs.seen if data.readable else None
    if seen is None:
        if rule.key != theirs.rule.key:
            return _not_comparable("its data was split by another rule")
        rule = min(rule, theirs.rule, key=lambda rule: rule.share)  # the smaller hold-out lies within the larger

    def prepared_for(model: Candidate) -> PreparedData:
        signals = with_filters(config.data.signals, model.config.data.signals)
        same_input = (model.spec.shape, model.spec.resize) == (data.spec.shape, data.spec.resize)
        if same_input and (signals, rule) == (config.data.signals, data.holdout_rule):
            return without_seen(data, seen)
        as_needed = config.model_copy(update={"data": config.data.model_copy(update={"signals": signals})})
        return without_seen(without_seen(prepare_run(as_needed, executor, spec=model.spec, rule=rule), ours.seen), seen)

    own_head = _head_to_keep(ours, theirs)
    try:
        sides = [(model, prepared_for(model)) for model in (ours.model, theirs.model)]
        if len({tuple(site.holdout.count for site in prepared.sites) for _, prepared in sides}) > 1:
            return _not_comparable("it cuts this data into other samples")
        paired = PairedComparison(sides[0], sides[1], scratch, threads, executor, own_head)
        if (gain := paired.gain()) is None:
            return _not_comparable("it has another objective, and too few samples have labels to compare both by")
        similarity = paired.label_free.cka()
    except InputError as error:
        return _not_comparable(f"this data cannot be read as it needs ({error})")
    except TooFewAnswers as error:
        return ChampionComparison(won=False, reason=f"The champion stays, as too few sites compared the two: {error}.")
    if not gain.samples:
        return _not_comparable("it was trained on all that this run holds out")
    won = gain_check(gain).result == "pass"
    verdict = "It beats the champion" if won else "It does not clearly beat the champion, which stays"
    reason = f"{verdict}. {gain.in_words()}."
    if own_head:
        reason += (
            f" The champion was scored with its own head, from {theirs.labels:,} labels to this run's {ours.labels:,}."
        )
    if not won and (news := _only_ours(ours, theirs)):
        reason += f" Only this version predicts {listed(news)}: `jepaflow promote` makes it the champion."
    return ChampionComparison(won=won, reason=reason, gain=gain, cka=similarity)


def with_filters(signals: SignalsConfig, source: SignalsConfig) -> SignalsConfig:
    return signals.model_copy(update={key: getattr(source, key) for key in FILTER_KEYS})


def _head_to_keep(ours: ComparedModel, theirs: ComparedModel) -> Head | None:
    """The champion's own, if this run has fewer labels. It may have been fitted on them, which only favours it."""
    if not (ours.heads and theirs.heads and ours.labels < MIN_SHARE_OF_LABELS * theirs.labels):
        return None
    mine, head = ours.heads[0], theirs.heads[0]
    return head if (mine.target, bool(mine.classes)) == (head.target, bool(head.classes)) else None


def _only_ours(ours: ComparedModel, theirs: ComparedModel) -> list[str]:
    """The labels, and the classes of the others, that the champion's heads do not know."""
    shared = [target for target in ours.predicts if target in theirs.predicts]
    classes = [name for target in shared for name in ours.predicts[target] if name not in theirs.predicts[target]]
    labels = [target for target in ours.predicts if target not in shared]
    return [*(f"the label {name!r}" for name in labels), *(f"the class {name!r}" for name in classes)]


def _not_comparable(why: str) -> ChampionComparison:
    advice = "`jepaflow promote` overrules that, and registry.name keeps the two apart."
    return ChampionComparison(won=False, reason=f"The champion stays, as it cannot be compared: {why}. {advice}")
