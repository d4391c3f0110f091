"""Where cross-validation gets its sums: from labelled samples in memory, or from the sites that hold them."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from jepaflow.models.statistics.moments import Moments
from jepaflow.tasks.evaluation.head import HeadSums
from jepaflow.tasks.evaluation.head_sums import (
    Features,
    FoldSums,
    Labelled,
    Part,
)
from jepaflow.tasks.evaluation.self_training import (
    MAX_UNLABELLED,
    Clusters,
    Spread,
    classified,
)
from jepaflow.tasks.evaluation.site import SCRATCH_LAYOUT, EvaluationRequest
from jepaflow.tasks.evaluation.totals import ask_for_sums
from jepaflow.tasks.federation.update import Tensors
from jepaflow.tasks.run.executor import Executor
from jepaflow.tasks.sharding.store import Store
from jepaflow.tasks.sharding.tensors import strip_prefix


@dataclass(frozen=True)
class InMemory:
    """Samples that the coordinator can read. They act as one site, which withholds nothing.

    `sites` has each site's groups.
    """

    labelled: Labelled
    features: Features
    standardise: bool = True
    unlabelled: Callable[[], Mapping[str, Clusters]] = dict
    sites: Mapping[str, np.ndarray] = field(default_factory=dict)

    @property
    def finetuned(self) -> bool:
        return self.labelled.finetuned

    def counts(self) -> Iterable[Tensors]:
        return [self.labelled.counts()]

    def sums(self, class_weights: Tensors) -> Iterable[FoldSums]:
        return self.labelled.sums(self.features, class_weights)

    def scores(self, heads: Tensors) -> Iterable[Tensors]:
        return [self.labelled.scores(self.features, heads)]

    def groups(self, replies: Sequence[Tensors], part: Part) -> dict[str, np.ndarray]:
        return dict(self.sites)

    def spreads(self) -> Mapping[str, Spread]:
        return {name: clusters.spread() for name, clusters in self._clusters.items()}

    def classified(self, heads: Tensors) -> Iterable[Tensors]:
        return [classified(self._clusters, heads)]

    @functools.cached_property
    def _clusters(self) -> Mapping[str, Clusters]:
        return self.unlabelled()


@dataclass(frozen=True)
class AtSites:
    """Samples that stay where they are. Every site of `requests` must answer."""

    requests: Mapping[str, EvaluationRequest]
    executor: Executor
    store: Store
    finetuned: bool = False

    @property
    def standardise(self) -> bool:
        return all(request.candidate.needs_standardising for request in self.requests.values())

    def counts(self) -> Iterable[Tensors]:
        return self.ask("count_labels")

    def sums(self, class_weights: Tensors, job: str = "sum_for_heads") -> Iterable[FoldSums]:
        pooled: dict[tuple[str, int], dict[int, HeadSums]] = defaultdict(dict)
        for tensors in self.ask(job, class_weights):
            for part in Part.all_in(tensors):
                folds, sums = pooled[part.features, part.place], HeadSums(**strip_prefix(tensors, str(part)))
                fold = int(part.use)
                folds[fold] = HeadSums.pooled([folds[fold], sums]) if fold in folds else sums
        among = len({name for name, _ in pooled})
        return [FoldSums(*key, folds, among) for key, folds in pooled.items()]

    def scores(self, heads: Tensors) -> Iterable[Tensors]:
        return self.ask("score_heads", heads)

    def groups(self, replies: Sequence[Tensors], part: Part) -> dict[str, np.ndarray]:
        """A total tells none."""
        sent = zip(self.requests.items(), replies, strict=False)
        return {
            name: own[f"{part}.groups"].numpy()
            for (name, request), own in sent
            if not request.site.secure and f"{part}.groups" in own
        }

    def spreads(self) -> Mapping[str, Spread]:
        moments: dict[str, Moments] = {}
        clusters: Counter[str] = Counter()
        for tensors in self._ask_of_unlabelled():
            for name in {name.rpartition(".")[0] for name in tensors}:
                own = Moments.from_tensors(tensors, name)
                moments[name] = moments[name] + own if name in moments else own
                clusters[name] += int(tensors[f"{name}.clusters"])
        return {name: Spread.of(each, clusters[name]) for name, each in moments.items()}

    def classified(self, heads: Tensors) -> Iterable[Tensors]:
        return self._ask_of_unlabelled(heads)

    def _ask_of_unlabelled(self, heads: Tensors | None = None) -> Iterator[Tensors]:
        """A site without labels adds none: nothing would show whether the head suits its samples."""
        sites = {name: request.site for name, request in self.requests.items() if request.site.train.count}
        sizes = {name: site.train.count * (site.labelled.count >= site.fewest) for name, site in sites.items()}
        each = MAX_UNLABELLED / max(1, sum(sizes.values()))
        shares = {
            name: self.requests[name].model_copy(update={"samples": math.ceil(each * size)})
            for name, size in sizes.items()
        }
        return replace(self, requests=shares).ask("sum_unlabelled", heads)

    def ask(self, job: str, readouts: Tensors | None = None) -> Iterator[Tensors]:
        ref = self.store.put(readouts, SCRATCH_LAYOUT) if readouts else None
        requests = {site: request.model_copy(update={"readouts": ref}) for site, request in self.requests.items()}
        return (self.store.get(reply.ref).tensors for reply in ask_for_sums(self.executor, job, requests))
