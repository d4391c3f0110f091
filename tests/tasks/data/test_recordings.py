import sys
import tracemalloc
from datetime import datetime, timedelta
from pathlib import Path

import edfio
import numpy as np
import pandas as pd
import pytest
import wfdb
from hypothesis import given, settings
from hypothesis import strategies as st

from jepaflow.configs.data import DataConfig
from jepaflow.configs.loading import load_config
from jepaflow.configs.support.errors import InputError
from jepaflow.tasks.data.modality import Unusable
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.data.signals import signal_csv
from jepaflow.tasks.data.signals.channels import usual_channels
from jepaflow.tasks.data.signals.csv_clock import Timing
from jepaflow.tasks.data.signals.modality import Recordings
from jepaflow.tasks.data.signals.recording import Stream
from jepaflow.tasks.data.signals.windows import Cutting, cut_windows

CUTTING = Cutting(("ecg", "ppg"), [(0.5, 40), (0.5, 8)], 125, 1000, 8)
EXAMPLES = Path(__file__).parents[3] / "docs" / "examples"


def windows(path, **signals):
    """The kept windows by their start."""
    modality = Recordings(DataConfig(signals=signals))
    blocks = list(modality.decode(path, modality.layout([], None)))
    rows = ((block, row) for block in blocks for row in np.flatnonzero(block.dropped == 0))
    return {round(float(block.start_seconds[row]), 3): block.x[row].astype(float) for block, row in rows}


def assert_alike(found, wanted, tolerance=0.08):
    assert list(found) == list(wanted)
    np.testing.assert_allclose(list(found.values()), list(wanted.values()), atol=tolerance)


