import socket

import pytest

from jepaflow.configs.schedule import NotifyConfig
from jepaflow.configs.support.errors import InputError
from jepaflow.tasks.cleanup import webhook
from jepaflow.tasks.cleanup.webhook import Notice, notify, webhook_url

REJECTED = Notice(name="<!channel> é", status="rejected", reason="No gain.")


@pytest.fixture(autouse=True)
def afresh(receiver, monkeypatch):
    receiver.posts, receiver.answers = [], []
    monkeypatch.setattr(webhook, "PAUSES", (0, 0, 0))


def test_only_the_chosen_endings_are_posted_and_names_stay_text(receiver):
    config = NotifyConfig(webhook=receiver.url)
    notify(config, REJECTED.model_copy(update={"status": "promoted"}))
    notify(config, REJECTED)
    assert receiver.posts == [{"text": "jepaflow: &lt;!channel&gt; é rejected. No gain.", **REJECTED.model_dump()}]


@pytest.mark.parametrize(
    ("answers", "posts", "warning"), [([503, 429], 3, ""), ([404], 1, "404"), ([302], 1, "302"), ([500] * 9, 3, "500")]
)
def test_a_busy_server_is_tried_again_and_a_refusal_is_reported(receiver, capsys, answers, posts, warning):
    receiver.answers += answers
    notify(NotifyConfig(webhook=receiver.url), REJECTED)
    said = capsys.readouterr().err
    assert len(receiver.posts) == posts
    assert warning in said if warning else not said


def test_a_secret_url_comes_from_the_environment_and_is_never_shown(monkeypatch, capsys):
    config = NotifyConfig(webhook="$HOOK_URL")
    with pytest.raises(InputError, match=r"\$HOOK_URL does not hold a URL"):
        webhook_url(config)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HOOK_URL", f"http://127.0.0.1:{closed.getsockname()[1]}/sesame")
        notify(config, REJECTED)
    said = capsys.readouterr().err
    assert "ConnectionRefusedError" in said and "sesame" not in said
