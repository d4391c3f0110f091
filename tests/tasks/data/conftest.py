from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from jepaflow.configs.data import DataConfig
from jepaflow.configs.schema import Config
from jepaflow.models.inputs import InputSpec
from jepaflow.tasks.data.inputs import read_inputs
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.data.samples import Samples


@pytest.fixture
def picture():
    def picture(seed, shape=(12, 12, 3)):
        return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)

    return picture


@pytest.fixture
def folder(tmp_path, picture):
    """Writes a different picture under each name."""

    def folder(names, root="images", first_seed=0):
        for seed, name in enumerate(names, first_seed):
            path = tmp_path / root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(picture(seed)).save(path)
        return tmp_path / root

    return folder


@pytest.fixture
def prepare(tmp_path):
    def prepare(source=None, *, seed=0, federation=None, spec=None, rule=None, cache="cache", **data):
        source = [str(path) for path in source] if isinstance(source, list) else source and str(source)
        config = Config(seed=seed, data={"source": source, **data}, federation=federation or {})
        return prepare_data(config, tmp_path / cache, spec=spec, rule=rule)

    return prepare


@pytest.fixture
def embedded():
    """What a stored model is fed: x, and the samples' names and wholes. Without a spec, grey images as they are."""

    def embedded(source, spec=None, *, size=None, channels=1, **data):
        spec = spec or InputSpec(kind="image", channels=tuple("rgb"[:channels]), size=size, mean=(), std=())
        chunks = list(read_inputs(source, spec, DataConfig(**data)))
        return SimpleNamespace(
            x=np.concatenate([chunk.x for chunk in chunks]),
            names=[name for chunk in chunks for name in chunk.columns["names"]],
            wholes=[name for chunk in chunks for name in chunk.wholes],
        )

    return embedded


@pytest.fixture
def trained(names):
    """The first site's training samples, by name."""

    def trained(data, site=0):
        train = data.sites[site].train
        return dict(zip(names(train), Samples(train).batch(np.arange(train.count)).x.numpy(), strict=True))

    return trained


@pytest.fixture
def names():
    def names(selection):
        return Samples(selection).names(np.arange(selection.count))

    return names


@pytest.fixture
def labels(names):
    """A target's value by sample name, or for windows by (record, start)."""

    def labels(data, name="label"):
        target, found = next(target for target in data.targets if target.name == name), {}
        for site in data.sites:
            samples, keys = Samples(site.labelled), names(site.labelled)
            if samples.start_seconds is not None:
                keys = list(zip(keys, samples.start_seconds.tolist(), strict=True))
            for key, value in zip(keys, samples.labels(name).tolist(), strict=True):
                if not np.isnan(value):
                    found[key] = target.classes[int(value)] if target.classes else value
        return found

    return labels


@pytest.fixture
def heartbeat():
    """An ECG with R peaks at 0.5 s, 1.3 s and so on, or a PPG that rises fastest 0.24 s after each."""

    def heartbeat(signal, seconds, rate, seed=0):
        t = np.arange(round(seconds * rate)) / rate
        noise = 0.002 * np.random.default_rng(seed).normal(size=len(t))
        if signal == "ecg":
            return np.exp(-0.5 * (((t - 0.1) % 0.8 - 0.4) / 0.02) ** 2) + noise
        return np.sin(2 * np.pi * (t - 0.74) / 0.8) + noise

    return heartbeat


@pytest.fixture
def recording(tmp_path, heartbeat):
    """Writes a CSV recording at 125 Hz. `edit` may change its [time, ecg, ppg] columns."""

    def recording(name, seconds=32, seed=0, edit=lambda columns: columns, header="time,II,PLETH"):
        ecg, ppg = (heartbeat(signal, seconds, 125, seed) for signal in ("ecg", "ppg"))
        path = tmp_path / "records" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        columns = edit(np.stack([np.arange(len(ecg)) / 125, ecg, ppg]))
        np.savetxt(path, columns.T, "%.5f", ",", header=header, comments="")
        return path

    return recording