def write_wfdb(folder, name, ecg, ppg, rate=125, fmt="16"):
    wfdb.wrsamp(
        name,
        rate,
        ["mV", "NU"],
        ["MLII", "Pleth"],
        e_p_signal=[ecg, ppg],
        samps_per_frame=[len(ecg) // len(ppg), 1],
        fmt=[fmt, fmt],
        adc_gain=[1000, 1000],
        baseline=[0, 0],
        write_dir=str(folder),
    )
    return folder / f"{name}.hea"


@pytest.mark.parametrize("rates", [(125, 125), (500, 125), (249.89, 62.4725), (360, 50)])
def test_channels_at_any_rates_stay_aligned(heartbeat, rates):
    pieces = iter([[heartbeat("ecg", 25, rates[0]), heartbeat("ppg", 25, rates[1])]])
    (block,) = cut_windows(Stream(rates, pieces), CUTTING)
    ecg, ppg = block.x[1].astype(float)
    assert ecg[:100].argmax() in (62, 63)  # 8.5 s
    np.testing.assert_allclose(ppg, np.sqrt(2) * heartbeat("ppg", 16, 125)[1000:], atol=0.03)
    np.testing.assert_allclose([ecg.mean(), ecg.std()], [0, 1], atol=1e-3)
    np.testing.assert_allclose(block.extras["ptt_ms"], 240, atol=8)


def test_drift_and_hum_are_filtered_out_without_aliasing(heartbeat):
    t, ecg, ppg = np.arange(24_000) / 1000, heartbeat("ecg", 24, 1000), heartbeat("ppg", 24, 1000)
    dirt = 5 + np.sin(0.3 * t) + 0.3 * np.sin(2 * np.pi * 120 * t)  # at 125 Hz, 120 Hz would fold onto 5 Hz
    clean, dirty = (next(cut_windows(Stream([1000] * 2, iter([[ecg + add, ppg + add]])), CUTTING)) for add in (0, dirt))
    np.testing.assert_allclose(dirty.x[1], clean.x[1], atol=0.03)


def test_noise_has_no_pulse_delay():
    (block,) = cut_windows(Stream([125, 125], iter([list(np.random.default_rng(0).normal(size=(2, 20_000)))])), CUTTING)
    assert np.isnan(block.extras["ptt_ms"]).mean() >= 0.9


@pytest.mark.parametrize(
    ("reason", "channel", "span", "value", "kept"),
    [
        ("gap", 1, slice(1999, 2000), np.nan, [0, 16, 24, 32]),
        ("gap", 2, slice(1990, 2010), np.nan, [0, 24, 32]),
        ("flat", 2, slice(1000, 2000), 500.0, [0, 16, 24, 32]),
        ("flat", 1, slice(1900, 2030), 0.0, [0, 24, 32]),
        ("clipped", 2, slice(1400, 1450), 1.5, [0, 16, 24, 32]),
    ],
)
def test_a_fault_drops_only_the_windows_that_it_touches(prepare, recording, reason, channel, span, value, kept):
    def damaged(columns):
        columns[channel, span] = value
        return columns

    path = recording("a.csv", 40, edit=damaged)
    (report,) = prepare(path, kind="signal", holdout=1e-6).records
    assert (report.kept, report.dropped) == (len(kept), {reason: 5 - len(kept)})
    clean = windows(recording("clean.csv", 40))
    assert_alike(windows(path), {start: clean[start] for start in kept}, 0.9)


def test_a_long_record_is_cut_in_bounded_memory_and_without_seams(heartbeat):
    piece = heartbeat("ppg", 80, 125)
    cutting = Cutting(("ppg",), [(0.5, 8)], 125, 1000, 80)
    tracemalloc.start()
    blocks = cut_windows(Stream([125], ([piece] for _ in range(540))), cutting)  # 12 hours, 43 MB
    x = np.concatenate([block.x for block in blocks])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(x) == 540
    assert np.abs(x[1:] - x[1]).max() < 0.005
    assert peak < 15e6


@pytest.mark.parametrize("form", ["16", "212", "516", "edf", "bdf"])
def test_wfdb_and_edf_give_the_windows_of_the_csv(tmp_path, recording, heartbeat, form):
    ecg, ppg = heartbeat("ecg", 32, 125 if form == "516" else 500), heartbeat("ppg", 32, 125)
    if form.isdigit():
        path = write_wfdb(tmp_path, "a", ecg, ppg, fmt=form)
    else:
        file, signal = (edfio.Edf, edfio.EdfSignal) if form == "edf" else (edfio.Bdf, edfio.BdfSignal)
        path = tmp_path / f"a.{form.upper()}"
        file([signal(ppg, 125, label="PLETH"), signal(ecg, 500, label="ECG II")], annotations=[]).write(path)
    assert_alike(windows(path), windows(recording("a.csv")))


def test_a_discontinuous_edf_keeps_its_times(tmp_path, heartbeat):
    signals = [edfio.EdfSignal(heartbeat(name, 32, 125), 125, label=name) for name in ("ecg", "ppg")]
    content = edfio.Edf(signals, annotations=[]).to_bytes().replace(b"EDF+C", b"EDF+D")
    for second in range(31, 15, -1):
        content = content.replace(b"+%d\x14\x14" % second, b"+%d\x14\x14" % (second + 40))
    (tmp_path / "a.edf").write_bytes(content)
    assert list(windows(tmp_path / "a.edf")) == [0, 8, 56, 64]


def test_segments_are_one_record_with_its_gaps(prepare, tmp_path, heartbeat):
    (tmp_path / "r").mkdir()
    for seed in (1, 2):
        write_wfdb(tmp_path / "r", f"s{seed}", heartbeat("ecg", 16, 125, seed), heartbeat("ppg", 16, 125, seed))
    (tmp_path / "r/layout.hea").write_text("layout 2 125 0\n~ 0 1/NU 16 0 0 0 0 Pleth\n~ 0 1/mV 16 0 0 0 0 MLII\n")
    (tmp_path / "r/all.hea").write_text("all/4 2 125 5000\nlayout 0\ns1 2000\n~ 1000\ns2 2000\n")
    data = prepare(tmp_path / "r", kind="signal", holdout=1e-6)
    assert [(record.name, record.kept, record.dropped) for record in data.records] == [("all", 4, {"gap": 1})]
    np.testing.assert_allclose(Samples(data.sites[0].train).batch(np.arange(4)).tensors["ptt_ms"], 240, atol=8)
    write_wfdb(tmp_path / "r", "s2", heartbeat("ecg", 16, 125, 3), heartbeat("ppg", 16, 125, 3))
    assert prepare(tmp_path / "r", kind="signal", holdout=1e-6).fingerprint != data.fingerprint


def times(spell):
    return lambda text: "\n".join(
        ",".join([spell(row / 125 - 0.008), *line.split(",")[1:]]) if row else line
        for row, line in enumerate(text.splitlines())
    )


def clock(seconds):
    return f"{datetime(2000, 1, 1) + timedelta(seconds=seconds):%H:%M:%S.%f}"


CSV_FORMS = {
    "rounded times": times(lambda t: f"{t:.2f}"),
    "whole seconds": times(lambda t: str(int(t + 1e-6))),
    "milliseconds": lambda text: times(lambda t: f"{1000 * t:.0f}")(text).replace("time", "Time (ms)"),
    "epoch": times(lambda t: f"{1.7e9 + t:.3f}"),
    "clock": times(lambda t: f"'0:{t:06.3f}'"),
    "dates": times(lambda t: f"2024-05-01 10:00:{t:06.3f}"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "title and units": lambda text: "Bed 4\n\n" + text.replace("II,PLETH", "'ii [mV]', Pleth\ns,mV,NU"),
    "empty rows": lambda text: text.replace("\n1.", "\n,,\n\n1."),
    "epoch milliseconds": times(lambda t: f"{1.7e12 + 1000 * t:.0f}"),
    "epoch nanoseconds": times(lambda t: f"{1_700_000_000_000_000_000 + round(1e9 * t)}"),
    "bare microseconds": times(lambda t: f"{1e6 * t:.0f}"),
    "prefixed heading": lambda text: times(lambda t: f"{1000 * t:.0f}")(text).replace("time", "unit7_TimeStampMs"),
    "durations": times(lambda t: f"0 days 00:00:{t:09.6f}"),
    "local dates": times(lambda t: f"0{1 + (t > 7.999)}/02/2024 {clock(86_392 + t)}"),
}


@pytest.mark.parametrize("form", CSV_FORMS)
def test_a_csv_as_people_save_it_reads_like_the_clean_one(recording, tmp_path, form):
    clean = recording("a.csv", 17)
    (tmp_path / "b.csv").write_text(CSV_FORMS[form](clean.read_text()), "utf-16")
    assert_alike(windows(tmp_path / "b.csv"), windows(clean), 0)


@pytest.mark.parametrize(
    ("spell", "start"),
    [
        (lambda t: clock(86_392 + t), 86_392),
        (lambda t: f"{datetime(2000, 1, 1) + timedelta(seconds=43_192 + t):%I:%M:%S.%f %p}", 43_192),
        (lambda t: clock(3592 + t)[3:], 3592),
        (lambda t: f"{(86_392 + round(t, 3)) % 86_400:.3f}", 86_392),
        (lambda t: str(round(60_000 + 1000 * t) % 2**16), 60),
    ],
    ids=["midnight", "noon", "minutes", "seconds of the day", "a timer of 16 bits"],
)
def test_a_clock_that_starts_again_runs_on(recording, tmp_path, monkeypatch, spell, start):
    monkeypatch.setattr(signal_csv, "CHUNK_ROWS", 1000)
    clean = recording("a.csv", 17)
    (tmp_path / "b.csv").write_text(times(spell)(clean.read_text()))
    assert_alike(windows(tmp_path / "b.csv"), {start + at: x for at, x in windows(clean).items()}, 0)


@pytest.mark.parametrize("csv_rate", [None, 50, 125, 156.25])
@pytest.mark.parametrize("scale", [1, 1000])
def test_valid_times_outrank_csv_rate_and_keep_their_gaps(recording, scale, csv_rate):
    def edit(columns):
        return np.delete(columns, np.s_[1500:2500], 1) * [[scale], [1], [1]]

    clean = windows(recording("a.csv", 40))
    assert_alike(windows(recording("b.csv", 40, edit=edit), csv_rate=csv_rate), {at: clean[at] for at in (0, 24, 32)})


@pytest.mark.parametrize(("heading", "spell"), [("time", lambda t: t), ("sample", lambda t: np.rint(125 * t) % 256)])
def test_one_missing_row_is_a_gap_by_a_steady_clock_or_a_counter(recording, heading, spell):
    path = recording("a.csv", edit=lambda c: np.delete([spell(c[0]), *c[1:]], 1500, 1), header=f"{heading},II,PLETH")
    assert list(windows(path, csv_rate=125)) == [0, 16, 24]


def test_the_time_column_and_its_unit_can_be_given(recording):
    path = recording("b.csv", edit=lambda columns: columns * [[1e6], [1], [1]], header="at,II,PLETH")
    assert_alike(windows(path, time="AT", time_unit="us"), windows(recording("a.csv")), 0)
    with pytest.raises(Unusable, match=r"0.125 samples a second.*time_unit"):
        windows(path, time="at", time_unit="ms")


@pytest.mark.parametrize("form", ["empty cells", "a row for each", "a clock for each", "the rate changes"])
def test_mixed_rates_in_one_file_are_aligned(recording, heartbeat, tmp_path, monkeypatch, form):
    monkeypatch.setattr(signal_csv, "CHUNK_ROWS", 3001)
    fast, slow = np.arange(8500) / 250, np.arange(3400) / 100
    ecg = pd.DataFrame({"time": fast, "ECG": heartbeat("ecg", 34, 250)})
    ppg = pd.DataFrame({"time": slow, "PPG": heartbeat("ppg", 34, 100)})
    table = {
        "empty cells": lambda: ecg.merge(ppg, "outer"),
        "a row for each": lambda: pd.concat([ecg, ppg]).sort_values("time"),
        "a clock for each": lambda: pd.concat([ecg, ppg], axis=1),
        "the rate changes": lambda: ecg.assign(PPG=heartbeat("ppg", 34, 250)).drop(range(5001, 8500, 2)),
    }[form]()
    table.to_csv(tmp_path / "b.csv", index=False)
    assert_alike(windows(tmp_path / "b.csv"), windows(recording("a.csv", 34)), 0.15)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("i", lambda rows: rows),
        ("ECG Status 2", lambda rows: rows % 3),
        ("ecg_mode", lambda rows: 0 * rows + 7),
        ("PPG timestamp", lambda rows: rows / 125),
    ],
)
def test_counters_codes_and_times_are_not_taken_for_signals(prepare, recording, name, values):
    def edit(columns):
        return np.stack([values(np.arange(columns.shape[1])), *columns])

    path = recording("b.csv", edit=edit, header=f"{name},time,ecg_raw,ppg_raw")
    assert_alike(windows(path), windows(recording("a.csv")), 0)
    notes = prepare(path, kind="signal", holdout=1e-6).notes
    assert {"Channels for ecg: ecg_raw (b)", "Channels for ppg: ppg_raw (b)"} <= set(notes)
    assert any(note.startswith("Times: the column") and "taken to be in s, at 125 Hz" in note for note in notes)


