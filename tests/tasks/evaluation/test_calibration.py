import numpy as np

from jepaflow.tasks.data.prepared import Target
from jepaflow.tasks.evaluation.cross_validation import cross_validate
from jepaflow.tasks.evaluation.head_sums import Labelled
from jepaflow.tasks.evaluation.label_sources import InMemory


def test_one_wrong_label_on_a_far_sample_does_not_flatten_the_probabilities():
    truth = np.arange(1060) % 3
    features = np.random.default_rng(0).normal(size=(1060, 3)) + 6 * np.eye(3)[truth]
    features[0] *= 8
    labels, held_out = np.r_[1, truth[1:60]].astype(float), np.zeros(60, bool)
    target = Target(name="label", kind="classification", classes=("a", "b", "c"), labelled=60)
    labelled = Labelled([target], labels[None], np.arange(60), held_out, ~held_out[None])
    head = cross_validate(InMemory(labelled, {"embedding": features[:60]}), [target])["label"].head
    accuracy = (head.predictions(features[60:]) == truth[60:]).mean()
    assert abs(head.outputs(features[60:])["probabilities"].max(1).mean() - accuracy) < 0.05
