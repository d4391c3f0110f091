"""Recordings with any groups of channels, and labels from WFDB's own files."""

import numpy as np
import pytest
import wfdb

from jepaflow.configs.data import DataConfig
from jepaflow.configs.loading import load_config
from jepaflow.configs.signals import SignalsConfig
from jepaflow.configs.support.errors import InputError
from jepaflow.models.channel_groups import all_channels
from jepaflow.tasks.data.figures import data_figure
from jepaflow.tasks.data.inputs import read_inputs
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.data.signals.channels import locate, model_channels
from jepaflow.tasks.data.signals.recording import Recording

ANY = {"channels": "auto", "incomplete": "keep", "defects": "keep"}
LEADS = ["I", "II", "III", "aVR", "aVL", "aVF", "V1", "V2", "V3", "V4", "V5", "V6"]


@pytest.fixture
def record(tmp_path):
    """Writes 16 s of WFDB at 125 Hz. Each channel is a sine of its own, in noise, unless its values are given."""

    def record(name, *channels, comments=None, **given):
        t, noise = np.arange(2000) / 125, np.random.default_rng(list(name.encode()))
        values = {
            each: np.sin(2 * np.pi * (1 + at) * t) + noise.normal(0, 0.01, 2000) for at, each in enumerate(channels)
        }
        values, count = values | given, len(values | given)
        (tmp_path / "records").mkdir(exist_ok=True)
        options = {"fmt": ["16"] * count, "adc_gain": [1000] * count, "baseline": [0] * count, "comments": comments}
        signals = np.column_stack(list(values.values()))
        wfdb.wrsamp(name, 125, ["mV"] * count, list(values), signals, write_dir=str(tmp_path / "records"), **options)
        return tmp_path / "records"

    return record


@pytest.fixture
def prepare_any(prepare):
    return lambda source, signals=None, **data: prepare(
        source, kind="signal", holdout=1e-6, signals=ANY | (signals or {}), **data
    )


def by_record(data):
    samples = Samples(data.sites[0].train)
    batch, names = samples.batch(np.arange(len(samples))), np.array(samples.names(np.arange(len(samples))))
    return {name: {key: tensor.numpy()[names == name] for key, tensor in batch.tensors.items()} for name in names}


def hertz(x):
    return (np.abs(np.fft.rfft(x)).argmax(-1) / 8).tolist()


@pytest.mark.parametrize(
    ("records", "wanted"),
    [
        (["II"], "ecg"),
        (["PLETH,MLII"], "ecg ppg"),
        (["acc_z,ppg2,AccX,ppg1,acc_y,accuracy,ppg_quality"], "ppg/ppg1 ppg/ppg2 acc/acc_y acc/acc_z acc/accx"),
        ([",".join(LEADS)], " ".join(f"ecg/{lead}" for lead in "ii i iii avf avl avr v1 v2 v3 v4 v5 v6".split())),  # noqa: SIM905
        (["II,V,PLETH"] * 3 + ["I,MCL,ART", "II,V,aVR,ABP,CVP"], "ecg/ii ecg/v ppg abp"),
        (["II"] * 20 + ["II,RESP", "EEG Fpz-Cz"], "ecg eeg"),
        (["Fp1,C3-M2,Status"], "eeg/c3_m2 eeg/fp1"),
        (["strain 1,strain 2,Flow [l/s]"], "flow strain/strain_1 strain/strain_2"),
    ],
)
def test_groups_are_guessed_from_the_usual_names(records, wanted):
    found = [[(name, 125) for name in record.split(",")] for record in records]
    assert model_channels(SignalsConfig(channels="auto"), found) == tuple(wanted.split())


def test_a_monitors_numerics_are_no_channels():
    assert model_channels(SignalsConfig(channels="auto"), [[("II", 125), ("RESP", 1)], [("ABP", 1)]]) == ("ecg",)


@pytest.mark.parametrize(
    ("channels", "has", "places"),
    [
        ("auto", ["V", "x", "Lead II"], [2, 0]),
        ("auto", ["V"], [None, 0]),
        ("auto", ["MCL", "II"], [1, 0]),
        ({"ecg": ["II", ["V", "MCL"]]}, ["III", "MCL"], [None, 1]),
        ({"ecg": ["left", "right"]}, ["right", "II"], [None, 0]),
    ],
)
def test_a_channel_goes_by_its_name_and_else_to_a_free_place(channels, has, places):
    assert locate(["ecg/ii", "ecg/v"], Recording(has, None, None), SignalsConfig(channels=channels)) == places


@pytest.mark.parametrize("channels", [{}, {"../x": ["a"]}, {"all": ["a"]}, {"ecg": []}, {"ECG": "a", "ecg": "b"}])
def test_groups_need_plain_names_and_channels(channels):
    with pytest.raises(InputError, match=r"data\.signals\.channels"):
        load_config("signals", {"data.signals.channels": channels})


def test_too_many_groups_are_refused():
    with pytest.raises(InputError, match="limit of 16 groups"):
        model_channels(SignalsConfig(channels={f"g{number}": "a" for number in range(17)}), [])


def test_sites_channels_are_joined_whatever_their_order():
    each = [("ecg", "abp"), ("ecg/ii", "ecg/v", "ppg"), ("abp",)]
    assert all_channels(each) == all_channels(each[::-1]) == ("ecg/ii", "ecg/v", "ppg", "abp")


