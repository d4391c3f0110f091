import numpy as np

from jepaflow.tasks.data.prepared import Target
from jepaflow.tasks.evaluation.cross_validation import cross_validate
from jepaflow.tasks.evaluation.head_sums import Labelled
from jepaflow.tasks.evaluation.label_sources import InMemory
from jepaflow.tasks.verification.paired import PairedComparison


def test_a_model_that_wins_on_the_pool_is_named_where_it_loses():
    draw, groups = np.random.default_rng(0), np.arange(1200)
    truth, small = draw.integers(3, size=1200), groups < 150
    target = Target(name="cell", kind="classification", classes=("a", "b", "c"), labelled=1200)
    labelled = Labelled([target], truth[None].astype(float), groups, np.zeros(1200, bool), np.ones((1, 1200), bool))

    def heads(signal):
        x = (signal[:, None] * np.eye(3)[truth] + draw.normal(size=(1200, 3))).astype(np.float32)
        sites = {"small": groups[small], "large": groups[~small]}
        return cross_validate(InMemory(labelled, {"embedding": x}, sites=sites), [target])

    paired = PairedComparison(None, None, "", 1, None)
    vars(paired)["_heads"] = [heads(np.where(small, 0.0, 4.0)), heads(np.full(1200, 1.5))]
    assert paired.gain().interval[0] > 0
    assert {site: loss.samples for site, loss in paired.losses_by_site().items()} == {"small": 150}
