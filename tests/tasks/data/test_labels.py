import numpy as np
import pytest

from jepaflow.configs.support.errors import InputError
from jepaflow.tasks.data.labels.table_labels import as_column
from jepaflow.tasks.data.samples import Samples

FILES = ["a/007.png", "a/008.png", "b/Été.png", "b/010.png"]
LABELS = dict(zip(FILES[:3], ["cat", "dog", "cat"], strict=True))


@pytest.fixture
def table(tmp_path):
    def table(text, name="table.csv"):
        (tmp_path / name).write_text(text)
        return str(tmp_path / name)

    return table


@pytest.mark.parametrize("layout", ["{}/{}.png", "train/{}/{}.png", "all/Test/{}/deep/{}.png", "{}/val/{}.png"])
def test_class_folders_are_found_at_any_depth(prepare, folder, labels, layout):
    wanted = {layout.format(name, index): name for name in ("cat", "dog") for index in range(3)}
    assert labels(prepare(folder([*wanted, "unlabelled/x.png"]))) == wanted


@pytest.mark.parametrize(
    "wanted",
    [
        {"training_set/cat": "cat", "training_set/dog": "dog", "test_set/cat": "cat"},
        {"seg_train/seg_train/sea": "sea", "seg_train/seg_train/ice": "ice", "seg_test/seg_test/sea": "sea"},
        {"bus": "bus", "train": "train", "bullet_train": "bullet_train", "test_tube": "test_tube"},
        {"train/bus": "bus", "train/train": "train", "val/bus": "bus", "val/train": "train"},
        {"train/cat": "cat", "val/cat": "cat", "test/Cat": "cat", "train/a": "a", "train/A": "A"},
        {"cat": "cat", "dog": "dog", "test/cat": "cat"},
        {"猫": "猫", "Кошка": "Кошка", "e\u0301te\u0301": "été"},
    ],
)
def test_splits_are_told_from_classes_by_their_neighbours(prepare, folder, labels, wanted):
    data = prepare(folder([f"{path}/{index}.PNG" for path in wanted for index in range(2)]), holdout=0.01)
    found = {name.rpartition("/")[0]: label for name, label in labels(data).items()}
    assert found == {path.replace("e\u0301", "é"): label for path, label in wanted.items()}


@pytest.mark.parametrize("files", [["1.png", "2.png"], ["train/1.png", "test/2.png"], ["a/1.png", "a/2.png"]])
def test_folders_that_are_not_classes_give_no_labels(prepare, folder, files):
    data = prepare(folder(files), holdout=0.01)
    assert (data.targets, data.sites[0].labelled.count) == ((), 0)


@pytest.mark.parametrize(
    "text",
    [
        "file,label\na/007.png,cat\na/008.png,dog\nb/Été.png,cat\n",
        "label;Image ID\ncat;007\ndog;008\ncat;été\n",
        "id,label\n7,cat\n8.0,dog\nÉté.JPG,Cat \n7,cat\n",
        "path,label\nC:\\scans\\a\\007.png,cat\n/mnt/a/008.png,dog\n./b/Été.png,cat\n",
        ",file,label\n8,007.png,cat\n7,008.png,dog\n10,Été.png,cat\n",
    ],
)
def test_rows_find_their_files_however_the_names_are_spelled(prepare, folder, table, labels, text):
    assert labels(prepare(folder(FILES), labels=table(text))) == LABELS


def test_a_table_without_a_header_keeps_its_first_row(prepare, folder, table, labels):
    root, path = folder(FILES), table("007.png cat\n008.png dog\nÉté.png cat\n")
    assert labels(prepare(root, labels=path), "column 2") == LABELS
    assert labels(prepare(root, labels={"path": path, "header": ["file", "pet"]}), "pet") == LABELS


def test_unmatched_rows_and_conflicts_are_reported(prepare, folder, table, labels):
    data = prepare(folder(FILES), labels=table("id,label\n007,cat\n007,dog\n008,dog\nb/007.png,cat\n\x1b[2J,cat\n"))
    assert labels(data) == {"a/008.png": "dog"}
    assert "Labels: from table.csv; 3 of 5 rows matched; nothing matches b/007.png, \\x1b[2J" in data.notes
    assert "Labels: rows disagree on 'label', which is left out for a/007.png" in data.notes


def test_copies_under_two_classes_lose_their_label(prepare, folder, labels):
    folder(["cat/1.png", "cat/2.png", "dog/3.png"])
    data = prepare(folder(["dog/copy.png"]))
    assert labels(data) == {"cat/2.png": "cat", "dog/3.png": "dog"}
    assert any("disagree" in note for note in data.notes)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("id,label\n1.png,cat\n", {}, "could be a/1.png, b/1.png"),
        ("id,label\n9.png,cat\n", {}, "no row names any"),
        ("id,label\n2.png,cat\n", {"columns": ["lable"]}, "Did you mean 'label'"),
        ('id,size\n2.png,"1,234"\n', {}, "data.labels.decimal"),
        ("id,label\n2.png,cat\n", {"span": [0, 5]}, "for recordings"),
    ],
)
def test_a_table_that_is_ambiguous_or_fits_nothing_is_refused(prepare, folder, table, text, options, message):
    with pytest.raises(InputError, match=message):
        prepare(folder(["a/1.png", "b/1.png", "b/2.png"]), labels={"path": table(text), **options})


