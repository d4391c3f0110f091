"""A site's three models, cross-validated on its own labels: the shared one, its personal one, and its own alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import get_args

import numpy as np

from jepaflow.tasks.data.prepared import PreparedData, SiteData, Target
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.delivery.alone import trained_alone
from jepaflow.tasks.delivery.personal import Space, can_self_train, for_centring, personal_heads, typical_samples
from jepaflow.tasks.evaluation.candidate import Candidate
from jepaflow.tasks.evaluation.cell_size import in_large_cell
from jepaflow.tasks.evaluation.cross_validation import NO_FOLD, Validated, can_be_validated, cross_validate
from jepaflow.tasks.evaluation.estimate import MIN_RANDOM_IN_CLASS
from jepaflow.tasks.evaluation.head import EMBEDDING, Head
from jepaflow.tasks.evaluation.head_jobs import labelled_at_site
from jepaflow.tasks.evaluation.head_sums import FOLDS, HELD_OUT, Labelled
from jepaflow.tasks.evaluation.head_validation import Embedded
from jepaflow.tasks.evaluation.label_sources import InMemory
from jepaflow.tasks.evaluation.pool import Pool
from jepaflow.tasks.evaluation.scores import MIN_SAMPLES
from jepaflow.tasks.evaluation.site_scores import DeliveryRequest, SiteModel, SiteScores
from jepaflow.tasks.federation.update import Tensors
from jepaflow.tasks.run.jobs import Heartbeat
from jepaflow.tasks.sharding.store import Store
from jepaflow.tasks.sharding.tensors import strip_prefix

SHARED, CENTRED = "shared", "centred"
# A score from fewer than MIN_SAMPLES labels is uncertain by more than this, and the personal model is usually the best.
# On blood smears from four labs with 15 labels each, going by the scores alone cost 3 points.
PERSONAL_HEAD_START = 0.1


@dataclass(frozen=True)
class Option:
    """An encoder, its heads, and their results on the site's labels by target."""

    encoder: Candidate
    heads: Sequence[Head]
    results: Mapping[str, Validated]


def own_data(request: DeliveryRequest) -> PreparedData:
    """The site's data as it sees it itself, with every label. The targets that the run predicts come first."""
    own, names = request.own, [target.name for target in request.targets]
    site = request.site.model_copy(update={"fewest": 1, "secure": False} | ({"labelled": own.labelled} if own else {}))
    others = sorted(own.targets if own else (), key=lambda target: [*names, target.name].index(target.name))
    known = {"fingerprint": "", "reference": None, "cache_bytes": 0, "notes": (), "targets": others or request.targets}
    rule = request.announcement.rule
    return PreparedData.model_validate(known | {"spec": request.candidate.spec, "sites": (site,), "holdout_rule": rule})


def options(request: DeliveryRequest, heartbeat: Heartbeat) -> dict[SiteModel, Option]:
    """The shared model always; the others if the site has labels to score them on."""
    sent = Store(request.scratch).get(request.readouts).tensors if request.readouts else {}
    shared_heads, pooled = (_heads(strip_prefix(sent, use), request.targets) for use in (SHARED, CENTRED))
    served = [by_fold.pop(NO_FOLD).served(1.0) for by_fold in shared_heads.values()]
    data = own_data(request)
    pool, labelled = _labelled(request, data, held_out_only=any(len(each) == 1 for each in shared_heads.values()))
    if not labelled.targets:
        return {"shared": Option(request.candidate, served, {})}

    def scored(space: Space, head: Head, refits: Mapping[int, Head]) -> dict[str, Validated]:
        return cross_validate(
            InMemory(labelled, {EMBEDDING: space.labelled}), labelled.targets, given=head, refits=refits
        )

    encoder, (site,) = for_centring(request.candidate), data.sites
    shared = Space.of(request.candidate, site, pool, heartbeat)
    centring = own = shared if encoder == request.candidate else Space.of(encoder, site, pool, heartbeat)
    results = [scored(shared, head, shared_heads[head.target]) for head in served]
    found: dict[SiteModel, Option] = {"shared": Option(request.candidate, served, _joined(results))}
    unlabelled = _unlabelled(site)
    if alone := trained_alone(request, heartbeat):
        heads = cross_validate(Embedded.of(alone, pool, data, heartbeat).with_labels(labelled), labelled.targets)
        chosen = alone.with_embedding(next(iter(heads.values())).head.features) if alone.is_adapted else alone
        found["alone"] = Option(chosen, [each.head for each in heads.values()], heads)
        # A site's own adapter keeps its classes furthest apart, so that is where self-training does best.
        if alone.is_adapted and all(can_self_train(labelled, p, unlabelled) for p in range(len(labelled.targets))):
            own = Space.of(encoder := for_centring(alone), site, pool, heartbeat)
    results = []
    for place, target in enumerate(labelled.targets):
        refits = personal_heads(labelled, place, pooled.get(target.name, {}), centring, own, unlabelled)
        results.append(scored(own, refits.pop(NO_FOLD), refits))
    personal = _joined(results)
    kept = [head for head in served if head.target not in personal and own is shared]
    return found | {"personal": Option(encoder, [*(each.head for each in personal.values()), *kept], personal)}


