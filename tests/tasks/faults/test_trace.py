import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jepaflow.configs.support.errors import InputError
from jepaflow.tasks.faults.diagnosis import diagnose
from jepaflow.tasks.faults.trace import MAX_POINTS, Point, Trace, Validation, thin


def points(losses, first=0, lr=0.1):
    return tuple(
        Point(step, 1, loss, lr, int(not math.isfinite(loss)), 1, 0, 0, 0) for step, loss in enumerate(losses, first)
    )


@given(st.lists(st.floats(-1e6, 1e6) | st.just(math.nan), min_size=1, max_size=200))
def test_thinning_keeps_the_ends_the_order_and_the_sums(losses):
    whole = points(losses)
    thinned = thin(whole, 24, Point.merged)
    assert len(thinned) <= 24
    assert (thinned[:4], thinned[-4:]) == (whole[:4], whole[-4:])
    assert [point.step + point.steps for point in thinned] == [point.step for point in thinned[1:]] + [len(losses)]
    total = sum(point.loss * (point.steps - point.non_finite) for point in thinned if not math.isnan(point.loss))
    assert total == pytest.approx(sum(loss for loss in losses if not math.isnan(loss)), abs=1e-3)


def test_joining_round_by_round_stays_bounded_and_loses_no_step():
    trace = Trace()
    for number in range(200):
        trace = Trace.join([trace, Trace(points=points([1.0] * 30, first=60 * number))])
    assert trace.steps == 6000
    assert len(trace.points) <= MAX_POINTS


@pytest.mark.filterwarnings("error")
@given(st.lists(st.floats(width=32), max_size=60), st.floats(0, 1e30) | st.just(math.nan))
def test_any_curve_survives_saving_and_gets_a_diagnosis(tmp_path_factory, losses, lr):
    validations = tuple(Validation(step=step, loss=loss, accuracy=loss) for step, loss in enumerate(losses))
    trace, path = Trace(points=points(losses * 3, lr=lr), validations=validations), tmp_path_factory.getbasetemp() / "t"
    trace.save(path)
    assert Trace.load(path).model_dump_json() == trace.model_dump_json()
    assert diagnose(Trace.load(path)) == diagnose(trace)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_trace_that_windows_saved_again_reads_the_same(tmp_path, encoding):
    trace = Trace(points=points([2.0, 1.0]))
    (tmp_path / "trace.json").write_text(trace.model_dump_json(indent=1), encoding, newline="\r\n")
    assert Trace.load(tmp_path / "trace.json") == trace


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("", "not JSON"),
        ("[" * 100_000, "not JSON"),
        ('{"loss": [1]}', "not a trace"),
        ('{"format": 2, "points": []}', "format 2"),
        ('{"format": 1, "points": [[1]]}', "damaged"),
        ('{"format": 1, "points": [[0, 0, 1, 1, 0, 0, 0, 0, 0]]}', "damaged"),
    ],
    ids=lambda text: text[:20],
)
def test_other_files_are_refused_by_name(tmp_path, content, problem):
    (tmp_path / "other.json").write_text(content)
    with pytest.raises(InputError, match=rf"other\.json.*{problem}"):
        Trace.load(tmp_path / "other.json")