def test_sources_with_the_same_folder_name_are_told_apart(prepare, folder, table, labels):
    roots = [folder(["1.png", "2.png"], "x/images"), folder(["1.png"], "y/images", 5)]
    assert labels(prepare(roots, labels=table("id,label\ny/images/1.png,cat\n"))) == {"y/images/1.png": "cat"}


def test_auto_takes_the_one_obvious_table(prepare, folder, table, labels):
    root = folder(["1.png", "2.png", "3.png"])
    table("epoch,loss\n" + "".join(f"{epoch},0.{epoch}\n" for epoch in range(1, 20)), "images/log.csv")
    assert prepare(root).targets == ()
    table("file,kind\n1.png,cat\n2.png,dog\n", "images/pets.csv")
    assert labels(prepare(root), "kind") == {"1.png": "cat", "2.png": "dog"}
    table("file,kind\n1.png,owl\n2.png,dog\n", "images/pets-old.csv")
    assert any("several fit" in note for note in prepare(root).notes)
    table("file,label\n3.png,owl\n", "images/labels.csv")
    assert labels(prepare(root)) == {"3.png": "owl"}
    assert prepare(root, labels="none").targets == ()


@pytest.mark.parametrize(
    ("heading", "cells", "classes"),
    [
        ("alarm", ["0", "1.0", "NA"], ("0", "1")),
        ("grade", ["1", "2", "10"], ("1", "2", "10")),
        ("class id", ["101", "250"], ("101", "250")),
        ("finding", ["None", "mass"], ("mass", "None")),
        ("hr", ["72", "95", "60"], None),
        ("age", ["88", "61", "90+"], None),
        ("label", ["0.5", "1"], None),
        ("her2", ["+", "-", "NA"], ("+", "-")),
        ("species", ["007", "7", "250"], ("007", "250")),
        ("grade", ["0", "1", "#DIV/0!"], ("0", "1")),
        ("pet", ["a cat", "A  cat.", "ａ ｃａｔ", "a cat"], ("a cat",)),
        ("letter", ["a", "A"], ("A", "a")),
    ],
)
def test_categories_are_classified_and_measurements_regressed(heading, cells, classes):
    assert as_column(heading, cells, None, None, []).classes == classes


@pytest.mark.parametrize("text", ["id,dose\n007,1.500\n008,310\n", "id;dose\n007;1.500\n008;12.250\n"])
def test_points_that_may_group_thousands_are_not_guessed(prepare, folder, table, labels, text):
    with pytest.raises(InputError, match=r"'1\.500' could have .* data\.labels\.decimal"):
        prepare(folder(FILES), labels=table(text))
    for decimal, dose in ((",", 1500), (".", 1.5)):
        data = prepare(folder(FILES), labels={"path": table(text), "decimal": decimal})
        assert labels(data, "dose")["a/007.png"] == dose


@pytest.mark.parametrize(("separator", "other", "dose"), [(",", "2.250", 1.5), (";", "0.25", 1.5), (";", "2,5", 1500)])
def test_the_rest_of_a_column_settles_its_points(prepare, folder, table, labels, separator, other, dose):
    path = table(f"id|dose\n007|1.500\n008|{other}\n".replace("|", separator))
    assert labels(prepare(folder(FILES), labels=path), "dose")["a/007.png"] == dose


def test_dates_and_remarks_are_labels_only_when_asked_for(prepare, folder, table):
    path = table("id,seen,Notes,finding\n007,5 Mar 2024,blurred,mass\n008,06.03.2024,,none\n")
    assert [target.name for target in prepare(folder(FILES), labels=path).targets] == ["finding"]
    assert prepare(folder(FILES), labels={"path": path, "columns": ["notes"]}).targets[0].classes == ("blurred",)


@pytest.mark.parametrize(("root", "other"), [("train", "test"), ("north", "south")])
def test_a_row_about_another_folder_does_not_label_a_namesake(prepare, folder, table, labels, root, other):
    path = table(f"id,label\n{root}/1.png,cat\n{other}/1.png,dog\n{other}/2.png,dog\n")
    assert labels(prepare(folder(["1.png", "2.png"], root), labels=path, holdout=0.01)) == {"1.png": "cat"}