def test_an_inverted_pulse_is_noted_and_can_be_turned(prepare, recording):
    def pulses(sign):
        return lambda c: np.stack([c[0], c[1], 900 + sign * (c[2] + 0.4 * np.sin(4 * np.pi * (c[0] - 0.74) / 0.8))])

    upright, light = recording("upright.csv", edit=pulses(1)), recording("light.csv", edit=pulses(-1))
    (note,) = (note for note in prepare(light.parent, kind="signal", holdout=1e-6).notes if "polarity" in note)
    assert note.endswith("(light)")
    for path, polarity in ((light, {"ppg": "inverted"}), (light, {"Pleth": "auto"}), (upright, {"ppg": "auto"})):
        assert_alike(windows(path, polarity=polarity), windows(upright), 0.01)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.floats(20, 2000), st.integers(100, 300), st.integers(4, 10_000), st.integers(50, 500))
def test_rate_and_gap_are_found_wherever_chunks_end(rate, row, lost, chunk):
    ticks, timing = np.delete(np.arange(600 + lost), np.s_[row : row + lost]) / rate, Timing()
    for start in range(0, len(ticks), chunk):
        timing.add(ticks[start : start + chunk])
    assert timing.step == pytest.approx(1 / rate)
    assert timing.gaps == {row: ticks[row]}


