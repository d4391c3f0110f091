"""Does a model that passed the gate beat the champion, on held-out samples that neither trained on?"""

from pathlib import Path

from jepaflow.configs.errors import InputError
from jepaflow.configs.section import Value
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.data.prepared import HoldoutRule, PreparedData
from jepaflow.tasks.federation.placement import Placement
from jepaflow.tasks.sharding.store import Store
from jepaflow.tasks.spectral.similarity import cka
from jepaflow.tasks.verification.candidate import Candidate
from jepaflow.tasks.verification.evaluation import evaluation_requests, parts_of
from jepaflow.tasks.verification.gate import gain_check
from jepaflow.tasks.verification.held_out import MATCHING, merge_held_out
from jepaflow.tasks.verification.probes import labelled_pool
from jepaflow.tasks.verification.scores import Gain, Scores, paired_gain
from jepaflow.tasks.verification.site import ComparisonRequest, Sums


class Contest(Value):
    won: bool
    reason: str
    gain: Gain | None = None
    cka: float | None = None


def contest(
    ours: Candidate,
    theirs: Candidate,
    their_rule: HoldoutRule,
    data: PreparedData,
    cache: Path,
    scratch: str,
    threads: int,
    placement: Placement,
) -> Contest:
    config = ours.config
    if (ours.spec.kind, data.holdout_rule.key) != (theirs.spec.kind, their_rule.key):
        return _not_comparable("it was trained on another kind of data, or split by another rule")
    # The smaller hold-out lies within the larger, so neither model has trained on it.
    rule = min(data.holdout_rule, their_rule, key=lambda rule: rule.share)

    def prepared_for(model: Candidate) -> PreparedData:
        same = (model.spec.shape, model.spec.rate, rule) == (data.spec.shape, data.spec.rate, data.holdout_rule)
        return data if same else prepare_data(config, cache, spec=model.spec, rule=rule)

    # Both are shown the same views: milder ones would be easier to match.
    theirs = theirs.model_copy(update={"config": theirs.config.model_copy(update={"views": config.views})})
    try:
        sides = [(model, prepared_for(model)) for model in (ours, theirs)]
    except InputError as error:
        return _not_comparable(f"this data cannot be read as it needs ({error})")
    if len({tuple(site.holdout.count for site in prepared.sites) for _, prepared in sides}) > 1:
        return _not_comparable("it cuts this data into other samples")

    limit = config.verification.max_samples
    requests = [evaluation_requests(model, prepared, limit, threads, scratch) for model, prepared in sides]
    replies = [
        placement.call("compare", ComparisonRequest(ours=our_part, theirs=their_part), Sums, None)
        for our_part, their_part in zip(*requests, strict=True)
    ]
    store = Store(scratch)
    protocols = labelled_pool(sides[0][1], config.verification)[1]
    if protocols:
        gain = paired_gain(
            protocols[0].few_label_metric, protocols[0].classify, *(_probe(*side, ours) for side in sides)
        )
    elif ours.config.model.objective == theirs.config.model.objective:
        matching = (merge_held_out(parts_of(store, replies, side), 0)[1] for side in ("ours", "theirs"))
        gain = paired_gain(MATCHING, True, *matching)
    else:
        return _not_comparable("it has another objective, and there are no labels to judge both by")
    won = gain_check(gain).result == "pass"
    verdict = "It beats the champion" if won else "It does not clearly beat the champion, which stays"
    reason = f"{verdict}. {gain.metric}: {gain.ours:.3f} against {gain.theirs:.3f}."
    return Contest(won=won, reason=reason, gain=gain, cka=cka(parts_of(store, replies, "cka")))


def _probe(model: Candidate, data: PreparedData, ours: Candidate) -> Scores:
    pool, protocols = labelled_pool(data, ours.config.verification)
    return protocols[0].scores(pool.embed(model.load().embedder()), "few_label")


def _not_comparable(why: str) -> Contest:
    return Contest(won=False, reason=f"The champion stays, as it cannot be compared: {why}. Set registry.name apart.")
