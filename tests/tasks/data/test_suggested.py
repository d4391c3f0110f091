"""The tables of `suggest` as `data.labels`: half filled in, and saved again."""

import numpy as np
import pytest

from jepaflow.tasks.data.labels.suggested import Reason
from jepaflow.tasks.data.samples import Samples

FILES = ["1.png", "2.png", "=3.png", "é.png"]
TABLE = "name,label,reason\r\n1.png,cat,random\r\n./=3.png,dog,typical\r\né.png,,maybe a new class\r\n"
REASONS = {"1.png": Reason.RANDOM, "=3.png": Reason.TYPICAL, "é.png": Reason.MAYBE_A_NEW_CLASS}


def reasons(data):
    found = {}
    for samples in (Samples(part) for site in data.sites for part in (site.train, site.holdout)):
        names = samples.names(np.arange(len(samples)))
        keys = names if samples.start_seconds is None else zip(names, samples.start_seconds.tolist(), strict=True)
        found |= {key: reason for key, reason in zip(keys, samples.reasons.tolist(), strict=True) if reason}
    return found


@pytest.mark.parametrize(
    "content",
    [
        TABLE.encode("utf-8-sig"),
        TABLE.replace(",", ";").encode("cp1252"),
        TABLE.replace(",", "\t").replace("random", "Random (blurred)").replace("reason", "Reason").encode("utf-16"),
    ],
)
def test_the_reason_is_kept_and_is_no_label(prepare, folder, labels, tmp_path, content):
    (tmp_path / "table.csv").write_bytes(content)
    data = prepare(folder(FILES), labels=str(tmp_path / "table.csv"))
    assert [target.name for target in data.targets] == ["label"]
    assert labels(data) == {"1.png": "cat", "=3.png": "dog"}
    assert reasons(data) == REASONS


def test_a_blank_table_among_the_images_gives_no_labels(prepare, folder):
    images = folder(FILES)
    (images / "labels.csv").write_text(TABLE.replace("cat", "").replace("dog", ""))
    assert prepare(images).targets == ()


def test_batches_are_read_together_though_their_numbers_name_images(prepare, folder, labels, tmp_path):
    (tmp_path / "batch1.csv").write_text(TABLE)
    (tmp_path / "batch2.csv").write_text("name,label,reason\n2.png,dog,unsure\n")
    data = prepare(folder(FILES), labels=str(tmp_path / "batch*.csv"))
    assert labels(data) == {"1.png": "cat", "2.png": "dog", "=3.png": "dog"}
    assert reasons(data) == REASONS | {"2.png": Reason.UNSURE}


def test_a_copy_keeps_the_reason_with_the_label(prepare, folder, labels, tmp_path):
    images = folder(FILES[1:], first_seed=1)
    for name in ("0.png", "1.png", "9.png"):
        folder([name])
    (tmp_path / "table.csv").write_text("name,label,reason\n1.png,cat,unsure\n")
    data = prepare(images, labels=str(tmp_path / "table.csv"))
    assert reasons(data) == dict.fromkeys(labels(data), Reason.UNSURE) and len(labels(data)) == 1


def test_a_reason_of_the_users_own_is_still_a_label(prepare, folder, labels, tmp_path):
    (tmp_path / "table.csv").write_text("file,reason\n1.png,cough\n2.png,fever\n")
    data = prepare(folder(FILES), labels=str(tmp_path / "table.csv"))
    assert labels(data, "reason") == {"1.png": "cough", "2.png": "fever"} and not reasons(data)


def test_a_row_labels_its_window_or_without_times_its_record(prepare, recording, labels, tmp_path):
    recording("a.csv"), recording("b.csv", seconds=16, seed=1)
    rows = ["name,label,reason,start_seconds,end_seconds", "a,x,random,8,16", "a,,unsure,24,32", "b,y,,,"]
    (tmp_path / "table.csv").write_text("\n".join(rows))
    data = prepare(tmp_path / "records", kind="signal", labels=str(tmp_path / "table.csv"), holdout=0.01)
    assert [target.name for target in data.targets] == ["label"]
    assert labels(data) == {("a", 8): "x", ("b", 0): "y", ("b", 8): "y"}
    assert reasons(data) == {("a", 8): Reason.RANDOM, ("a", 24): Reason.UNSURE}
