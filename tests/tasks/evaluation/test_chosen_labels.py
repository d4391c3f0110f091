"""The reported score, where the labels were chosen to be easy or hard."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score, mean_absolute_error, roc_auc_score

from jepaflow.tasks.data.prepared import Target
from jepaflow.tasks.evaluation.cross_validation import cross_validate
from jepaflow.tasks.evaluation.head_scores import HeadScore, head_findings
from jepaflow.tasks.evaluation.head_sums import Labelled
from jepaflow.tasks.evaluation.label_sources import InMemory
from jepaflow.tasks.report.wording import head_rows

POOL = 3000


def scored(classes, random, chosen, easy, **site):
    """The head with and without the marks, and its true score. With no `classes`, the label is a number."""
    generator = np.random.default_rng(0)
    truth = generator.integers(classes or 3, size=POOL)
    noise = generator.normal(size=(POOL, 3))
    x = (noise + 1.5 * (np.eye(3)[truth] if classes else truth[:, None])).astype(np.float32)
    centres = np.eye(3)[:classes]
    hardness = -np.diff(np.sort(x @ centres.T)[:, -2:])[:, 0] if classes else np.abs(noise.sum(1))
    order = random + np.argsort(hardness[random:] * (1 if easy else -1))
    rows, nothing = np.r_[np.arange(random), order[:chosen]], np.zeros(random + chosen, bool)
    kind = "classification" if classes else "regression"
    target = Target(name="label", kind=kind, classes=tuple("abc"[:classes]), labelled=len(rows))
    labelled = Labelled(
        [target], truth[None, rows].astype(float), np.arange(len(rows)), nothing, ~nothing[None], **site
    )
    marked, unmarked = (
        cross_validate(InMemory(replace(labelled, chosen=marks), {"embedding": x[rows]}), [target])["label"]
        for marks in (np.arange(len(rows)) >= random, None)
    )
    if classes == 2:
        return marked, unmarked, roc_auc_score(truth, np.diff(marked.head.scores(x)))
    return (
        marked,
        unmarked,
        (balanced_accuracy_score if classes else mean_absolute_error)(truth, marked.head.predictions(x)),
    )


def holds(head, score):
    low, high = HeadScore.of(head).interval
    return low <= score <= high


@pytest.mark.parametrize("easy", [True, False])
@pytest.mark.parametrize("classes", [0, 2, 3])
def test_with_enough_random_labels_the_score_rests_on_them(classes, easy):
    marked, unmarked, truth = scored(classes, 150, 300, easy)
    assert holds(marked, truth) and not holds(unmarked, truth)
    score = HeadScore.of(marked)
    assert (score.n, score.random, score.labels) == (150, 150, 450) and np.ptp(score.interval) < 0.3
    assert HeadScore.of(unmarked).random is None
    np.testing.assert_array_equal(marked.scores.sums, unmarked.scores.sums)


@pytest.mark.parametrize("random", [0, 1, 9])
@pytest.mark.parametrize("classes", [2, 3])
def test_with_too_few_the_interval_widens_and_the_report_says_so(classes, random):
    marked, unmarked, truth = scored(classes, random, 200, easy=True)
    assert holds(marked, truth) and not holds(unmarked, truth)
    assert head_rows([HeadScore.of(marked).model_dump()], [])[0][-1].endswith(f", {random} drawn at random")
    (finding,) = (each for each in head_findings([marked], {}, labels_decide=True) if each.cause == "chosen_labels")
    assert f"also counts {marked.estimate.chosen} chosen ones" in finding.evidence and marked.estimate.chosen > 100


def test_a_site_sends_no_part_of_a_cell_that_is_too_small():
    marked, _, truth = scored(3, 300, 300, easy=True, fewest=5, site="a")
    cells = {
        name: dict(zip(zip(each.folds, each.groups, each.classes, strict=True), each.counts, strict=True))
        for name, each in (("all", marked.scores), ("random", marked.random))
    }
    assert all(count >= 5 and cells["all"][cell] - count not in range(1, 5) for cell, count in cells["random"].items())
    assert marked.random.samples > 200 and holds(marked, truth)
