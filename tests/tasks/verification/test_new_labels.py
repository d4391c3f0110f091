from types import SimpleNamespace

import pytest

from jepaflow.tasks.data.prepared import Target
from jepaflow.tasks.verification.new_labels import HeadRecord, Score, has_dropped, has_lost_its_lead, updates_labels

CHAMPION = HeadRecord({"cell": ("a", "b", "c", "typo")}, 100, "monday")


def labels(count, classes, name="cell", fingerprint="tuesday"):
    target = Target(name=name, kind="classification" if classes else "regression", classes=classes, labelled=count)
    return SimpleNamespace(targets=(target,), labels_fingerprint=fingerprint)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        pytest.param(labels(120, ("a", "b", "c", "typo", "new")), True, id="more"),
        pytest.param(labels(90, ("a", "b", "c", "typo")), True, id="some doubtful ones removed"),
        pytest.param(labels(100, ("a", "b", "c")), True, id="a class corrected away"),
        pytest.param(labels(90, ("a", "b", "c")), False, id="a class left out"),
        pytest.param(labels(100, ("a", "b", "c", "typo"), fingerprint="monday"), False, id="the same"),
        pytest.param(labels(60, ("a", "b", "c", "typo")), False, id="far fewer"),
        pytest.param(labels(500, ("cat", "dog")), False, id="another task"),
        pytest.param(labels(500, ()), False, id="numbers for classes"),
        pytest.param(labels(500, ("a", "b", "c", "typo"), name="other"), False, id="another column"),
    ],
)
def test_only_more_or_corrected_labels_update_the_champions(data, expected):
    assert updates_labels(data, CHAMPION) == expected


def test_any_labels_update_a_champion_without_a_head():
    assert updates_labels(labels(30, ("a", "b")), HeadRecord(fingerprint="none"))


def test_a_score_has_dropped_only_if_the_intervals_lie_apart_on_the_bad_side():
    high, middle, low = (Score("auroc", value, value - 0.06, value + 0.06) for value in (0.9, 0.8, 0.7))
    assert (has_dropped(low, high), has_dropped(middle, high), has_dropped(high, low)) == (True, False, False)
    small, large = Score("mae", 2, 1, 3), Score("mae", 5, 4, 6)
    assert (has_dropped(large, small), has_dropped(small, large)) == (True, False)


def test_hard_labels_leave_a_head_its_lead_over_chance_and_shuffled_ones_do_not():
    then, hard, shuffled = (Score("balanced_accuracy", value, value - 0.1, value + 0.1) for value in (0.9, 0.5, 0.1))
    assert (has_lost_its_lead(hard, then, 10), has_lost_its_lead(shuffled, then, 10)) == (False, True)