def test_a_csv_files_encoding_is_shown_when_guessed_and_can_be_given(prepare, recording):
    path = recording("a.csv")
    text, wanted = path.read_text(), windows(path)
    path.write_text(text.replace("II", "II [µV]"), "cp1252")
    assert "were read as cp1252" in prepare(path, kind="signal", holdout=0.01).notes[0]
    path.write_text(text.replace("II", "ЭКГ"), "cp1251")
    assert_alike(windows(path, ecg="ЭКГ", encoding="cp1251"), wanted, 0)


@pytest.mark.parametrize("chunk_rows", [1500, 200_000])
def test_missing_rows_are_a_gap_and_do_not_bend_the_rate(recording, monkeypatch, chunk_rows):
    monkeypatch.setattr(signal_csv, "CHUNK_ROWS", chunk_rows)
    found = windows(recording("a.csv", 40, edit=lambda columns: np.delete(columns, np.s_[1500:2500], 1)))
    clean = windows(recording("b.csv", 40))
    assert_alike(found, {start: clean[start] for start in (0, 24, 32)})


def test_without_times_the_rate_and_odd_channel_names_come_from_the_config(prepare, recording):
    path = recording("a.csv", edit=lambda columns: columns[1:], header="chest,finger")
    with pytest.raises(InputError, match="a: no ECG or PPG: its channels are chest, finger"):
        prepare(path, kind="signal")
    with pytest.raises(InputError, match="csv_rate"):
        prepare(path, kind="signal", signals={"ecg": "Chest", "ppg": ["ear", "finger"]})
    assert_alike(windows(path, ecg="Chest", ppg="finger", csv_rate=125), windows(recording("b.csv")), 0)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\n2.00000,", "\n1.00000,", "backwards"),
        ("\n2.00000,", "\n2.0,lead off", "lead off"),
        ("\n31.992", "\n9e9,0,0#", "limit"),
    ],
)
def test_a_damaged_csv_is_named_with_the_cause(prepare, recording, old, new, message):
    path = recording("a.csv")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=f"a.csv: not a readable recording.*{message}"):
        prepare(path, kind="signal")


