"""Fitting heads from the sites' sums, and cross-validating them by group. Local and remote runs share all of it."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from jepaflow.tasks.data.prepared import Target
from jepaflow.tasks.evaluation.estimate import MIN_RANDOM_IN_CLASS, Estimate, from_random_labels
from jepaflow.tasks.evaluation.head import Head, HeadFitter
from jepaflow.tasks.evaluation.head_sums import (
    FOLDS,
    HEAD,
    HELD_OUT,
    OUTPUTS,
    RANDOM,
    SELF_TRAINED,
    SHARPNESS,
    Part,
)
from jepaflow.tasks.evaluation.label_sources import AtSites, InMemory
from jepaflow.tasks.evaluation.scores import ClassScores, Gain
from jepaflow.tasks.evaluation.self_training import (
    ITERATIONS,
    SelfTrainer,
)
from jepaflow.tasks.federation.update import Tensors
from jepaflow.tasks.run.summary import METRIC_NAMES
from jepaflow.tasks.sharding.tensors import add_prefixes

CLASS_MEANS, WITHOUT = "class_means", "without_"
# Stands for no fold: the head that leaves it out is fitted on all.
NO_FOLD = FOLDS + 1
# Heads are refined up to this many classes, given this many labels a class. With fewer labels it gains nothing,
# and self-training is tried in its place.
MAX_REFINED_CLASSES = 30
MIN_REFINED_LABELS = 30


@dataclass(frozen=True)
class Validated:
    """A model's head for one target, and its scores by `metric`.

    `by_class` has each class's recall (for a number, the error), and `class_means` scores the nearest class mean by
    `metric`. `labels` counts, by class, what `head` was fitted on. `alternatives` are the other feature sets' scores.
    Where `suggest` chose some labels, `random` has the `scores` of the others. `refits` are `head` without each
    fold that can be scored. `sites` has the groups that each site scored, where that is known.
    """

    target: Target
    metric: str
    head: Head
    labels: np.ndarray
    scores: ClassScores
    by_class: ClassScores
    class_means: ClassScores | None = None
    fold_heads: Mapping[int, Head] = field(default_factory=dict)
    alternatives: Mapping[str, float] = field(default_factory=dict)
    self_trained: bool = False
    random: ClassScores | None = None
    refits: Mapping[int, Head] = field(default_factory=dict)
    sites: Mapping[str, np.ndarray] = field(default_factory=dict)

    @property
    def estimate(self) -> Estimate:
        """What is reported. Comparisons are paired, and use all of `scores`."""
        if self.random is None:
            return Estimate.of(self.scores)
        return from_random_labels(self.scores, self.random, separable=self.metric != "auroc")

    @property
    def protocol(self) -> str:
        return "cross-validated" if len(self.fold_heads) > 1 else "held out"

    def gain_over(self, theirs: "Validated") -> Gain:
        return self.scores.gain_over(theirs.scores, self._title)

    def gains_by_site(self, theirs: "Validated") -> dict[str, Gain]:
        own = {site: self.scores[np.isin(self.scores.groups, groups)] for site, groups in self.sites.items()}
        return {site: each.gain_over(theirs.scores, self._title) for site, each in own.items() if each.samples}

    def class_means_gain_over(self, theirs: "Validated") -> Gain | None:
        if not (self.class_means and theirs.class_means):
            return None
        return self.class_means.gain_over(theirs.class_means, f"{self._title}, from the nearest class mean")

    def recalls(self) -> dict[str, tuple[float, int]]:
        """By class: its recall, and how many samples that is of."""
        by_class = self.by_class.by_class() if self.target.classes and self.fold_heads else {}
        return {self.target.classes[place]: each for place, each in by_class.items()}

    @property
    def _title(self) -> str:
        return f"{METRIC_NAMES.get(self.metric, self.metric)} on {self.target.name}"


def cross_validate(
    sites: InMemory | AtSites,
    targets: Sequence[Target],
    *,
    baseline: bool = False,
    given: Head | None = None,
    refits: Mapping[int, Head] | None = None,
) -> dict[str, Validated]:
    """By name, for each target that has enough labels. Each fold is scored by a head fitted on the others.

    So is the choice made among feature sets, and of self-training, except that a `baseline` gets its best in hindsight.
    A head that is `given` is scored on its own target only: as it is, or by its `refits` without each fold. After
    fine-tuning, only the hold-out counts.
    """
    replies = list(sites.counts())
    counts = {
        place: np.sum([reply[str(place)].long().numpy() for reply in replies], 0) for place in range(len(targets))
    }
    withheld = isinstance(sites, AtSites)
    counts = {place: each for place, each in counts.items() if can_be_validated(targets[place], each, withheld)}
    heads: dict[Part, dict[int, Head]] = {}
    whole: dict[Part, Head] = {}
    if given:
        for place in (place for place in counts if targets[place].name == given.target):
            part, classes = Part(given.features, place, HEAD), targets[place].classes
            whole[part] = given.for_classes(classes)
            refitted = {fold: each.for_classes(classes) for fold, each in (refits or {}).items()}
            heads[part] = refitted or dict.fromkeys(range(FOLDS + 1), whole[part])
    elif counts:
        weights = {str(place): class_weights(targets[place], each) for place, each in counts.items()}
        spreads, trainers = functools.cache(sites.spreads), {}
        for name, place, folds, among in sites.sums(weights):
            fitter, labels = HeadFitter(targets[place], folds, name, sites.standardise), counts[place].sum()
            spread = spreads().get(name) if labels < MIN_REFINED_LABELS * len(targets[place].classes) else None
            tries = spread is not None and bool(spread.samples >= labels)
            head = fitter.head()
            own = dict(_fold_heads(fitter, head, choosing=(among > 1 or tries) and not baseline))
            if spread and tries:
                trainers[name + SELF_TRAINED, place] = SelfTrainer(spread, folds, sites.standardise)
            # The self-trained one first, so that it wins a tie: few labels tie often, and it seldom hurts.
            for variant in [name + SELF_TRAINED] * tries + [name]:
                whole[Part(variant, place, HEAD)] = head
                heads |= {Part(variant, place, use): each for use, each in own.items()}
        for part, trained in _self_trained(sites, trainers, heads, whole).items():
            whole |= {part: trained.pop(NO_FOLD)} if part in whole else {}
            heads[part] = trained
        for part, refined in _refined(sites, {part: heads[part] | {NO_FOLD: whole[part]} for part in whole}, counts):
            whole[part], heads[part] = refined.pop(NO_FOLD), refined
    if not heads:
        return {}
    if sites.finetuned:
        heads |= {part: {HELD_OUT: each[HELD_OUT]} for part, each in heads.items() if not part.use.startswith(WITHOUT)}
    for part in (part for part in whole if any(reply.get(f"{part.place}/chosen") for reply in replies)):
        heads[part._replace(use=RANDOM)] = heads[part]
    by_class, scores, sharpness, groups = _scored(sites, targets, heads, counts)

    served: list[str] = []  # a model serves one embedding, which the first target chooses

    def validated(place: int) -> Validated:
        sets = [
            part for part in whole if part.place == place and (baseline or not served or part.feature_set == served[0])
        ]
        sign = 1 if targets[place].classes else -1

        def best(use: str, otherwise: Part = sets[0]) -> Part:
            means = {part: scores[used].mean for part in sets if (used := part._replace(use=use)) in scores}
            return max(means, key=lambda part: sign * means[part], default=otherwise)

        winner = best(HEAD)
        served.append(winner.feature_set)
        chosen = {fold: winner if baseline else best(f"{WITHOUT}{fold}") for fold in heads[winner]}

        def in_folds(table: Mapping[Part, ClassScores], use: str) -> ClassScores:
            own = best(use) if baseline and use == CLASS_MEANS else None
            parts = {fold: table[(own or part)._replace(use=use)] for fold, part in chosen.items()}
            return ClassScores.joined([each[each.folds == fold] for fold, each in parts.items()])

        return Validated(
            target=targets[place],
            metric={0: "mae", 2: "auroc"}.get(len(targets[place].classes), "balanced_accuracy"),
            head=whole[winner].served(sharpness[winner]),
            labels=counts[place].sum(0),
            scores=in_folds(scores, HEAD),
            by_class=in_folds(by_class, HEAD),
            class_means=in_folds(scores, CLASS_MEANS) if winner._replace(use=CLASS_MEANS) in scores else None,
            fold_heads={fold: heads[part][fold] for fold, part in chosen.items()},
            alternatives={part.features: scores[part].mean for part in sets if part != winner},
            random=in_folds(scores, RANDOM) if winner._replace(use=RANDOM) in scores else None,
            refits=heads[winner],
            sites=groups[winner],
            self_trained=winner.features != winner.feature_set,
        )

    return {targets[place].name: validated(place) for place in counts if any(part.place == place for part in whole)}


def can_be_validated(target: Target, counts: np.ndarray, withheld: bool) -> bool:
    """`counts` is [folds, classes]. Sites that withhold small cells score no class that lies in a single fold."""
    usable = np.count_nonzero(counts, axis=0) > withheld
    return counts.any(1).sum() > 1 and usable.sum() >= (2 if target.classes else 1)


def class_weights(target: Target, counts: np.ndarray) -> torch.Tensor:
    """Every class weighs the same in all, however few its labels."""
    return torch.from_numpy(counts.sum() / np.maximum(counts.sum(0), 1)[: len(target.classes)])


def _fold_heads(fitter: HeadFitter, whole: Head, choosing: bool) -> Iterator[tuple[str, dict[int, Head]]]:
    """By use, the head that scores each fold. The `without_N` heads tell which feature set to use for fold N."""
    folds = range(FOLDS + 1)
    yield HEAD, {fold: fitter.head({fold}) if fold in fitter.folds else whole for fold in folds}
    if whole.classes:
        yield CLASS_MEANS, {fold: fitter.head({fold}, math.inf) for fold in folds}
    for outer in folds if choosing else ():
        if len(inner := set(fitter.folds) - {outer}) > 1:
            penalty = fitter.penalty({outer})
            yield f"{WITHOUT}{outer}", {fold: fitter.head({outer, fold}, penalty) for fold in sorted(inner)}


def _self_trained(
    sites: InMemory | AtSites,
    trainers: Mapping[tuple[str, int], SelfTrainer],
    heads: Mapping[Part, Mapping[int, Head]],
    whole: Mapping[Part, Head],
) -> dict[Part, dict[int, Head]]:
    """All the heads that have a trainer take each iteration together, so that the sites are asked once for it."""
    found = {
        part: {**each, **({NO_FOLD: whole[part]} if part in whole else {})}
        for part, each in heads.items()
        if (part.features, part.place) in trainers and part.use != CLASS_MEANS
    }
    for _ in range(ITERATIONS if found else 0):
        replies = list(
            sites.classified(add_prefixes(**{str(part): head_tensors(each) for part, each in found.items()}))
        )
        for part, each in found.items():
            outer = {int(part.use.removeprefix(WITHOUT))} if part.use.startswith(WITHOUT) else set()
            totals = (torch.from_numpy(_total(replies, part, name)) for name in ("sizes", "sums"))
            for (fold, head), sizes, sums in zip(list(each.items()), *totals, strict=True):
                each[fold] = trainers[part.features, part.place].refit(head, sizes, sums, outer | {fold})
    return found


def _refined(
    sites: InMemory | AtSites, heads: Mapping[Part, Mapping[int, Head]], counts: Mapping[int, np.ndarray]
) -> Iterator[tuple[Part, dict[int, Head]]]:
    asked = {
        part._replace(use=OUTPUTS): each
        for part, each in heads.items()
        if 2 < len(each[NO_FOLD].classes) <= min(MAX_REFINED_CLASSES, counts[part.place].sum() / MIN_REFINED_LABELS)
    }
    tensors = add_prefixes(**{str(part): head_tensors(each) for part, each in asked.items()})
    replies = list(sites.scores(tensors)) if asked else []
    for part, each in asked.items():
        moments = zip(each.items(), _total(replies, part, "sums"), strict=True)
        yield part._replace(use=HEAD), {fold: head.refined(own) for (fold, head), own in moments}


def _scored(
    sites: InMemory | AtSites,
    targets: Sequence[Target],
    heads: Mapping[Part, Mapping[int, Head]],
    counts: Mapping[int, np.ndarray],
) -> tuple[dict[Part, ClassScores], dict[Part, ClassScores], dict[Part, float], dict[Part, dict[str, np.ndarray]]]:
    """Recalls or errors, the scores that decide, the sharpness with the least Brier score, and each site's groups."""

    def merged(replies: Sequence[Tensors], part: Part) -> ClassScores:
        share = bool(targets[part.place].classes)
        folds, groups, classes, sums, sizes = map(
            np.concatenate, zip(*_sent(replies, part, ClassScores.COLUMNS), strict=True)
        )
        return ClassScores(folds, groups, classes, sums, sizes, share)

    def with_known(part: Part) -> Tensors:
        elsewhere = counts[part.place].sum(0) > counts[part.place]
        return head_tensors(heads[part]) | {"known": torch.from_numpy(elsewhere[list(heads[part])])}

    asked = {str(part): with_known(part) for part in heads}
    replies = list(sites.scores(add_prefixes(**asked)))
    by_class = {part: merged(replies, part) for part in heads}

    def class_losses(part: Part) -> tuple[np.ndarray, np.ndarray]:
        sizes = np.bincount(by_class[part].classes, by_class[part].counts, len(targets[part.place].classes))
        return sizes, _total(replies, part, "brier") / np.maximum(sizes, 1)

    sharpness = {part: 1.0 for part in heads if part.use == HEAD}
    for part in (part for part in sharpness if targets[part.place].classes):
        losses = class_losses(part)[1]
        if (random := part._replace(use=RANDOM)) in heads:  # chosen samples are easier or harder than new ones will be
            random_sizes, random_losses = class_losses(random)
            losses = np.where(random_sizes >= MIN_RANDOM_IN_CLASS, random_losses, losses)
        # A class that some fold's head did not know is wrong there at any sharpness.
        usable = np.count_nonzero(counts[part.place], axis=0) > 1
        sharpness[part] = float(SHARPNESS[losses[:, usable].sum(1).argmin()])

    binary = {part: _total(replies, part, "histograms") for part in heads if len(targets[part.place].classes) == 2}
    placed = {str(part): asked[str(part)] | {"placements": _placements(each)} for part, each in binary.items()}
    again = list(sites.scores(add_prefixes(**placed))) if placed else []
    groups = {part: sites.groups(replies, part) for part in sharpness}
    return by_class, by_class | {part: _auroc(merged(again, part)) for part in binary}, sharpness, groups


