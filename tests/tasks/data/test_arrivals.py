"""Files that are being written while a run looks at them."""

import contextlib
import shutil
import time

import numpy as np
import pytest

from jepaflow.configs.schema import Config
from jepaflow.configs.support.errors import InputError
from jepaflow.tasks.data.files import arrivals
from jepaflow.tasks.data.files.arrivals import StillArriving
from jepaflow.tasks.data.prepare import prepare_data

NAMES = [f"{index}.png" for index in range(12)]
LABELS = "file,label\n" + "".join(f"{name},{'ab'[index % 2]}\n" for index, name in enumerate(NAMES))


def config_of(source, **data):
    return Config(data={"source": str(source), "holdout": 0.01, "settle_seconds": 0, **data})


@pytest.fixture
def unattended(tmp_path):
    return lambda source, **data: prepare_data(config_of(source, **data), tmp_path / "cache", unattended=True)


@pytest.fixture
def writing(monkeypatch):
    """Appends to files while the run waits for them to settle; that takes the place of the wait."""

    @contextlib.contextmanager
    def writing(additions):
        def append(seconds):
            assert 0 < seconds <= 600
            for path, more in additions.items():
                path.write_bytes(path.read_bytes() + more)

        with monkeypatch.context() as patch:
            patch.setattr(time, "sleep", append)
            yield {"settle_seconds": 600}

    return writing


def count(data):
    return data.sites[0].train.count + data.sites[0].holdout.count


def left(data):
    return next((note for note in data.notes if note.startswith("Left for next time")), None)


def cut(path):
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    return whole


def test_a_folder_that_was_just_copied_is_taken_whole(prepare, unattended, folder, tmp_path):
    copy = shutil.copytree(folder(NAMES), tmp_path / "copy")
    for data in (unattended(copy, settle_seconds=0.3), prepare(copy, settle_seconds=600)):
        assert (count(data), left(data)) == (12, None)


@pytest.mark.parametrize("kept", [0, 20, 200])
def test_a_fresh_truncated_image_is_left_and_read_once_it_is_whole(unattended, folder, kept):
    source = folder(NAMES)
    whole = (source / "3.png").read_bytes()
    (source / "3.png").write_bytes(whole[:kept])
    data = unattended(source)
    assert count(data) == 11
    assert left(data) == "Left for next time: 1 file still being written (3.png)"
    (source / "3.png").write_bytes(whole)
    data = unattended(source)
    assert (count(data), left(data)) == (12, None)
    assert "Cache: 1 file decoded, 11 reused" in data.notes[-1]


def test_a_truncated_image_is_an_error_when_it_is_old_or_a_person_runs(prepare, unattended, folder, monkeypatch):
    source = folder(NAMES)
    cut(source / "3.png")
    with pytest.raises(InputError, match=r"3\.png: not a readable image"):
        prepare(source)
    monkeypatch.setattr(arrivals, "FRESH_SECONDS", 0)
    with pytest.raises(InputError, match=r"3\.png: not a readable image"):
        unattended(source)


def test_temporary_names_are_left_and_named(prepare, unattended, folder, monkeypatch):
    source = folder([*NAMES, "a.tmp.png", "upload.partial/b.png"])
    for name in ("c.png.part", "d.png.tmp", ".e.png.Xy12Zq"):
        shutil.copy(source / "0.png", source / name)
    data = unattended(source)
    assert count(data) == 12
    assert "(.e.png.Xy12Zq, a.tmp.png, c.png.part, d.png.tmp, upload.partial/b.png)" in left(data)
    monkeypatch.setattr(arrivals, "FRESH_SECONDS", 0)
    for data in (prepare(source), unattended(source)):
        assert count(data) == 14
        assert "(.e.png.Xy12Zq, c.png.part, d.png.tmp)" in left(data)


def test_an_array_or_its_labels_may_be_cut_short(unattended, picture, tmp_path):
    (source := tmp_path / "arrays").mkdir()
    for seed, name in enumerate(("a_images", "b_images")):
        np.save(source / f"{name}.npy", picture(seed, (20, 8, 8)))
    np.save(source / "a_labels.npy", np.arange(20) % 2)
    cut(source / "b_images.npy")
    data = unattended(source)
    assert (count(data), data.targets[0].labelled) == (20, 20)
    assert "(b_images.npy)" in left(data)
    labels = cut(source / "a_labels.npy")
    with pytest.raises(StillArriving, match=r"a_labels\.npy"):
        unattended(source)
    (source / "a_labels.npy").write_bytes(labels)
    cut(source / "a_images.npy")
    with pytest.raises(StillArriving, match="every file is still being written"):
        unattended(source)


