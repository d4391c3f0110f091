from pathlib import Path

from jepaflow.configs.reference import reference


def test_the_config_reference_is_up_to_date():
    assert (Path(__file__).parents[2] / "docs" / "config.md").read_text() == reference(), "run `make docs`"