def test_a_table_for_each_split_is_read_as_one(prepare, folder, table, labels, tmp_path):
    table("file,label\n1.png,cat\n", "train_labels.csv")
    table("Label;File\ndog;2.png\n", "test_labels.csv")
    data = prepare(folder(["train/1.png", "test/2.png"]), labels=str(tmp_path / "*_labels.csv"), holdout=0.01)
    assert [target.name for target in data.targets] == ["Label"]
    assert labels(data, "Label") == {"train/1.png": "cat", "test/2.png": "dog"}


def test_rows_numbered_from_one_do_not_shift_an_arrays_labels(prepare, table, picture, labels, tmp_path):
    np.save(tmp_path / "a.npy", picture(0, (4, 8, 8)))
    assert labels(prepare(tmp_path / "a.npy", labels=table("id,label\n0,x\n3,y\n"))) == {
        "a.npy[0]": "x",
        "a.npy[3]": "y",
    }
    with pytest.raises(InputError, match="count from 0"):
        prepare(tmp_path / "a.npy", labels=table("id,label\n1,x\n2,x\n3,y\n4,y\n"))


def test_files_that_are_not_read_are_counted(prepare, folder):
    root = folder(FILES)
    for name in ("a/1.CR2", "a/2.cr2", "labels.json", "Thumbs.db", "Icon\r"):
        (root / name).write_text("{}")
    assert "Other files, not read: 2 .cr2, 1 .json" in prepare(root).notes


def test_kinds_overrule_the_guess(prepare, folder, table, labels):
    options = {"path": table("id,grade\n007,1\n008,2\n"), "kinds": {"Grade": "regression"}}
    assert labels(prepare(folder(FILES), labels=options), "grade") == {"a/007.png": 1.0, "a/008.png": 2.0}


def test_a_second_folder_gives_labels_and_is_never_trained_on(prepare, folder, names):
    root = folder([f"{index}.png" for index in range(10)])
    second = folder([f"{index % 2}/{index}.png" for index in range(20)], "images/marked", 50)
    site = prepare(root, labels=str(second), holdout=0.5).sites[0]
    assert site.train.count + site.holdout.count == 10
    assert site.labelled.count == 20
    held = {name for name, out in zip(names(site.labelled), Samples(site.labelled).held_out, strict=True) if out}
    alone = prepare(second, holdout=0.5).sites[0].holdout
    assert {name.split("marked/")[1] for name in held} == set(names(alone))


def test_a_group_never_straddles_the_split_or_two_sites_however_it_is_given(prepare, folder, table, names):
    files = [f"p{patient}_{scan}.png" for patient in range(12) for scan in range(3)]
    path = table("file,Patient ID,label\n" + "".join(f"{name},{name[:-6].upper()},x\n" for name in files))
    ways = [
        {"group": r"^(p\d+)_"},
        {"group": "patient_id", "labels": path},
        {"group": {"path": path, "column": "Patient ID"}},
    ]
    shares = []
    for way in ways:
        data = prepare(folder(files), holdout=0.4, federation={"sites": 3}, **way)
        shares.append(
            [{name[:-6] for name in names(part)} for site in data.sites for part in (site.train, site.holdout)]
        )
        assert [target.name for target in data.targets] == (["label"] if "labels" in way else [])
    assert shares[0] == shares[1] == shares[2]
    assert sum(map(len, shares[0])) == 12


@pytest.mark.parametrize(("pattern", "groups"), [("^([^_]+)_", 3), ("^([^/]+)/", 2), ("(cat|dog)", 2)])
def test_a_pattern_finds_a_patient_across_class_folders(prepare, folder, pattern, groups):
    root = folder([f"{name}/p{patient}_a.png" for name in ("cat", "dog") for patient in range(3)])
    assert prepare(root, group=pattern, holdout=1e-6).sites[0].train.groups == groups


def test_groups_that_are_mistyped_contradictory_or_missing_are_reported(prepare, folder, table):
    root, path = folder(FILES), table("id,patient,label\n007,A,cat\n007,B,cat\n")
    for group, message in [
        ("patint", "Did you mean"),
        ("patient", "more than one"),
        ("(", "not a reg"),
        ("^z", "no image"),
    ]:
        with pytest.raises(InputError, match=message):
            prepare(root, labels=path, group=group)
    assert any("none is given for 1 image" in note for note in prepare(root, group=r"/(\d+)").notes)


def test_a_guessed_encoding_is_shown_and_the_config_overrules_it(prepare, folder, labels, tmp_path):
    images, path = folder(["a.png", "b.png"]), tmp_path / "table.csv"
    path.write_text("file,label\na.png,kočka\nb.png,pes\n", "cp1250")
    assert any("read table.csv as cp1252" in note for note in prepare(images, labels=str(path), holdout=0.01).notes)
    data = prepare(images, labels={"path": str(path), "encoding": "cp1250"}, holdout=0.01)
    assert labels(data) == {"a.png": "kočka", "b.png": "pes"}
    assert not any(note.startswith("Encoding") for note in data.notes)