@pytest.mark.parametrize(
    ("signal", "channels", "place"),
    [
        ("ecg", ["V", "AVR", " ii"], 2),
        ("ecg", ["ECG HR", "EKG1"], 1),
        ("ecg", ["EEG", "Resp", "PVC"], None),
        ("ppg", ["PULSE", "SpO2", "PPG_green (a.u.)"], 2),
        ("ppg", ["PULSE", "SpO2"], None),
    ],
)
def test_channels_are_found_by_their_usual_names(signal, channels, place):
    assert next(iter(usual_channels(signal, channels)), None) == place


def test_a_missing_extra_is_named(prepare, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "edfio", None)
    (tmp_path / "a.edf").touch()
    with pytest.raises(InputError, match=r"jepaflow\[physio\]"):
        prepare(tmp_path / "a.edf", kind="signal")


def test_records_are_subjects_unless_told_otherwise_and_keep_their_side_when_renamed(prepare, recording, names):
    root = [recording(f"p{index // 2}_{index}.csv", 17, index) for index in range(8)][-1].parent
    recording("short.csv", 3)
    data = prepare(root, kind="signal", holdout=0.5)
    train, holdout = data.sites[0].train, data.sites[0].holdout
    assert not set(names(train)) & set(names(holdout))
    assert train.groups + holdout.groups == 8
    assert "shorter than one window" in data.records[-1].skipped
    assert all(any(text in note for note in data.notes) for text in ("each record is taken", "Too few subjects"))
    by_patient = prepare(root, kind="signal", group=r"^p\d").sites[0]
    assert by_patient.train.groups + by_patient.holdout.groups == 4
    (root / "p0_0.csv").rename(root / "z.csv")
    assert prepare(root, kind="signal", holdout=0.5).fingerprint == data.fingerprint


