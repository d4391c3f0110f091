"""`suggest` from files to a table, with untrained encoders."""

import csv
import re

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

import jepaflow
from jepaflow.cli.suggest import suggest
from jepaflow.configs.loading import load_config
from jepaflow.configs.support.workspace import Workspace
from jepaflow.models.objectives.registry import build_objective
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.evaluation.head_validation import labelled_pool
from jepaflow.tasks.registry.card import ModelCard, StoredModel
from jepaflow.tasks.registry.packaging import CONTENTS
from jepaflow.tasks.sharding.tensors import weights_hash


@pytest.fixture(scope="module", autouse=True)
def workspace(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JEPAFLOW_WORKSPACE", str(tmp_path_factory.mktemp("workspace")))
        yield


def prepared(preset, source, **data):
    config = load_config(preset, {"data": {"source": source, **data}, "model.width": 16, "federation.sites": 1})
    return config, prepare_data(config, Workspace.current().cache)


def untrained(preset, source, folder):
    config, data = prepared(preset, source)
    objective = build_objective(config, data.spec)
    known = {"spec": data.spec, "holdout_rule": data.holdout_rule, "weights_hash": weights_hash(objective.weights())}
    (folder / CONTENTS).mkdir(parents=True)
    StoredModel(ModelCard.of(objective, config, run_id="a", **known), objective).write(folder / CONTENTS)
    return str(folder)


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Zeros and ones, named as a spreadsheet's formulas and as markup. A name ends in its class."""
    folder, digits = tmp_path_factory.mktemp("images"), load_digits(n_class=2)
    for place, (image, digit) in enumerate(zip(digits.images[:90], digits.target, strict=False)):
        Image.fromarray((15 * image).astype(np.uint8)).save(folder / f"{'=é'[place % 2]}<b>,{place}_{digit}.png")
    return folder


@pytest.fixture(scope="module")
def model(images, tmp_path_factory):
    return untrained("digits", images, tmp_path_factory.mktemp("model"))


def read(path, **dialect):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file, **dialect))


def save(path, rows, encoding="utf-8", **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, rows[0], **dialect)
        writer.writeheader()
        writer.writerows(rows)


def filled(rows):
    return [row | {"label": ("zero", "one")[int(row["name"][-5])]} for row in rows]


def test_two_batches_end_in_one_table_whose_marks_reach_the_head(model, images, tmp_path):
    table = tmp_path / "labels.csv"
    assert "24 rows" in suggest(model, str(images), count=24, out=table).text
    first = read(table)
    assert list(first[0]) == ["name", "label", "reason"] and {row["label"] for row in first} == {""}
    assert all((images / row["name"]).is_file() and row["name"][0] != "=" for row in first)
    page = table.with_suffix(".html").read_text()
    assert page.count('<img src="data:image/png') == page.count("&lt;b&gt;,") == 24 and "<b>," not in page

    typed = [*filled(first[:21]), *first[21:]]
    right = typed[0]["label"]
    typed[0]["label"] = "one" if right == "zero" else "zero"
    typed = [row | {"remarks": "blurred; 1,5"} for row in typed]
    save(table, typed, "cp1252", delimiter=";")
    as_saved = table.read_bytes()
    result = jepaflow.suggest(model, images, count=12, out=table, labels=table)
    both = read(table, delimiter=";")
    assert both[:24] == typed and table.with_name("labels.csv.bak").read_bytes() == as_saved
    assert len({row["name"] for row in both}) == len(both) == 36 and "unsure" in {row["reason"] for row in both}
    assert [(row["name"], row["looks_like"]) for row in result["doubted"]] == [
        (typed[0]["name"].removeprefix("./"), right)
    ]
    assert table.with_suffix(".html").read_text().count("<figure>") == 12 + 1 + 3

    save(table, filled(both))
    config, data = prepared("digits", images, labels=table)
    pool, (protocol,) = labelled_pool(data, config.verification)
    marks = {row["name"].removeprefix("./"): row["reason"] != "random" for row in both}
    assert dict(zip(pool.names(), protocol.chosen, strict=True)) == marks and sum(marks.values()) == 24


def test_a_table_of_the_users_own_gains_rows_in_its_own_columns(model, images, tmp_path):
    names, table = sorted(path.name for path in images.iterdir()), tmp_path / "own.csv"
    save(table, own := [{"class": name[-5], "file": name} for name in names[:80]])
    result = jepaflow.suggest(model, images, count=20, out=table, labels=table)
    rows = read(table)
    assert rows[:80] == [row | {"reason": ""} for row in own] and "only 10 samples" in result["notes"][-1]
    assert sorted((row["file"], row["class"]) for row in rows[80:]) == [(name, "") for name in names[80:]]
    assert jepaflow.suggest(model, images, count=5, out=table, labels=table)["suggestions"] == []
    assert read(table) == rows


def test_the_seed_decides_the_samples_and_a_blank_table_may_be_replaced(model, images, tmp_path):
    tables = [jepaflow.suggest(model, images, count=6, out=tmp_path / "a.csv", seed=seed) for seed in (0, 1, 0)]
    assert tables[0] == tables[2] != tables[1]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", b"name,label,reason\n1.png,cat,random\n"),
        ("a.csv", b"1.png\n"),
        ("a.csv", b"\0\1"),
        ("a.html", b"<p>"),
    ],
)
def test_nothing_that_was_typed_is_overwritten(images, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(jepaflow.InputError, match=re.escape(name)):
        jepaflow.suggest("models:/never-loaded/1", images, count=5, out=tmp_path / "a.csv")
    assert (tmp_path / name).read_bytes() == content


@pytest.mark.parametrize(("key", "value"), [("count", 0), ("count", 2001), ("seed", -1), ("out", "a.xlsx")])
def test_a_bad_argument_is_named(images, tmp_path, key, value):
    with pytest.raises(jepaflow.InputError, match=f"--{key} {value}"):
        jepaflow.suggest("models:/never-loaded/1", images, **{"count": 5, "out": tmp_path / "a.csv", key: value})


def test_windows_are_suggested_by_their_times_and_get_just_their_labels(shared_data, tmp_path):
    (records := tmp_path / "records").mkdir()
    for path in (shared_data / "bidmc").glob("bidmc_0[12]_Signals*"):
        (records / path.name).symlink_to(path)
    model, table = untrained("ecg-ppg", records, tmp_path / "model"), tmp_path / "labels.csv"
    for earlier in (None, table):
        jepaflow.suggest(model, records, count=6, out=table, labels=earlier)
        save(table, rows := [row | {"label": "ab"[place % 2]} for place, row in enumerate(read(table))])
    assert list(rows[0]) == ["name", "label", "reason", "start_seconds", "end_seconds"]

    samples = Samples(prepared("ecg-ppg", records, labels=table)[1].sites[0].labelled)
    found = zip(samples.names(np.arange(len(samples))), samples.start_seconds, samples.labels("label"), strict=True)
    assert sorted(found) == sorted((row["name"], float(row["start_seconds"]), "ab".index(row["label"])) for row in rows)
