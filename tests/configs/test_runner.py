import pytest

from jepaflow.configs.loading import config_yaml, load_config
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.yaml_reader import parse_yaml


@pytest.mark.parametrize(
    ("overrides", "kind", "address"),
    [
        ([], "local", None),
        (["runner=ray"], "ray", None),
        (["runner={kind: ray, address: 'head:6379'}"], "ray", "head:6379"),
        (["runner=ray", "runner.address=auto"], "ray", "auto"),
        (["runner.address=auto", "runner=local"], "local", None),
    ],
)
def test_a_runner_is_a_word_or_a_mapping(overrides, kind, address):
    config = load_config("digits", overrides)
    assert (config.runner.kind, config.runner.address) == (kind, address)
    assert load_config(parse_yaml(config_yaml(config), "config")) == config


@pytest.mark.parametrize(
    ("override", "message"),
    [("runner=rey", "'local', 'ray' or 'remote'"), ("runner={kind: local, gpus: 1}", "set runner.kind=ray")],
)
def test_a_wrong_runner_is_explained(override, message):
    with pytest.raises(InputError, match=message):
        load_config("digits", [override])