def test_a_growing_recording_is_left_although_it_can_be_read(unattended, recording, writing):
    recording("a.csv")
    live = recording("b.csv", seed=1)
    with writing({live: b"32.0,0,0\n"}) as settle:
        data = unattended(live.parent, kind="signal", **settle)
    assert [record.name for record in data.records] == ["a"]
    assert "(b)" in left(data)


@pytest.mark.parametrize("state", ["missing", "short", "growing"])
def test_a_record_waits_for_all_of_its_files(unattended, recording, heartbeat, writing, state):
    pytest.importorskip("wfdb")
    source = recording("a.csv").parent
    signals = "".join(f"b.dat 16 1000 16 0 0 0 0 {name}\n" for name in ("II", "PLETH"))
    (source / "b.hea").write_text(f"b 2 125 4000\n{signals}")
    whole = (1000 * np.column_stack([heartbeat(name, 32, 125, 1) for name in ("ecg", "ppg")])).astype("<i2").tobytes()
    if state != "missing":
        (source / "b.dat").write_bytes(whole[:8000])
    with writing({source / "b.dat": whole[8000:]} if state == "growing" else {}) as settle:
        data = unattended(source, kind="signal", **settle)
    assert (count(data), left(data)[-3:]) == (4, "(b)")
    (source / "b.dat").write_bytes(whole)
    assert count(unattended(source, kind="signal")) == 8


def test_a_record_waits_for_its_own_table(unattended, recording, writing, tmp_path):
    for seed, name in enumerate("ab"):
        source = recording(f"{name}.csv", seed=seed).parent
        (tmp_path / f"{name}.txt").write_text("" if seed else "time,HR\n1,60.5\n9,61.5\n")
    with writing({tmp_path / "b.txt": b"\n"}) as settle:
        data = unattended(source, kind="signal", labels=str(tmp_path / "*.txt"), **settle)
    assert (count(data), data.targets[0].labelled) == (4, 2)
    assert "(b, b.txt)" in left(data)


@pytest.mark.parametrize("named", [False, True])
def test_no_run_is_evaluated_on_half_of_its_labels(unattended, folder, writing, named):
    source = folder(NAMES)
    table = source / "labels.csv"
    labels = {"labels": str(table)} if named else {}
    table.write_text("")
    with pytest.raises(StillArriving, match=r"labels\.csv: is still being written"):
        unattended(source, **labels)
    table.write_text(LABELS[:50])
    with writing({table: LABELS[50:].encode()}) as settle, pytest.raises(StillArriving, match=r"labels\.csv"):
        unattended(source, **labels, **settle)
    assert unattended(source, **labels).targets[0].labelled == 12


def test_no_run_is_evaluated_on_one_of_its_two_tables(unattended, folder, writing, tmp_path):
    for name in ("train", "test"):
        (tmp_path / f"{name}.csv").write_text(LABELS)
    with writing({tmp_path / "test.csv": b"\n"}) as settle, pytest.raises(StillArriving, match=r"test\.csv"):
        unattended(folder(NAMES), labels=str(tmp_path / "*.csv"), **settle)


def test_the_fingerprint_follows_data_and_labels_and_nothing_else(folder, unattended, tmp_path, writing):
    source = folder(NAMES)
    (source / "labels.csv").write_text(LABELS)
    (tmp_path / "subjects.csv").write_text(LABELS)
    group = {"path": str(tmp_path / "subjects.csv"), "column": "label"}

    def fingerprint(**data):
        return unattended(source, group=group, **data).fingerprint

    seen = [fingerprint()]
    folder(NAMES)  # written again, the same
    (source / "labels.csv").write_text(LABELS)
    (source / "log.txt").write_text("synced")
    (source / "12.png.part").write_text("half")
    folder(["13.png"], first_seed=13)
    with writing({source / "13.png": b"\0"}) as settle:
        assert fingerprint(**settle) == fingerprint(image_size=5, **settle) == seen[0]
    for change in (
        lambda: None,  # 13.png has settled
        lambda: folder(["0.png"], first_seed=99),
        lambda: (source / "1.png").rename(source / "one.png"),  # it loses its label
        lambda: (source / "2.png").unlink(),
        lambda: (source / "labels.csv").write_text(LABELS.replace(",a", ",c", 1)),
        lambda: (tmp_path / "subjects.csv").write_text(LABELS.replace(",a", ",c", 1)),
    ):
        change()
        seen.append(fingerprint())
    assert len(set(seen)) == 7
