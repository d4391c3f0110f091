import io

import numpy as np
import pytest
from PIL import Image

from jepaflow.configs.data import DataConfig
from jepaflow.configs.support.errors import InputError
from jepaflow.tasks.data.figures import data_figure
from jepaflow.tasks.data.inputs import read_inputs
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.data.thumbnails import sample_pictures


def read(source, spec, channels=None, **config):
    chunks = list(read_inputs(source, spec, DataConfig(**config), channels))
    columns = {key: np.concatenate([chunk.columns[key] for chunk in chunks]).tolist() for key in chunks[0].columns}
    return np.concatenate([chunk.x for chunk in chunks]), columns


def test_inputs_come_in_path_order_with_duplicates_and_as_in_training(prepare, folder, names):
    root = folder(["b.png", "a/2.png", "a/10.png", "c.png"])
    folder(["copy.png"])
    data = prepare(root, image_size=7, channels=1)
    x, columns = read(root, data.spec)
    assert columns == {"names": ["a/10.png", "a/2.png", "b.png", "c.png", "copy.png"]}
    train = data.sites[0].train
    rows = [columns["names"].index(name) for name in names(train)]
    np.testing.assert_array_equal(x[rows], Samples(train).batch(np.arange(train.count)).x)
    listed = [str(root / "c.png"), str(root / "b.png"), str(root / "c.png")]
    assert read(listed, data.spec)[1]["names"] == listed


def test_a_large_array_is_streamed_in_order(prepare, tmp_path, picture):
    images = picture(0, (600, 8, 8))
    np.save(tmp_path / "a.npy", images)
    chunks = list(read_inputs(tmp_path / "a.npy", prepare(tmp_path / "a.npy").spec, DataConfig()))
    assert [len(chunk.x) for chunk in chunks] == [256, 256, 88]
    assert chunks[2].columns["names"][-1] == "a.npy[599]"
    np.testing.assert_array_equal(np.rint(chunks[2].x[-1, 0] * 255), images[-1])


def test_an_unreadable_input_is_an_error_unless_skipped(prepare, folder, caplog):
    root = folder(["a.png", "b.png", "c.png"])
    spec = prepare(root).spec
    (root / "b.png").write_text("damaged")
    with pytest.raises(InputError, match=r"b\.png: not a readable image"):
        read(root, spec)
    assert read(root, spec, on_unreadable="skip")[1]["names"] == ["a.png", "c.png"]
    assert "b.png" in caplog.text


def test_a_recording_with_only_a_ppg_gives_the_windows_of_training(prepare, recording, heartbeat):
    data = prepare(recording("both.csv"), kind="signal", holdout=1e-6)
    trained = Samples(data.sites[0].train).batch(np.arange(4)).x.numpy()
    watch = recording("watch.csv", edit=lambda columns: columns[[0, 2]], header="time,ppg")
    x, columns = read(watch, data.spec, ("ppg",))
    np.testing.assert_array_equal(x, trained[:, 1:])
    assert columns == {"names": ["watch"] * 4, "start_seconds": [0, 8, 16, 24], "end_seconds": [8, 16, 24, 32]}
    raw = heartbeat("ppg", 32, 125)
    np.testing.assert_allclose(read(raw, data.spec, ("ppg",))[0], x, atol=0.01)
    windows = read(raw.reshape(4, 1, 1000), data.spec, ("ppg",))[0]
    assert np.corrcoef(windows.ravel(), x.ravel())[0, 1] > 0.97
    with pytest.raises(InputError, match="no ECG: its channels are time, ppg"):
        read(watch, data.spec)


def test_pictures_show_the_samples(prepare, folder, picture):
    data = prepare(folder(["a.png", "b.png", "c.png"]))
    (png,) = sample_pictures(picture(0).transpose(2, 0, 1)[None] / 255, data.spec)
    np.testing.assert_array_equal(Image.open(io.BytesIO(png)), picture(0))
    assert data_figure(data) is None


def test_the_data_figure_shows_kept_and_dropped_windows_and_keeps_names_as_text(prepare, recording):
    def with_a_gap(columns):
        columns[2, 1200:1300] = np.nan
        return columns

    data = prepare(recording(r"$\bad{$.csv", edit=with_a_gap), kind="signal", holdout=1e-6)
    figure = data_figure(data)
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    assert [axes.get_title("left") for axes in figure.axes] == [r"kept: $\bad{$"] * 3 + [r"dropped, gap: $\bad{$"]
    assert len(set(sample_pictures(Samples(data.sites[0].train).batch(np.arange(2)).x.numpy(), data.spec))) == 2
