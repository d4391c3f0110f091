import pytest
from hypothesis import given
from hypothesis import strategies as st

from jepaflow.tasks.data.at_site import PrepareRequest, described
from jepaflow.tasks.data.labels.multi_label import split_findings
from jepaflow.tasks.data.labels.targets import merge_targets
from jepaflow.tasks.data.prepared import Target
from jepaflow.tasks.data.samples import Samples

NAMES = [f"im{index}.png" for index in range(6)]


@pytest.fixture
def source(tmp_path, folder):
    def source(heading, rows, root="images", first_seed=0, **settings):
        names = [f"im{index}.png" for index in range(len(rows))]
        path = tmp_path / f"{root}.csv"
        path.write_text("\n".join([f"image,{heading}", *map(",".join, zip(names, rows, strict=True))]))
        return {"source": str(folder(names, root, first_seed)), "labels": {"path": str(path), **settings}}

    return source


def column(labels, data, name):
    return "".join(labels(data, name).get(image, "-") for image in NAMES)


@pytest.mark.parametrize(("yes", "no"), [("1.0", "0.0"), ("TRUE", "FALSE"), ("1", "")])
def test_one_hot_columns_are_one_label(prepare, source, labels, yes, no):
    rows = [",".join([*(yes if index % 3 == place else no for place in range(3)), "0"]) for index in range(5)]
    rows = [f"{index % 2},{row},{60 + index}" for index, row in enumerate([*rows, ",,,"])]
    data = prepare(**source("smoker,MEL,NV,BCC,UNK,age", rows))
    assert [target.name for target in data.targets] == ["smoker", "label", "age"]
    assert labels(data) == dict(zip(NAMES, ["MEL", "NV", "BCC", "MEL", "NV"], strict=False))
    assert any("are one-hot" in note for note in data.notes)


@pytest.mark.parametrize(
    ("last", "settings"), [("1,1", {}), ("0,0", {}), ("0,1", {"kinds": {"Mass": "classification"}})]
)
def test_columns_stay_apart_if_a_row_has_both_or_neither_or_the_user_says_so(prepare, source, last, settings):
    data = prepare(**source("Mass,Effusion", ["1,0", "0,1", "1,0", "0,1", "1,0", last], **settings))
    assert {target.name: target.classes for target in data.targets} == {"Mass": ("0", "1"), "Effusion": ("0", "1")}


def test_cells_that_list_findings_give_a_yes_no_label_for_each(prepare, source, labels):
    data = prepare(**source("findings", ["Mass", "Effusion|Mass", "mass | Effusion", "No Finding", "", "Mass;Nodule"]))
    found = {target.name: column(labels, data, target.name) for target in data.targets}
    assert list(found.items()) == [("Mass", "1110-1"), ("Effusion", "0110-0"), ("Nodule", "0000-1")]


@pytest.mark.parametrize(
    ("cells", "settings"),
    [(["animal|cat", "animal|dog"], {}), (["Mass", "Mass|Nodule"], {"kinds": {"label": "classification"}})],
)
def test_paths_of_classes_and_columns_of_a_stated_kind_are_not_split(prepare, source, cells, settings):
    (target,) = prepare(**source("label", cells * 3, **settings)).targets
    assert target.classes == tuple(cells)


@given(st.lists(st.lists(st.sampled_from(["aa", "bb", "cc"]), min_size=1, max_size=4), max_size=8))
def test_the_order_and_repeats_within_a_cell_change_nothing(lists):
    lists = [["aa"], ["aa", "bb"], *lists]
    found = split_findings("findings", ["|".join(names) for names in lists], (), [])
    assert found.keys() == {name for names in lists for name in names}
    assert all(each.values.tolist() == [name in names for names in lists] for name, each in found.items())


def test_a_site_where_no_cell_lists_two_findings_shares_the_findings_of_the_others(prepare, source, labels):
    north = source("findings", ["Mass", "Hernia", "No Finding"] * 2, "north")
    south = source("findings", ["Mass", "Mass|Nodule", "Nodule"] * 2, "south", 10)
    data = prepare(federation={"sites": {"north": north, "south": south}})
    counts = {target.name: target.labelled for target in data.targets}
    assert list(counts.items()) == [("Mass", 12), ("Nodule", 6), ("Hernia", 6), ("findings", 6)]
    assert column(labels, data.model_copy(update={"sites": data.sites[:1]}), "Mass") == "100100"


def test_a_remote_site_does_not_name_a_rare_finding(prepare, source):
    given = source("findings", [*["Mass", "Nodule", "Mass|Nodule"] * 3, "Mass|Jane Doe"])
    site = described(prepare(**given), PrepareRequest(site="north", seed=0, data=given, fewest=3))
    assert [target.name for target in site.targets] == ["Mass", "Nodule"]
    assert {target.labelled for target in site.targets} == {10}


def test_a_remote_site_renumbers_its_classes_as_the_findings_of_the_others(prepare, source):
    given = source("findings", ["Mass", "Hernia", "No Finding"] * 3)
    data, others = prepare(**given), [Target(name="Mass", kind="classification", classes=("0", "1"), labelled=9)]
    request = PrepareRequest(site="north", seed=0, data=given, fewest=3, targets=merge_targets([others, data.targets]))
    samples = Samples(described(data, request).site.labelled)
    assert [sorted(samples.labels(name)) for name in ("Mass", "Hernia")] == [[0] * 6 + [1] * 3] * 2
