import json

import pytest

from jepaflow.configs.explain import all_keys
from jepaflow.configs.loading import PRESETS, load_config
from jepaflow.configs.site import SiteSettings
from jepaflow.tasks.remote.settings import FROZEN_KEYS, KEYS, OPTIONAL_KEYS, config_at_site, settings_of


def test_each_key_that_shapes_training_is_sent_or_is_known_to_stay():
    shaping = {key for key in all_keys() if key.startswith(("views.", "model.", "adapt.", "train.", "spectral."))}
    sites_own = {"train.device", "train.ranks", "train.threads"}
    coordinators_own = {"model.init", "model.teacher", "model.architecture", "train.hyperparameters"}
    assert shaping - {*KEYS, *FROZEN_KEYS, *OPTIONAL_KEYS} == sites_own | coordinators_own


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_arrives_whole_and_with_the_sites_own_data(preset):
    resolved = {"model.init": "scratch", "model.frozen": "0" * 64, "adapt.hops": 3} if preset == "adapt" else {}
    config = load_config(preset, resolved)
    data = {"source": "/at/home", "kind": config.data.kind, "signals": {"ecg": "II"}}
    site = SiteSettings(name="a", store="s3://b", coordinator="ed25519-" + "0" * 64, private_key="a.key", data=data)
    there = config_at_site(json.loads(json.dumps(settings_of(config))), site)
    assert all(getattr(there, section) == getattr(config, section) for section in ("views", "model", "adapt", "train"))
    assert (there.data.source, there.data.signals.ecg, there.data.holdout) == ("/at/home", "II", config.data.holdout)
    assert there.data.signals == config.data.signals.model_copy(update={"ecg": "II"})


def test_a_run_without_a_frozen_model_sends_no_key_that_release_0_1_0_would_refuse():
    assert not [key for key in settings_of(load_config("digits")) if key.startswith(("adapt.", "model.frozen"))]
    assert settings_of(load_config("ecg-ppg")).keys() == set(KEYS)
