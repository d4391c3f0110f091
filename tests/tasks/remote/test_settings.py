import json

import pytest

from jepaflow.configs.explain import all_keys
from jepaflow.configs.loading import PRESETS, load_config
from jepaflow.configs.site import SiteSettings
from jepaflow.tasks.remote.settings import KEYS, config_at_site, settings_of


def test_each_key_that_shapes_training_is_sent_or_is_known_to_stay():
    shaping = {key for key in all_keys() if key.startswith(("views.", "model.", "train.", "spectral."))}
    sites_own = {"train.device", "train.ranks", "train.threads"}
    assert shaping - set(KEYS) == sites_own | {"model.init", "model.architecture", "train.hyperparameters"}


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_arrives_whole_and_with_the_sites_own_data(preset):
    config = load_config(preset)
    data = {"source": "/at/home", "kind": config.data.kind, "signals": {"ecg": "II"}}
    site = SiteSettings(name="a", store="s3://b", coordinator="ed25519-" + "0" * 64, private_key="a.key", data=data)
    there = config_at_site(json.loads(json.dumps(settings_of(config))), site)
    assert (there.views, there.model, there.train) == (config.views, config.model, config.train)
    assert (there.data.source, there.data.signals.ecg, there.data.holdout) == ("/at/home", "II", config.data.holdout)