def test_records_give_what_they_have_and_the_notes_say_what(record, prepare_any):
    record("a", "II", "V", "PLETH", "CVP")
    root = record("b", "ABP", "MCL", "II")
    (root / "labels.csv").write_text("record,alarm\na,1\nb,0\n")
    data = prepare_any(root)
    found = by_record(data)
    assert data.spec.channels == ("ecg/ii", "ecg/mcl", "ppg", "abp")
    assert (hertz(found["a"]["x"][0]), hertz(found["b"]["x"][0])) == ([1, 2, 3, 0], [3, 2, 0, 1])
    assert not found["a"]["x"][:, 3].any() and "ptt_ms" not in found["a"]
    wanted = {"Channels for ecg: II, MCL (b); II, V (a)", "Channels for abp: ABP (b); none (a)"}
    assert wanted | {"Channels not used: CVP (a)"} <= set(data.notes)
    assert [target.name for target in data.targets] == ["alarm"]
    assert len(data_figure(data).axes[0].lines) == 3
    with pytest.raises(InputError, match="a: no ABP"):
        prepare_any(root, {"incomplete": "skip"})


def test_named_groups_of_one_ecg_and_one_ppg_are_the_short_forms(recording, prepare):
    path = recording("a.csv", header="time,chest,finger")
    forms = {"ecg": "chest", "ppg": "finger"}, {"channels": {"ppg": ["finger"], "ECG": "chest"}}
    short, long = (prepare(path, kind="signal", holdout=1e-6, signals=form) for form in forms)
    assert (short.spec, short.fingerprint) == (long.spec, long.fingerprint)


def test_a_groups_channels_keep_their_proportions(record, prepare_any):
    wave = np.sin(np.arange(2000) / 5)
    x = by_record(prepare_any(record("a", I=wave, II=3 * wave, ABP=20 * wave)))["a"]["x"]
    np.testing.assert_allclose(x.std(-1), [[3 / 5**0.5, 1 / 5**0.5, 1]] * 2, atol=0.01)


@pytest.mark.parametrize(
    ("mark", "span", "value"),
    [
        ("flat", np.s_[1000:], 0.3),
        ("flat", np.s_[1500:1750], 0),
        ("clipped", np.s_[1500:1550], 2),
        ("gap", 1500, np.nan),
    ],
)
def test_a_defect_is_kept_and_marked_and_the_other_channels_stay(record, prepare_any, mark, span, value):
    damaged = np.sin(np.arange(2000) / 10) + np.random.default_rng(0).normal(0, 0.01, 2000)
    damaged[span] = value
    root = record("a", "II", PLETH=damaged)
    data = prepare_any(root)
    (chunk,) = read_inputs(root, data.spec, DataConfig(signals=ANY))
    assert chunk.columns["marked"].tolist() == ["", mark]
    np.testing.assert_array_equal(chunk.x, by_record(data)["a"]["x"])
    assert any(note.startswith("Kept and marked") and mark[:4] in note for note in data.notes)
    ecg, ppg = chunk.x[1]
    assert hertz(ecg) == 1
    if mark == "gap":
        assert not ppg.any()
    elif mark == "flat":
        assert np.ptp(ppg[500:750]) == 0 and ppg.any()
    (report,) = prepare_any(root, {"incomplete": "skip", "defects": "drop"}).records
    assert report.dropped == {mark: 1}


def test_a_gap_in_every_channel_is_never_kept(recording, prepare_any):
    path = recording("a.csv", edit=lambda columns: np.delete(columns, np.s_[1500:1600], 1))
    assert prepare_any(path).records[0].dropped == {"gap": 1}


def test_an_array_may_lack_a_channel(record, prepare_any):
    spec, x = prepare_any(record("a", "II", "ABP")).spec, np.random.default_rng(0).normal(size=(2, 2, 1000))
    x[1, 0] = np.nan
    (chunk,) = read_inputs(x, spec, DataConfig(signals=ANY))
    assert chunk.x.any(-1).tolist() == [[True, True], [False, True]]


def test_header_comments_give_labels_and_subjects(record, prepare_any, labels):
    record("a", "II", comments=["<age>: 51 <patient>: p1", "<diagnoses>:", "Rhythm: Sinus rhythm. ", "Overload."])
    root = record("b", "II", comments=["<age>: 70 <patient>: p1", "rhythm = Flutter", "Overload"])
    headers = str(root / "*.hea")
    assert not prepare_any(root).targets
    table = {"path": headers, "columns": ["Rhythm", "age", "comment 1"]}
    data = prepare_any(root, labels=table, group={"path": headers, "column": "patient"})
    assert {labels(data, "Rhythm")[name, 8] for name in "ab"} == {"Sinus rhythm", "Flutter"}
    assert (labels(data, "age")["b", 0], labels(data, "comment 1")["a", 0]) == (70, "Overload")
    assert data.sites[0].train.groups == 1


def test_annotations_give_each_windows_rhythm_and_rate(record, prepare_any, labels):
    root, beats = record("a", "II"), [*range(50, 1000, 125), *range(1025, 2000, 100)]
    marks = sorted([(0, "+", "(N"), (1000, "+", "(AFIB\0"), *((beat, "N", "") for beat in beats)])
    samples, symbols, notes = zip(*marks, strict=True)
    wfdb.wrann("a", "atr", np.array(samples), list(symbols), aux_note=list(notes), write_dir=str(root))
    data = prepare_any(root, {"stride": 4}, labels={"path": str(root / "*.atr"), "columns": ["rhythm", "bpm"]})
    assert labels(data, "rhythm") == {("a", 0): "N", ("a", 8): "AFIB"}
    assert (labels(data, "bpm")["a", 0], labels(data, "bpm")["a", 8]) == (60, 75)
