import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.workspace import Workspace
from jepaflow.tasks.tracking.client import key_part, mlflow_client


@given(st.text())
def test_any_name_makes_a_key_that_mlflow_takes(name):
    from mlflow.utils.validation import _validate_metric_name

    _validate_metric_name(key := f"sites/{key_part(name)}/loss")
    assert key.count("/") == 2


def test_names_that_differ_in_a_symbol_keep_different_keys():
    assert len({key_part(name) for name in ("a/b", "a.b", "a+b", "a_b", "a b")}) == 5


def test_a_server_that_does_not_answer_is_named_without_its_password(monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        with pytest.raises(InputError, match="MLFLOW_TRACKING_URI") as caught:
            mlflow_client()
    assert "secret" not in str(caught.value)


def test_a_workspace_that_a_database_url_would_misread_is_refused(monkeypatch, tmp_path):
    monkeypatch.setenv("JEPAFLOW_WORKSPACE", str(tmp_path / "a%20b"))
    with pytest.raises(InputError, match="'%20'"):
        Workspace.current()