def _sent(replies: Sequence[Tensors], part: Part, names: Sequence[str]) -> list[list[np.ndarray]]:
    return [[reply[f"{part}.{name}"].numpy() for name in names] for reply in replies if f"{part}.sums" in reply]


def _total(replies: Sequence[Tensors], part: Part, name: str) -> np.ndarray:
    return np.sum([array for (array,) in _sent(replies, part, [name])], 0)


def head_tensors(heads: Mapping[int, Head]) -> Tensors:
    return {
        "folds": torch.tensor(list(heads)),
        "weight": torch.from_numpy(np.stack([head.weight for head in heads.values()], dtype=np.float32)),
        "bias": torch.from_numpy(np.stack([head.bias for head in heads.values()], dtype=np.float32)),
    }


def _placements(histograms: np.ndarray) -> torch.Tensor:
    """By class and bin: the share of the other class that a score is on the right side of. Ties count half."""
    below = (histograms.cumsum(1) - histograms / 2) / np.maximum(histograms.sum(1, keepdims=True), 1)
    return torch.from_numpy(np.stack([1 - below[1], below[0]]))


def _auroc(placements: ClassScores) -> ClassScores:
    """Each class's mean placement is the AUROC, and its variance is the sum of both classes' (DeLong et al., 1988)."""
    return replace(placements, sums=2 * placements.sums - placements.mean * placements.counts)
