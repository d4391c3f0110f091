import pytest
from hypothesis import given
from hypothesis import strategies as st

from jepaflow.configs.loading import load_config
from jepaflow.configs.support.errors import InputError


@pytest.mark.parametrize(
    ("written", "seconds"), [("90", 90), ("45s", 45), ("30m", 1800), ("6 h", 21600), ("1d", 86400)]
)
def test_an_interval_is_seconds_or_has_a_unit(written, seconds):
    assert load_config("digits", [f"schedule.interval={written}"]).schedule.interval == seconds


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"schedule": {}}, "schedule: give either"),
        ({"schedule": {"cron": "0 2 * * *", "interval": 60}}, "schedule: give either"),
        ({"schedule": {"cron": "0 25 * * *"}}, "schedule.cron: '0 25"),
        ({"schedule": {"cron": "0 0 31 2 *"}}, "fires some day"),
        ({"schedule": {"cron": "0 0 2 * * *"}}, "five fields"),
        ({"schedule": {"interval": "nightly"}}, "schedule.interval: 'nightly'"),
        ({"schedule": {"interval": True}}, "schedule.interval"),
        ({"schedule": {"interval": 0}}, "schedule.interval"),
        ({"schedule": {"cron": "0 2 * * *", "timezone": "Europe/Lisboa"}}, "such as Europe/Lisbon"),
        ({"notify": {"webhook": "hooks.example/a"}}, "notify.webhook: .* should start with http"),
        ({"notify": {"webhook": "https://hooks.example/T1/sesame"}}, "may hold a secret"),
        ({"notify": {"when": ["broken"]}}, "notify.when"),
    ],
)
def test_a_bad_value_is_named(section, message):
    with pytest.raises(InputError, match=message):
        load_config(section)


field = st.sampled_from(["*", "*/5", "1", "2-4", "1,3", "7", "12", "0", "31", "60", "mon", "JAN", "L", "5#2", "?", "-"])


@given(st.lists(field, min_size=5, max_size=5).map(" ".join) | st.sampled_from(["0 2 * * *", "*/5 1-4 * JAN mon"]))
def test_prefect_takes_every_cron_line_that_the_config_does(cron):
    from prefect.schedules import Cron

    try:
        config = load_config({"schedule": {"cron": cron}})
    except InputError as error:
        assert "schedule.cron" in str(error)
    else:
        assert Cron(config.schedule.cron).cron == cron
