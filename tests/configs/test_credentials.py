from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jepaflow.configs.loading import load_config
from jepaflow.configs.support.credentials import without_credentials
from jepaflow.configs.support.errors import InputError


@given(st.text(min_size=1), st.sampled_from(["postgresql+psycopg2", "https", "s3"]))
def test_any_password_in_a_url_is_hidden_and_the_rest_is_kept(password, scheme):
    text = f"no answer from {scheme}://me:{quote(password, safe='@:')}@host:5432/db, sorry"
    assert without_credentials(text) == f"no answer from {scheme}://me:***@host:5432/db, sorry"


def test_a_signed_urls_secrets_are_hidden():
    signed = "https://host/a?X-Amz-Credential=AKIA%2F1&X-Amz-Expires=60&X-Amz-Signature=abc"
    assert without_credentials(signed) == "https://host/a?X-Amz-Credential=***&X-Amz-Expires=60&X-Amz-Signature=***"


def test_the_environments_secrets_are_hidden_wherever_they_stand(monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "abcdefghij/klm")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "postgresql://me:long%20password@host/db")
    monkeypatch.setenv("PGPASSWORD", "digits")
    assert without_credentials("digits: 'abcdefghij/klm' or long password") == "digits: '***' or ***"


@pytest.mark.parametrize("text", ["http://127.0.0.1:4200/runs?page=2", "models:/digits@champion", "s3://bucket/a@b"])
def test_what_is_no_secret_stays(text):
    assert without_credentials(text) == text


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("sharding.store", "s3://key:hunter2@bucket/a"),
        ("sharding.store", "s3://key:hunter2/x@bucket/a"),
        ("tracking.artifacts", "s3://bucket/a?token=hunter2"),
        ("tracking.tags.database", "postgresql://me:hunter2@host/db"),
        ("train.lr", "https://me:hunter2@host"),
    ],
)
def test_a_config_with_a_credential_is_refused_without_repeating_it(key, value):
    with pytest.raises(InputError, match="environment") as caught:
        load_config("digits", {key: value})
    assert key.split(".")[1] in str(caught.value) and "hunter2" not in str(caught.value)


@pytest.mark.parametrize("key", ["sharding.store", "tracking.artifacts"])
@pytest.mark.parametrize("value", ["bucket/a", "s3://", "s3:/bucket", "file://relative"])
def test_a_store_that_is_no_url_is_refused(key, value):
    with pytest.raises(InputError, match="s3://BUCKET/PREFIX"):
        load_config("digits", {key: value})