def compared(found: Mapping[SiteModel, Option]) -> dict[SiteModel, Validated]:
    """On the first label that the site can score, best first."""

    def cost(model: SiteModel) -> float:
        value, classes = results[model].estimate.value, results[model].target.classes
        head_start = PERSONAL_HEAD_START * (model == "personal" and results[model].scores.samples < MIN_SAMPLES)
        return -value - head_start if classes else value * (1 - head_start)

    target = next(iter(found["personal"].results), "") if "personal" in found else ""
    results = {n: found[n].results[target] for n in get_args(SiteModel) if n in found and target in found[n].results}
    scored = [model for model, each in results.items() if each.scores.samples]
    return {model: results[model] for model in sorted(scored, key=cost)}


def interval_of(result: Validated) -> tuple[float, float]:
    """Most sites have a class with a label or two. Whatever its recall, it moves the mean by only its share."""
    (low, high), sizes = result.estimate.interval, result.scores.by_class()
    common = [place for place, (_, count) in sizes.items() if count >= MIN_RANDOM_IN_CLASS]
    if result.metric != "balanced_accuracy" or result.random or not 1 < len(common) < len(sizes):
        return low, high
    share, bounds = len(common) / len(sizes), result.scores[np.isin(result.scores.classes, common)].interval()
    return max(low, share * bounds[0]), min(high, 1 - share * (1 - bounds[1]))


def site_scores(results: Mapping[SiteModel, Validated], fewest: int, named: Sequence[Target]) -> SiteScores:
    """Only over whole cells of `fewest` labels, and by class only for those that are `named` to the coordinator."""
    best = next(iter(results.values()), None)
    if not best or best.estimate.samples < fewest:
        return SiteScores(uses=next(iter(results), "shared"))
    classes = {name for target in named if target.name == best.target.name for name in target.classes}
    recalls = best.recalls()
    cells = [place if name in classes else -1 for place, (name, (_, n)) in enumerate(recalls.items()) for _ in range(n)]
    large = (
        {place for place, ok in zip(cells, in_large_cell(np.c_[cells], fewest), strict=True) if ok} if cells else set()
    )
    shown = [name for place, name in enumerate(recalls) if place in large]
    return SiteScores.model_validate(
        {
            "uses": next(iter(results)),
            "metric": best.metric,
            "n": best.estimate.samples,
            "scores": {model: each.estimate.value for model, each in results.items()},
            "intervals": {model: interval_of(each) for model, each in results.items()},
            "by_class": {model: {name: each.recalls()[name][0] for name in shown} for model, each in results.items()},
        }
    )


def _joined(results: Sequence[Mapping[str, Validated]]) -> dict[str, Validated]:
    return {name: each for part in results for name, each in part.items()}


def _heads(tensors: Tensors, targets: Sequence[Target]) -> dict[str, dict[int, Head]]:
    """By target, and by the fold that each leaves out."""
    found = {}
    for place, target in enumerate(targets):
        if own := strip_prefix(tensors, str(place)):
            parts = zip(
                own["folds"].tolist(), own["weight"].double().numpy(), own["bias"].double().numpy(), strict=True
            )
            found[target.name] = {fold: Head(target.name, target.classes, weight, bias) for fold, weight, bias in parts}
    return found


def _labelled(request: DeliveryRequest, data: PreparedData, *, held_out_only: bool) -> tuple[Pool, Labelled]:
    """With the targets that can be cross-validated. A label that went into the sums keeps its fold."""
    pool = Pool.of([Samples(data.sites[0].labelled)], request.candidate.config.verification.max_samples)
    ids, groups, held_out = (pool.column(attrgetter(key)) for key in ("ids", "groups", "held_out"))
    folds = np.where(held_out, HELD_OUT, groups % FOLDS)
    if request.targets and request.site.fewest > 1:
        summed, as_summed = labelled_at_site(request)
        moved = dict(zip(summed.column(lambda samples: samples.ids).tolist(), as_summed.folds.tolist(), strict=True))
        folds = np.array(
            [moved[key] if moved.get(key, -1) >= 0 else fold for key, fold in zip(ids.tolist(), folds, strict=True)],
            np.int64,
        )
    labels = pool.labels(data.targets).reshape(len(data.targets), len(pool))
    fitted = np.broadcast_to(~held_out | (not held_out_only), labels.shape)
    every = Labelled(
        data.targets, labels, groups, held_out, fitted, chosen=pool.chosen(), finetuned=held_out_only, given_folds=folds
    )
    counts = every.counts()
    usable = [p for p, target in enumerate(data.targets) if can_be_validated(target, counts[str(p)].numpy(), False)]
    return pool, replace(every, targets=[data.targets[p] for p in usable], labels=labels[usable], fitted=fitted[usable])


def _unlabelled(site: SiteData) -> np.ndarray:
    return ~np.isin(typical_samples(site).column(lambda samples: samples.ids), Samples(site.labelled).ids)
