import numpy as np
import pytest

from jepaflow.tasks.evaluation.head import Head
from jepaflow.tasks.evaluation.multi_label import MultiLabel
from jepaflow.tasks.evaluation.stored_heads import calibration_error


def test_calibration_error_is_the_mean_gap_between_confidence_and_accuracy():
    confidence, right = np.repeat([0.5, 1.0], [4, 4]), np.array([1, 1, 1, 0, 1, 1, 0, 0], bool)
    assert calibration_error(confidence, right) == pytest.approx((0.25 + 0.5) / 2)


def test_rare_findings_get_calibrated_probabilities_and_the_heads_own_answers():
    draw, shares = np.random.default_rng(0), [0.05, 0.3]
    truth = draw.random((20_000, 2)) < shares
    features = draw.normal(size=truth.shape) + 2 * truth
    heads = [
        Head(name, ("0", "1"), np.stack([0 * axis, 2 * axis]), np.array([0, -2]))
        for name, axis in zip("AB", np.eye(2), strict=True)
    ]
    findings = MultiLabel(heads, shares)
    outputs = findings.outputs(features)
    for place, head in enumerate(heads):
        probabilities = outputs["probabilities"][:, place]
        assert calibration_error(probabilities, truth[:, place]) < 0.01
        said = [head.target in label for label in outputs["label"]]
        assert said == (head.predictions(features) == 1).tolist() == (probabilities > shares[place]).tolist()
    right = outputs["label"] == np.array(["No Finding", "A", "B", "A|B"])[truth @ [1, 2]]
    assert calibration_error(findings.confidence(outputs["probabilities"]), right) < 0.02