def test_labels_hold_for_a_record_a_span_or_the_time_of_each_row(prepare, recording, labels):
    root = recording("record_1_wave.csv").parent

    def labelled(text, target, name="marks.txt", path="marks.txt", **options):
        (root / name).write_text(text)
        data = prepare(root, kind="signal", holdout=1e-6, labels={"path": str(root / path), **options})
        return {start: value for (_, start), value in labels(data, target).items()}

    assert labelled("record,af\nrecord_1,1\n", "af") == dict.fromkeys([0, 8, 16, 24], "1")
    assert labelled("record_1_wave,1\n", "af", header=["id", "af"], span=[5, 24]) == {8: "1", 16: "1"}
    spans = "id,from,to,rhythm\nrecord_1,0,17,af\nrecord_1,8,32,sinus\n"
    assert labelled(spans, "rhythm", span=["from", "to"]) == {0: "af", 16: "sinus", 24: "sinus"}
    own = {"name": "record_1_hr.csv", "path": "*_hr.csv"}
    assert labelled("Time [s];HR\n0;60\n7;70,5\n8;NaN\n24;90\n", "HR", **own) == {0: 65.25, 24: 90}
    assert labelled("0,a\n7,a\n8,a\n9,b\n", "stage", header=["at", "stage"], time="at", **own) == {0: "a"}
    with pytest.raises(InputError, match="no window lies within"):
        labelled("id,af\nrecord_1,1\n", "af", span=[1, 8])


def test_every_awkward_file_is_read_or_skipped_for_its_channels(prepare, shared_data):
    data = prepare(shared_data / "awkward-signals", kind="signal", holdout=1e-6)
    read = {record.name.removeprefix("wfdb/") for record in data.records if record.kept}
    segmented = {"multi-segment/041s/041s", "multi-segment/fixed1/v102s"}
    assert read == {"a103l", "a103l-no-len", "mixedsignals", "v102s", *segmented}
    reasons = [record.skipped.split(":")[0] for record in data.records if not record.kept]
    assert len(reasons) == 17
    assert set(reasons) == {"no PPG", "no ECG or PPG"}


@pytest.mark.slow
def test_the_bidmc_example_gives_46_patients_and_heart_rates_that_fit_the_pulse(shared_data, tmp_path):
    data = prepare_data(load_config(EXAMPLES / "bidmc.yaml"), tmp_path)
    assert data.sites[0].train.groups + data.sites[0].holdout.groups == 46
    samples = Samples(data.sites[0].labelled)
    spectra = np.abs(np.fft.rfft(samples.batch(np.arange(len(samples))).x[:, 1].numpy(), 7500))  # a bin is 1 bpm
    assert np.median(np.abs(40 + spectra[:, 40:180].argmax(1) - samples.labels("HR"))) < 2


@pytest.mark.slow
def test_the_cinc_example_labels_only_the_windows_before_the_alarm(shared_data, tmp_path, labels):
    found = labels(prepare_data(load_config(EXAMPLES / "cinc2015.yaml"), tmp_path), "true_alarm")
    rows = [line.split(",") for line in (shared_data / "cinc2015/training/ALARMS").read_text().split()]
    assert {start for _, start in found} == {284, 288, 292}
    assert {(record, label) for (record, _), label in found.items()} <= {(row[0], row[2]) for row in rows}


def test_rows_wider_than_the_header_are_not_shifted_into_other_channels(prepare, recording):
    path = recording("a.csv", edit=lambda columns: np.stack([np.arange(columns.shape[1]), *columns]))
    with pytest.raises(InputError, match="a row has 4 cells and the header 3"):
        prepare(path, kind="signal")
